"""Talking to a stdio upstream through the proxy, in either era of MCP, and watching its processes."""

import asyncio
import json
import shutil
import sys
from contextlib import asynccontextmanager
from pathlib import Path

from authsrv.protocol.mcp import jsonrpc
from tests.support.people import PASSWORD, Person
from tests.support.processes import NODE_DIR, ROOT, node
from tests.support.sdk import ACCEPT, messages, static_app

LEGACY = "2025-11-25"
MODERN = "2026-07-28"
META = "io.modelcontextprotocol/"


def scripted(kind="legacy", *arguments):
    return [sys.executable, "-S", str(ROOT / "tests/servers/scripted_stdio.py"), kind, *arguments]


def published(name, *arguments):
    """The command of one of the MCP project's servers for Node."""
    return [node(), str(NODE_DIR / f"node_modules/@modelcontextprotocol/server-{name}/dist/index.js"), *arguments]


def install_obedient(folder):
    """Put the server that runs any code into this folder. Return its path."""
    folder.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(ROOT / "tests/servers/obedient_stdio.py", folder))


async def token_of(live, http, url, name="alice"):
    """The header of a user's token, for a new client."""
    tokens = await static_app(live, http(), url).connect(Person(http(), name, PASSWORD))
    return {"authorization": f"Bearer {tokens['access_token']}"}


def is_running(pid):
    """A zombie does not count: in a container, nothing may reap it."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def children_of(pid):
    listed = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
    return [int(child) for child in listed.split() if is_running(child)]


async def eventually(condition):
    """`condition` may be async. The limit only ends a test that has hung."""
    async with asyncio.timeout(30):
        while True:
            found = condition()
            if asyncio.iscoroutine(found):
                found = await found
            if found:
                return found
            await asyncio.sleep(0.02)


def value_of(message):
    return json.loads(message["result"]["content"][0]["text"])


class Session:
    def __init__(self, http, url, headers, version=LEGACY, capabilities=None):
        self.http = http
        self.url = url
        self.version = version
        self.capabilities = capabilities or {}
        self.headers = ACCEPT | headers | {"mcp-protocol-version": version}

    async def open(self):
        """Return the response to `initialize` or `server/discover`."""
        if self.version == MODERN:
            return await self.send("server/discover")
        info = {"name": "test", "version": "1"}
        response = await self.send(
            "initialize", protocolVersion=self.version, capabilities=self.capabilities, clientInfo=info
        )
        if "mcp-session-id" in response.headers:
            self.headers["mcp-session-id"] = response.headers["mcp-session-id"]
        return response

    def _options(self, method, id, params):
        headers = dict(self.headers)
        if self.version == MODERN:
            envelope = {META + "protocolVersion": MODERN, META + "clientCapabilities": self.capabilities}
            params = params | {"_meta": envelope | params.get("_meta", {})}
            headers["mcp-method"] = method
            if isinstance(name := params.get("name", params.get("uri", params.get("taskId"))), str):
                headers["mcp-name"] = jsonrpc.encode_header(name).decode()
        message = {"jsonrpc": "2.0", "method": method, "params": params} | ({} if id is None else {"id": id})
        return {"content": json.dumps(message), "headers": headers | {"content-type": "application/json"}}

    async def send(self, method, id=1, **params):
        return await self.http.post(self.url, **self._options(method, id, params))

    async def post(self, body):
        return await self.http.post(self.url, json=body, headers=self.headers)

    async def try_call(self, tool, **arguments):
        """Return the JSON-RPC response."""
        return messages(await self.send("tools/call", name=tool, arguments=arguments))[-1]

    async def call(self, tool, **arguments):
        return value_of(await self.try_call(tool, **arguments))

    async def pid(self):
        return (await self.call("describe"))["pid"]

    async def received(self, method):
        """The messages of this method that the child has had."""
        return [message for message in (await self.call("describe"))["received"] if message.get("method") == method]

    @asynccontextmanager
    async def stream(self, method=None, id=1, **params):
        """Yield a function that returns the stream's next message, or None at its end. With no method, it is a GET."""
        options = self._options(method, id, params) if method else {"headers": self.headers}
        async with self.http.stream("POST" if method else "GET", self.url, **options) as response:
            assert response.headers["content-type"] == "text/event-stream", await response.aread()
            lines = response.aiter_lines()

            async def next_message():
                async for line in lines:
                    if line.startswith("data:"):
                        return json.loads(line.removeprefix("data:"))

            try:
                yield next_message
            finally:
                await lines.aclose()

    def hold(self, id=1, **arguments):
        """A call that reports progress once, and then waits for the tool `release`."""
        return self.stream("tools/call", id, name="hold", arguments=arguments, _meta={"progressToken": "mine"})


class Obedient(Session):
    """A session with the server that runs any code."""

    async def run(self, code):
        """Return the `value` of the last statement, or an `error`."""
        answer = await self.try_call("run", code=code)
        assert "result" in answer, answer
        return value_of(answer)

    async def value(self, code):
        outcome = await self.run(code)
        assert "value" in outcome, outcome
        return outcome["value"]
