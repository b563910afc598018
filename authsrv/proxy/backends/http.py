"""Passing a request that the guard has admitted on to one upstream, and its reply back."""

import asyncio
import errno
import re
import ssl
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from urllib.parse import quote

import aiohttp
import httpx
from starlette.types import Receive, Scope, Send
from yarl import URL

from authsrv.guard import NoConnectionError, context
from authsrv.guard.call import elicitation
from authsrv.guard.http import large_replies
from authsrv.protocol import certificates, jsontext, text, urls
from authsrv.protocol.errors import InputError
from authsrv.protocol.oauth import challenges
from authsrv.proxy import records
from authsrv.proxy.backends.pool import Pool, error_response
from authsrv.proxy.credentials import Credentials, RequestCredentials, no_connection_response
from authsrv.proxy.records import log

OLD_TRANSPORT = "The proxy does not carry the old HTTP+SSE transport; the MCP server must speak Streamable HTTP."
_MAY_HAVE_RUN = "The request may have run."
_CALL_MAY_HAVE_RUN = "The call was not sent again, since it may have run: check before you repeat it."
_GIVE_CREDENTIAL = (
    'check its URL and its credential_env. If it has its own OAuth, give it connection = { service = "NAME" }, '
    "and run `authsrv service add NAME --mcp URL`"
)
_WATCH_CLIENT_AFTER = 0.1
# Allowlists. They match no underscore, which CGI and WSGI servers do not tell from a dash.
_TO_UPSTREAM = re.compile(rb"accept|content-type|last-event-id|user-agent|traceparent|tracestate|mcp-[a-z0-9-]+")
_PARAM_HEADER_PREFIX = b"mcp-param-"  # A tool's schema chooses the rest of the name, so it may have any character.
_TO_CLIENT = re.compile(
    rb"allow|cache-control|content-type|content-encoding|retry-after|x-accel-buffering|mcp-[a-z0-9-]+"
)
# aiohttp takes these in a header, and uvicorn will not send them.
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
_MCP_TYPES = ("application/json", "text/event-stream")
_ENDPOINT_EVENT = re.compile(rb"^event: ?endpoint\r?$", re.MULTILINE)


class UpstreamError(Exception):
    """The upstream gave no reply that can be passed on. `description` is for the client, and `detail` for the log."""

    def __init__(self, status: int, description: str, detail: object) -> None:
        self.status = status
        self.description = description
        self.detail = detail


class CredentialRefusedError(UpstreamError):
    pass


class ScopesDemandedError(UpstreamError):
    def __init__(self, scopes: list[str]) -> None:
        super().__init__(502, "The MCP server demands more scopes.", scopes)
        self.scopes = scopes


class _ClientWatch:
    """Ends a timeout at once if the client disconnects. That takes a task, which a quick call does without."""

    def __init__(self, receive: Receive, timeout: asyncio.Timeout) -> None:
        self.has_left = False
        self._receive = receive
        self._timeout = timeout
        self._pending: asyncio.TimerHandle | asyncio.Task[None]
        self._pending = asyncio.get_running_loop().call_later(_WATCH_CLIENT_AFTER, self._start)

    def _start(self) -> None:
        self._pending = asyncio.create_task(self._wait())

    async def _wait(self) -> None:
        await self._receive()  # The guard hands over the whole body at once, so what comes next is the disconnect.
        self.has_left = True
        if not self._timeout.expired():
            self._timeout.reschedule(0)

    def lift_deadline(self) -> None:
        if not self.has_left and not self._timeout.expired():
            self._timeout.reschedule(None)

    def stop(self) -> None:
        self._pending.cancel()


class Forwarder:
    """The ASGI app behind the guard of an upstream that has a URL."""

    def __init__(
        self,
        url: str,
        pool: Pool,
        credentials: Credentials,
        *,
        timeout: float,
        sends_identity: bool | None,
        is_on_login_origin: bool,
    ) -> None:
        """If `sends_identity` is None, any upstream is told who calls but one that is an MCP service."""
        parsed = urls.parse(url)
        self._url = URL(parsed.origin + parsed.target, encoded=True)
        self._url_for_log = parsed.origin + parsed.path
        # The certificate authorities are those that httpx trusts elsewhere: certifi's, or those in SSL_CERT_FILE.
        self._tls: ssl.SSLContext | bool = httpx.create_ssl_context() if parsed.scheme == "https" else True
        self._pool = pool
        self._credentials = credentials
        self._timeout = timeout
        self._sends_identity = sends_identity
        self._is_on_login_origin = is_on_login_origin

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._forward(scope, receive, send)
        except UpstreamError as error:
            log.error("%s %s: %s", error.description, self._url_for_log, error.detail)
            await error_response(error.status, "bad_gateway", error.description)(scope, receive, send)

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        relay = partial(self._relay, scope, (await receive())["body"], receive, send)
        try:
            credentials = await self._credentials.for_request(
                scope[context.SCOPE_KEY], scope.get(elicitation.SCOPE_KEY)
            )
            if credentials.mcp_token:
                await self._relay_to_service(scope[elicitation.SCOPE_KEY], relay, credentials)
            else:
                await relay(credentials)
            return
        except CredentialRefusedError:
            if not credentials.advice_if_refused:
                raise
            failure = credentials.advice_if_refused
        except NoConnectionError as error:
            failure = str(error)
        await no_connection_response(scope, failure)(scope, receive, send)

    async def _relay_to_service(
        self,
        state: elicitation.RequestState,
        relay: Callable[[RequestCredentials], Awaitable[None]],
        credentials: RequestCredentials,
    ) -> None:
        """For an upstream that is an MCP service: act on its 401, and on its demand for scopes, as a client would."""
        try:
            try:
                await relay(credentials)
            except CredentialRefusedError:
                await relay(await self._renew_for_repeat(state, credentials.mcp_token))
        except ScopesDemandedError as demand:
            # This raises NoConnectionError with a link, unless the user has given those scopes.
            await self._credentials.for_request(state.caller, state, scopes=demand.scopes)
            demanded = text.clean(" ".join(demand.scopes))
            raise NoConnectionError(f"The MCP server demands {demanded}, which you have given it. Try again.") from None

    async def _renew_for_repeat(self, state: elicitation.RequestState, refused_token: str) -> RequestCredentials:
        """Raises NoConnectionError if the request is not to be sent again."""
        renewing = self._credentials.for_request(state.caller, state, refused=refused_token)
        if not any(message.get("method") == "tools/call" for message in state.messages):
            return await renewing
        try:
            await renewing
            advice = "It has been renewed, so a new call should work."
        except NoConnectionError as error:
            advice = str(error)
            state.link = None  # After an elicitation, the client would repeat the call by itself.
        raise NoConnectionError(f"The MCP server refused your token. {_CALL_MAY_HAVE_RUN} {advice}")

    def _headers_for_upstream(self, scope: Scope, credentials: RequestCredentials) -> dict[str, str]:
        """Host comes from the upstream's URL. The identity is set last, so that nothing can replace it."""
        headers: dict[str, str] = {}
        for name, value in scope["headers"]:
            if _TO_UPSTREAM.fullmatch(name) or name.startswith(_PARAM_HEADER_PREFIX):
                key = name.decode()
                decoded = value.decode(errors="replace")
                headers[key] = f"{headers[key]}, {decoded}" if key in headers else decoded
        headers["accept-encoding"] = "identity"
        headers.update(credentials.headers)
        if self._sends_identity or (self._sends_identity is None and not credentials.mcp_token):
            headers.update(_identity_headers(scope[context.SCOPE_KEY]))
        return headers

    async def _relay(
        self, scope: Scope, body: bytes, receive: Receive, send: Send, credentials: RequestCredentials
    ) -> None:
        """Send the request once, and pass the response on. The timeout ends when it is whole, or a stream begins."""
        headers = self._headers_for_upstream(scope, credentials)
        reservation = large_replies.Reservation()
        try:
            async with asyncio.timeout(self._timeout) as timeout:
                client = _ClientWatch(receive, timeout)
                try:
                    # aiohttp repeats only idempotent methods when a kept connection turns out to be closed.
                    async with self._pool.session.request(
                        scope["method"],
                        self._url,
                        headers=headers,
                        data=body or None,
                        allow_redirects=False,
                        ssl=self._tls,
                    ) as response:
                        _require_usable(response, scope["method"], headers)
                        if credentials.mcp_token:
                            _require_enough_scopes(response)
                        if _content_type(response) == "text/event-stream":
                            client.lift_deadline()
                            await self._relay_stream(response, send)
                            return
                        content = await _read_body(response, reservation)
                finally:
                    client.stop()
            if self._is_on_login_origin and _content_type(response) != "application/json":
                content = _without_foreign_body(response, content)
            await send(self._start_of(response, scope["method"], len(content)))
            await send({"type": "http.response.body", "body": content})
        except TimeoutError as error:
            if not client.has_left:
                raise _timed_out(error, self._timeout) from None
        except aiohttp.ClientError as error:
            raise _failed(error) from None
        finally:
            reservation.resize(0)

    async def _relay_stream(self, response: aiohttp.ClientResponse, send: Send) -> None:
        await send(
            {"type": "http.response.start", "status": response.status, "headers": self._headers_for_client(response)}
        )
        is_first = True
        try:
            async for chunk in response.content.iter_any():  # Sending waits for a slow client, so nothing piles up.
                if is_first and _ENDPOINT_EVENT.search(chunk, 0, 1000):
                    records.log_now_and_then(f"{self._url_for_log} sent an endpoint event", OLD_TRANSPORT)
                is_first = False
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        except aiohttp.ClientError as error:  # A stream that breaks just ends, and the client resumes it.
            records.log_now_and_then(f"A stream from {self._url_for_log} broke off", str(error))
        await send({"type": "http.response.body", "body": b""})

    def _start_of(self, response: aiohttp.ClientResponse, method: str, length: int) -> dict[str, object]:
        headers = self._headers_for_client(response)
        if method != "HEAD" and response.status != 204:
            headers.append((b"content-length", b"%d" % length))
        return {"type": "http.response.start", "status": response.status, "headers": headers}

    def _headers_for_client(self, response: aiohttp.ClientResponse) -> list[tuple[bytes, bytes]]:
        headers = [
            (name.lower(), value)
            for name, value in response.raw_headers
            if _TO_CLIENT.fullmatch(name.lower()) and not _CONTROL_BYTE.search(value)
        ]
        if not self._is_on_login_origin:
            return headers
        # We write the type ourselves: of several in one header, a browser takes the last.
        headers = [header for header in headers if header[0] != b"content-type"]
        if _content_type(response) in _MCP_TYPES:
            headers.append((b"content-type", _content_type(response).encode()))
        return headers


def _content_type(response: aiohttp.ClientResponse) -> str:
    """aiohttp's own property raises IndexError for some parameters, such as `a*`."""
    return response.headers.get("content-type", "").partition(";")[0].strip().lower()


def _without_foreign_body(response: aiohttp.ClientResponse, content: bytes | bytearray) -> bytes:
    """On the origin of the sign-in pages, only MCP's own types pass. Some SDKs send a 202 or a 404 as plain text."""
    if response.status == 200 and content:
        description = f"The MCP server's reply is neither JSON nor an event stream. {_MAY_HAVE_RUN}"
        raise UpstreamError(502, description, f"it is {_content_type(response)}; check the upstream URL's path")
    return b""


def _identity_headers(caller: context.Caller) -> dict[str, str]:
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


def _require_usable(response: aiohttp.ClientResponse, method: str, sent_headers: Mapping[str, str]) -> None:
    status = response.status
    # Passed on, a 401 would make the client sign in again, which cannot help.
    if status == 401:
        raise CredentialRefusedError(
            502, "The MCP server refused the proxy's credential, or wants one.", _GIVE_CREDENTIAL
        )
    if 300 <= status < 400:
        location = response.headers.get("location", "").partition("?")[0]  # The query may hold a credential.
        detail = f"make {text.clean(location)} the upstream URL"
        raise UpstreamError(502, "The MCP server answered with a redirect, which is not followed.", detail)
    if method == "POST" and (status == 405 or (status == 404 and _is_no_mcp_404(response, sent_headers))):
        description = f"The MCP server answered a POST with {status}, so its URL is wrong or it is too old. "
        raise UpstreamError(502, description + OLD_TRANSPORT, "check the upstream URL's path, which is often /mcp")


def _require_enough_scopes(response: aiohttp.ClientResponse) -> None:
    """RFC 6750 §3.1"""
    if response.status != 403:
        return
    for challenge in challenges.parse(", ".join(response.headers.getall("www-authenticate", ()))):
        if challenge.params.get("error") == "insufficient_scope" and challenge.params.get("scope", "").split():
            raise ScopesDemandedError(challenge.params["scope"].split())


def _is_no_mcp_404(response: aiohttp.ClientResponse, sent_headers: Mapping[str, str]) -> bool:
    """MCP itself answers 404 for an unknown session, and from 2026-07-28 on, in JSON, for an unknown method."""
    may_be_unknown_method = "mcp-method" in sent_headers and _content_type(response) == "application/json"
    return "mcp-session-id" not in sent_headers and not may_be_unknown_method


async def _read_body(response: aiohttp.ClientResponse, reservation: large_replies.Reservation) -> bytes | bytearray:
    body = large_replies.HeldBody()
    try:
        while part := await response.content.readany():
            body.add(part, reservation)
    except InputError as error:
        raise UpstreamError(
            502, f"The MCP server's reply cannot be passed on: {error}. {_MAY_HAVE_RUN}", error
        ) from None
    return body.for_sending()


def _timed_out(error: TimeoutError, seconds: float) -> UpstreamError:
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return UpstreamError(504, "The MCP server did not accept a connection in time.", "check its address")
    description = f"The MCP server did not answer within the proxy's timeout of {seconds:g} seconds. {_MAY_HAVE_RUN}"
    return UpstreamError(504, description, "raise the timeout if its tools are that slow")


def _failed(error: aiohttp.ClientError) -> UpstreamError:
    """The detail never quotes the error's own text where that may hold the URL's query, and so a credential."""
    if not isinstance(error, aiohttp.ClientConnectorError):
        return UpstreamError(502, f"The MCP server broke off its answer. {_MAY_HAVE_RUN}", type(error).__name__)
    if error.errno in (errno.EMFILE, errno.ENFILE):
        return UpstreamError(503, "The proxy has reached its limit of open files.", "raise `ulimit -Hn`")
    detail = certificates.remedy(error, "SSL_CERT_FILE") or str(error)
    return UpstreamError(502, "The MCP server cannot be reached.", detail)
