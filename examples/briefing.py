"""An MCP server that calls another, the notes server, for its user.

authsrv resource add http://localhost:8001/mcp --exchange http://localhost:8000/mcp=notes:read
SECRET=... uvicorn briefing:app --port 8001
"""

import os

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.server import MCPServer
from mcp.server.transport_security import TransportSecuritySettings

from authsrv.guard import Guard, exchange_token

NOTES = os.environ.get("NOTES", "http://localhost:8000/mcp")
mcp = MCPServer("briefing")


@mcp.tool()
async def briefing() -> str:
    """Sum up your notes."""
    headers = {"Authorization": f"Bearer {await exchange_token(NOTES)}"}
    async with (
        httpx2.AsyncClient(headers=headers) as http,
        Client(streamable_http_client(NOTES, http_client=http)) as notes,
    ):
        who = await notes.call_tool("whoami", {})
        listed = await notes.call_tool("list_notes", {})
    return f"The notes server sees {who.content[0].text}, with {len(listed.content)} notes."


app = Guard(
    mcp.streamable_http_app(transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False)),
    issuer=os.environ.get("ISSUER", "http://localhost:9000"),
    resource=os.environ.get("RESOURCE", "http://localhost:8001/mcp"),
    secret=os.environ["SECRET"],
)
