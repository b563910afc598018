"""A shop that anyone can search, and that asks for a sign-in at checkout: uvicorn catalogue:app --port 8000"""

import os

from mcp.server import MCPServer
from mcp.server.transport_security import TransportSecuritySettings

from authsrv.guard import Guard, caller

mcp = MCPServer("shop")
PRICES = {"tea": 4, "teapot": 30, "cup": 8}


@mcp.tool()
def search(words: str) -> str:
    """Find things to buy."""
    who = caller(required=False)
    found = ", ".join(f"{name} for {price} euros" for name, price in PRICES.items() if words.lower() in name)
    return f"For {who.display_name if who else 'a visitor'}: {found or 'nothing'}."


@mcp.tool()
def checkout(item: str) -> str:
    """Buy one thing."""
    return f"Sold to {caller().display_name}: {item} for {PRICES[item]} euros."


app = Guard(
    # The guard checks Origin and tokens. The SDK's own check would refuse every host but localhost.
    mcp.streamable_http_app(transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False)),
    issuer=os.environ.get("ISSUER", "http://localhost:9000"),
    resource=os.environ.get("RESOURCE", "http://localhost:8000/mcp"),
    secret=os.environ.get("AUTHSRV_RESOURCE_SECRET"),
    public_tools=["search"],
)
