"""A relay that adds a token to each request, since the conformance suite sends none. It changes nothing else."""

from contextlib import asynccontextmanager, suppress

import aiohttp
from aiohttp import web

_OF_ONE_CONNECTION = ("connection", "content-length", "keep-alive", "transfer-encoding")


@asynccontextmanager
async def relay_to(url, headers):
    """Yield the relay's URL."""

    async def forward(request):
        sent = [(name, value) for name, value in request.headers.items() if name.lower() not in _OF_ONE_CONNECTION]
        options = {"headers": [*sent, *headers.items()], "data": await request.read() or None}
        async with session.request(request.method, url, **options) as answer:
            kept = [(name, value) for name, value in answer.headers.items() if name.lower() not in _OF_ONE_CONNECTION]
            response = web.StreamResponse(status=answer.status, headers=kept)
            with suppress(ConnectionError):
                await response.prepare(request)
                async for chunk in answer.content.iter_any():
                    await response.write(chunk)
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
