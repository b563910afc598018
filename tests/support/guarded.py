"""A guard in this process, whose issuer is the World's server."""

import re
from types import SimpleNamespace
from urllib.parse import unquote

import httpx
from starlette.requests import Request
from starlette.responses import JSONResponse

from authsrv.guard import Guard, context
from tests.support.world import RESOURCE

PING = {"jsonrpc": "2.0", "id": 1, "method": "ping"}


def rpc(method, **params):
    return PING | {"method": method, "params": params}


def call(tool, **arguments):
    return rpc("tools/call", name=tool, arguments=arguments)


def bearer(token):
    return {"authorization": f"Bearer {token}"}


def challenge(response):
    """The parameters of the WWW-Authenticate header."""
    return dict(re.findall(r'(\w+)="([^"]*)"', response.headers["www-authenticate"]))


class Guarded(httpx.ASGITransport):
    """A guard, with a client that calls it. This object is also the guard's transport to its issuer."""

    def __init__(self, world, app=None, **options):
        super().__init__(world.app)
        self.reached = []  # The requests that got through to the default app.
        self.asked = []  # The paths that the guard requested from its issuer.
        self.issuer_is_down = False
        options = {"issuer": world.issuer, "resource": RESOURCE, "scopes": ["notes:read"]} | options
        self.guard = Guard(app or self._record, **options)
        self.guard.tokens.issuer.transport = self
        world.stack.push_async_callback(self.guard.aclose)
        self.http = httpx.AsyncClient(transport=httpx.ASGITransport(self.guard), base_url="https://notes.test")

    async def handle_async_request(self, request):
        self.asked.append(request.url.path)
        if self.issuer_is_down:
            raise httpx.ConnectError("refused")
        return await super().handle_async_request(request)

    async def _record(self, scope, receive, send):
        request = Request(scope, receive)
        seen = SimpleNamespace(caller=context.current.get(), headers=request.headers, body=await request.body())
        self.reached.append(seen)
        await JSONResponse({"jsonrpc": "2.0", "id": 1, "result": {}})(scope, receive, send)

    async def call(self, token, message=PING, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return await self.http.post("/mcp", json=message, headers=bearer(token) | headers)

    async def raw(self, path, kind="http"):
        """Request a path exactly as given, which an HTTP client would normalize. Return the ASGI messages sent."""
        sent = []

        async def receive():
            return {"type": "http.request"}

        async def send(message):
            sent.append(message)

        scope = {"type": kind, "method": "GET", "path": unquote(path), "raw_path": path.encode(), "headers": []}
        await self.guard(scope | {"query_string": b""}, receive, send)
        return sent
