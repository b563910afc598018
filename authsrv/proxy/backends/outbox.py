"""The response to one HTTP request: JSON if it holds only answers and they come soon, and else an event stream."""

import asyncio

from authsrv.guard.call.reply import Reply
from authsrv.guard.call.request import Request
from authsrv.guard.http.memory import Reservation
from authsrv.guard.http.outbound import ResponseWriter
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp.message import Message
from authsrv.proxy import eras
from authsrv.proxy.backends.http_errors import MAY_HAVE_RUN

KEEP_ALIVE_EVERY = 15.0
"""Well below the 60 seconds of silence after which nginx gives a request up."""
ANSWER_WITHIN = 900
"""The seconds that a person has to answer a child's request."""
_WATCH_CLIENT_AFTER = 0.1
_MAX_WAITING = 2**20
"""Past this many bytes, a client that does not read loses notifications. Waiting for it would hold up the child."""


def may_stream(request: Request) -> bool:
    accept = request.headers.get(b"accept", b"*/*")
    return request.is_get or b"text/event-stream" in accept or b"*/*" in accept


class Outbox:
    def __init__(self, request: Request, response: ResponseWriter, *, is_modern: bool) -> None:
        self.may_stream = may_stream(request)
        self.headers: list[tuple[bytes, bytes]] = []
        self.unanswered = 0
        """The response ends when this is 0."""
        self.has_client = True
        self._open_questions = 0
        self._request = request
        self._response = response
        self._is_modern = is_modern
        self._json_status = 200
        self._waiting: list[Reply] = []
        self._waiting_bytes = 0
        self._reservation = Reservation(request.caller.subject)
        self._must_stream = False
        self._loop = asyncio.get_running_loop()
        self._heard_at = self._sent_at = self._loop.time()
        self._wake_up: asyncio.Future[None] | None = None
        self._client_watch: asyncio.Task[None] | None = None

    # What a child, or a member of the portal, calls. None of these waits.

    def answer(self, message: Message) -> None:
        """Queue the response to one of the requests."""
        try:
            reply = Reply.of(message)
            self._reservation.resize(self._waiting_bytes + len(reply.raw))
            self._waiting_bytes += len(reply.raw)
        except InputError as error:
            description = f"The MCP server's reply cannot be passed on: {error}. {MAY_HAVE_RUN}"
            reply = Reply.of(Message.error(message.id, description))
        if self._is_modern and not self._waiting and "error" in message.fields:
            self._json_status = eras.modern_status(message)
        self._waiting.append(reply)
        self.unanswered -= 1
        self._wake()

    def pass_on(self, reply: Reply, *, is_question: bool = False) -> bool:
        """Queue a notification, or a request of the child's. Return False if the client will not get it."""
        self._heard_at = self._loop.time()
        if not self.may_stream or not self.has_client or self._waiting_bytes > _MAX_WAITING:
            return False
        if not self._reservation.try_to_resize(self._waiting_bytes + len(reply.raw)):
            return False
        if is_question:
            self._open_questions += 1
        self._waiting.append(reply)
        self._waiting_bytes += len(reply.raw)
        self._stream()
        return True

    def note_question_settled(self) -> None:
        self._open_questions -= 1
        self._heard_at = self._loop.time()

    def keep_open(self) -> None:
        """Make it a stream that goes on until `end`, though no request waits for an answer."""
        self.unanswered = 1
        self._stream()

    def _stream(self) -> None:
        self._must_stream = True
        self._wake()

    def end(self) -> None:
        self.unanswered = 0
        self._wake()

    # What the request's own task calls

    async def deliver(self, timeout: float | None, *, until_client_leaves: bool) -> None:  # noqa: ASYNC109
        """Send messages until all requests are answered. Raises TimeoutError after `timeout` seconds of silence."""
        self._heard_at = self._loop.time()
        while self.unanswered:
            if not self.has_client and until_client_leaves:
                return
            now = self._loop.time()
            time_to_answer = ANSWER_WITHIN if self._open_questions else 0
            if timeout is not None and now > self._heard_at + timeout + time_to_answer:
                raise TimeoutError
            has_news = self._must_stream and (self._waiting or self._response.status is None)
            if has_news or self._is_keep_alive_due():
                await self._send_events(is_last=False)
            else:
                await self._wait()
        if self._must_stream:
            await self._send_events(is_last=True)
        else:
            await self._response.send_json(self._take_waiting(), self._json_status, self.headers)

    async def keep_alive(self) -> None:
        """For a wait outside `deliver`: call this now and then."""
        if self._is_keep_alive_due():
            await self._send_events(is_last=False)

    def _is_keep_alive_due(self) -> bool:
        return self.may_stream and self._loop.time() >= self._sent_at + KEEP_ALIVE_EVERY

    def close(self) -> None:
        self.has_client = False
        self._reservation.resize(0)
        if self._client_watch:
            self._client_watch.cancel()

    async def _wait(self) -> None:
        """Until something happens, or it is time to look at the clock. A quick call needs no task for the client."""
        self._wake_up = self._loop.create_future()
        timer = self._loop.call_later(1 if self._client_watch else _WATCH_CLIENT_AFTER, self._wake)
        try:
            await self._wake_up
        finally:
            timer.cancel()
        if self.unanswered:
            self.watch_client()

    def watch_client(self) -> None:
        """Keep `has_client` true to the facts from now on."""
        if self._client_watch is None:
            self._client_watch = asyncio.create_task(self._wait_for_disconnect())

    def _wake(self) -> None:
        if self._wake_up and not self._wake_up.done():
            self._wake_up.set_result(None)

    async def _wait_for_disconnect(self) -> None:
        await self._request.receive()  # The body has been read, so what comes next is the disconnect.
        self.has_client = False
        self._wake()

    def _take_waiting(self) -> list[Reply]:
        replies = self._waiting
        self._waiting = []
        self._waiting_bytes = 0
        return replies

    async def _send_events(self, *, is_last: bool) -> None:
        self._must_stream = True
        self._reservation.resize(0)  # The stream counts them from here on.
        await self._response.send_events(self._take_waiting(), self.headers, is_last=is_last)
        self._sent_at = self._loop.time()
