"""The backend of an upstream that has a URL: it passes each request on, and the response back."""

import asyncio
import re
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any
from urllib.parse import quote

import aiohttp
from yarl import URL

from authsrv.guard import NoConnectionError
from authsrv.guard.call.request import Request
from authsrv.guard.context import Caller, account_url
from authsrv.guard.http import large_replies
from authsrv.guard.http.memory import Reservation
from authsrv.guard.http.outbound import ResponseWriter
from authsrv.guard.issuer.link import IssuerLink
from authsrv.guard.steps.connection import RequiredConnection, fetch_credentials
from authsrv.outbound import tool_listing
from authsrv.outbound.tool_listing import ListingError, OpenResponse
from authsrv.protocol import jsontext, text, urls
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp.tools import Viewer
from authsrv.proxy import records
from authsrv.proxy.backends import http_errors
from authsrv.proxy.backends.base import AUTHSRV_ITSELF, UpstreamBackend
from authsrv.proxy.backends.http_errors import (
    MAY_HAVE_RUN,
    OLD_TRANSPORT,
    CredentialRefusedError,
    ScopesDemandedError,
    UpstreamError,
)
from authsrv.proxy.backends.http_watch import ExchangeWatch, MalformedBodyError
from authsrv.proxy.backends.network import Network, Route
from authsrv.proxy.backends.pool import Pool, error_response
from authsrv.proxy.credentials import mcp_token_of
from authsrv.proxy.options import HttpServer
from authsrv.proxy.records import log

_CALL_MAY_HAVE_RUN = "The call was not sent again, since it may have run: check before you repeat it."
_PROBE_TIMEOUT = 3
_LIST_WITHIN = 30

# Allowlists. They match no underscore, which CGI and WSGI servers do not tell from a dash.
_TO_UPSTREAM = re.compile(rb"accept|content-type|last-event-id|user-agent|traceparent|tracestate|mcp-[a-z0-9-]+")
_PARAM_HEADER_PREFIX = b"mcp-param-"  # A tool's schema chooses the rest of the name, so it may have any character.
_TO_CLIENT = re.compile(
    rb"allow|cache-control|content-type|content-encoding|retry-after|x-accel-buffering|mcp-[a-z0-9-]+"
)
# aiohttp takes these in a header, and uvicorn will not send them.
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
_OWN_HEADERS = {"user-agent": "authsrv", "accept-encoding": "identity"}
_MCP_TYPES = ("application/json", "text/event-stream")
_ENDPOINT_EVENT = re.compile(rb"^event: ?endpoint\r?$", re.MULTILINE)
_EVENT_ID = re.compile(rb"^id:", re.MULTILINE)


class HttpBackend(UpstreamBackend):
    list_every = 600

    def __init__(
        self, server: HttpServer, timeout: float, pool: Pool, network: Network, *, is_on_login_origin: bool
    ) -> None:
        super().__init__(pool, needs_users_credential=bool(server.credentials.for_every_request))
        self._network = network
        self._fixed_route = None if network.http_proxy else Route(server.address_rule)
        self._server = server
        self._address = urls.parse(server.url)
        self._url = URL(self._address.origin + self._address.target, encoded=True)
        self._url_for_log = str(server)
        self._tls: ssl.SSLContext | bool = network.tls if self._address.scheme == "https" else True
        self._timeout = timeout
        self._is_on_login_origin = is_on_login_origin

    def connections_for(self, request: Request) -> Sequence[RequiredConnection]:
        return self._server.credentials.connections_for(request)

    async def send(self, request: Request, response: ResponseWriter) -> None:
        try:
            if mcp_token_of(request):
                await self._exchange_with_service(request, response)
            else:
                await self._exchange(request, response)
        except UpstreamError as error:
            if isinstance(error, CredentialRefusedError) and request.credentials:
                raise request.credentials.missing or NoConnectionError(_advice_if_refused(request)) from None
            is_refused = isinstance(error, CredentialRefusedError)
            self.health.note("needs sign-in" if is_refused else "failing", f"{error.description} ({error.detail})")
            log.error("%s %s: %s", error.description, self._url_for_log, error.detail)
            await error_response(error.status, "bad_gateway", error.description)(
                request.scope, request.receive, response.send
            )

    async def cancel(self, request: Request) -> None:
        """With the credentials that the call had: the token that fetched them may have been revoked."""
        for cancellation in request.cancellations():
            async with self._send_to_upstream(cancellation, await self._find_route()):
                pass

    async def why_unreachable(self) -> str:
        try:
            async with asyncio.timeout(_PROBE_TIMEOUT):
                await self._network.knock(self._address, self._server.address_rule)
        except OSError as error:
            return f"Cannot connect to {self._url_for_log}: {error.strerror or str(error) or 'it does not answer'}."
        return ""

    async def list_tools(self, link: IssuerLink) -> tuple[Viewer, list[Any]]:
        try:
            async with asyncio.timeout(_LIST_WITHIN):
                return AUTHSRV_ITSELF, await tool_listing.over_http(self._exchange_as_authsrv)
        except TimeoutError:
            raise ListingError(f"did not list its tools within {_LIST_WITHIN} seconds") from None

    @asynccontextmanager
    async def _exchange_as_authsrv(
        self, method: str, headers: dict[str, str], body: bytes | None
    ) -> AsyncIterator[OpenResponse]:
        all_headers = {**headers, **_OWN_HEADERS, **self._server.credentials.fixed_headers}
        try:
            async with self._open(await self._find_route(), method, all_headers, body) as answer:
                yield OpenResponse(answer.status, answer.headers, answer.content.iter_any())
        except aiohttp.ClientError as error:
            raise ListingError(f"gave no answer: {http_errors.failed(error).detail}") from None

    async def _find_route(self) -> Route:
        return await self._network.find_route(self._address, self._server.address_rule)

    async def _exchange_with_service(self, request: Request, response: ResponseWriter) -> None:
        """For an upstream that is an MCP service: act on its 401, and on its demand for scopes, as a client would."""
        try:
            try:
                await self._exchange(request, response)
            except CredentialRefusedError:
                await _renew_for_repeat(request)
                await self._exchange(request, response)
        except ScopesDemandedError as demand:
            # This raises NoConnectionError with a link, unless the user has given those scopes.
            await fetch_credentials(request, more_scopes=demand.scopes)
            demanded = text.clean(" ".join(demand.scopes))
            raise NoConnectionError(f"The MCP server demands {demanded}, which you have given it. Try again.") from None

    async def _exchange(self, request: Request, response: ResponseWriter) -> None:
        """Send the request once, and pass the response on. The timeout ends when it is whole, or a stream begins."""
        route = self._fixed_route or await self._find_route()
        reservation = Reservation(request.caller.subject)
        try:
            async with asyncio.timeout(self._timeout) as timeout:
                watch = ExchangeWatch(request.receive, timeout)
                try:
                    async with self._send_to_upstream(request, route) as answer:
                        watch.upstream_response = answer
                        http_errors.require_usable(answer, request)
                        self._note_health(answer.status)
                        if answer.status == 403 and mcp_token_of(request):
                            http_errors.require_enough_scopes(answer)
                        content_type = _content_type(answer)
                        if content_type == "text/event-stream":
                            watch.lift_deadline()
                            await self._relay_stream(answer, response)
                            return
                        content = await _read_body(answer, reservation)
                finally:
                    watch.stop()
            if self._is_on_login_origin and content_type != "application/json":
                content = _without_foreign_body(answer, content)
            await response.send(self._start_of(answer, request.scope["method"], len(content)))
            await response.send({"type": "http.response.body", "body": content})
        except TimeoutError as error:
            if not watch.client_has_left:
                raise http_errors.timed_out(error, self._timeout) from None
        except aiohttp.ClientError as error:
            raise http_errors.failed(error) from None
        finally:
            reservation.resize(0)

    def _note_health(self, status: int) -> None:
        """A 4xx is about the request."""
        if status < 300:
            self.health.note_call()
        elif status >= 500:
            self.health.note("failing", f"The MCP server answered a request with {status}.")

    def _send_to_upstream(self, request: Request, route: Route) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        return self._open(route, request.scope["method"], self._headers_for_upstream(request), request.body or None)

    def _open(
        self, route: Route, method: str, headers: dict[str, str], body: bytes | None
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        # aiohttp repeats only idempotent methods when a kept connection turns out to be closed.
        return self._network.session(route.rule).request(
            method, self._url, headers=headers, data=body, allow_redirects=False, ssl=self._tls, proxy=route.http_proxy
        )

    def _headers_for_upstream(self, request: Request) -> dict[str, str]:
        """Host comes from the upstream's URL. The identity is set last, so that nothing can replace it."""
        headers: dict[str, str] = {}
        for name, value in request.headers_for_backend():
            if _TO_UPSTREAM.fullmatch(name) or name.startswith(_PARAM_HEADER_PREFIX):
                key = name.decode()
                decoded = value.decode(errors="replace")
                headers[key] = f"{headers[key]}, {decoded}" if key in headers else decoded
        headers["accept-encoding"] = "identity"
        headers.update(self._server.credentials.headers_for(request))
        sends_identity = self._server.sends_identity
        if not request.anonymous_address and (sends_identity or (sends_identity is None and not mcp_token_of(request))):
            headers.update(_identity_headers(request.caller))
        return headers

    async def _relay_stream(self, answer: aiohttp.ClientResponse, response: ResponseWriter) -> None:
        headers = self._headers_for_client(answer)
        await response.send({"type": "http.response.start", "status": answer.status, "headers": headers})
        is_first = True
        can_be_resumed = False
        try:
            async for chunk in answer.content.iter_any():  # Sending waits for a slow client, so nothing piles up.
                if is_first and _ENDPOINT_EVENT.search(chunk, 0, 1000):
                    records.log_now_and_then(f"{self._url_for_log} sent an endpoint event", OLD_TRANSPORT)
                is_first = False
                can_be_resumed = can_be_resumed or _EVENT_ID.search(chunk, 0, 1000) is not None
                await response.send({"type": "http.response.body", "body": chunk, "more_body": True})
        except aiohttp.ClientError as error:
            records.log_now_and_then(f"A stream from {self._url_for_log} broke off", str(error))
            if isinstance(error, MalformedBodyError) or not can_be_resumed:
                await response.end_with_error(f"The MCP server broke off its answer. {MAY_HAVE_RUN}")
                return
        await response.send({"type": "http.response.body", "body": b""})

    def _start_of(self, answer: aiohttp.ClientResponse, method: str, length: int) -> dict[str, object]:
        headers = self._headers_for_client(answer)
        if method != "HEAD" and answer.status != 204:
            headers.append((b"content-length", b"%d" % length))
        return {"type": "http.response.start", "status": answer.status, "headers": headers}

    def _headers_for_client(self, answer: aiohttp.ClientResponse) -> list[tuple[bytes, bytes]]:
        headers = [
            (name.lower(), value)
            for name, value in answer.raw_headers
            if _TO_CLIENT.fullmatch(name.lower()) and not _CONTROL_BYTE.search(value)
        ]
        if not self._is_on_login_origin:
            return headers
        # We write the type ourselves: of several in one header, a browser takes the last.
        headers = [header for header in headers if header[0] != b"content-type"]
        if _content_type(answer) in _MCP_TYPES:
            headers.append((b"content-type", _content_type(answer).encode()))
        return headers


def _content_type(answer: aiohttp.ClientResponse) -> str:
    """aiohttp's own property raises IndexError for some parameters, such as `a*`."""
    return answer.headers.get("content-type", "").partition(";")[0].strip().lower()


def _without_foreign_body(answer: aiohttp.ClientResponse, content: bytes) -> bytes:
    """On the origin of the sign-in pages, only MCP's own types pass. Some SDKs send a 202 or a 404 as plain text."""
    if answer.status == 200 and content:
        description = f"The MCP server's reply is neither JSON nor an event stream. {MAY_HAVE_RUN}"
        raise UpstreamError(502, description, f"it is {_content_type(answer)}; check the upstream URL's path")
    return b""


def _identity_headers(caller: Caller) -> dict[str, str]:
    from_app = {
        "x-authsrv-app": caller.claims.get("app"),
        "x-authsrv-external-id": caller.external_id,
        "x-authsrv-organization": caller.organization,
        "x-authsrv-ext": caller.claims.get("ext") and jsontext.dumps(caller.claims["ext"]).decode(),
    }
    return {name: quote(value, safe="@") for name, value in from_app.items() if value} | {
        "x-authsrv-subject": quote(caller.subject),
        "x-authsrv-username": quote(caller.username or "", safe="@"),
        "x-authsrv-client-id": caller.client_id,
        "x-authsrv-scopes": " ".join(caller.scopes),
        "x-authsrv-groups": ",".join(caller.groups),
        "x-authsrv-actors": " ".join(caller.actors),
    }


async def _renew_for_repeat(request: Request) -> None:
    """Replace the token that the upstream has refused. Raises NoConnectionError if the request must not be repeated."""
    renewing = fetch_credentials(request, refused=mcp_token_of(request))
    if "tools/call" not in request.methods:
        await renewing
        return
    try:
        await renewing
        advice = "It has been renewed, so a new call should work."
    except NoConnectionError as error:
        advice = str(error)  # Without its link: after an elicitation, the client would repeat the call by itself.
    raise NoConnectionError(f"The MCP server refused your token. {_CALL_MAY_HAVE_RUN} {advice}")


def _advice_if_refused(request: Request) -> str:
    where = account_url(request.caller)
    return f"The MCP server refused your credential. Remove the connection at {where}, and connect again."


async def _read_body(answer: aiohttp.ClientResponse, reservation: Reservation) -> bytes:
    body = large_replies.HeldBody()
    try:
        while part := await answer.content.readany():
            body.add(part, reservation)
    except InputError as error:
        raise UpstreamError(
            502, f"The MCP server's reply cannot be passed on: {error}. {MAY_HAVE_RUN}", error
        ) from None
    return body.for_sending()
