"""A relay that adds a token to each request, since the conformance suite sends none.

Before the portal, it also puts the member into the names and URIs that the suite asks for, and takes it out of replies.
"""

import re
from contextlib import asynccontextmanager, suppress

import aiohttp
from aiohttp import web

_OF_ONE_CONNECTION = ("connection", "content-length", "keep-alive", "transfer-encoding")
_NAMED = re.compile(rb'("(?:name|uri)": ?")(?=(test[_:]|json_schema_))')
MEMBER = "c"
"""It is so short that no name of the suite's is shortened."""


def _for_portal(text):
    """For a request's body, or its Mcp-Name header in the form of one."""
    marked = _NAMED.sub(lambda found: found[1] + (b"" if found[2] == b"test:" else b"c_"), text)
    return marked.replace(b"test://", b"test://c/")


def _header_for_portal(name, value):
    return _for_portal(f'"name":"{value}'.encode()).decode()[8:] if name.lower() == "mcp-name" else value


def _for_suite(chunk):
    return re.sub(rb'("name": ?")c_', rb"\1", chunk).replace(b"test://c/", b"test://")


@asynccontextmanager
async def relay_to(url, headers, is_portal=False):
    """Yield the relay's URL."""

    async def forward(request):
        sent = [(name, value) for name, value in request.headers.items() if name.lower() not in _OF_ONE_CONNECTION]
        body = await request.read()
        if is_portal:
            sent = [(name, _header_for_portal(name, value)) for name, value in sent]
            body = _for_portal(body)
        options = {"headers": [*sent, *headers.items()], "data": body or None}
        async with session.request(request.method, url, **options) as answer:
            kept = [(name, value) for name, value in answer.headers.items() if name.lower() not in _OF_ONE_CONNECTION]
            response = web.StreamResponse(status=answer.status, headers=kept)
            with suppress(ConnectionError):
                await response.prepare(request)
                async for chunk in answer.content.iter_any():
                    await response.write(_for_suite(chunk) if is_portal else chunk)
            return response

    connector = aiohttp.TCPConnector(force_close=True)
    async with aiohttp.ClientSession(connector=connector, skip_auto_headers=("Accept", "Content-Type")) as session:
        runner = web.ServerRunner(web.Server(forward, handler_cancellation=True), shutdown_timeout=1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            yield f"http://localhost:{runner.addresses[0][1]}/mcp"
        finally:
            await runner.cleanup()
