"""FastMCP behind the guard: uvicorn with_fastmcp:app --port 8000"""

import os

from fastmcp import FastMCP

from authsrv.guard import Guard, caller

mcp = FastMCP("notes")


@mcp.tool
def whoami() -> str:
    """Say who is signed in."""
    return caller().display_name


app = Guard(
    mcp.http_app(),
    issuer=os.environ.get("ISSUER", "http://localhost:9000"),
    resource=os.environ.get("RESOURCE", "http://localhost:8000/mcp"),
    scopes=["notes:read"],
)
