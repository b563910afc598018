"""The guard's connection to authsrv."""

import asyncio
import logging
import ssl
from collections.abc import Awaitable, Callable
from typing import Any

import httpx

from authsrv.protocol import jsontext
from authsrv.protocol.errors import InputError

log = logging.getLogger("authsrv.guard")

DEADLINE = 3.0


class UnreachableError(Exception):
    pass


class Issuer:
    def __init__(self, url: str, ca_file: str | None) -> None:
        self.url = url
        self.transport: httpx.AsyncBaseTransport | None = None
        try:
            self._tls = ssl.create_default_context(cafile=ca_file) if ca_file else None
        except OSError as error:
            raise InputError(f"ca_file: cannot load {ca_file}: {error}") from None
        self._loop: asyncio.AbstractEventLoop | None = None

    def _connect(self) -> httpx.AsyncBaseTransport:
        # A bare transport keeps no cookies, follows no redirect and does not log every poll. Its connections belong
        # to one event loop, and test clients start a new one for each request.
        loop = asyncio.get_running_loop()
        if self.transport is None or self._loop not in (None, loop):
            self.transport, self._loop = httpx.AsyncHTTPTransport(self._tls or True), loop
        return self.transport

    async def ask(self, method: str, path: str, **options: Any) -> dict[str, Any]:
        try:
            async with asyncio.timeout(DEADLINE):
                response = await self._connect().handle_async_request(httpx.Request(method, self.url + path, **options))
                try:
                    body = await response.aread()
                finally:
                    await response.aclose()
            if response.status_code != 200:
                raise InputError(f"it answered {response.status_code}: {body[:200]!r}")
            return jsontext.load_object(body)
        except (httpx.HTTPError, OSError, InputError) as error:
            raise UnreachableError(f"{self.url}{path}: {error or type(error).__name__}") from None

    async def close(self) -> None:
        if self.transport and self._loop is asyncio.get_running_loop():
            await self.transport.aclose()
            self.transport = None


class Shared:
    """One run of a job at a time, which any number of requests may wait for and none can cancel."""

    def __init__(self, job: Callable[[], Awaitable[None]]) -> None:
        self._job = job
        self._task: asyncio.Future[None] | None = None

    @property
    def running(self) -> bool:
        return self._task is not None and not self._task.done() and self._task.get_loop() is asyncio.get_running_loop()

    def start(self) -> asyncio.Future[None]:
        if self._task is None or not self.running:
            self._task = asyncio.ensure_future(self._job())
        return self._task

    async def wait(self) -> None:
        await asyncio.shield(self.start())

    async def stop(self) -> None:
        if self._task and self.running:
            self._task.cancel()
            await asyncio.wait([self._task])
