"""A tool that notes each run in a file, and ends when the test makes another. $JSON chooses JSON replies."""

import asyncio
import os
from pathlib import Path

from mcp.server import MCPServer

from authsrv.guard import Guard

server = MCPServer("slow")


@server.tool()
async def pay(case: str) -> str:
    with Path(f"{case}.runs").open("a") as runs:
        runs.write("ran\n")
    while not Path("finish").exists():
        await asyncio.sleep(0.2)
    Path(f"{case}.paid").touch()
    return "paid"


app = server.streamable_http_app(json_response=bool(os.environ["JSON"]), json_cancel_on_disconnect=True)
if "BARE" not in os.environ:
    scopes = ["notes:read", "notes:write"]
    app = Guard(app, issuer=os.environ["ISSUER"], resource=os.environ["RESOURCE"], scopes=scopes)
