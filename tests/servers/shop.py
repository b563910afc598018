"""A public tool and a protected one, on whichever SDK $SDK names. With $BARE, it has no guard, and is for the proxy."""

import os

from mcp.server.auth.middleware.auth_context import get_access_token

from authsrv.guard import Guard, caller

if os.environ["SDK"] == "fastmcp":
    from fastmcp import Context, FastMCP
    from fastmcp.server.dependencies import get_access_token
elif os.environ["SDK"] == "mcp1":
    from mcp.server.fastmcp import Context, FastMCP
else:
    from mcp.server import MCPServer as FastMCP
    from mcp.server.mcpserver import Context

server = FastMCP("shop")


def name_of_caller(context):
    if "BARE" in os.environ:
        return context.request_context.request.headers.get("x-authsrv-username")
    who, token = caller(required=False), get_access_token()
    assert os.environ["SDK"] == "mcp1" or (token and token.subject) == (who and who.subject)
    return who and who.username


@server.tool()
def search(words: str, context: Context) -> str:
    return f"{words} for {name_of_caller(context)}"


@server.tool()
def checkout(item: str, context: Context) -> str:
    return f"{item} sold to {name_of_caller(context)}"


app = server.http_app() if os.environ["SDK"] == "fastmcp" else server.streamable_http_app()
if "BARE" not in os.environ:
    options = {"scopes": ["notes:read"], "tools": {"checkout": ["notes:write"]}, "public_tools": ["search"]}
    app = Guard(
        app, issuer=os.environ["ISSUER"], resource=os.environ["RESOURCE"], secret=os.getenv("SECRET"), **options
    )
