"""Passing a request that the guard has admitted on to one upstream, and its reply back."""

import asyncio
import logging
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import httpx
from starlette.types import Receive, Scope, Send

from authsrv.guard import NoConnectionError, context, elicitation, resource_metadata
from authsrv.guard.outbound import MAX_MESSAGE
from authsrv.protocol import jsonrpc, urls
from authsrv.proxy.credentials import Credentials

log = logging.getLogger(__name__)

CONNECT_TIMEOUT = 5
# Allowlists. No name has an underscore, which some servers read as a dash.
_TO_UPSTREAM = re.compile(rb"accept|content-type|last-event-id|user-agent|traceparent|tracestate|mcp-[a-z0-9-]+")
_PARAM_HEADER = b"mcp-param-"
_TO_CLIENT = re.compile(
    rb"allow|cache-control|content-type|content-encoding|retry-after|x-accel-buffering|mcp-[a-z0-9-]+"
)


class UpstreamError(Exception):
    def __init__(self, status: int, public: str, detail: object) -> None:
        self.status, self.public, self.detail = status, public, detail


class CredentialRefusedError(UpstreamError):
    pass


def identity(who: context.Caller) -> dict[str, str]:
    return {
        "x-authsrv-subject": quote(who.subject),
        "x-authsrv-username": quote(who.username or "", safe="@"),
        "x-authsrv-client-id": who.client_id,
        "x-authsrv-scopes": " ".join(who.scopes),
        "x-authsrv-groups": ",".join(who.groups),
        "x-authsrv-actors": " ".join(who.actors),
    }


class Forwarder:
    def __init__(self, upstream: str, resource: str, credentials: Credentials, timeout: float) -> None:
        self._upstream, self._credentials, self._timeout = upstream, credentials, timeout
        self._path = urls.parse(resource).path.rstrip("/")
        # A bare transport has no cookie jar, which would replay one user's cookie for the next.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=2)
        self._transport = httpx.AsyncHTTPTransport(limits=limits)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if quote(scope["path"]).rstrip("/") != self._path and scope["path"].rstrip("/") != self._path:
            missing = {"error": "not_found", "error_description": f"The MCP server is at {self._path or '/'}."}
            return await resource_metadata.json_response(missing, 404)(scope, receive, send)
        body = (await receive())["body"]
        # The guard has read the whole body, so the next thing received is the client leaving.
        tasks = [asyncio.ensure_future(self._serve(scope, body, receive, send)), asyncio.ensure_future(receive())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if tasks[0].done():
                tasks[0].result()
        except UpstreamError as error:
            log.error("%s %s: %s", error.public, self._upstream.partition("?")[0], error.detail)
            failure = {"error": "bad_gateway", "error_description": error.public}
            await resource_metadata.json_response(failure, error.status)(scope, receive, send)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _serve(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        who = scope[context.SCOPE_KEY]
        asking: Any = scope.get(elicitation.SCOPE_KEY)
        try:
            shown = await self._credentials.shown(who, asking)
            return await self._relay(self._request(scope, body, shown.headers), send)
        except CredentialRefusedError:
            if not (said := shown.if_refused):
                raise
        except NoConnectionError as error:
            said = str(error)
        ids = [jsonrpc.request_id(one) for one in asking.messages if "method" in one and "id" in one]
        errors = [jsonrpc.RpcError(jsonrpc.INTERNAL_ERROR, said, request_id=one).reply() for one in ids or [None]]
        asking.failure = said
        await resource_metadata.json_response(errors if len(asking.messages) > 1 else errors[0], 200 if ids else 403)(
            scope, receive, send
        )

    def _request(self, scope: Scope, body: bytes, credentials: Mapping[str, str]) -> httpx.Request:
        """Its URL and Host come from the configuration, and the identity goes on last."""
        headers = httpx.Headers(
            [one for one in scope["headers"] if _TO_UPSTREAM.fullmatch(one[0]) or one[0].startswith(_PARAM_HEADER)]
        )
        headers.update({"accept-encoding": "identity", **credentials, **identity(scope[context.SCOPE_KEY])})
        extensions = {"timeout": {"connect": CONNECT_TIMEOUT}}
        return httpx.Request(scope["method"], self._upstream, headers=headers, content=body, extensions=extensions)

    async def _relay(self, request: httpx.Request, send: Send) -> None:
        response, started = None, False
        try:
            async with asyncio.timeout(self._timeout):
                response = await self._transport.handle_async_request(request)
                _require_usable(response)
                is_stream = response.headers.get("content-type", "").lower().startswith("text/event-stream")
                body = b"" if is_stream else await _read(response)
            headers = [
                (name.lower(), value) for name, value in response.headers.raw if _TO_CLIENT.fullmatch(name.lower())
            ]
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


def _require_usable(response: httpx.Response) -> None:
    # Passed on, a 401 would send the client round to sign in again, to no end.
    if response.status_code == 401:
        raise CredentialRefusedError(
            502, "The MCP server refused the proxy's credential.", "set or correct its credential"
        )
    if response.is_redirect:
        detail = f"make {response.headers.get('location')} the upstream URL"
        raise UpstreamError(502, "The MCP server answered with a redirect, which is not followed.", detail)


async def _read(response: httpx.Response) -> bytes:
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += chunk
        if len(body) > MAX_MESSAGE:
            raise UpstreamError(502, "The MCP server's reply is too large.", f"over {MAX_MESSAGE // 2**20} MiB")
    return bytes(body)
