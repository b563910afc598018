"""The app's reply on its way out: session and event ids are sealed, and each JSON-RPC message goes to the editor."""

import re

from starlette.types import Message, Send

from authsrv.guard.call import open_calls
from authsrv.guard.call.request import Request
from authsrv.guard.editing import Editor
from authsrv.guard.http import large_replies, responses
from authsrv.guard.http.large_replies import LARGE, MAX_MESSAGE, HeldBody
from authsrv.guard.issuer.rule_follower import RuleFollower
from authsrv.guard.log import log
from authsrv.protocol import jsontext
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp import sse

# RFC 9111 §3.5: only these let a shared cache keep the response to a request that had a token.
_LETS_SHARED_CACHES_STORE = re.compile(
    rb"^(?!.*(?:no-store|private(?!\s*=))).*(?:public|s-maxage|must-revalidate)", re.IGNORECASE
)


class Reply:
    """Stands between the app and the ASGI `send` of one request."""

    def __init__(self, request: Request, send: Send, tool_rules: RuleFollower) -> None:
        self.status: int | None = None
        """Set once the status and headers have gone to the client."""
        self.failed = False
        """The app sent something that cannot be passed on."""
        self.redirected_to: str | None = None
        """The app redirected to the same path, with or without a trailing slash. The client was sent nothing."""
        self.editor = Editor(request, tool_rules)
        self._request = request
        self._send_to_client = send
        self._followed_redirect = False
        self._event_stream: sse.Rewriter | None = None
        self._stream_ended = False
        self._is_amid_message = False
        self._json_start: Message | None = None
        self._json_parts: HeldBody | None = None
        self._reservation: large_replies.Reservation | None = None

    @property
    def is_open_stream(self) -> bool:
        """Whether the client is reading an event stream to which an event can be added."""
        return self._event_stream is not None and not self._stream_ended and not self._is_amid_message

    def follow_redirect(self) -> str:
        """Get ready for the app's second reply, and return the path to call it with."""
        path = str(self.redirected_to)
        self.redirected_to = None
        self._followed_redirect = True
        return path

    async def send(self, message: Message) -> None:
        if self.redirected_to or self.failed:
            return
        try:
            if message["type"] == "http.response.start":
                outgoing = self._on_start(message)
            elif self._json_start:
                outgoing = self._on_json_body(self._json_start, message)
            else:
                outgoing = self._on_other_body(message)
            for message in outgoing:
                if len(message.get("body", b"")) > LARGE:
                    await self._send_large(message)
                else:
                    await self._send_to_client(message)
        except InputError as error:
            log.error("The MCP app's reply cannot be passed on: %s.", error)
            self.failed = True
            raise

    async def _send_large(self, message: Message) -> None:
        stream = self._event_stream
        if stream:
            self._reserve().resize(stream.buffered_bytes + len(message["body"]))
        self._is_amid_message = True
        await large_replies.send_in_pieces(self._send_to_client, message)
        self._is_amid_message = False
        if stream:
            self._reserve().resize(stream.buffered_bytes)

    def _reserve(self) -> large_replies.Reservation:
        if self._reservation is None:
            self._reservation = large_replies.Reservation()
        return self._reservation

    def release(self) -> None:
        """Call this when the request has ended."""
        if self._reservation:
            self._reservation.resize(0)

    async def end_with_error(self, description: str) -> None:
        """The app was stopped. Answer each JSON-RPC request with an error, in whichever way is still open."""
        request = self._request
        if self.status is None:
            response = responses.rpc_error_response(request.messages, description)
            await response(request.scope, request.receive, request.send)
        elif self.is_open_stream:
            errors = [] if request.only_listens else responses.rpc_errors(request.messages, description)
            events = b"".join(b"event: message\ndata: %s\n\n" % jsontext.dumps(error) for error in errors)
            await request.send({"type": "http.response.body", "body": events})

    def _rewrite(self, payload: bytes) -> bytes | None:
        rewritten = self.editor.rewrite(payload)
        if rewritten and self._request.calls:
            open_calls.note_replies(self._request.calls, rewritten)
        return rewritten

    # Each _on_* method takes one ASGI message from the app, and returns those to send to the client now.

    def _on_start(self, start: Message) -> list[Message]:
        headers: dict[bytes, bytes] = dict(start.get("headers", ()))
        if start["status"] in (307, 308):
            self.redirected_to = self._trailing_slash_redirect(headers.get(b"location", b""))
        if b"mcp-session-id" in headers:
            sealed = self._request.token_state.owner.seal_session_id(headers[b"mcp-session-id"])
            start = _with_header(start, b"mcp-session-id", sealed)

        if b"cache-control" in headers and _LETS_SHARED_CACHES_STORE.search(_all_cache_control(start)):
            start = _with_header(start, b"cache-control", b"private, no-cache")
        content_type = headers.get(b"content-type", b"").lower()
        is_json_rpc = self._request.messages and content_type.startswith(b"application/json")
        is_event_stream = not is_json_rpc and content_type.startswith(b"text/event-stream")
        if (is_json_rpc or is_event_stream) and headers.get(b"content-encoding", b"identity") != b"identity":
            raise InputError("it is compressed; put compression outside the guard")
        if self._request.list_methods and start["status"] == 200 and not (is_json_rpc or is_event_stream):
            self.editor.refuse_unreadable_list()
        if is_json_rpc:
            self._json_start = start  # Held back until the body is whole, since its length may change.
        elif is_event_stream:
            owner = self._request.token_state.owner
            self._event_stream = sse.Rewriter(owner.seal_event_id, self._rewrite, MAX_MESSAGE)
            start = _without_header(start, b"content-length")
        if self._json_start or self.redirected_to:
            return []
        self.status = start["status"]
        return [start]

    def _trailing_slash_redirect(self, location: bytes) -> str | None:
        """The path that `location` leads to, if it is the resource's own with the trailing slash added or removed."""
        if self._followed_redirect or not self._request.is_at_resource:
            return None
        path: str = self._request.scope["path"]
        other_path = path.removesuffix("/") if path.endswith("/") else f"{path}/"
        if path and location.partition(b"?")[0].endswith(other_path.encode()):
            return other_path
        return None

    def _on_json_body(self, start: Message, message: Message) -> list[Message]:
        if message.get("more_body") or self._json_parts:
            parts = self._collect(message.get("body", b""))
            if message.get("more_body"):
                return []
            message = {"type": "http.response.body", "body": parts.for_sending()}
        body = message.get("body", b"")
        rewritten = self._rewrite(body)
        if rewritten is not body:
            message = {"type": "http.response.body", "body": _in_place_of(body, rewritten or b"")}
            start = _with_header(start, b"content-length", b"%d" % len(message["body"]))
            if self.editor.error_replaced:
                start["status"] = 200
        self.status = start["status"]
        return [start, message]

    def _collect(self, part: bytes) -> HeldBody:
        if self._json_parts is None:
            self._json_parts = HeldBody()
        self._json_parts.add(part, self._reserve())
        return self._json_parts

    def _on_other_body(self, message: Message) -> list[Message]:
        if self._event_stream and "body" in message:
            message = {**message, "body": self._event_stream.feed(message["body"])}
            self._reserve().resize(self._event_stream.buffered_bytes)
        self._stream_ended = not message.get("more_body")
        return [message]


def _in_place_of(body: bytes | HeldBody, rewritten: bytes) -> bytes | HeldBody:
    """Reuse a held body's memory, so that a slow client does not keep both versions alive."""
    if not isinstance(body, HeldBody):
        return rewritten
    body.clear()
    body.extend(rewritten)
    return body.for_sending()


def _without_header(start: Message, name: bytes) -> Message:
    return {**start, "headers": [header for header in start["headers"] if header[0] != name]}


def _all_cache_control(start: Message) -> bytes:
    return b",".join(value for name, value in start["headers"] if name == b"cache-control")


def _with_header(start: Message, name: bytes, value: bytes) -> Message:
    changed = _without_header(start, name)
    changed["headers"].append((name, value))
    return changed
