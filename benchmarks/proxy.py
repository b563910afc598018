"""The latency that the proxy adds, and its memory on an endless stream: python -m benchmarks.proxy"""

import asyncio
import statistics
import sys
import time

from benchmarks import guard
from benchmarks.stage import megabytes, stage
from tests.support.guarded import bearer
from tests.support.people import PASSWORD, Person
from tests.support.processes import free_port
from tests.support.sdk import static_app

GIB = 2**30


async def app(scope, receive, send):
    """The upstream: a fixed reply to POST, and to GET more events than will be read."""
    if scope.get("method") == "POST":
        await guard.bare(scope, receive, send)
    elif scope.get("method") == "GET":
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        for number in range(2 * GIB // 16_000):
            event = b"id: %d\ndata: %s\n\n" % (number, b"x" * 16_000)
            await send({"type": "http.response.body", "body": event, "more_body": True})


async def median_milliseconds(client, url):
    times = []
    for _ in range(2000):
        start = time.perf_counter()
        assert (await client.post(url, json=guard.CALL)).content == guard.REPLY
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1000


async def main():
    async with stage() as (live, http):
        port = free_port()
        issuer = live.serve()
        url = f"http://127.0.0.1:{port}/mcp"
        upstream = live.serve_app("benchmarks.proxy").replace("localhost", "127.0.0.1")
        live.add_user("alice")
        live.add_resource(url)
        proxy = live.spawn(
            [*live.authsrv, "proxy", upstream, "--issuer", issuer, "--resource", url, "--port", str(port)], port
        )
        tokens = await static_app(live, http(), url).connect(Person(http(), "alice", PASSWORD))
        client = http(headers=bearer(tokens["access_token"]))

        direct = await median_milliseconds(client, upstream)
        proxied = await median_milliseconds(client, url)
        print(f"median latency: {direct:.2f} ms direct, {proxied:.2f} ms proxied, {proxied - direct:.2f} ms added")

        before = megabytes(proxy.pid, "VmHWM")
        async with client.stream("GET", url) as stream:
            await asyncio.sleep(5)  # A client that does not read.
            async for _ in stream.aiter_raw():
                if stream.num_bytes_downloaded > GIB:
                    break
        after = megabytes(proxy.pid, "VmHWM")
        streamed = stream.num_bytes_downloaded / GIB
        print(f"peak memory: {before:.0f} MiB before, {after:.0f} MiB after {streamed:.1f} GiB of events")
    return after < before + 10


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))
