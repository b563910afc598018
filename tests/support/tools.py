"""An MCP server whose tools a test can change, under a guard in this process."""

import asyncio
import json

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from authsrv.server.manage.servers import tool_rules
from tests.support.guarded import Guarded, call, rpc
from tests.support.sdk import messages
from tests.support.world import RESOURCE

READS = {"readOnlyHint": True}
WRITES = {"readOnlyHint": False, "destructiveHint": False}


def tool(name, annotations=None, **members):
    definition = {"name": name, "description": f"Does {name}.", "inputSchema": {"type": "object"}} | members
    return definition | ({"annotations": annotations} if annotations else {})


def add_rule(world, pattern, verdict=None, url=RESOURCE, **options):
    return world.manage(tool_rules.add, tool_rules.NewToolRule(url, pattern, verdict, **options)).id


class ToolServer(Guarded):
    """It runs a tool of any name, as a server that is lax about spelling might."""

    def __init__(self, world, **options):
        super().__init__(world, self._serve, **{"secret": world.resource_secret} | options)
        self.tools = {}
        self.offer(tool("read_note", READS), tool("add_note", WRITES), tool("delete_note"))
        self.page_size = 10_000
        self.streams = False
        self.answer = {"result": {"content": [{"type": "text", "text": "the result"}]}}
        self.ran = []
        self.results = {}  # By method, for those that have nothing to do with tools.
        self.bodies = []
        self.slow_paths = set()  # Of authsrv's.

    async def handle_async_request(self, request):
        if request.url.path in self.slow_paths:
            await asyncio.sleep(0.3)
        return await super().handle_async_request(request)

    def offer(self, *tools):
        self.tools.update({one["name"]: one for one in tools})

    async def _serve(self, scope, receive, send):
        body = await Request(scope, receive).body()
        self.bodies.append(body)
        sent = json.loads(body) if body else rpc("tools/list")  # A GET resumes the stream of a list.
        reply = list(map(self._reply_to, sent)) if isinstance(sent, list) else self._reply_to(sent)
        if self.streams or not body:
            response = Response(f"id: 1\ndata:\n\ndata: {json.dumps(reply)}\n\n", media_type="text/event-stream")
        else:
            response = JSONResponse(reply)
        await response(scope, receive, send)

    def _reply_to(self, message):
        reply = {"jsonrpc": "2.0", "id": message.get("id")}
        params = message.get("params", {})
        if message["method"] == "tools/call":
            self.ran.append(params["name"])
            return reply | self.answer
        if message["method"] != "tools/list":
            return reply | {"result": self.results.get(message["method"], {})}
        start = int(params.get("cursor", 0))
        end = start + self.page_size
        more = {"nextCursor": str(end)} if end < len(self.tools) else {}
        return reply | {"result": {"tools": list(self.tools.values())[start:end]} | more}

    async def listed(self, token, **params):
        response = await self.call(token, rpc("tools/list", **params))
        assert response.status_code == 200, response.text
        return [one["name"] for one in messages(response)[-1]["result"]["tools"]]

    async def refusal(self, token, name):
        """The text of the tool error, or None if the tool ran."""
        ran_before = len(self.ran)
        response = await self.call(token, call(name))
        assert response.status_code == 200, response.text
        result = messages(response)[-1]["result"]
        assert len(self.ran) == ran_before + (not result.get("isError"))
        return result["content"][0]["text"] if result.get("isError") else None

    async def runs(self, token, name):
        return await self.refusal(token, name) is None

    async def reaches(self, token, method, **params):
        """Whether a request gets through to the server. If not, the client must be sent a JSON-RPC error."""
        reached_before = len(self.bodies)
        reply = messages(await self.call(token, rpc(method, **params)))[-1]
        assert len(self.bodies) == reached_before + ("error" not in reply), reply
        return "error" not in reply

    async def settle(self):
        """Do now what the guard would do within a second or two: send its reports, and poll."""
        link = self.guard.link
        for _ in range(2):
            await asyncio.wait_for(link.tool_rules.reporting.wait(), 30)
            link.tokens.revocations.mark_outdated()
            await link.tokens.revocations.catch_up()
        await asyncio.wait_for(link.tool_rules.reporting.wait(), 30)
        await link.call_log.flush()
