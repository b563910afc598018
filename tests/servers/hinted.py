"""Tools with hints, on the official SDK. It is guarded if it is given $SECRET."""

import os

from mcp.server import MCPServer
from mcp.types import ToolAnnotations

from authsrv.guard import Guard

server = MCPServer("notes")


@server.tool(
    annotations=ToolAnnotations(read_only_hint=True), description=os.environ.get("DESCRIPTION", "Read a note.")
)
def read_note() -> str:
    return "Milk"


@server.tool(annotations=ToolAnnotations(destructive_hint=False))
async def add_note() -> list[str]:
    """Add a note."""
    return ["Added"]


@server.tool()
def delete_note() -> str:
    """Delete a note."""
    return "Deleted"


app = server.streamable_http_app(json_response=os.environ.get("REPLIES") == "json")
if "SECRET" in os.environ:
    app = Guard(app, issuer=os.environ["ISSUER"], resource=os.environ["RESOURCE"], secret=os.environ["SECRET"])
