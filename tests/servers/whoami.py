"""Two tools behind the guard, on whichever SDK $SDK names."""

import json
import os

from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.transport_security import TransportSecuritySettings

from authsrv.guard import Guard, caller, require_connection

ANY_HOST = TransportSecuritySettings(enable_dns_rebinding_protection=False)


def whoami() -> str:
    who = caller()
    return json.dumps(
        {
            "machine": who.is_machine,
            "username": who.username,
            "jti": who.claims["jti"],
            "sdk_subject": get_access_token().subject,
        }
    )


async def key_length() -> str:
    return str(len(await require_connection("weather")))


if os.environ["SDK"] == "fastmcp":
    from fastmcp import FastMCP

    server = FastMCP("test")
    server.tool(whoami)
    server.tool(key_length)
    inner = server.http_app()
elif os.environ["SDK"] == "mcp1":
    from mcp.server.fastmcp import FastMCP

    server = FastMCP("test", transport_security=ANY_HOST)
    server.tool()(whoami)
    server.tool()(key_length)
    inner = server.streamable_http_app()
else:
    from mcp.server import MCPServer

    server = MCPServer("test")
    server.tool()(whoami)
    server.tool()(key_length)
    inner = server.streamable_http_app(transport_security=ANY_HOST)

options = json.loads(os.environ.get("GUARD", "{}"))
app = Guard(inner, **options, issuer=os.environ["ISSUER"], resource=os.environ["RESOURCE"], scopes=["notes:read"])
