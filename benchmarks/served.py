"""`authsrv serve --proxy` with many signed-in users, for the benchmarks of load. It is also their upstream."""

import asyncio
import itertools
import json
import re
import sys
import time
from contextlib import asynccontextmanager

import httpx
from sqlalchemy import func, select

from authsrv.server.core.db.models import Grant, LoggedCall, Resource, User
from authsrv.server.core.instance import open_instance
from authsrv.server.core.settings import Settings
from authsrv.server.manage.apps import clients
from authsrv.server.oauth.token.tokens import refresh_token
from authsrv.serving.process import raise_file_limit
from benchmarks import load
from benchmarks.proxy import MIB, REPLY
from benchmarks.stage import stage
from tests.support.apps import CALLBACK
from tests.support.processes import free_port

TOOLS = [{"name": f"area{n}_list", "description": f"Lists area {n}.", "inputSchema": {}} for n in range(2000)]
ARGUMENTS = {f"argument{n}": {"type": "string", "description": "What it is for. " * 5} for n in range(4)}
FULL_TOOLS = [
    tool | {"description": "What it does. " * 25, "inputSchema": {"type": "object", "properties": ARGUMENTS}}
    for tool in TOOLS[:50]
]


async def app(scope, receive, send):
    """The tool `large` answers with 30 MiB, `slow` after 3 seconds, and `chatty` with events that never end."""
    if scope["type"] != "http":
        return
    start = (message := await receive()).get("body", b"")[:200]
    while message.get("more_body"):
        message = await receive()
    if scope["method"] == "GET" or b'"chatty"' in start:
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        leaving = asyncio.ensure_future(receive())
        event = b'data: {"jsonrpc":"2.0","method":"notifications/message","params":{"data":"%s"}}\n\n' % (b"x" * 30_000)
        while b'"chatty"' in start and not leaving.done():
            await send({"type": "http.response.body", "body": event, "more_body": True})
            await asyncio.sleep(0)
        await leaving
        return
    body = REPLY
    if b'"initialize"' in start:
        body = reply_to(start, {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}})
    elif b'"tools/list"' in start:
        body = reply_to(start, {"tools": {"/many": TOOLS, "/fifty": FULL_TOOLS}.get(scope["path"], TOOLS[:20])})
    elif b'"large"' in start:
        body = REPLY.replace(b"Added.", b"x" * 30 * MIB)
    elif b'"slow"' in start:
        await asyncio.sleep(3)
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def reply_to(request_start, result):
    request_id = int(re.search(rb'"id": ?(\d+)', request_start)[1])
    return json.dumps({"jsonrpc": "2.0", "id": request_id, "result": result}).encode()


def request(path, token, tool="add", **arguments):
    """A tools/call, as bytes."""
    params = {"name": tool, "arguments": arguments}
    return post(path, token, {"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": params})


def post(path, token, message):
    body = json.dumps(message).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n"
    head += "Accept: application/json, text/event-stream\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


class Served:
    def __init__(self, live, http):
        self.live = live
        self.http = http
        self.calls_made = 0
        self.instance = live.enter_context(open_instance(Settings(**live.database)))

    def start(self, upstreams, path):
        """Each upstream is the lines of its table. One without a command is `app`."""
        upstream_url = self.start_upstream(path)
        tables = []
        for name, lines in upstreams.items():
            url = "" if "command" in lines else f'url = "{upstream_url}"'
            tables.append(f'[[upstream]]\nname = "{name}"\n{url}\n{lines}\n')
        (self.live.folder / "proxy.toml").write_text("\n".join(tables))
        self.start_authsrv("--proxy", "proxy.toml")

    def start_upstream(self, path="/mcp"):
        """It lists 20 tools, at /many 2,000, and at /fifty 50 of a real tool's size."""
        port = free_port()
        flags = ["--port", str(port), "--no-access-log", "--timeout-graceful-shutdown", "1"]
        self.live.spawn([sys.executable, "-m", "uvicorn", "benchmarks.served:app", *flags], port)
        return f"http://127.0.0.1:{port}{path}"

    def start_authsrv(self, *flags):
        live = self.live
        live.add_user("admin", role="admin")
        live.serve(*flags, rate_limits="off")
        self.port = live.port
        self.pid = live.processes[live.port].pid
        self.client_id = self.add_client()

    def add_client(self):
        return self.live.manage(clients.add, clients.StaticClient("App", public=True, redirect_uris=[CALLBACK]))[0].id

    def url(self, name):
        return f"{self.live.issuer}/{name}/mcp"

    def refresh_tokens(self, name, users, client_id=None):
        """Give each user a grant, as if they had signed in. A user who does not exist is added."""
        with self.instance.database.transaction() as db:
            resource = db.scalar(select(Resource).where(Resource.url == self.url(name)))
            grants = []
            for user_name in users:
                user = db.scalar(select(User).where(User.name == user_name)) or User(name=user_name, name_key=user_name)
                grant = Grant(
                    user=user, client_id=client_id or self.client_id, resource=resource, redirect_uri=CALLBACK
                )
                grant.scopes = list(resource.scopes)
                grant.asked_scopes = []
                grant.expires_at = time.time() + 86400
                db.add(grant)
                grants.append(grant)
            db.flush()
            return [refresh_token(self.instance, grant.id, grant.salt, 0) for grant in grants]

    async def refresh(self, token, client_id=None):
        form = {"grant_type": "refresh_token", "refresh_token": token, "client_id": client_id or self.client_id}
        return (await self.http.post(f"{self.live.issuer}/token", data=form)).raise_for_status().json()

    async def access_tokens(self, name, users, client_id=None):
        tokens = self.refresh_tokens(name, users, client_id)
        return [(await self.refresh(token, client_id))["access_token"] for token in tokens]

    def calls(self, name, tokens):
        """A scenario for `load.run`, which takes the tokens in turn."""
        for prepared in itertools.cycle([request(f"/{name}/mcp", token) for token in tokens]):
            reply = yield prepared
            assert reply["result"]["content"][0]["text"] == "Added.", reply
            self.calls_made += 1

    async def flat_out(self, name, tokens, connections, seconds):
        """The connections share the tokens out."""
        shares = (tokens[n % len(tokens) :: connections] for n in range(connections))
        return await load.run([self.port], [self.pid], [self.calls(name, share) for share in shares], seconds)

    async def call(self, name, token, tool="add", **arguments):
        message = {"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": {"name": tool, "arguments": arguments}}
        return await self.send(name, token, message)

    def send(self, name, token, message, **headers):
        return self.http.post(self.url(name), json=message, headers={"authorization": f"Bearer {token}"} | headers)

    def logged(self, *which):
        with self.instance.database.snapshot() as db:
            return db.scalar(select(func.count()).select_from(LoggedCall).where(*which))


@asynccontextmanager
async def served(upstreams, path="/mcp", **database):
    raise_file_limit()
    async with stage(**database) as (live, http):
        site = Served(live, http(limits=httpx.Limits(max_connections=None)))
        site.start(upstreams, path)
        yield site


def users(count):
    return [f"user{number}" for number in range(count)]


async def seconds_until(condition, at_most):
    """None if it does not come true. `condition` is async."""
    began = time.monotonic()
    while not await condition():
        if time.monotonic() - began > at_most:
            return None
        await asyncio.sleep(0.05)
    return time.monotonic() - began
