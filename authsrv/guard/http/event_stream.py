"""The body of a response that is an event stream."""

import asyncio

from starlette.types import Send

from authsrv.guard.http import large_replies
from authsrv.guard.http.large_replies import LARGE
from authsrv.protocol.mcp import sse
from authsrv.protocol.mcp.message import Message


class EventStream:
    """Beside the backend's events, the guard can put in its own."""

    def __init__(self, send: Send, rewriter: sse.Rewriter) -> None:
        self._send_to_client = send
        self._rewriter = rewriter
        self._reservation = large_replies.Reservation()
        self._writing = asyncio.Lock()
        self._has_ended = False
        self._is_amid_message = False
        self._own_events: dict[bytes, None] = {}
        """Those that wait to be put in, in order and without repeats."""
        self._putting_in: asyncio.Task[None] | None = None

    @property
    def is_open(self) -> bool:
        """Whether the client is reading it, and an event can be added."""
        return not self._has_ended and not self._is_amid_message

    async def feed(self, chunk: bytes, *, is_last: bool) -> None:
        """For bytes of the backend's own stream."""
        async with self._writing:
            rewritten = self._rewriter.feed(chunk)
            await self._send(rewritten, is_last=is_last)

    async def write(self, events: bytes, *, is_last: bool) -> None:
        """For whole events."""
        async with self._writing:
            await self._send(events, is_last=is_last)

    def put_in(self, notification: Message) -> None:
        """Send this as soon as the stream is between two events. It does not wait, and the steps do not see it."""
        self._own_events[sse.event(notification.encode())] = None
        if self._putting_in is None or self._putting_in.done():
            self._putting_in = asyncio.create_task(self._send_own_events())

    async def _send_own_events(self) -> None:
        async with self._writing:
            while self._own_events and self.is_open and self._rewriter.is_between_events:
                await self._send(b"", is_last=False)

    async def _send(self, body: bytes, *, is_last: bool) -> None:
        if self._own_events and self._rewriter.is_between_events and not is_last:
            body += b"".join(self._own_events)
            self._own_events.clear()
        self._has_ended = is_last
        unfinished = 0 if is_last else self._rewriter.buffered_bytes
        self._reservation.resize(unfinished + len(body))
        message = {"type": "http.response.body", "body": body, "more_body": not is_last}
        if len(body) > LARGE:
            self._is_amid_message = True
            await large_replies.send_in_pieces(self._send_to_client, message)
            self._is_amid_message = False
            self._reservation.resize(unfinished)
        else:
            await self._send_to_client(message)

    def release(self) -> None:
        self._has_ended = True
        self._reservation.resize(0)
        if self._putting_in:
            self._putting_in.cancel()
