"""One user floods `serve --proxy` in every way, while another calls: python -m benchmarks.neighbours [FLOOD]..."""

import asyncio
import json
import socket
import sys
import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from authsrv.server.core.db.models import LoggedCall
from benchmarks.proxy import MIB
from benchmarks.served import post, request, seconds_until, served
from benchmarks.stage import megabytes
from tests.support.stdio import scripted

SECONDS = 10
MOST_MORE_MIB = 512
MOST_LEFT_MIB = 50
RETURNED_WITHIN = 15
NOTES = "/notes/mcp"


class Flooder:
    def __init__(self, site, tokens, stack):
        self.site = site
        self.tokens = tokens
        self.stack = stack

    async def send_unread(self, sent):
        """Send a request, and read no more than the head of its response. The connection stays open."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", self.site.port))
        reader, writer = await asyncio.open_connection(sock=connection, limit=4096)
        self.stack.callback(lambda: writer.transport.abort())  # This keeps the writer from being collected.
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            writer.write(sent)
            return int((await reader.readuntil(b"\r\n\r\n")).split()[1])

    async def calls(self):
        await self.site.flat_out("notes", [self.tokens["notes"]], 300, SECONDS)
        return []

    async def batches(self):
        params = {"name": "x" * 8000}
        batch = [{"jsonrpc": "2.0", "id": n, "method": "tools/call", "params": params} for n in range(100)]
        return [await self.send_unread(post(NOTES, self.tokens["notes"], batch)) for _ in range(200)]

    async def streams(self):
        listen = f"GET {NOTES} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {self.tokens['notes']}\r\n\r\n"
        return [await self.send_unread(listen.encode()) for _ in range(10_000)]

    async def large_requests(self):
        sent = request(NOTES, self.tokens["notes"], "slow", text="x" * 15 * MIB)
        return [status for _ in range(2) for status in await asyncio.gather(*map(self.send_unread, [sent] * 25))]

    async def unread_replies(self):
        return [await self.send_unread(request(NOTES, self.tokens["notes"], "large")) for _ in range(25)]

    async def unread_replies_of_a_child(self):
        sent = request("/local/mcp", self.tokens["local"], "large", text="x", times=30 * MIB)
        return [await self.send_unread(sent) for _ in range(25)]

    async def unread_streams(self):
        return [await self.send_unread(request(NOTES, self.tokens["notes"], "chatty")) for _ in range(1000)]

    async def blank_lines(self):
        return await self._flood_stdout("\n")

    async def notifications(self):
        return await self._flood_stdout('{"jsonrpc":"2.0","method":"notifications/message"}\n')

    async def _flood_stdout(self, text):
        name = f"flooder{len(text)}"  # A user of its own, whose process ends with their grant.
        [token] = await self.site.access_tokens("local", [name])
        self.stack.callback(self.site.live.cli, "user", "disable", name)
        return [(await self.site.call("local", token, "flood", to="stdout", text=text)).status_code]


FLOODS = ["calls", "batches", "streams", "large_requests", "unread_replies", "unread_replies_of_a_child"]
FLOODS += ["unread_streams", "blank_lines", "notifications"]


async def keep_calling(site, tokens, flooding):
    """Small and large calls, to a URL and to a command. Returns the time that each took, and how many failed."""
    times = []
    failures = 0
    deadline = time.monotonic() + SECONDS
    while time.monotonic() < deadline or not flooding.done():
        for name, tool, arguments in (
            ("notes", "add", {}),
            ("notes", "add", {"text": "x" * 3 * MIB}),
            ("local", "large", {"text": "x", "times": 3 * MIB}),
        ):
            began = time.monotonic()
            response = await site.call(name, tokens[name], tool, **arguments)
            times.append(time.monotonic() - began)
            failures += response.status_code != 200 or "result" not in response.json()
        await asyncio.sleep(0.2)
    return times, failures


async def measure(site, flood, flooders_tokens, tokens):
    before = megabytes(site.pid)
    Path(f"/proc/{site.pid}/clear_refs").write_text("5")  # The peak starts again from here.
    logged_before = site.logged(LoggedCall.user == "bystander", LoggedCall.outcome == "ok")
    async with AsyncExitStack() as stack:
        flooding = asyncio.create_task(getattr(Flooder(site, flooders_tokens, stack), flood)())
        times, failures = await keep_calling(site, tokens, flooding)
        statuses = await flooding
        peak = megabytes(site.pid, "VmHWM") - before

    async def has_all():
        return site.logged(LoggedCall.user == "bystander", LoggedCall.outcome == "ok") == logged_before + len(times)

    is_logged = await seconds_until(has_all, 5) is not None
    await asyncio.sleep(RETURNED_WITHIN)
    left = megabytes(site.pid) - before
    got = ", ".join(f"{statuses.count(status):,} × {status}" for status in set(statuses))  # noqa: RUF001
    print(
        f"{flood:<26}{failures} of {len(times)} failed, {'all' if is_logged else 'NOT all'} logged, "
        f"slowest {max(times):.2f} s; {peak:+.0f} MiB, then {left:+.0f}  {got}",
        flush=True,
    )
    return not failures and is_logged and peak <= MOST_MORE_MIB and left <= MOST_LEFT_MIB


async def main():
    async with served({"notes": "", "local": f"command = {json.dumps(scripted())}"}) as site:
        site.live.cli("tool", "rule", "add", site.url("notes"), "delete_*", "--verdict", "deny")
        flooders_tokens, tokens = {}, {}
        for name in ("notes", "local"):
            flooders_tokens[name], tokens[name] = await site.access_tokens(name, ["flooder", "bystander"])
        await site.call("local", tokens["local"], "describe")
        await asyncio.sleep(2)
        results = [await measure(site, flood, flooders_tokens, tokens) for flood in sys.argv[1:] or FLOODS]
    return all(results)


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))
