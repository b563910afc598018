"""The guard's HTTP client for authsrv."""

import asyncio
import math
from contextlib import aclosing
from typing import Any, ClassVar, Literal

import httpx
from starlette.types import ASGIApp

from authsrv import clock
from authsrv.guard import config
from authsrv.guard.shares import Turns
from authsrv.protocol import certificates, jsontext, text
from authsrv.protocol.errors import InputError

TIMEOUT = 3.0
WRITE_TIMEOUT = 12
"""For a question that authsrv answers by writing. Longer than it waits for a busy database."""
_HANGING_FOR = 5
"""How long one timeout counts as an outage. While there is traffic, the next poll confirms or ends it sooner."""
# Below the 5 seconds of uvicorn and Node, so that no connection is reused just as it is closed.
_LIMITS = httpx.Limits(max_connections=100, max_keepalive_connections=20, keepalive_expiry=2)
_AT_A_TIME = 8
"""Requests for one user, so that nobody takes all the connections, or fills the queue at authsrv's database."""

_Purpose = Literal["call", "background"]


class UnreachableError(Exception):
    """authsrv gave no usable answer."""

    status: int | None = None
    """The HTTP status, if it answered at all."""
    refused = False
    """True if it answered 401: the resource's secret is wrong."""
    answer: dict[str, Any] | None = None
    """The JSON body of a 400, 401 or 403, which trying again would not change."""
    explained: dict[str, Any] | None = None
    """The JSON body of any error that has an `error_description`."""


def error_description(body: dict[str, Any]) -> str:
    """authsrv's description of an error, made safe to show and without its full stop."""
    return text.clean(str(body.get("error_description")), 400).rstrip(".")


class ServerTooOldError(UnreachableError):
    """authsrv is of a release that this guard cannot work with."""


class Issuer:
    stand_in: ClassVar[httpx.AsyncBaseTransport | None] = None
    """Set only by FakeIssuer, which promises to answer every guard in the process. That includes a guard that Starlette
    has yet to build and one in TestClient's thread, which neither an argument nor a context variable would reach."""

    def __init__(self, url: str, ca_file: str | None, secret: str | None, resource: str) -> None:
        self.url = url
        self.resource = resource
        self.secret = secret
        self.transport: httpx.AsyncBaseTransport | None = None
        """If set, it is used in place of the network."""
        self._pools: dict[_Purpose, httpx.AsyncBaseTransport] = {}
        self._pools_loop: asyncio.AbstractEventLoop | None = None
        self._timed_out_at = -math.inf
        self._turns = Turns(_AT_A_TIME)
        self._tls = config.ca_file(ca_file) if ca_file else None

    def call_in_process(self, authsrv: ASGIApp) -> None:
        """For a guard that runs inside authsrv. Having no address, it shares no rate limit with a reverse proxy."""
        self.transport = httpx.ASGITransport(authsrv, raise_app_exceptions=False, client=("", 0))

    def _transport_for(self, purpose: _Purpose) -> httpx.AsyncBaseTransport:
        """Background jobs have connections of their own, so that calls cannot keep the guard from polling."""
        if given := self.stand_in or self.transport:
            return given
        # Connections belong to one event loop, and Starlette's TestClient may start a new one for each request.
        loop = asyncio.get_running_loop()
        if self._pools_loop is not loop:
            self._pools = {}
            self._pools_loop = loop
        if purpose not in self._pools:
            # Unlike a client, a bare transport keeps no cookies, follows no redirect and does not log every poll.
            self._tls = self._tls or httpx.create_ssl_context()
            self._pools[purpose] = httpx.AsyncHTTPTransport(verify=self._tls, limits=_LIMITS)
        return self._pools[purpose]

    @property
    def is_hanging(self) -> bool:
        """Whether a request has just timed out, and none has been answered since."""
        return clock.ticks() - self._timed_out_at < _HANGING_FOR

    async def request(self, method: str, path: str, seconds: float | None = None, **options: Any) -> dict[str, Any]:
        """Return the JSON object of a 200 response, or raise UnreachableError. `options` are httpx.Request's.

        A caller is waiting, so this fails at once while authsrv hangs. Give `seconds` for a request on which authsrv
        may itself wait for a third party. Its timeout is then no sign that authsrv hangs.
        """
        url = self.url + path
        if self.is_hanging:
            raise UnreachableError(f"{url}: authsrv does not answer")
        if method == "POST" and self.secret:
            options["headers"] = {"authorization": f"Bearer {self.secret}"}
        body = await self._send(httpx.Request(method, url, **options), "call", seconds)
        try:
            return jsontext.load_object(body)
        except InputError as error:
            raise UnreachableError(f"{url}: {error}") from None

    async def post_for(self, user: str, path: str, seconds: float | None = None, **options: Any) -> dict[str, Any]:
        """As `request`, for a user's call. It waits for that user's turn."""
        async with self._turns.of(user):
            return await self.request("POST", path, seconds, **options)

    async def download(self, path: str, query: dict[str, str] | None = None) -> bytes:
        """GET for a background job. It is tried even while authsrv hangs, and so finds out when that has ended."""
        request = httpx.Request("GET", self.url + path, params=query, headers={"accept-encoding": "gzip"})
        return await self._send(request, "background")

    async def upload(
        self, path: str, body: bytes, bearer: str | None = None, seconds: float = 0, **query: str
    ) -> bytes:
        """POST JSON as the resource, for a background job. If it is slow, that is no sign that authsrv hangs."""
        headers = {"authorization": f"Bearer {bearer or self.secret}", "content-type": "application/json"}
        # Named, so that another resource's secret is refused and does not bring that resource's rules.
        query["resource"] = self.resource
        request = httpx.Request("POST", self.url + path, params=query, content=body, headers=headers)
        return await self._send(request, "background", own_timeout=seconds or TIMEOUT)

    async def _send(self, request: httpx.Request, purpose: _Purpose, own_timeout: float | None = None) -> bytes:
        """The timeout is for silence. A long body that keeps arriving is no outage."""
        seconds = own_timeout or TIMEOUT
        url = str(request.url).partition("?")[0]
        loop = asyncio.get_running_loop()
        parts = []
        try:
            async with asyncio.timeout(seconds) as limit:
                response = await self._transport_for(purpose).handle_async_request(request)
                async with aclosing(response):
                    async for part in response.aiter_bytes():
                        parts.append(part)
                        if not limit.expired():
                            limit.reschedule(loop.time() + seconds)
        except TimeoutError:
            if own_timeout is None:
                self._timed_out_at = clock.ticks()
            raise UnreachableError(f"{url}: no answer for {seconds:g} seconds") from None
        except (httpx.HTTPError, OSError) as error:
            self._timed_out_at = -math.inf
            cause = certificates.remedy(error, "ca_file") or str(error) or type(error).__name__
            raise UnreachableError(f"{url}: {cause}") from None
        self._timed_out_at = -math.inf
        body = b"".join(parts)
        if response.status_code != 200:
            raise _error_for(url, response.status_code, body)
        return body

    async def close(self) -> None:
        if self._pools_loop is asyncio.get_running_loop():
            while self._pools:
                _, pool = self._pools.popitem()
                await pool.aclose()


def _error_for(url: str, status: int, body: bytes) -> UnreachableError:
    error = UnreachableError(f"{url}: it answered {status}: {body[:200]!r}")
    error.status = status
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
