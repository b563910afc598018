"""`authsrv serve` in this process, on a real socket, with members on sockets of their own."""

import asyncio
import json
import secrets
import socket
from contextlib import nullcontext

import pytest
import uvicorn
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from authsrv.cli import front
from authsrv.proxy import monitor
from authsrv.proxy.backends.stdio import process
from authsrv.proxy.portal import lists, member_stream
from authsrv.serving.process import uvicorn_options
from tests.served.conftest import Serving, load_file
from tests.support.apps import App
from tests.support.console import post
from tests.support.guarded import Guarded, bearer
from tests.support.sdk import messages
from tests.support.stdio import LEGACY, META, MODERN, Session, eventually
from tests.support.tools import READS, tool

ERAS = [LEGACY, MODERN]
CAPABILITIES = {"tools": {"listChanged": True}, "prompts": {}, "resources": {"subscribe": True}}


def new_listener(stack):
    return stack.enter_context(socket.create_server(("127.0.0.1", 0)))


def url_of(listener, path="/mcp"):
    return f"http://127.0.0.1:{listener.getsockname()[1]}{path}"


def serve_on(stack, listener, app, lifespan="off"):
    """Return a function that stops it."""
    options = uvicorn_options("127.0.0.1", 0, 130) | {"lifespan": lifespan, "timeout_graceful_shutdown": 0.05}
    server = uvicorn.Server(uvicorn.Config(app, interface="asgi3", **options))
    server.capture_signals = nullcontext
    serving = asyncio.create_task(server.serve([listener]))

    async def stop():
        server.should_exit = True
        await serving

    stack.push_async_callback(stop)
    return stop


class Member:
    """An MCP server of one era. A call's result is its name and the tool's. The legacy one keeps sessions."""

    def __init__(self, name, era=LEGACY):
        self.name = name
        self.era = era
        self.tools = [tool("read_note", READS), tool("delete_note")]
        self.results = {}  # By method, or by the name of a tool.
        self.status = 200
        self.needs_key = False
        self.received = []
        self.sessions = set()
        self.streams = []  # A queue for each open one.
        self.is_awake = asyncio.Event()
        self.is_awake.set()
        self.may_initialize = asyncio.Event()
        self.may_initialize.set()
        self.status_of_calls = 200
        self.dropped_calls = 0

    def got(self, method):
        return [message for message, _ in self.received if message.get("method") == method]

    def headers_of(self, method):
        return [headers for message, headers in self.received if message.get("method") == method]

    def notify(self, method, **params):
        for queue in self.streams:
            queue.put_nowait({"jsonrpc": "2.0", "method": method, "params": params})

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        response = await self._answer(request) if scope["path"] == "/mcp" else Response(None, 404)
        await response(scope, receive, send)

    async def _answer(self, request):
        message = json.loads(await request.body() or "{}")
        self.received.append((message or {"method": request.method}, request.headers))
        await self.is_awake.wait()
        method = message.get("method")
        if self.needs_key and "x-api-key" not in request.headers:
            return Response(None, 401)
        if method == "initialize":
            await self.may_initialize.wait()
        if method == "tools/call" and self.status_of_calls != 200:
            return _error(message, -32603, "It went wrong", self.status_of_calls)
        if self.status != 200:
            return Response(None, self.status)
        if self.era == MODERN and META + "protocolVersion" not in message.get("params", {}).get("_meta", {}):
            return _error(message, -32022, "Only 2026-07-28 is spoken here", 400)
        if self.era == LEGACY and method != "initialize" and request.headers.get("mcp-session-id") not in self.sessions:
            return _error(message, -32000, "No such session", 404 if "mcp-session-id" in request.headers else 400)
        if request.method == "DELETE":
            self.sessions.discard(request.headers["mcp-session-id"])
            return Response()
        if request.method == "GET" or method == "subscriptions/listen":
            return StreamingResponse(self._events(message), media_type="text/event-stream")
        if "id" not in message or method is None:
            return Response(None, 202)
        if message.get("params", {}).get("name") == "hold":
            await request.receive()
            self.dropped_calls += 1
        return self._respond(message)

    def _respond(self, message):
        method = message["method"]
        params = message.get("params", {})
        introduction = {"capabilities": CAPABILITIES, "instructions": f"Ask {self.name} nicely."}
        later_page = {"tools": self.tools[1:]}
        usual = {
            "initialize": introduction | {"protocolVersion": LEGACY, "serverInfo": {"name": self.name, "version": "1"}},
            "server/discover": introduction | {"supportedVersions": [MODERN]},
            "ping": {},
            "tools/list": later_page if "cursor" in params else {"tools": self.tools[:1], "nextCursor": "rest"},
            "tools/call": {"content": [{"type": "text", "text": f"{self.name} ran {params.get('name')}"}]},
        }
        result = self.results.get(params.get("name"), (usual | self.results).get(method))
        if result is None:
            return _error(message, -32601, "Method not found", 404 if self.era == MODERN else 200)
        headers = {}
        if method == "initialize":
            headers["mcp-session-id"] = secrets.token_hex(8)
            self.sessions.add(headers["mcp-session-id"])
        if self.era == MODERN:
            result = {"resultType": "complete"} | result
        return JSONResponse({"jsonrpc": "2.0", "id": message["id"], "result": result}, headers=headers)

    async def _events(self, listen):
        queue = asyncio.Queue()
        self.streams.append(queue)
        if listen:
            self.notify("notifications/subscriptions/acknowledged", notifications=listen["params"]["notifications"])
        try:
            while message := await queue.get():
                meta = {"_meta": {META + "subscriptionId": listen["id"]}} if listen else {}
                yield f"data: {json.dumps(message | {'params': message['params'] | meta})}\n\n"
        finally:
            self.streams.remove(queue)


def _error(message, code, said, status):
    return JSONResponse({"jsonrpc": "2.0", "id": message.get("id"), "error": {"code": code, "message": said}}, status)


class PortalSession(Session):
    async def ask(self, method, **params):
        """Return the JSON-RPC response."""
        response = await self.send(method, **params)
        assert response.status_code in (200, 400, 404), response.text
        return messages(response)[-1]

    async def result(self, method, **params):
        reply = await self.ask(method, **params)
        assert "result" in reply, reply
        return reply["result"]

    async def tools(self):
        return [one["name"] for one in (await self.result("tools/list"))["tools"]]

    async def says(self, name, **arguments):
        return (await self.result("tools/call", name=name, arguments=arguments))["content"][0]["text"]

    def listen(self, **wanted):
        if self.version == LEGACY:
            return self.stream()
        return self.stream("subscriptions/listen", notifications={"toolsListChanged": True} | wanted)


class Site(Serving):
    def __init__(self, world, http, file=None, user=None):
        super().__init__(world, world.api(), file, user)
        self.socket_http = http
        self.listener = new_listener(world.stack)
        self.portal_url = f"{world.issuer}/all/mcp"

    async def start(self):
        await self.front.start()
        self.world.stack.push_async_callback(self.front.aclose)
        serve_on(self.world.stack, self.listener, self.front)
        return self

    async def add_member(self, name, /, era=LEGACY, **settings):
        member = Member(name, era)
        member.stop = await self.add_app(name, member, **settings)
        return member

    async def add_app(self, name, app, /, lifespan="off", **settings):
        """Return a function that stops it."""
        listener = new_listener(self.world.stack)
        stop = serve_on(self.world.stack, listener, app, lifespan)
        await self.add(name, url_of(listener), **settings)
        return stop

    async def add_guarded(self, name, scopes=None, guard=None, **settings):
        """A member with a guard of its own."""
        listener = new_listener(self.world.stack)
        member = Member(name)
        member.url = url_of(listener)
        options = {"short_name": name, "portal": True, "allow_private": True} | settings
        secret = self.world.add_resource(member.url, scopes, list(scopes or ())[:1], **options)
        guarded = Guarded(
            self.world, member, **{"resource": member.url, "secret": secret, "scopes": []} | (guard or {})
        )
        member.stop = serve_on(self.world.stack, listener, guarded.guard)
        await self.front.follow_stored()
        return member

    async def do(self, path, **fields):
        """An admin's action, and then the 2 seconds that it may take to hold."""
        outcome = await post(self.api, path, **fields)
        await self.wait_two_seconds()
        return outcome

    async def wait_two_seconds(self):
        await self.front.follow_stored()
        self.time.advance(2)

    async def new_app(self, **registration):
        client = await self.world.register(**registration)
        return App(self.world.http, self.world.issuer, self.portal_url, client.id)

    async def connect(self, person=None, app=None, **ticks):
        """Return the access token. `ticks` take the place of the consent form's own fields."""
        self.app = app or await self.new_app()
        code = await (person or self.user).approve(self.app.authorization_url(), **ticks)
        self.tokens = (await self.app.redeem(code)).json()
        return self.tokens["access_token"]

    async def open(self, token=None, era=LEGACY, name="all", capabilities=None):
        url = url_of(self.listener, f"/{name}/mcp")
        session = PortalSession(self.socket_http, url, bearer(token or await self.connect()), era, capabilities)
        response = await session.open()
        assert response.status_code == 200, response.text
        session.introduction = messages(response)[-1]["result"]
        return session


@pytest.fixture
def start_site(world, http, time, tmp_path, monkeypatch):
    monkeypatch.setattr(front, "LOOK_EVERY", 0.05)
    monkeypatch.setattr(monitor, "PROBE_EVERY", 0.1)
    monkeypatch.setattr(process, "GRACE", 0.3)
    monkeypatch.setattr(lists, "WAIT", 30)  # So that a busy machine makes no member slow.
    monkeypatch.setattr(member_stream, "SHORTEST_RETRY", 0.05)

    async def start(commands=None, user=None):
        """`commands` has a command line, or a whole entry, for each name."""
        entries = {
            name: {"everyone": True} | ({"command": entry[0], "args": entry[1:]} if isinstance(entry, list) else entry)
            for name, entry in (commands or {}).items()
        }
        site = Site(world, http(), load_file(world, tmp_path, entries) if entries else None, user)
        site.time = time
        return await site.start()

    return start


@pytest.fixture
async def site(start_site):
    return await start_site()


@pytest.fixture
async def wiki(site):
    return await site.add_member("wiki", LEGACY, name="Wiki", description="The team's pages")


@pytest.fixture
async def crm(site):
    return await site.add_member("crm", MODERN)


@pytest.fixture
def short_wait(start_site, monkeypatch):
    """For tests in which a member never answers."""
    monkeypatch.setattr(lists, "WAIT", 0.5)


async def next_of(next_message, method):
    """Skip other messages. The limit only ends a test that has hung."""
    async with asyncio.timeout(30):
        while (message := await next_message()).get("method") != method:
            pass
    return message


async def until_listed(session, wanted):
    async def is_listed():
        return await session.tools() == wanted

    await eventually(is_listed)
