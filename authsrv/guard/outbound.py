"""A reply on its way out: ids are sealed, and lists are filtered. All else passes byte for byte."""

import json
from collections.abc import Set
from functools import partial
from typing import Any

from starlette.types import Message, Send

from authsrv.guard.issuer import log
from authsrv.guard.ownership import Owner
from authsrv.guard.permissions import Permissions
from authsrv.protocol import jsontext, sse
from authsrv.protocol.errors import InputError

MAX_MESSAGE = 64 * 2**20
_LISTS = {"tools": "tool", "prompts": "prompt", "resources": "resource", "resourceTemplates": "resource"}
_LIST_KEYS = (b'"tools"', b'"prompts"', b'"resource')


class Reply:
    """Stands in for ASGI's `send`."""

    _events: sse.Rewriter | None = None
    _held: Message | None = None
    _parts: bytearray | None = None
    start: Message | None = None
    """The status and headers, once they have been sent."""
    ended = failed = swallowing = False
    swallow_redirect_to = ""

    def __init__(self, send: Send, owner: Owner, is_rpc: bool, hide: Permissions | None, scopes: Set[str]) -> None:
        self._send, self._owner, self._is_rpc, self._hide, self._scopes = send, owner, is_rpc, hide, scopes

    @property
    def is_stream(self) -> bool:
        return self._events is not None

    async def __call__(self, message: Message) -> None:
        if self.swallowing or self.failed:
            return
        try:
            ready = self._process(message)
        except InputError as error:
            log.error("The MCP app's reply cannot be passed on: %s.", error)
            self.failed = True
            raise
        for one in ready:
            if one["type"] == "http.response.start":
                self.start = one
            else:
                self.ended = not one.get("more_body")
            await self._send(one)

    def _process(self, message: Message) -> tuple[Message, ...]:
        if message["type"] == "http.response.start":
            start = dict(message)
            return (start,) if self._open(start) else ()
        if message["type"] == "http.response.body":
            if self._held is not None:
                return self._buffer(self._held, message)
            if self._events is not None:
                return ({**message, "body": self._events.feed(message.get("body", b""))},)
        return (message,)

    def _open(self, start: Message) -> bool:
        """False if the headers must wait for the body."""
        headers: dict[bytes, bytes] = dict(start.get("headers", ()))
        if start["status"] in (307, 308) and self.swallow_redirect_to:
            location = headers.get(b"location", b"").partition(b"?")[0]
            self.swallowing = location.endswith(self.swallow_redirect_to.encode())
            return not self.swallowing
        if session := headers.get(b"mcp-session-id"):
            _replace(start, b"mcp-session-id", self._owner.seal_header("session", session))
        content_type = headers.get(b"content-type", b"").lower()
        is_stream = content_type.startswith(b"text/event-stream")
        if not is_stream and not (self._is_rpc and content_type.startswith(b"application/json")):
            return True
        if headers.get(b"content-encoding", b"identity") != b"identity":
            raise InputError("it is compressed; put compression outside the guard")
        if is_stream:
            self._events = sse.Rewriter(partial(self._owner.seal_header, "event"), self._rewrite, MAX_MESSAGE)
            if b"content-length" in headers:
                _replace(start, b"content-length", None)
        else:
            self._held = start
        return is_stream

    def _buffer(self, start: Message, message: Message) -> tuple[Message, ...]:
        body = message.get("body", b"")
        if message.get("more_body") or self._parts:
            self._parts = self._parts or bytearray()
            self._parts += body
            if len(self._parts) > MAX_MESSAGE:
                raise InputError(f"it is larger than {MAX_MESSAGE // 2**20} MiB")
            if message.get("more_body"):
                return ()
            body = bytes(self._parts)
        rewritten = self._rewrite(body) or b""
        if rewritten is not body:
            _replace(start, b"content-length", b"%d" % len(rewritten))
        self._held = None
        return start, {"type": "http.response.body", "body": rewritten}

    def _rewrite(self, payload: bytes) -> bytes | None:
        """Known by shape rather than by request id, since a reply may arrive on a resumed stream."""
        if b'"taskId' not in payload and not (self._hide and any(key in payload for key in _LIST_KEYS)):
            return payload
        try:
            value, original = json.loads(payload), json.loads(payload)
        except (ValueError, RecursionError):
            return payload
        kept = [one for one in (value if isinstance(value, list) else [value]) if self._keep(one)]
        if not kept:
            return None
        value = kept if isinstance(value, list) else kept[0]
        return payload if value == original else jsontext.dumps(value)

    def _keep(self, message: Any) -> bool:
        if not isinstance(message, dict):
            return True
        result = message.get("result")
        if self._hide and isinstance(result, dict):
            for key, kind in _LISTS.items():
                if isinstance(result.get(key), list):
                    result[key] = [
                        one for one in result[key] if self._hide.may_use(kind, _name(kind, one), self._scopes)
                    ]
                    result["cacheScope"] = "private"  # Else a shared cache may give this list to another caller.
        return self._owner.seal_tasks(message)


def _name(kind: str, item: Any) -> object:
    if not isinstance(item, dict):
        return None
    return item.get("uri") or item.get("uriTemplate") if kind == "resource" else item.get("name")


def _replace(start: Message, name: bytes, value: bytes | None) -> None:
    others = [header for header in start["headers"] if header[0] != name]
    start["headers"] = others if value is None else [*others, (name, value)]
