"""An MCP server mounted in a FastAPI app, with one guard over both: uvicorn with_fastapi:app --port 8000"""

import os

from fastapi import FastAPI
from mcp.server import MCPServer
from mcp.server.transport_security import TransportSecuritySettings

from authsrv.guard import Guard, caller

mcp = MCPServer("notes")


@mcp.tool()
def whoami() -> str:
    """Say who is signed in."""
    return caller().display_name


any_host = TransportSecuritySettings(enable_dns_rebinding_protection=False)
app = FastAPI(lifespan=lambda _: mcp.session_manager.run())
app.mount("/mcp", mcp.streamable_http_app(streamable_http_path="/", transport_security=any_host))
app.add_middleware(
    Guard,
    issuer=os.environ.get("ISSUER", "http://localhost:9000"),
    resource=os.environ.get("RESOURCE", "http://localhost:8000/mcp"),
    scopes=["notes:read"],
    public=["/health"],
)


@app.get("/health")
def health() -> str:
    return "ok"


@app.get("/me")
def me() -> dict[str, object]:
    return {"username": caller().username, "groups": caller().groups}
