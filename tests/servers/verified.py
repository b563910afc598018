"""The Verifier in the auth hook of whichever SDK $SDK names."""

import os

from authsrv.guard import Verifier, caller

verifier = Verifier(issuer=os.environ["ISSUER"], resource=os.environ["RESOURCE"], scopes=["notes:read"])


def whoami() -> str:
    return caller().username


if os.environ["SDK"] == "fastmcp":
    from fastmcp import FastMCP

    app = FastMCP("test", tools=[whoami], auth=verifier.fastmcp_auth()).http_app()
else:
    from mcp.server import MCPServer

    server = MCPServer("test", token_verifier=verifier, auth=verifier.auth_settings())
    server.tool()(whoami)
    app = server.streamable_http_app()
