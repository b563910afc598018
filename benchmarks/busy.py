"""The call log and refreshes while `serve --proxy` is flat out: python -m benchmarks.busy [sqlite] [postgresql]"""

import asyncio
import sys
import time

from authsrv.server.core.db.models import LoggedCall
from authsrv.server.tools import call_log
from benchmarks import calls
from benchmarks.served import seconds_until, served, users
from benchmarks.stage import on_each_database

SECONDS = 60
LOGGED_WITHIN = 5
MOST_P99 = 1


async def time_refreshes(site, token):
    """Another user's, ten a second. Returns their p99."""
    times = []
    deadline = time.monotonic() + SECONDS
    while (began := time.monotonic()) < deadline:
        token = (await site.refresh(token))["refresh_token"]
        times.append(time.monotonic() - began)
        await asyncio.sleep(0.1)
    return sorted(times)[len(times) * 99 // 100]


def ever_logged(site):
    """It counts those that a full log has pushed out again."""
    with site.instance.database.snapshot() as db:
        return call_log.newest_position(db)


async def measure(site, tokens, connections, label):
    [refresh_token] = site.refresh_tokens("notes", ["bystander"])
    expected = ever_logged(site) - site.calls_made
    flood = site.flat_out("notes", tokens, connections, SECONDS)
    result, p99 = await asyncio.gather(flood, time_refreshes(site, refresh_token))
    expected += site.calls_made

    async def has_all():
        return ever_logged(site) == expected

    delay = await seconds_until(has_all, 30)
    logged = f"all logged after {delay:.1f} s" if delay is not None else f"{expected - ever_logged(site):,} are missing"
    print(f"{label:<40}{result}  {logged}; refreshes' p99 {p99:.2f} s", flush=True)
    return [] if delay is not None and delay <= LOGGED_WITHIN and p99 < MOST_P99 else [label]


async def run(name, **database):
    missed = []
    async with served({"notes": ""}, **database) as site:
        tokens = await site.access_tokens("notes", users(200))
        for connections in (16, 100, 300):
            missed += await measure(site, tokens, connections, f"{name}, {connections} connections")
        assert site.logged(LoggedCall.outcome == "ok") == min(site.calls_made, calls.FULL)
        site.live.manage(calls.fill, calls.FULL)
        missed += await measure(site, tokens, 100, f"{name}, 100, into a full log")
        assert site.logged() == calls.FULL
    return missed


if __name__ == "__main__":
    sys.exit(not asyncio.run(on_each_database(run, sys.argv[1:] or ["sqlite", "postgresql"])))
