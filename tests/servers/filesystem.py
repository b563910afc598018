"""The published server-filesystem, as an ASGI app under the guard. $COMMAND is its command line, as JSON."""

import json
import os

from fastmcp.client.transports import StdioTransport
from fastmcp.server import create_proxy

from authsrv.guard import Guard

program, *arguments = json.loads(os.environ["COMMAND"])
server = create_proxy(StdioTransport(program, arguments))
options = {name: os.environ[name.upper()] for name in ("issuer", "resource", "secret")}
app = Guard(server.http_app(), **options)
