"""The proxy's CPU for a call beside nginx's, also among idle streams, and its memory: python -m benchmarks.proxy"""

import asyncio
import json
import os
import sys
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass

from authsrv.server.manage.servers import tool_rules
from authsrv.serving.process import raise_file_limit
from benchmarks import load
from benchmarks.stage import megabytes, stage
from benchmarks.tool_rules import GROUPS, thousand_rules
from tests.support import nginx
from tests.support.people import PASSWORD, Person
from tests.support.processes import free_port
from tests.support.sdk import static_app

ROUNDS = 5
SECONDS = 2
IDLE_STREAMS = 2000
MOST_TIMES_NGINX = 20
MOST_AMONG_STREAMS = 1.3
MIB = 2**20
REPLY = b'{"jsonrpc":"2.0","id":7,"result":{"content":[{"type":"text","text":"Added."}]}}'
NGINX = """
upstream mcp {{ server 127.0.0.1:{upstream}; keepalive 32; }}
server {{
    listen 127.0.0.1:{port};
    keepalive_requests 1000000;
    location / {{ proxy_pass http://mcp; proxy_http_version 1.1; proxy_set_header Connection ""; }}
}}
"""


def large_reply(size):
    """Many small values, which cost the most to parse, and a task id, which the guard must seal."""
    rows = b"[1]," * (size // 4)
    return b'{"jsonrpc":"2.0","id":7,"result":{"task":{"taskId":"t"},"rows":[%s[1]]}}' % rows


async def app(scope, receive, send):
    """The upstream. A call's tool names the size of its reply in MiB, or is `add`. A GET is a stream that idles."""
    if scope["type"] != "http":
        return
    request = (await receive())["body"]
    if scope["method"] == "GET":
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        await receive()
        return
    body = REPLY if b'"add"' in request else large_reply(int(json.loads(request)["params"]["name"]) * MIB)
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


@dataclass
class Front:
    port: int
    pid: int
    token: str

    def request(self, tool="add", number=0):
        params = {"name": tool, "arguments": {"text": f"Note {number}"}}
        body = json.dumps({"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": params})
        head = f"POST /mcp HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {self.token}\r\n"
        head += "Accept: application/json, text/event-stream\r\nContent-Type: application/json\r\n"
        head += f"MCP-Protocol-Version: 2026-07-28\r\nMcp-Method: tools/call\r\nMcp-Name: {tool}\r\n"
        return f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()

    def calls(self):
        for number in range(10**9):
            reply = yield self.request(number=number)
            assert reply["result"]["content"][0]["text"] == "Added."

    async def measure(self):
        return await load.run([self.port], [self.pid], [self.calls() for _ in range(load.CONNECTIONS)], SECONDS)

    async def begin(self, stack, request):
        """Send the request, and read no more than the head of its response."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        stack.callback(lambda: writer.transport.abort())  # This keeps the writer, which closes when it is collected.
        writer.write(request)
        head = await reader.readuntil(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 200"), head


async def compare_cpu(plain, ours, with_rules):
    """They take turns, so that a change in the machine's speed touches them alike."""
    listen = f"GET /mcp HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {ours.token}\r\n\r\n".encode()
    rounds = {
        "nginx": [],
        "authsrv proxy": [],
        "with 1,000 rules and the log": [],
        f"among {IDLE_STREAMS:,} idle streams": [],
    }
    for _ in range(ROUNDS):
        results = [await plain.measure(), await ours.measure(), await with_rules.measure()]
        await asyncio.sleep(2)  # Until authsrv has stored the calls.
        async with AsyncExitStack() as streams:
            for _ in range(IDLE_STREAMS):
                await ours.begin(streams, listen)
            results.append(await ours.measure())
            memory = megabytes(ours.pid)
            assert len(os.listdir(f"/proc/{ours.pid}/fd")) > 2 * IDLE_STREAMS
        await asyncio.sleep(2)
        for kept, result in zip(rounds.values(), results, strict=True):
            kept.append(result)
    best = {name: min(results, key=lambda result: result.cpu) for name, results in rounds.items()}
    for name, result in best.items():
        print(f"{name:<30}{result}")
    of_nginx, alone, ruled, among_streams = (result.cpu for result in best.values())
    print(
        f"{alone / of_nginx:.1f} times nginx; {among_streams / alone:.2f} times that among streams, in {memory:.0f} MiB"
    )
    print(f"{ruled / of_nginx:.1f} times nginx with rules and the log")
    return max(alone, ruled) <= MOST_TIMES_NGINX * of_nginx and among_streams <= MOST_AMONG_STREAMS * alone


async def measure_memory(ours):
    before = megabytes(ours.pid)
    for what, clients, size in (("one reply of 50 MiB", 1, 50), ("eight unread replies of 30 MiB", 8, 30)):
        started = time.monotonic()
        async with AsyncExitStack() as stack:
            for _ in range(clients):
                await ours.begin(stack, ours.request(str(size)))
            peak = megabytes(ours.pid, "VmHWM")
        print(f"{what}: peak memory rose by {peak - before:.0f} MiB, in {time.monotonic() - started:.1f} s")
        await asyncio.sleep(2)


def add_rules(op, url):
    for rule in thousand_rules():
        tool_rules.add(op, tool_rules.NewToolRule(url, **rule))


async def start_proxy(live, http, upstream, *, with_rules):
    port = free_port()
    url = f"http://127.0.0.1:{port}/mcp"
    secret = live.add_resource(url)
    env = {}
    if with_rules:
        live.manage(add_rules, url)
        env["AUTHSRV_RESOURCE_SECRET"] = secret
    token = (await static_app(live, http(), url).connect(Person(http(), "alice", PASSWORD)))["access_token"]
    flags = ["--issuer", live.issuer, "--resource", url, "--port", str(port), "--scope", "notes:read"]
    command = [*live.authsrv, "proxy", f"http://127.0.0.1:{upstream}/mcp", *flags]
    return Front(port, live.spawn(command, port, **env).pid, token)


async def main():
    raise_file_limit()
    async with stage() as (live, http):
        live.add_user("alice", groups=GROUPS)
        live.serve()
        upstream = free_port()
        flags = ["--port", str(upstream), "--no-access-log", "--timeout-graceful-shutdown", "1"]
        live.spawn([sys.executable, "-m", "uvicorn", "benchmarks.proxy:app", *flags], upstream)
        nginx_port = free_port()
        plain = nginx.start(live, nginx_port, NGINX.format(upstream=upstream, port=nginx_port))

        ours = await start_proxy(live, http, upstream, with_rules=False)
        with_rules = await start_proxy(live, http, upstream, with_rules=True)
        await measure_memory(ours)
        return await compare_cpu(Front(nginx_port, plain.pid, ours.token), ours, with_rules)


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))
