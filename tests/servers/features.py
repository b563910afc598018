"""An SDK server with streams, resumption, sampling and elicitation. With $BARE it has no guard, for the proxy."""

import asyncio
import os
from typing import Annotated

import mcp_types as types
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.streamable_http import EventMessage, EventStore
from pydantic import BaseModel, Field

from authsrv.guard import Guard, caller

SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "$defs": {"point": {"type": "array", "prefixItems": [{"type": "number"}, {"type": "number"}]}},
    "properties": {"at": {"$ref": "#/$defs/point"}, "größe": {"const": 1.5}},
    "dependentRequired": {"at": ["größe"]},
    "unevaluatedProperties": False,
}
WEATHER = types.Tool(name="weather", input_schema={"type": "object"})
QUESTION = [types.SamplingMessage(role="user", content=types.TextContent(type="text", text="Weather?"))]


def stream_owner():
    """Stream ids are request ids, which sessions share, so streams are kept apart by user as docs/guard.md advises."""
    return None if "BARE" in os.environ else caller().subject


class MemoryEventStore(EventStore):
    """An event's id is its position in the list, from 1."""

    def __init__(self):
        self.events = []

    async def store_event(self, stream_id, message):
        self.events.append((stream_owner(), stream_id, message))
        return str(len(self.events))

    async def replay_events_after(self, last_event_id, send_callback):
        last = int(last_event_id)
        resumed_owner, resumed_stream_id, _ = self.events[last - 1]
        for event_id, (owner, stream_id, message) in enumerate(self.events[last:], last + 1):
            if owner == resumed_owner and stream_id == resumed_stream_id and message:
                await send_callback(EventMessage(message, str(event_id)))
        return resumed_stream_id


class Choice(BaseModel):
    colour: str = "green"
    size: int = 3


class Server(MCPServer):
    async def list_tools(self):
        return [*await super().list_tools(), types.Tool(name="schema", input_schema=SCHEMA)]


server = Server("features")
seen_progress = asyncio.Event()


@server.tool()
def read() -> str:
    return "read"


@server.tool()
def write() -> str:
    return "written"


@server.tool()
def double(number: Annotated[int, Field(gt=0)]) -> int:
    return number * 2


@server.tool()
async def wait_for_release(ctx: Context) -> str:
    """Finishes only if its progress reaches the client while it is still running."""
    seen_progress.clear()
    await ctx.report_progress(1, 2)
    await seen_progress.wait()
    return "released"


@server.tool()
async def release() -> str:
    seen_progress.set()
    return "done"


@server.tool()
async def hang_up(ctx: Context) -> str:
    await ctx.close_sse_stream()
    await asyncio.sleep(0.05)
    return "after the break"


@server.tool()
async def sample(ctx: Context) -> str | types.InputRequiredResult:
    if ctx.input_responses:
        return ctx.input_responses["q"].model_dump_json()
    if ctx.protocol_version < "2026":
        asking = ctx.session.create_message(QUESTION, max_tokens=9, tools=[WEATHER], related_request_id=ctx.request_id)
        return (await asking).model_dump_json()
    params = types.CreateMessageRequestParams(messages=QUESTION, max_tokens=9, tools=[WEATHER])
    return types.InputRequiredResult(input_requests={"q": types.CreateMessageRequest(params=params)})


@server.tool()
async def elicit(ctx: Context) -> str | types.InputRequiredResult:
    if ctx.input_responses:
        return Choice(**ctx.input_responses["q"].content).model_dump_json()
    if ctx.protocol_version < "2026":
        return (await ctx.elicit("Choose", Choice)).data.model_dump_json()
    params = types.ElicitRequestFormParams(message="Choose", requested_schema=Choice.model_json_schema())
    return types.InputRequiredResult(input_requests={"q": types.ElicitRequest(params=params)})


OPTIONS = {"scopes": ["notes:read"], "tools": {"write": ["notes:write"]}, "filter_lists": True}
if "RESOURCE" in os.environ:
    app = server.streamable_http_app(event_store=MemoryEventStore(), retry_interval=20)
    if "BARE" not in os.environ:
        app = Guard(app, issuer=os.environ["ISSUER"], resource=os.environ["RESOURCE"], **OPTIONS)
