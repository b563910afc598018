"""The revocation list under many guards: python -m benchmarks.feed

One real guard is called without pause while 100,000 grants are revoked together, with its caller's last on the list.
Beside it, pollers ask as guards do. They download every page whole but read only its cursor, since real guards would do
the rest on machines of their own.
"""

import asyncio
import random
import re
import sys
import time
import zlib
from urllib.parse import urlencode

import uvloop
from sqlalchemy import select, text, update

from authsrv.server.access import revocation
from authsrv.server.core.db.models import Grant, Resource
from benchmarks import load
from benchmarks.population import populate_widely
from benchmarks.stage import stage
from tests.support import postgres
from tests.support.guarded import PING, bearer
from tests.support.people import PASSWORD, Person
from tests.support.sdk import static_app

GRANTS = 100_000
POLLERS = 200
QUIET_POLLERS = 100
MOST_SECONDS = 2
MOST_QUIET_CPU = 0.1
_LENGTH = re.compile(rb"content-length: (\d+)")
_START = re.compile(rb'\{"cursor":"([^"]+)","more":(true|false)')


async def poll(port, resource, offset):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    cursor = ""
    await asyncio.sleep(offset)
    try:
        while True:
            next_poll_at = time.monotonic() + 1
            more = True
            while more:
                query = urlencode({"cursor": cursor, "resource": resource})
                writer.write(f"GET /revocations?{query} HTTP/1.1\r\nHost: a\r\nAccept-Encoding: gzip\r\n\r\n".encode())
                head = await reader.readuntil(b"\r\n\r\n")
                assert head.startswith(b"HTTP/1.1 200"), head
                body = await reader.readexactly(int(_LENGTH.search(head)[1]))
                start = _START.match(zlib.decompressobj(31).decompress(body, 100) if b"gzip" in head else body)
                cursor = start[1].decode()
                more = start[2] == b"true"
            await asyncio.sleep(next_poll_at - time.monotonic())
    finally:
        writer.close()


def start_pollers(port, resources, count):
    chance = random.Random(1)
    return [asyncio.create_task(poll(port, resources[n % len(resources)], chance.random())) for n in range(count)]


async def stop(pollers):
    for poller in pollers:
        assert not poller.done(), poller.exception()
        poller.cancel()
    await asyncio.wait(pollers)


def move_to_guarded_resource(op, url, resource_ids):
    guarded = op.db.scalar(select(Resource.id).where(Resource.url == url))
    op.db.execute(update(Grant).where(Grant.resource_id.in_(resource_ids)).values(resource_id=guarded))


def revoke(op, last_client_id):
    revocation.revoke_grants(op.db, "benchmark", "a benchmark", Grant.client_id.like("https://%"))
    revocation.revoke_grants(op.db, "benchmark", "a benchmark", Grant.client_id == last_client_id)


async def call_until(http, url, token, is_done):
    """Return the longest wait for an answer, and the last answer's status."""
    longest = 0
    while True:
        started = time.monotonic()
        status = (await http.post(url, json=PING, headers=bearer(token))).status_code
        longest = max(longest, time.monotonic() - started)
        if status != 200 or is_done():
            return longest, status
        await asyncio.sleep(0.01)


async def measure(name, resource_count, **database):
    async with stage(**database) as (live, http):
        live.add_user("alice")
        live.serve()
        url = live.serve_app("tests.servers.plain")
        live.add_resource(url)
        live.manage(populate_widely, 10_000, 1000, resource_count, GRANTS)
        live.manage(move_to_guarded_resource, url, ["r0"])
        if database:
            live.manage(lambda op: op.db.execute(text("ANALYZE")))
        resources = [url, *(f"https://mcp{n}.example.org/mcp" for n in range(1, resource_count))]
        apps = [static_app(live, http(), url) for _ in range(2)]
        doomed, valid = [(await app.connect(Person(http(), "alice", PASSWORD)))["access_token"] for app in apps]

        pollers = start_pollers(live.port, resources, QUIET_POLLERS)
        await asyncio.sleep(2)
        before = load.cpu_seconds([live.processes[live.port].pid])
        await asyncio.sleep(10)
        quiet = (load.cpu_seconds([live.processes[live.port].pid]) - before) / 10

        pollers += start_pollers(live.port, resources[::-1], POLLERS - QUIET_POLLERS)
        finished = asyncio.Event()
        refused = asyncio.create_task(call_until(http(), url, doomed, lambda: False))
        bystander = asyncio.create_task(call_until(http(), url, valid, finished.is_set))
        await asyncio.sleep(2)
        await asyncio.to_thread(live.manage, revoke, apps[0].id)
        committed_at = time.monotonic()
        _, refused_with = await refused
        delay = time.monotonic() - committed_at
        await asyncio.sleep(4)
        finished.set()
        longest, status = await bystander
        await stop(pollers)
    assert refused_with == 401
    assert status == 200
    print(
        f"{name:<28} refused after {delay:.2f} s; longest valid call {longest:.2f} s; "
        f"{QUIET_POLLERS} quiet guards take {quiet:.1%} of a core",
        flush=True,
    )
    return max(delay, longest) <= MOST_SECONDS and quiet <= MOST_QUIET_CPU


async def main():
    met = []
    for count, shape in ((POLLERS, f"{POLLERS} resources"), (1, "one resource")):
        met.append(await measure(f"SQLite, {shape}", count))
        with postgres.running(durable=True) as server:
            met.append(await measure(f"PostgreSQL, {shape}", count, database_url=server.url))
    return all(met)


if __name__ == "__main__":
    sys.exit(not uvloop.run(main()))
