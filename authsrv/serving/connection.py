"""uvicorn's HTTP/1.1 connection, with limits on a request's head and pace, and no protocol upgrades."""

import asyncio
from http import HTTPStatus

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from authsrv.protocol import jsontext

MAX_HEAD = 64 * 1024
# In each period, a request that has begun must arrive whole or grow by this many bytes.
PERIOD = 20
MIN_BYTES_A_PERIOD = 64 * 1024
MAX_PIPELINED = 32
READ_WITHIN = 90
"""A connection is cut when its client has left our buffer full for this many seconds."""
_LINGER = 2


class HttpConnection(HttpToolsProtocol):
    _is_receiving = False
    """A request has begun to arrive, and is not whole yet."""
    _unparsed_bytes = 0
    """What has arrived since the parser last gave a whole head or some of a body."""
    _bytes_this_period = 0
    _period_timer: asyncio.TimerHandle | None = None
    _unread_timer: asyncio.TimerHandle | None = None
    _is_refused = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_when_idle()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_period()
        self._unset_keepalive_if_required()
        self._stop_unread_timer()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._unread_timer = self.loop.call_later(1, self._cut_if_unread, 1)

    def _cut_if_unread(self, seconds: int) -> None:
        """Closing would wait for the buffer to empty, and so keep it for as long as the client likes."""
        was_given_up = self.transport.is_closing() and self.cycle is not None and not self.cycle.response_complete
        if was_given_up or seconds >= READ_WITHIN:
            self.transport.abort()
        else:
            self._unread_timer = self.loop.call_later(1, self._cut_if_unread, seconds + 1)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_unread_timer()

    def _stop_unread_timer(self) -> None:
        if self._unread_timer:
            self._unread_timer.cancel()
            self._unread_timer = None

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            return
        self._unset_keepalive_if_required()
        self._unparsed_bytes += len(data)
        self._bytes_this_period += len(data)
        try:
            self._parse(memoryview(data))
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            if not self._is_refused:
                self._refuse(HTTPStatus.BAD_REQUEST, "The request is not valid HTTP/1.1.")
            return
        if self._unparsed_bytes > MAX_HEAD:
            self._refuse_large_head()
        elif not self._is_receiving:
            self._close_when_idle()
        elif self._period_timer is None:
            self._start_period()

    def _parse(self, data: memoryview) -> None:
        """Ignore an offer to upgrade (RFC 9110 §7.8), such as Java's HttpClient makes of h2c on plain http.

        The parser stops after the head of such a request, and would drop its body. So a new one reads the head again
        without the offer, and then the rest.
        """
        while True:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                data = data[upgrade.args[0] :]
            method = self.parser.get_method()
            lines = [b"%s %s HTTP/%s" % (method, self.url, self.parser.get_http_version().encode())]
            lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            self.parser.feed_data(b"\r\n".join([*lines, b"", b""]))  # CONNECT stops it again, and so is refused.

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_receiving = True

    def on_headers_complete(self) -> None:
        # The count may include some of the body, so it only tells when the head is worth measuring.
        if self._unparsed_bytes > MAX_HEAD and self._head_size() > MAX_HEAD:
            self._refuse_large_head()
            raise httptools.HttpParserError("the head is too large")
        self._unparsed_bytes = 0
        if len(self.pipeline) >= MAX_PIPELINED:  # uvicorn would queue any number.
            raise httptools.HttpParserError("too many requests are waiting")
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self.headers = []  # uvicorn would add trailers to the list that the app reads as headers.

    def _head_size(self) -> int:
        return len(self.url) + sum(len(name) + len(value) + len(b": \r\n") for name, value in self.headers)

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_receiving = False
        self._stop_period()
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def _close_when_idle(self) -> None:
        """uvicorn starts this timer only at the end of a response, and stops it for good at any byte that follows."""
        if self.timeout_keep_alive_task is None and (self.cycle is None or self.cycle.response_complete):
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )

    def _start_period(self) -> None:
        self._bytes_this_period = 0
        self._period_timer = self.loop.call_later(PERIOD, self._end_period)

    def _stop_period(self) -> None:
        if self._period_timer:
            self._period_timer.cancel()
            self._period_timer = None

    def _end_period(self) -> None:
        if self._bytes_this_period >= MIN_BYTES_A_PERIOD or self.flow.read_paused:
            self._start_period()
        else:
            self._refuse(HTTPStatus.REQUEST_TIMEOUT, f"The request did not arrive within {PERIOD} seconds.")

    def _refuse_large_head(self) -> None:
        description = f"The request's line and headers are larger than {MAX_HEAD // 1024} KiB."
        self._refuse(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, description)

    def _refuse(self, status: HTTPStatus, description: str) -> None:
        self._is_refused = True
        self._stop_period()
        if self.transport.is_closing():
            return
        if self.pipeline:  # An earlier request is still being answered, and a response now would be taken for its.
            self.pipeline.clear()
            self.transport.abort()
            return
        if self._may_respond():
            body = jsontext.dumps({"error": "invalid_request", "error_description": description})
            head = f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-type: application/json\r\n"
            self.transport.write(f"{head}content-length: {len(body)}\r\nconnection: close\r\n\r\n".encode() + body)
        if self.cycle:
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        # Closing with input unread would reset the connection, and the client might never see the response.
        self.transport.write_eof()
        self.flow.resume_reading()
        self.loop.call_later(_LINGER, self.transport.abort)

    def _may_respond(self) -> bool:
        """False if the client would take a response for part of another, or for the answer to an earlier request."""
        if self.cycle is None:
            return True
        if self._is_receiving and self.cycle.scope is self.scope:
            return not self.cycle.response_started
        return self.cycle.response_complete
