"""`authsrv share` beside mcp-proxy, which checks no token, on the same stdio server: make bench-share"""

import asyncio
import itertools
import json
import sys
import time

from benchmarks import load
from benchmarks.stage import megabytes, stage
from tests.support.people import PASSWORD, Person
from tests.support.processes import ROOT, free_port
from tests.support.sdk import static_app
from tests.support.stdio import Session, published

ROUNDS = 5
SECONDS = 2
CALLS_FOR_MEMORY = 10_000
MOST_GROWTH_IN_MIB = 2
MCP_PROXY = ROOT / ".venv-mcp-proxy/bin/mcp-proxy"


class Front:
    def __init__(self, port, pid, headers):
        self.port = port
        self.pid = pid
        self.headers = headers
        self.calls_made = 0

    async def open_sessions(self, http):
        """One for each connection. Their request ids overlap, as those of real clients do."""
        url = f"http://127.0.0.1:{self.port}/mcp"
        self.sessions = [Session(http, url, self.headers) for _ in range(load.CONNECTIONS)]
        for session in self.sessions:
            (await session.open()).raise_for_status()
            await session.send("notifications/initialized", id=None)

    def calls(self, session):
        head = "".join(f"{name}: {value}\r\n" for name, value in session.headers.items())
        head = f"POST /mcp HTTP/1.1\r\nHost: 127.0.0.1:{self.port}\r\nContent-Type: application/json\r\n{head}"
        for number in itertools.count(1):
            params = {"name": "echo", "arguments": {"message": str(number)}}
            body = json.dumps({"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": params})
            reply = yield f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()
            assert reply["result"]["content"][0]["text"] == f"Echo: {number}"
            self.calls_made += 1

    async def measure(self, connections=load.CONNECTIONS, seconds=SECONDS):
        """The CPU is that of the front's own process, and not its child's. It includes writing the call log."""
        calls_before = self.calls_made
        cpu_before = load.cpu_seconds([self.pid])
        scenarios = [self.calls(session) for session in self.sessions[:connections]]
        result = await load.run([self.port], [self.pid], scenarios, seconds)
        await asyncio.sleep(1.5)
        result.cpu = (load.cpu_seconds([self.pid]) - cpu_before) / (self.calls_made - calls_before) * 1e6
        return result


async def compare_cpu(peer, ours, connections):
    """They take turns, so that a change in the machine's speed touches them alike."""
    rounds = [(await peer.measure(connections), await ours.measure(connections)) for _ in range(ROUNDS)]
    of_peer, of_ours = (min(results, key=lambda result: result.cpu) for results in zip(*rounds, strict=True))
    print(f"{connections:>2} at once  mcp-proxy {of_peer}\n{connections:>2} at once  authsrv   {of_ours}")
    print(f"{of_ours.cpu / of_peer.cpu:.2f} times mcp-proxy's CPU")
    return of_ours.cpu <= of_peer.cpu


async def measure_memory(ours):
    sizes = [megabytes(ours.pid)]
    for _ in range(3):
        goal = ours.calls_made + CALLS_FOR_MEMORY
        deadline = time.monotonic() + 120
        while ours.calls_made < goal and time.monotonic() < deadline:
            await ours.measure(seconds=1)
        assert ours.calls_made >= goal
        sizes.append(megabytes(ours.pid))
    print(f"Memory after each further {CALLS_FOR_MEMORY:,} calls:", ", ".join(f"{size:.1f} MiB" for size in sizes))
    return sizes[-1] - sizes[0] <= MOST_GROWTH_IN_MIB


async def main():
    server = published("everything")
    async with stage() as (live, http):
        peer_port = free_port()
        command = [MCP_PROXY, "--port", str(peer_port), "--log-level", "WARNING", "--", *server]
        peer = Front(peer_port, live.spawn(command, peer_port).pid, {})
        live.add_user("alice")
        url = live.share("--", *server)
        tokens = await static_app(live, http(), url).connect(Person(http(), "alice", PASSWORD))
        ours = Front(live.port, live.processes[live.port].pid, {"authorization": f"Bearer {tokens['access_token']}"})
        for front in (peer, ours):
            await front.open_sessions(http())
        met = [await compare_cpu(peer, ours, connections) for connections in (1, load.CONNECTIONS)]
        return await measure_memory(ours) and all(met)


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))
