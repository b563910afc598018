import asyncio
import json
import threading

import httpx
import pytest

from authsrv.cli import front, live_file
from authsrv.proxy import monitor
from authsrv.proxy.plan import PlanSource
from authsrv.server.core.db.models import ConnectionLink
from tests.support.apps import App
from tests.support.console import post
from tests.support.guarded import bearer, call
from tests.support.processes import web_host
from tests.support.services import submit_link
from tests.support.stdio import eventually
from tests.support.tools import READS, tool


class StandIn:
    """An MCP server on loopback, with sessions and a list in two pages. Every call's result is its name."""

    def __init__(self, host, name):
        self.host = host
        self.name = name
        self.url = f"{host.url}/mcp"
        self.tools = [tool("read_note", READS), tool("delete_note")]
        self.status = 200
        self.demands = {}
        self.received = []
        self.release = threading.Event()
        host.answers["/mcp"] = self._answer
        host.answers["/.well-known/oauth-protected-resource/mcp"] = lambda request: request.reply(404)

    @property
    def calls(self):
        return [request for method, request in self.received if method == "tools/call"]

    def _answer(self, request):
        message = json.loads(request.rfile.read(int(request.headers["content-length"] or 0)) or "{}")
        self.received.append((message.get("method", request.command), request))
        if any(request.headers[name] != value for name, value in self.demands.items()):
            return request.reply(401)
        if self.status != 200 or "id" not in message:
            return request.reply(202 if self.status == 200 else self.status)
        params = message.get("params", {})
        if params.get("name") == "hold":
            self.release.wait(30)
        first_page = {"tools": self.tools[:1], "nextCursor": "rest"}
        result = {
            "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}},
            "tools/list": {"tools": self.tools[1:]} if "cursor" in params else first_page,
            "tools/call": {"content": [{"type": "text", "text": self.name}]},
        }[message["method"]]
        body = json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}).encode()
        request.reply(200, body, mcp_session_id="session")


@pytest.fixture
def stand_in(stack):
    def start(name="notes"):
        server = StandIn(stack.enter_context(web_host()), name)
        stack.callback(server.release.set)
        return server

    return start


class Front(front.Front):
    """A test need not wait for the next look at the database, and can hold the looks back by taking `looking`."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.looking = asyncio.Lock()

    async def follow_stored(self):
        async with self.looking:
            await super().follow_stored()


def load_file(world, folder, servers):
    """Register what a file lists, as `serve --proxy` does at its start."""
    (folder / "servers.json").write_text(json.dumps({"mcpServers": servers}))
    settings = world.instance.settings
    file = live_file.ServedFile(PlanSource(folder / "servers.json", base_url=settings.issuer), settings)
    live_file.register(world.instance, live_file.check(file.plan, settings))
    return file


class Serving:
    """`authsrv serve` in this process."""

    def __init__(self, world, api, file=None, user=None):
        self.world = world
        self.api = api
        self.front = Front(world.instance, world.app, file)
        self.http = httpx.AsyncClient(transport=httpx.ASGITransport(self.front), base_url=world.issuer)
        self.user = user or world.add_user("uma")

    async def add(self, name, upstream, /, **settings):
        settings = {"allow_private": True, "everyone": True} | settings
        outcome = await post(self.api, "resources", url=name, upstream=upstream, **settings)
        await self.front.follow_stored()
        return outcome

    async def change(self, name, /, **settings):
        outcome = await post(self.api, "resources/set", url=name, **settings)
        await self.front.follow_stored()
        return outcome

    async def token(self, name):
        client = await self.world.register()
        app = App(self.world.http, self.world.issuer, f"{self.world.issuer}/{name}/mcp", client.id)
        return (await app.connect(self.user, scope=None))["access_token"]

    async def call(self, name, token, tool_name="read_note"):
        return await self.http.post(f"/{name}/mcp", json=call(tool_name), headers=bearer(token))

    async def says(self, name, token, tool_name="read_note"):
        response = await self.call(name, token, tool_name)
        assert response.status_code == 200, response.text
        return response.json()["result"]["content"][0]["text"]

    async def give_key(self, name, token, key):
        assert "Connect it at" in await self.says(name, token)
        [link] = self.world.rows(ConnectionLink)
        await submit_link(self.user, f"/connect/{link.id}", api_key=key)

    async def status(self, name):
        servers = (await self.api.get("/status")).json()["servers"]
        return next((server for server in servers if server["short_name"] == name), {})

    async def once(self, name, **wanted):
        async def status_if_so():
            status = await self.status(name)
            return wanted.items() <= status.items() and status

        return await eventually(status_if_so)

    async def classes(self, name):
        return {
            one["name"]: one["class"] for one in (await self.api.get("/tools", params={"url": name})).json()["items"]
        }

    async def once_learned(self, name):
        return await eventually(lambda: self.classes(name))


@pytest.fixture
def start_serving(stack, monkeypatch):
    monkeypatch.setattr(front, "LOOK_EVERY", 0.05)
    monkeypatch.setattr(monitor, "PROBE_EVERY", 0.1)

    async def start(world, file=None):
        serving = Serving(world, world.api(), file)
        await serving.front.start()
        stack.push_async_callback(serving.front.aclose)
        return serving

    return start


@pytest.fixture
async def serving(start_serving, world):
    return await start_serving(world)
