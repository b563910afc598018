"""The guard's HTTP client for authsrv."""

import asyncio
import ssl
from typing import Any, ClassVar

import httpx

from authsrv.protocol import jsontext, text
from authsrv.protocol.errors import InputError

TIMEOUT = 3.0


class UnreachableError(Exception):
    """authsrv gave no usable answer."""

    refused = False
    """True if it answered 401: the resource's secret is wrong."""
    answer: dict[str, Any] | None = None
    """The JSON body of a 400, 401 or 403, which trying again would not change."""
    explained: dict[str, Any] | None = None
    """The JSON body of any error that has an `error_description`."""


def error_description(body: dict[str, Any]) -> str:
    """authsrv's description of an error, made safe to show and without its full stop."""
    return text.clean(str(body.get("error_description")), 400).rstrip(".")


class Issuer:
    stand_in: ClassVar[httpx.AsyncBaseTransport | None] = None
    """Set only by FakeIssuer, which promises to answer every guard in the process. That includes a guard that Starlette
    has yet to build and one in TestClient's thread, which neither an argument nor a context variable would reach."""

    def __init__(self, url: str, ca_file: str | None, secret: str | None) -> None:
        self.url = url
        self.secret = secret
        self.transport: httpx.AsyncBaseTransport | None = None
        self._transport_loop: asyncio.AbstractEventLoop | None = None
        try:
            self._tls = ssl.create_default_context(cafile=ca_file) if ca_file else None
        except OSError as error:
            raise InputError(f"ca_file: cannot load {ca_file}: {error}") from None

    def _current_transport(self) -> httpx.AsyncBaseTransport:
        if self.stand_in:
            return self.stand_in
        # Connections belong to one event loop, and Starlette's TestClient may start a new one for each request.
        loop = asyncio.get_running_loop()
        if self.transport is None or self._transport_loop not in (None, loop):
            # Unlike a client, a bare transport keeps no cookies, follows no redirect and does not log every poll.
            self.transport = httpx.AsyncHTTPTransport(verify=self._tls or True)
            self._transport_loop = loop
        return self.transport

    async def request(self, method: str, path: str, seconds: float = TIMEOUT, **options: Any) -> dict[str, Any]:
        """Return the JSON object of a 200 response, or raise UnreachableError. `options` are httpx.Request's."""
        if method == "POST" and self.secret:
            options["headers"] = {"authorization": f"Bearer {self.secret}"}
        url = self.url + path
        try:
            async with asyncio.timeout(seconds):
                response = await self._current_transport().handle_async_request(httpx.Request(method, url, **options))
                try:
                    body = await response.aread()
                finally:
                    await response.aclose()
            if response.status_code == 200:
                return jsontext.load_object(body)
        except (httpx.HTTPError, OSError, InputError) as error:
            raise UnreachableError(f"{url}: {str(error) or type(error).__name__}") from None
        raise _error_for(url, response.status_code, body)

    async def close(self) -> None:
        if self.transport and self._transport_loop is asyncio.get_running_loop():
            await self.transport.aclose()
            self.transport = None


def _error_for(url: str, status: int, body: bytes) -> UnreachableError:
    error = UnreachableError(f"{url}: it answered {status}: {body[:200]!r}")
    error.refused = status == 401
    try:
        refusal = jsontext.load_object(body)
    except InputError:
        return error
    if status in (400, 401, 403):
        error.answer = refusal
    if "error_description" in refusal:
        error.explained = refusal
    return error
