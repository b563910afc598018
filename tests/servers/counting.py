"""Tools that write each run to the file $RUNS, on the official SDK. It is guarded if it is given $SECRET."""

import os
from typing import Any

from mcp import types
from mcp.server import MCPServer
from mcp.server.mcpserver import Context

from authsrv.guard import Guard

server = MCPServer("notes")


def record(line: str) -> str:
    with open(os.environ["RUNS"], "a") as runs:
        runs.write(line + "\n")
    return line


@server.tool()
def delete_note(title: str, options: dict[str, Any] | None = None) -> str:
    """Delete a note for good."""
    return record(f"Deleted {title}")


@server.tool()
def delete_folder(title: str, ctx: Context) -> str | types.InputRequiredResult:
    """Delete a folder, after asking what is to become of its notes."""
    if ctx.input_responses:
        return record(f"Deleted {title} {ctx.request_state}")
    schema = {"type": "object", "properties": {}}
    params = types.ElicitRequestFormParams(message="And its notes?", requested_schema=schema)
    requests = {"notes": types.ElicitRequest(params=params)}
    return types.InputRequiredResult(input_requests=requests, request_state="with its notes")


app = server.streamable_http_app(stateless_http="STATELESS" in os.environ)
if "SECRET" in os.environ:
    options = {name.lower(): os.environ.get(name) for name in ("ISSUER", "RESOURCE", "SECRET", "CONNECT_TO")}
    app = Guard(app, **options)
