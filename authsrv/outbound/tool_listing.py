"""Asking an MCP server of either era for its tools, as authsrv itself and for no user."""

import asyncio
import json
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from typing import Any

from authsrv.outbound import survey
from authsrv.protocol import credential_headers, jsontext, text
from authsrv.protocol.mcp import jsonrpc, sse, tools
from authsrv.protocol.mcp.jsonrpc import JsonObject, object_at

MAX_SIZE = 8 * 2**20
"""Of one reply, and of all the pages of a list together."""
_CLOSE_WITHIN = 2
MAX_PAGES = 100
_MODERN_META = {jsonrpc.VERSION_KEY: jsonrpc.MODERN_SINCE, jsonrpc.CAPABILITIES_KEY: {}}


class ListingError(Exception):
    """The message follows "The MCP server", as in "answered 500"."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status

    @property
    def wants_sign_in(self) -> bool:
        return self.status in (401, 403)


@dataclass(frozen=True)
class OpenResponse:
    status: int
    headers: Mapping[str, str]
    chunks: AsyncIterable[bytes]


Exchange = Callable[[str, dict[str, str], bytes | None], AbstractAsyncContextManager[OpenResponse]]
"""Given a method, headers and a body, it sends one HTTP request to the server. It raises ListingError if it cannot."""


async def all_pages(ask: Callable[[JsonObject], Awaitable[JsonObject]], method: str = "tools/list") -> list[Any]:
    """`ask` sends that method with these parameters, and returns the JSON-RPC response."""
    key = jsonrpc.KEY_OF_LIST[method]
    listed: list[Any] = []
    params: JsonObject = {}
    size = 0
    for _ in range(MAX_PAGES):
        response = await ask(params)
        if object_at(response, "error").get("code") == jsonrpc.METHOD_NOT_FOUND:  # It has no such things.
            break
        result = object_at(response, "result")
        if not isinstance(result.get(key), list):
            code = object_at(response, "error").get("code")  # Its message may quote the key that we sent.
            what = f"the error {code}" if isinstance(code, int) else "no list"
            raise ListingError(f"answered {method} with {what}")
        size += len(jsontext.encode_message(result[key]))
        if size > MAX_SIZE:
            raise ListingError(f"lists more than {MAX_SIZE // 2**20} MiB of {key}")
        listed += result[key]
        if not result.get("nextCursor") or len(listed) >= tools.MAX_TOOLS:
            break
        params = {"cursor": result["nextCursor"]}
    return listed[: tools.MAX_TOOLS]


async def over_http(exchange: Exchange) -> list[Any]:
    """Raises ListingError."""
    session = _Session(exchange)
    try:
        await session.open()
        return await all_pages(session.list_tools)
    finally:
        await session.close()


class _Session:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._headers = survey.ACCEPT | {"content-type": "application/json"}
        self._meta: JsonObject = {}
        self._last_id = 1

    async def open(self) -> None:
        """A server that speaks only MCP 2026-07-28 refuses `initialize`, and needs no opening."""
        try:
            version = object_at(await self._post(survey.INITIALIZE), "result").get("protocolVersion")
        except ListingError as error:
            if error.status not in (400, 404):
                raise
            version = None
        if credential_headers.is_one_ascii_line(version):
            self._headers["mcp-protocol-version"] = str(version)
            await self._post({"jsonrpc": "2.0", "method": "notifications/initialized"})
        else:
            self._headers |= {"mcp-protocol-version": jsonrpc.MODERN_SINCE, "mcp-method": "tools/list"}
            self._meta = {"_meta": _MODERN_META}

    async def list_tools(self, params: JsonObject) -> JsonObject:
        self._last_id += 1
        request = {"jsonrpc": "2.0", "id": self._last_id, "method": "tools/list", "params": params | self._meta}
        return await self._post(request)

    async def close(self) -> None:
        if "mcp-session-id" in self._headers:
            with suppress(ListingError, TimeoutError):
                async with asyncio.timeout(_CLOSE_WITHIN), self._exchange("DELETE", self._headers, None):
                    pass

    async def _post(self, message: Mapping[str, Any]) -> JsonObject:
        async with self._exchange("POST", self._headers, jsontext.dumps(message)) as response:
            session_id = response.headers.get("mcp-session-id")
            if session_id and credential_headers.is_one_ascii_line(session_id):
                self._headers["mcp-session-id"] = session_id
            if "id" not in message:
                return {}
            answer = await _read_answer(response, message["id"]) if response.status in (200, 404) else None
        if answer is None:
            raise ListingError(_describe(response), response.status)
        return answer


def _describe(response: OpenResponse) -> str:
    if response.status == credential_headers.LOOP_DETECTED:
        return "is authsrv itself"
    if response.status == 200:
        return "answered 200, and not as an MCP server does; check the URL's path, which is often /mcp"
    if response.status in (404, 405):
        return f"answered {response.status}; check the URL's path, which is often /mcp"
    if 300 <= response.status < 400:
        location = response.headers.get("location", "").partition("?")[0]  # The query may hold a credential.
        return f"redirects to {text.clean(location)}, which is not followed; give that URL"
    return f"answered {response.status}"


async def _read_answer(response: OpenResponse, request_id: int) -> JsonObject | None:
    """A stream may have other messages first, and may stay open afterwards."""
    is_stream = response.headers.get("content-type", "").lower().startswith("text/event-stream")
    parts: list[bytes] = []
    events = sse.Rewriter(lambda event_id: event_id, parts.append, MAX_SIZE + 1)
    size = 0
    async for chunk in response.chunks:
        size += len(chunk)
        if size > MAX_SIZE:
            raise ListingError(f"sent more than {MAX_SIZE // 2**20} MiB in one reply")
        if not is_stream:
            parts.append(chunk)
            continue
        events.feed(chunk)
        while parts:
            if answer := _answer_in(parts.pop(), request_id):
                return answer
    return _answer_in(b"".join(parts), request_id)


def _answer_in(raw: bytes, request_id: int) -> JsonObject | None:
    try:
        message = json.loads(raw)
    except (ValueError, RecursionError):
        return None
    is_response = isinstance(message, dict) and ("result" in message or "error" in message)
    return message if is_response and message.get("id") in (request_id, None) and "jsonrpc" in message else None
