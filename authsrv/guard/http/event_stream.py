"""The body of a response that is an event stream."""

import asyncio
from contextlib import suppress

from starlette.types import Message as AsgiMessage
from starlette.types import Send

from authsrv.guard.http import large_replies
from authsrv.guard.http.large_replies import SENT_AT_ONCE
from authsrv.guard.http.memory import Reservation
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp import sse
from authsrv.protocol.mcp.message import Message

_BUFFERS = 2**20
"""What piles up on both sides of a stream while its client does not read."""
_WITHOUT_ROOM_WITHIN = 0.1


class EventStream:
    """Beside the backend's events, the guard can put in its own."""

    def __init__(self, send: Send, rewriter: sse.Rewriter, user: str) -> None:
        self._send_to_client = send
        self._rewriter = rewriter
        self._reservation = Reservation(user)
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
                with suppress(InputError):  # The client does not read, and so would not learn of them anyway.
                    await self._send(b"", is_last=False)

    async def _send(self, body: bytes, *, is_last: bool) -> None:
        if self._own_events and self._rewriter.is_between_events and not is_last:
            body += b"".join(self._own_events)
            self._own_events.clear()
        self._has_ended = is_last
        unfinished = 0 if is_last else self._rewriter.buffered_bytes
        message = {"type": "http.response.body", "body": body, "more_body": not is_last}
        if len(body) > SENT_AT_ONCE:
            self._reservation.resize(unfinished + len(body) + _BUFFERS)
            self._is_amid_message = True
            await large_replies.send_in_pieces(self._send_to_client, message)
            self._is_amid_message = False
        elif self._reservation.try_to_resize(unfinished + _BUFFERS):
            await self._send_to_client(message)
        else:
            await self._send_without_waiting(message)
        self._reservation.resize(unfinished)

    async def _send_without_waiting(self, message: AsgiMessage) -> None:
        """A user whose share of memory is full keeps the streams that they read."""
        try:
            async with asyncio.timeout(_WITHOUT_ROOM_WITHIN):
                await self._send_to_client(message)
        except TimeoutError:
            self._has_ended = True
            raise InputError("the client does not read it, and the caller's share of memory is full") from None

    def release(self) -> None:
        self._has_ended = True
        self._reservation.resize(0)
        if self._putting_in:
            self._putting_in.cancel()
