"""The call log on SQLite: what it costs refreshes, its bound, and searching it: python -m benchmarks.calls"""

import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack, closing
from multiprocessing import get_context
from pathlib import Path
from sqlite3 import connect

from sqlalchemy import insert

from authsrv.guard.issuer.call_log import CallLog
from authsrv.guard.issuer.client import Issuer
from authsrv.protocol.mcp.calls import Call
from authsrv.server.core.db import state
from authsrv.server.core.db.models import LoggedCall
from authsrv.server.tools import call_log, call_shares
from benchmarks import load, peer
from benchmarks.stage import stage
from tests.support.world import DAY, RESOURCE, World

FULL = 1_000_000
SMALL = 10_000
PER_SECOND = 500
ROUNDS = 7
SECONDS = 10
MOST_TIMES_P99 = 1.5
MOST_TIMES_SEARCH = 2
SEARCHES = ["", "user=user7", "tool=tool7", "outcome=refused", f"resource={RESOURCE}", "client=client7", "q=user7"]
SEARCHES += ["q=nothing", "q=00000003e8", "since=20d&until=10d", "tool=tool7&since=20d&until=10d"]
SEARCHES += [f"resource={RESOURCE}&user=user7", f"resource={RESOURCE}&outcome=limited", "tool=tool7&outcome=refused"]
SEARCHES += ["user=user7&tool=tool7", "user=user7&tool=rare", "user=user7&outcome=refused", "user=user7&client=client7"]


def made_up_call(chance):
    """One of 200 users, with one of 20 clients, calls one of 50 tools. One call in 20 is refused."""
    user = chance.randrange(200)
    return {
        "subject": f"{user:024x}",
        "user": f"user{user}",
        "client_id": f"client{chance.randrange(20)}",
        "tool": f"tool{chance.randrange(50)}",
        "outcome": "refused" if chance.random() < 0.05 else "ok",
        "trace_id": f"{chance.getrandbits(128):032x}",
        "duration_ms": 12.5,
    }


def fill(op, count):
    """Add calls from the last 29 days, until the log has this many."""
    chance = random.Random(1)
    start = time.time() - 29 * DAY
    newest = state.advance(op.db, call_log.POSITION, 0)  # It takes the log's lock first, as the server does.
    lacking = count - call_shares.add(op.db, [])
    for first in range(1, lacking + 1, SMALL):
        rows = []
        for number in range(first, min(first + SMALL, lacking + 1)):
            row = made_up_call(chance) | {"position": newest + number, "at": start + 29 * DAY * number / lacking}
            reference = f"{number:010x}" if row["outcome"] == "refused" or number == 1000 else None
            rows.append(row | {"resource": RESOURCE, "grant_id": row["subject"], "reference": reference})
        op.db.connection().execute(insert(LoggedCall), rows)
        call_shares.add(op.db, [(row["subject"], row["user"]) for row in rows])
    state.advance(op.db, call_log.POSITION, lacking)


async def log_calls(issuer_url, secret, seconds):
    """Through the guard's own queue. Returns how many it was given."""
    issuer = Issuer(issuer_url, None, secret, RESOURCE)
    log = CallLog(issuer)
    chance = random.Random()
    start = time.monotonic()
    given = 0
    while (elapsed := time.monotonic() - start) < seconds:
        await asyncio.sleep(0.02)
        while given < elapsed * PER_SECOND:
            call = Call(at=time.monotonic(), gid="0" * 24, **made_up_call(chance))
            call.reference = f"{chance.getrandbits(40):010x}" if call.outcome == "refused" else ""
            log.add(call)
            given += 1
    await log.flush()
    await issuer.close()
    return given


def as_a_guard(issuer_url, secret, seconds):
    """For a process of its own, as a guard has. In the load tool's, it would delay the replies that are being timed."""
    return asyncio.run(log_calls(issuer_url, secret, seconds))


def size_of(path):
    """The rows, the newest position, and the megabytes of the file."""
    with closing(connect(path)) as database:
        rows, newest = database.execute("SELECT count(*), max(position) FROM calls").fetchone()
        [pages] = database.execute("PRAGMA page_count").fetchone()
        [page_size] = database.execute("PRAGMA page_size").fetchone()
    return rows, newest, pages * page_size / 2**20


async def measure_refreshes():
    """The log is full, so each call that is stored deletes another. Rounds with and without calls take turns."""
    async with stage() as (live, http):
        guards = live.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
        guards.submit(as_a_guard, "http://127.0.0.1", "", 0).result()  # This only starts the process.
        credentials = peer.prepare(live)
        secret = live.cli("resource", "rotate-secret", RESOURCE, "--json")["secret"]
        live.manage(fill, FULL)
        live.serve(rate_limits="off")
        tokens = [[token] for token in await peer.sign_ins(live, http, credentials, load.CONNECTIONS)]
        database = live.folder / "data" / "authsrv.db"
        _, _, megabytes_before = size_of(database)

        async def refresh():
            scenarios = [load.refreshes(credentials, own) for own in tokens]
            return await load.run([live.port], [live.processes[live.port].pid], scenarios, SECONDS)

        alone = []
        beside_calls = []
        sent = 0
        for _ in range(ROUNDS):
            alone.append(await refresh())
            guard = asyncio.wrap_future(guards.submit(as_a_guard, live.issuer, secret, SECONDS))
            result, given = await asyncio.gather(refresh(), guard)
            beside_calls.append(result)
            sent += given
            print(f"alone {alone[-1]}   beside {PER_SECOND} calls a second {result}", flush=True)
        rows, newest, megabytes = size_of(database)
    ratio = statistics.median(one.p99 for one in beside_calls) / statistics.median(one.p99 for one in alone)
    print(f"the median p99 is {ratio:.2f} times its own; {newest - FULL:,} of {sent:,} calls were stored")
    print(f"the log has {rows:,} rows, and the file went from {megabytes_before:.0f} to {megabytes:.0f} MiB")
    return ratio <= MOST_TIMES_P99 and newest - FULL == sent and rows == FULL


async def measure_searches():
    """Through the API, with pages of 50."""
    async with AsyncExitStack() as stack:
        apis = []
        for count in (SMALL, FULL):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            world = await World.start(stack, data_dir=folder, rate_limits=False)
            world.add_resource(RESOURCE)
            world.manage(fill, count)
            apis.append(world.api())

        async def milliseconds(api, search):
            start = time.process_time()
            response = await api.get(f"/calls?{search}")
            spent = time.process_time() - start
            return spent * 1000, len(json.loads(response.text)["items"])

        ratios = []
        for search in SEARCHES:
            rounds = [[await milliseconds(api, search) for api in apis] for _ in range(15)]
            (small, few), (large, many) = map(min, zip(*rounds, strict=True))
            ratios.append(large / small)
            print(f"{search:<50}{small:5.1f} ms for {few:2}  {large:5.1f} ms for {many:2}  {ratios[-1]:4.1f} times")
    return max(ratios) <= MOST_TIMES_SEARCH


async def main():
    results = [await measure() for measure in (measure_refreshes, measure_searches)]
    return all(results)


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))
