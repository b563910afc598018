"""Writing the response to one request. Its head and each of its replies are shown to the steps on the way."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import msgspec
from starlette.types import Message as AsgiMessage

from authsrv.guard.call.reply import Reply, ResponseHead
from authsrv.guard.call.request import Request
from authsrv.guard.http import large_replies, responses
from authsrv.guard.http.event_stream import EventStream
from authsrv.guard.http.large_replies import LARGE, MAX_MESSAGE, SENT_AT_ONCE, HeldBody
from authsrv.guard.http.memory import Reservation
from authsrv.guard.log import log
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp import message as mcp_message
from authsrv.protocol.mcp import sse
from authsrv.protocol.mcp.message import Message
from authsrv.protocol.mcp.plain_response import as_plain_response

HeaderList = Iterable[tuple[bytes, bytes]]

_NO_STORE = (b"cache-control", b"no-store")


class _Envelope(msgspec.Struct, gc=False):
    id: str | int | None = None
    method: str | None = None


_ENVELOPE = msgspec.json.Decoder(_Envelope)


async def discard(message: AsgiMessage) -> None:
    """An ASGI `send` for a response that nobody reads."""


class ResponseWriter(msgspec.Struct, eq=False):
    """A backend that has HTTP bytes calls `send`. One that has messages calls `send_json`, or streams them."""

    _request: Request
    _on_response: Sequence[Callable[[Request, ResponseHead], None]]
    _on_reply: Sequence[Callable[[Request, Reply], None]]
    _on_plain_reply: Sequence[Callable[[Request, Reply], None]]

    status: int | None = None
    """Set once the head has gone to the client."""
    failed: bool = False
    """The backend sent something that cannot be passed on. The call that it was sent in has raised InputError."""

    last_edit: Callable[[Reply], None] | None = None
    """A backend may set this, to adapt each reply to the client after the steps have seen it as the server wrote it."""

    _answered_ids: tuple[object, ...] = ()
    """Of the requests whose responses an event stream has carried."""
    _held_head: ResponseHead | None = None
    _held_body: HeldBody | None = None
    _reservation: Reservation | None = None

    # For HTTP bytes

    async def send(self, message: AsgiMessage) -> None:
        """An ASGI `send`."""
        if self.failed:
            return
        request = self._request
        try:
            if message["type"] == "http.response.start":
                if start := self._begin(message):
                    await request.send(start)
            elif self._held_head:
                is_whole = self._held_body is None and not message.get("more_body")
                body = message.get("body", b"") if is_whole else self._collect(message)
                if body is not None:
                    await self._send_json_body(self._held_head, body)
            elif request.stream and message["type"] == "http.response.body":
                await request.stream.feed(message.get("body", b""), is_last=not message.get("more_body"))
            elif len(message.get("body", b"")) > (SENT_AT_ONCE if request.messages else LARGE):
                await large_replies.send_in_pieces(request.send, message)
            else:
                await request.send(message)
        except InputError as error:
            self._fail(error)
            raise

    def _begin(self, start: AsgiMessage) -> AsgiMessage | None:
        """Return the ASGI message to send now. The head of JSON-RPC is held back, as the body's length may change."""
        request = self._request
        head = self._show_head(start)
        is_json_rpc = head.is_json and request.messages
        is_compressed = b"content-encoding" in head.headers and head.headers[b"content-encoding"] != b"identity"
        if is_compressed and (is_json_rpc or head.is_event_stream):
            raise InputError("it is compressed; put compression outside the guard")
        if is_json_rpc:
            self._held_head = head
            return None
        if head.is_event_stream:
            rewriter = sse.Rewriter(head.rewrite_event_id, self._edit_event, MAX_MESSAGE)
            request.stream = EventStream(request.send, rewriter, request.caller.subject)
            head.remove(b"content-length")
        self.status = head.status
        return head.start

    def _collect(self, message: AsgiMessage) -> bytes | None:
        """Return the whole body, or None while more is to come."""
        if self._held_body is None or self._reservation is None:
            self._held_body = HeldBody()
            self._reservation = Reservation(self._request.caller.subject)
        self._held_body.add(message.get("body", b""), self._reservation)
        return None if message.get("more_body") else self._held_body.for_sending()

    async def _send_json_body(self, head: ResponseHead, body: bytes) -> None:
        reply = Reply(body)
        edited = self._show_reply(reply)
        new_status = reply.status
        del reply  # What was parsed points into `body`, whose memory is reused below.
        if edited is not body:
            body = _in_place_of(body, edited or b"")
            head.set(b"content-length", b"%d" % len(body))
            head.start["status"] = new_status or head.status
        del edited  # A slow client should not keep both forms in memory.
        self.status = head.start["status"]
        await self._request.send(head.start)
        message = {"type": "http.response.body", "body": body}
        if len(body) > SENT_AT_ONCE:
            await large_replies.send_in_pieces(self._request.send, message)
        else:
            await self._request.send(message)

    def _edit_event(self, data: bytes) -> bytes | None:
        self._note_if_response(data)
        return self._show_reply(Reply(data))

    def _note_if_response(self, event_data: bytes) -> None:
        try:
            envelope = _ENVELOPE.decode(event_data)
        except (ValueError, RecursionError):
            return
        if envelope.method is None and len(self._answered_ids) < len(self._request.messages):
            self._answered_ids += (envelope.id,)

    # For messages

    async def send_json(self, replies: list[Reply], status: int = 200, headers: HeaderList = ()) -> None:
        """The whole response. This empties `replies`, so that a slow client does not keep them in memory."""
        start = _start(status, [(b"content-type", b"application/json"), _NO_STORE, *headers])
        try:
            head = self._show_head(start)
            body = mcp_message.join(self._show_all(replies) or [b""], is_batch=self._request.is_batch)
            head.start["headers"].append((b"content-length", b"%d" % len(body)))
        except InputError as error:
            self._fail(error)
            raise
        self.status = status
        await self._request.send(head.start)
        await self.send({"type": "http.response.body", "body": body})

    async def send_events(self, replies: list[Reply], headers: HeaderList = (), *, is_last: bool) -> None:
        """The first call begins an event stream, with `headers`. With no replies, the client gets a keep-alive."""
        if self.status is None:
            stream_headers = [(b"content-type", b"text/event-stream"), (b"x-accel-buffering", b"no"), _NO_STORE]
            await self.send(_start(200, [*stream_headers, *headers]))
        stream = self._request.stream
        if stream is None or not stream.is_open:
            return
        try:
            events = b"".join(map(sse.event, self._show_all(replies)))
            await stream.write(events or sse.KEEP_ALIVE, is_last=is_last)
        except InputError as error:
            self._fail(error)
            raise

    async def finish(self, messages: list[Message], status: int = 200, headers: HeaderList = ()) -> None:
        """End the response with these: as JSON, or on the stream if one has begun."""
        replies = list(map(Reply.of, messages))
        if self.status is None:
            await self.send_json(replies, status, headers)
        else:
            await self.send_events(replies, is_last=True)

    async def end_with_error(self, description: str) -> None:
        """The backend was stopped. Give each JSON-RPC request an error, in whichever way is still open.

        The steps do not see these errors, so the log says that the calls' outcome is unknown.
        """
        request = self._request
        unanswered = [message for message in request.awaiting_reply if message.id not in self._answered_ids]
        errors = [message.error_reply(description) for message in unanswered]
        if self.status is None:
            response = responses.refused_in_json_rpc(errors, description, is_batch=request.is_batch)
            await response(request.scope, request.receive, request.send)
        elif request.stream and request.stream.is_open:
            events = [] if request.only_listens else [sse.event(error.encode()) for error in errors]
            with suppress(InputError):  # The client does not read.
                await request.stream.write(b"".join(events), is_last=True)

    # The steps

    def _show_head(self, start: AsgiMessage) -> ResponseHead:
        headers = dict(start.get("headers", ()))
        content_type = headers.get(b"content-type", b"").lower()
        is_json = content_type.startswith(b"application/json")
        head = ResponseHead(start, headers, is_json, not is_json and content_type.startswith(b"text/event-stream"))
        for hook in self._on_response:
            hook(self._request, head)
        return head

    def _show_reply(self, reply: Reply) -> bytes | None:
        reply.plain = as_plain_response(reply.raw)
        for hook in self._on_plain_reply if reply.plain else self._on_reply:
            hook(self._request, reply)
        if self.last_edit:
            self.last_edit(reply)
        return reply.encode()

    def _show_all(self, replies: list[Reply]) -> list[bytes]:
        edited = [encoded for encoded in map(self._show_reply, replies) if encoded]
        replies.clear()
        return edited

    def _fail(self, error: InputError) -> None:
        log.error("The MCP app's reply cannot be passed on: %s.", error)
        self.failed = True

    def release(self) -> None:
        """Call this when the request has ended."""
        if self._reservation:
            self._reservation.resize(0)
        if self._request.stream:
            self._request.stream.release()
            self._request.stream = None


def _start(status: int, headers: list[tuple[bytes, bytes]]) -> AsgiMessage:
    return {"type": "http.response.start", "status": status, "headers": headers}


def _in_place_of(body: bytes, edited: bytes) -> bytes:
    """Reuse a held body's memory, so that a slow client does not keep both versions alive."""
    if not isinstance(body, HeldBody):
        return edited
    body.clear()
    body.extend(edited)
    return body.for_sending()
