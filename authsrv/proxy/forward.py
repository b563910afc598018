"""Passing a request that the guard has admitted on to one upstream, and its reply back."""

import asyncio
import logging
import re
from collections.abc import Mapping
from urllib.parse import quote

import httpx
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from authsrv.guard import NoConnectionError, context, elicitation
from authsrv.guard.outbound import MAX_MESSAGE
from authsrv.guard.responses import json_response
from authsrv.protocol import jsonrpc, urls
from authsrv.proxy.credentials import Credentials

log = logging.getLogger(__name__)

CONNECT_TIMEOUT = 5
# Allowlists. They match no underscore, which CGI and WSGI servers do not tell from a dash.
_TO_UPSTREAM = re.compile(rb"accept|content-type|last-event-id|user-agent|traceparent|tracestate|mcp-[a-z0-9-]+")
_PARAM_HEADER_PREFIX = b"mcp-param-"  # A tool's schema chooses the rest of the name, so it may have any character.
_TO_CLIENT = re.compile(
    rb"allow|cache-control|content-type|content-encoding|retry-after|x-accel-buffering|mcp-[a-z0-9-]+"
)


class UpstreamError(Exception):
    """The upstream gave no reply that can be passed on. `description` is for the client, and `detail` for the log."""

    def __init__(self, status: int, description: str, detail: object) -> None:
        self.status = status
        self.description = description
        self.detail = detail


class CredentialRefusedError(UpstreamError):
    pass


def _identity_headers(caller: context.Caller) -> dict[str, str]:
    return {
        "x-authsrv-subject": quote(caller.subject),
        "x-authsrv-username": quote(caller.username or "", safe="@"),
        "x-authsrv-client-id": caller.client_id,
        "x-authsrv-scopes": " ".join(caller.scopes),
        "x-authsrv-groups": ",".join(caller.groups),
        "x-authsrv-actors": " ".join(caller.actors),
    }


class Forwarder:
    """The ASGI app behind each of the proxy's guards."""

    def __init__(self, upstream_url: str, resource: str, credentials: Credentials, timeout: float) -> None:
        self._upstream_url = upstream_url
        self._credentials = credentials
        self._timeout = timeout
        self._resource_path = urls.parse(resource).path.rstrip("/")
        # A bare transport has no cookie jar, which would replay one user's cookie for the next.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=2)
        self._transport = httpx.AsyncHTTPTransport(limits=limits)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"].rstrip("/")
        if self._resource_path not in (path, quote(path)):
            description = f"The MCP server is at {self._resource_path or '/'}."
            await _error_response(404, "not_found", description)(scope, receive, send)
            return
        body = (await receive())["body"]
        forwarding = asyncio.ensure_future(self._forward(scope, body, receive, send))
        # The guard hands over the whole body at once, so the next thing received is the client's disconnect.
        disconnect = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([forwarding, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if forwarding.done():
                forwarding.result()  # Raises what the task raised.
        except UpstreamError as error:
            log.error("%s %s: %s", error.description, self._upstream_url.partition("?")[0], error.detail)
            await _error_response(error.status, "bad_gateway", error.description)(scope, receive, send)
        finally:
            forwarding.cancel()
            disconnect.cancel()
            await asyncio.wait([forwarding, disconnect])

    async def _forward(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        try:
            credentials = await self._credentials.for_request(
                scope[context.SCOPE_KEY], scope.get(elicitation.SCOPE_KEY)
            )
            await self._relay(self._upstream_request(scope, body, credentials.headers), send)
            return
        except CredentialRefusedError:
            if not credentials.advice_if_refused:
                raise
            failure = credentials.advice_if_refused
        except NoConnectionError as error:
            failure = str(error)
        # As when a tool fails for want of a connection, the guard may put an elicitation in this error's place.
        state: elicitation.RequestState = scope[elicitation.SCOPE_KEY]
        state.failure = failure
        await _rpc_error_response(state.messages, failure)(scope, receive, send)

    def _upstream_request(self, scope: Scope, body: bytes, credentials: Mapping[str, str]) -> httpx.Request:
        """The URL and Host come from the configuration. The identity is set last, so that nothing can replace it."""
        headers = httpx.Headers([(name, value) for name, value in scope["headers"] if _goes_to_upstream(name)])
        headers["accept-encoding"] = "identity"
        headers.update(credentials)
        headers.update(_identity_headers(scope[context.SCOPE_KEY]))
        extensions = {"timeout": {"connect": CONNECT_TIMEOUT}}
        return httpx.Request(scope["method"], self._upstream_url, headers=headers, content=body, extensions=extensions)

    async def _relay(self, request: httpx.Request, send: Send) -> None:
        """Send the request, and pass the response on. The timeout does not apply to the body of an event stream."""
        response = None
        started = False
        try:
            async with asyncio.timeout(self._timeout):
                response = await self._transport.handle_async_request(request)
                _require_usable(response)
                is_stream = response.headers.get("content-type", "").lower().startswith("text/event-stream")
                body = b"" if is_stream else await _read_body(response)
            headers = _headers_for_client(response)
            await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
            started = True
            if is_stream:
                async for chunk in response.aiter_raw():  # Sending waits for a slow client, so nothing piles up.
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
        except (TimeoutError, httpx.TimeoutException) as error:
            raise UpstreamError(504, "The MCP server did not answer in time.", repr(error)) from None
        except httpx.HTTPError as error:
            if not started:  # A stream that breaks just ends, and the client resumes it.
                raise UpstreamError(502, "The MCP server cannot be reached.", repr(error)) from None
        finally:
            if response is not None:
                await response.aclose()
        await send({"type": "http.response.body", "body": body})

    async def aclose(self) -> None:
        await self._transport.aclose()


def _goes_to_upstream(name: bytes) -> bool:
    return _TO_UPSTREAM.fullmatch(name) is not None or name.startswith(_PARAM_HEADER_PREFIX)


def _headers_for_client(response: httpx.Response) -> list[tuple[bytes, bytes]]:
    return [(name.lower(), value) for name, value in response.headers.raw if _TO_CLIENT.fullmatch(name.lower())]


def _error_response(status: int, error: str, description: str) -> Response:
    return json_response({"error": error, "error_description": description}, status)


def _rpc_error_response(messages: list[jsonrpc.Message], description: str) -> Response:
    """A JSON-RPC error for each request among the messages. If there is none, one error without an id, and a 403."""
    ids = [jsonrpc.request_id(message) for message in messages if "method" in message and "id" in message]
    status = 200 if ids else 403
    errors = [jsonrpc.RpcError(jsonrpc.INTERNAL_ERROR, description, request_id=id_).reply() for id_ in ids or [None]]
    is_batch = len(messages) > 1
    return json_response(errors if is_batch else errors[0], status)


def _require_usable(response: httpx.Response) -> None:
    # Passed on, a 401 would make the client sign in again, which cannot help.
    if response.status_code == 401:
        raise CredentialRefusedError(
            502, "The MCP server refused the proxy's credential.", "set or correct its credential"
        )
    if response.is_redirect:
        detail = f"make {response.headers.get('location')} the upstream URL"
        raise UpstreamError(502, "The MCP server answered with a redirect, which is not followed.", detail)


async def _read_body(response: httpx.Response) -> bytes:
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += chunk
        if len(body) > MAX_MESSAGE:
            raise UpstreamError(502, "The MCP server's reply is too large.", f"over {MAX_MESSAGE // 2**20} MiB")
    return bytes(body)
