"""An SDK server that exports its own spans. Run as a script, this is an SDK client that does."""

import asyncio
import os
import sys

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.server import MCPServer
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from authsrv.guard import Guard

provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)
server = MCPServer("traced")


@server.tool()
def delete_note(text: str) -> str:
    return text[::-1]


async def call(url, token, tool, mode):
    async with (
        httpx2.AsyncClient(trust_env=False, headers={"authorization": f"Bearer {token}"}) as http,
        Client(streamable_http_client(url, http_client=http), mode=mode) as client,
    ):
        print((await client.call_tool(tool, {"text": "my diary"})).content[0].text)


if __name__ == "__main__":
    asyncio.run(call(*sys.argv[1:]))
else:
    app = server.streamable_http_app()
    if os.environ.get("GUARDED"):
        app = Guard(app, issuer=os.environ["ISSUER"], resource=os.environ["RESOURCE"])
