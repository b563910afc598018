"""The guard in front of a bare ASGI app, which answers every call with its caller's name. It needs no SDK."""

import os

from starlette.responses import JSONResponse

from authsrv.guard import Guard, caller


async def whoami(scope, receive, send):
    if scope["type"] == "http":
        result = {"content": [{"type": "text", "text": caller().username}]}
        await JSONResponse({"jsonrpc": "2.0", "id": 1, "result": result})(scope, receive, send)


options = {"scopes": ["notes:read"], "resources": {"notes://private/*": ["notes:write"]}}
app = Guard(whoami, issuer=os.environ["ISSUER"], resource=os.environ["RESOURCE"], **options)
