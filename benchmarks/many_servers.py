"""200 stored upstreams: what they cost while idle, and how soon a change binds: python -m benchmarks.many_servers"""

import asyncio
import math
import sys

from benchmarks import load
from benchmarks.served import Served, seconds_until, users
from benchmarks.stage import megabytes, on_each_database, stage
from tests.support.console import post
from tests.support.guarded import bearer

SERVERS = 200
CHANGES = 10
IDLE_SECONDS = 120
MOST_OF_A_CORE = 0.02
BINDS_WITHIN = 2


async def measure_idle(site, name):
    before = load.cpu_seconds([site.pid])
    await asyncio.sleep(IDLE_SECONDS)
    share = (load.cpu_seconds([site.pid]) - before) / IDLE_SECONDS
    print(f"{name}: {share:.2%} of a core while idle, and {megabytes(site.pid):.0f} MiB")
    return share


async def time_changes(site, api, add):
    """Meanwhile 16 connections call another server without pause. A call that fails raises."""
    tokens = await site.access_tokens("server0", users(load.CONNECTIONS))
    [token] = await site.access_tokens("server1", users(1))
    calling = asyncio.create_task(site.flat_out("server0", tokens, load.CONNECTIONS, 45))
    delays = {"adding": [], "pausing": [], "resuming": []}

    async def note_delay(change, condition):
        delay = await seconds_until(condition, 10)
        delays[change].append(math.inf if delay is None else delay)

    async def runs():
        return "Added." in (await site.call("server1", token)).text

    async def is_paused():
        return not await runs()

    for number in range(CHANGES):

        async def is_served(name=f"later{number}"):
            return (await site.http.post(site.url(name))).status_code == 401

        await add(f"later{number}")
        await note_delay("adding", is_served)
        await post(api, "resources/pause", url="server1")
        await note_delay("pausing", is_paused)
        await post(api, "resources/resume", url="server1")
        await note_delay("resuming", runs)
    assert not calling.done(), "the calls ended before the changes did"
    await calling
    print(", ".join(f"{change} binds within {max(seconds):.2f} s" for change, seconds in delays.items()))
    print(f"{site.calls_made:,} calls meanwhile, of which none failed")
    return max(map(max, delays.values())) <= BINDS_WITHIN


async def run(name, **database):
    print(name)
    async with stage(**database) as (live, http):
        site = Served(live, http())
        upstream = site.start_upstream()
        key = live.cli("api-key", "add", "benchmark", "--role", "admin", "--json")["key"]
        site.start_authsrv()
        api = http(base_url=f"{live.issuer}/admin/api/v1", headers=bearer(key))

        async def add(short_name):
            await post(api, "resources", url=short_name, upstream=upstream, allow_private=True, everyone=True)

        async def all_are_ready():
            await asyncio.sleep(1)
            return {server["health"] for server in (await api.get("/status")).json()["servers"]} == {"ready"}

        await measure_idle(site, "no servers")
        for number in range(SERVERS):
            await add(f"server{number}")
        assert await seconds_until(all_are_ready, 60) is not None
        await asyncio.sleep(70)  # A guard polls each second for a while after it was last used.
        met = {"idle": await measure_idle(site, f"{SERVERS} servers") < MOST_OF_A_CORE}
        met["changes"] = await time_changes(site, api, add)
    return [f"{name}: {what}" for what, is_met in met.items() if not is_met]


if __name__ == "__main__":
    sys.exit(not asyncio.run(on_each_database(run, sys.argv[1:] or ["sqlite", "postgresql"])))
