"""Connecting the official SDK's client to a guarded app, for tests.

The app is served on a loopback port, in a thread of its own, until the process ends. The SDK's app can be started only
once, and each test may have a new event loop.
"""

import asyncio
import atexit
import json
import socket
import threading
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from starlette.types import ASGIApp

from authsrv.guard.issuer.link import IssuerLink
from authsrv.protocol.mcp.message import Message

_SECONDS_TO_WAIT = 30
_STATUSES_OF_REFUSALS = (401, 403, 429, 503)


class _ServedApp:
    def __init__(self, app: ASGIApp) -> None:
        import uvicorn  # The SDK brings it, and the guard does not.

        self.app = app
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.origin = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=1))
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        atexit.register(self._stop)

    def _run(self) -> None:
        with self._listener, asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._server.serve([self._listener]))

    async def wait_until_started(self) -> None:
        while not self._server.started:
            if not self._thread.is_alive():
                raise RuntimeError("The app did not start; the log says why. The SDK's app can be started only once.")
            await asyncio.sleep(0.01)

    def stop_background_jobs(self) -> None:
        async def close_links() -> None:
            for link in list(IssuerLink.instances):
                if link.is_active_on(self._loop):
                    await link.close()

        if self._thread.is_alive():
            asyncio.run_coroutine_threadsafe(close_links(), self._loop).result(_SECONDS_TO_WAIT)

    def _stop(self) -> None:
        self._server.should_exit = True
        self._thread.join(_SECONDS_TO_WAIT)


_served_by_id: dict[int, _ServedApp] = {}


def stop_background_jobs() -> None:
    """Otherwise the guards would go on polling, and turn to the real issuer. Their next request starts them again."""
    for served in _served_by_id.values():
        served.stop_background_jobs()


@asynccontextmanager
async def connect(app: ASGIApp, path: str, headers: Mapping[str, str]) -> AsyncIterator[Any]:
    if id(app) not in _served_by_id:
        _served_by_id[id(app)] = _ServedApp(app)
    served = _served_by_id[id(app)]
    await served.wait_until_started()
    try:
        async with _sdk_client(served.origin + path, headers) as client:
            yield client
        return
    except BaseExceptionGroup as group:  # The SDK wraps even a failed assertion, in one group after another.
        error: BaseException = group
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    raise error


@asynccontextmanager
async def _sdk_client(url: str, headers: Mapping[str, str]) -> AsyncIterator[Any]:
    import mcp
    from mcp.client import streamable_http

    sdk: Any = streamable_http
    http_library = getattr(sdk, "httpx2", None) or sdk.httpx
    async with http_library.AsyncClient(headers=headers, timeout=None, transport=_transport(http_library)) as http:
        streams = sdk.streamable_http_client(url, http_client=http)
        if hasattr(mcp, "Client"):
            async with mcp.Client(streams) as client:
                yield client
        else:
            async with streams as (reading, writing, _), mcp.ClientSession(reading, writing) as session:
                await session.initialize()
                yield session


def _transport(http_library: Any) -> Any:
    """The SDK hides why a request got an HTTP error. So the guard's refusals are given to it as JSON-RPC errors."""

    class Explaining(http_library.AsyncHTTPTransport):  # type: ignore[misc]
        async def handle_async_request(self, request: Any) -> Any:
            response = await super().handle_async_request(request)
            sent = Message.of(json.loads(request.content or "{}"))
            if not sent.is_request or response.status_code not in _STATUSES_OF_REFUSALS:
                return response
            error = sent.error_reply(f"{response.status_code} {(await response.aread()).decode()}")
            return http_library.Response(200, json=error.fields)

    return Explaining()
