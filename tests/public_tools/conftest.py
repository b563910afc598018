import asyncio
import secrets

import httpx
import pytest
from starlette.datastructures import Headers
from starlette.responses import Response

from tests.support.guarded import PING, call, rpc
from tests.support.sdk import messages
from tests.support.tools import READS, ToolServer, tool


class Shop(ToolServer):
    """Anyone may search. Each `initialize` opens a session, whose id later responses repeat, as the SDKs' do."""

    def __init__(self, world, **options):
        super().__init__(world, **{"public_tools": ["search"], "tools": {"add_note": ["notes:write"]}} | options)
        self.offer(tool("search", READS, inputSchema={"type": "object", "properties": {"q": {"type": "string"}}}))
        self.scopes_seen = []
        self.refuses_delete = False
        self.is_awake = asyncio.Event()
        self.is_awake.set()

    async def _serve(self, scope, receive, send):
        self.scopes_seen.append(scope)
        await self.is_awake.wait()
        if scope["method"] == "DELETE" and self.refuses_delete:
            await Response(None, 405)(scope, receive, send)
            return

        async def send_with_session(message):
            session = Headers(scope=scope).get("mcp-session-id")
            if "status" in message and (session or b'"initialize"' in self.bodies[-1]):
                message["headers"] = [
                    *message["headers"],
                    (b"mcp-session-id", (session or secrets.token_hex()).encode()),
                ]
            await send(message)

        await super()._serve(scope, receive, send_with_session)

    def _reply_to(self, message):
        return super()._reply_to(message) if "method" in message else {}

    def at(self, address):
        transport = httpx.ASGITransport(self.guard, client=(address, 1))
        return httpx.AsyncClient(transport=transport, base_url="https://notes.test")

    async def anonymous(self, message=PING, address="203.0.113.1", path="/mcp", **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return await self.at(address).post(path, json=message, headers=headers)

    async def outcome(self, name="search", address="203.0.113.1", **arguments):
        """Of an anonymous call: "ran", the HTTP status, or the text of the tool's error."""
        ran_before = len(self.ran)
        response = await self.anonymous(call(name, **arguments), address)
        if len(self.ran) > ran_before:
            return "ran"
        return messages(response)[-1]["result"]["content"][0]["text"] if response.is_success else response.status_code

    async def schemes(self, token=None, **headers):
        listing = rpc("tools/list")
        response = await (self.call(token, listing, **headers) if token else self.anonymous(listing, **headers))
        return {one["name"]: one.get("securitySchemes") for one in messages(response)[-1]["result"]["tools"]}

    async def open_session(self, **options):
        return (await self.anonymous(rpc("initialize"), **options)).headers["mcp-session-id"]


@pytest.fixture
async def shop(world, token):
    """authsrv has learned its tools."""
    made = Shop(world)
    await made.listed(token)
    await made.settle()
    made.bodies.clear()
    return made


@pytest.fixture
async def token(client, alice):
    return (await client.connect(alice))["access_token"]
