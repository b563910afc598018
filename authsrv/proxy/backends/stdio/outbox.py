"""The response to one HTTP request: JSON if it holds only answers and they come soon, and else an event stream."""

import asyncio

from starlette.types import Receive, Send

from authsrv.guard.http import large_replies
from authsrv.protocol import jsontext
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.mcp.jsonrpc import Message, object_at
from authsrv.proxy.backends.stdio import failures, revisions
from authsrv.proxy.backends.stdio.revisions import Client

KEEP_ALIVE_EVERY = 15.0
"""Well below the 60 seconds of silence after which nginx gives a request up."""
ANSWER_WITHIN = 900
"""The seconds that a person has to answer a child's request."""
_WATCH_CLIENT_AFTER = 0.1
_MAX_WAITING = 2**20
"""Past this many bytes, a client that does not read loses notifications. Waiting for it would hold up the child."""
# MCP 2026-07-28, Streamable HTTP: these errors have a status of their own.
_MODERN_STATUS = {
    revisions.METHOD_NOT_FOUND: 404,
    revisions.MISSING_CAPABILITY: 400,
    revisions.UNSUPPORTED_VERSION: 400,
}


class Outbox:
    def __init__(self, client: Client, receive: Receive, send: Send, *, may_stream: bool, is_batch: bool) -> None:
        self.may_stream = may_stream
        self.headers: list[tuple[bytes, bytes]] = []
        self.unanswered = 0
        """The response ends when this is 0."""
        self.has_client = True
        self._open_questions = 0
        self._client = client
        self._receive = receive
        self._send = send
        self._is_batch = is_batch
        self._waiting: list[Message] = []
        self._waiting_bytes = 0
        self._reservation = large_replies.Reservation()
        self._must_stream = False
        self._is_streaming = False
        self._loop = asyncio.get_running_loop()
        self._heard_at = self._sent_at = self._loop.time()
        self._wake_up: asyncio.Future[None] | None = None
        self._client_watch: asyncio.Task[None] | None = None

    # What a child calls. None of these waits.

    def answer(self, request_id: object, member: Message, size: int = 0) -> None:
        """`member` has the `result` or the `error`, and `size` is about its length as JSON."""
        try:
            self._reservation.resize(self._waiting_bytes + size)
            self._waiting_bytes += size
        except InputError as error:
            member = rpc_error(f"The MCP server's reply cannot be passed on: {error}. {failures.MAY_HAVE_RUN}")
        self._waiting.append({"jsonrpc": "2.0", "id": request_id, **member})
        self.unanswered -= 1
        self._wake()

    def pass_on(self, message: Message, size: int) -> bool:
        """Queue a notification or a request. Return False if the client will not get it."""
        self._heard_at = self._loop.time()
        if not self.may_stream or not self.has_client or self._waiting_bytes > _MAX_WAITING:
            return False
        if "id" in message:
            self._open_questions += 1
        self._waiting.append(message)
        self._waiting_bytes += size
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
            is_quiet = self.may_stream and now >= self._sent_at + KEEP_ALIVE_EVERY
            if is_quiet or (self._must_stream and (self._waiting or not self._is_streaming)):
                await self._send_events(is_last=False)
            else:
                await self._wait()
        if self._must_stream:
            await self._send_events(is_last=True)
        else:
            await self._send_json()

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
        await self._receive()  # The body has been read, so what comes next is the disconnect.
        self.has_client = False
        self._wake()

    def _take_waiting(self) -> list[Message]:
        messages = self._waiting
        self._waiting = []
        self._waiting_bytes = 0
        return messages

    async def _send_json(self) -> None:
        answers = self._take_waiting()
        status = 200
        if self._client.is_modern and "error" in answers[0]:
            code = object_at(answers[0], "error").get("code")
            status = _MODERN_STATUS.get(code, 200) if isinstance(code, int) else 200
        body = jsontext.encode_message(answers if self._is_batch else answers[0])
        del answers  # A slow client should not keep both forms in memory.
        await self._start(status, (b"content-type", b"application/json"), (b"content-length", b"%d" % len(body)))
        await self._send({"type": "http.response.body", "body": body})

    async def _send_events(self, *, is_last: bool) -> None:
        if not self._is_streaming:
            self._must_stream = self._is_streaming = True
            await self._start(200, (b"content-type", b"text/event-stream"), (b"x-accel-buffering", b"no"))
        events = b"".join(
            b"event: message\ndata: %s\n\n" % jsontext.encode_message(message) for message in self._take_waiting()
        )
        await self._send({"type": "http.response.body", "body": events or b": keep-alive\n", "more_body": not is_last})
        self._sent_at = self._loop.time()

    async def _start(self, status: int, *headers: tuple[bytes, bytes]) -> None:
        all_headers = [*headers, (b"cache-control", b"no-store"), *self.headers]
        await self._send({"type": "http.response.start", "status": status, "headers": all_headers})


def rpc_error(message: str, code: int = jsonrpc.INTERNAL_ERROR) -> Message:
    return {"error": {"code": code, "message": message}}
