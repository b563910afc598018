"""Rewriting a stream of server-sent events without delaying any event."""

import codecs
from collections.abc import Callable

from authsrv.protocol.errors import InputError

KEEP_ALIVE = b": keep-alive\n"


def event(data: bytes) -> bytes:
    """`data` must be one line."""
    return b"event: message\ndata: %s\n\n" % data


class Rewriter:
    """Passes each event's id and data through a callback, which returns the value to send in its place.

    `on_data` may return None to drop the data. `limit` is the most bytes to buffer for one event.
    """

    def __init__(self, on_id: Callable[[bytes], bytes], on_data: Callable[[bytes], bytes | None], limit: int) -> None:
        self._on_id = on_id
        self._on_data = on_data
        self._limit = limit
        self._partial_line: list[bytes] = []
        self._data_lines: list[bytes] = []
        self.buffered_bytes = 0
        self.is_between_events = True
        """No field of an unfinished event has been sent on, so another event can be put in here."""
        self._after_cr = False
        self._is_first_line = True

    def feed(self, chunk: bytes) -> bytes:
        """Take the next chunk of the stream, and return the bytes to send on.

        Only an unfinished line and the data of an unfinished event are buffered. No client acts on either.
        """
        output = []
        if self._after_cr and chunk.startswith(b"\n"):
            chunk = chunk[1:]  # This LF completes a CRLF that was split between chunks and is already handled.
            self._after_cr = False
        for piece in chunk.splitlines(keepends=True):
            self.buffered_bytes += len(piece)
            if self.buffered_bytes > self._limit:
                raise InputError(f"an event is larger than {self._limit // 2**20} MiB")
            self._after_cr = piece.endswith(b"\r")
            if not piece.endswith((b"\n", b"\r")):
                self._partial_line.append(piece)
                continue
            # A lone CR goes out as CRLF, since a client may wait to see whether LF follows.
            line = b"".join((*self._partial_line, piece, b"\n" if self._after_cr else b""))
            self._partial_line = []
            output.append(self._rewrite_line(line))
        return b"".join(output)

    def _rewrite_line(self, line: bytes) -> bytes:
        if self._is_first_line:  # Clients skip a byte-order mark here, some of them twice, and read the field after it.
            self._is_first_line = False
            line = line.lstrip(codecs.BOM_UTF8)
        if line.startswith(b"data:"):  # It may be very long, so it is not copied to be taken apart.
            self._data_lines.append(line)
            return b""
        content = line.rstrip(b"\r\n")
        if not content:
            return self._end_event(line)
        name, _, value = content.partition(b":")
        if name == b"data":  # With no colon.
            self._data_lines.append(line)
            return b""
        self.buffered_bytes -= len(line)
        if name:  # Otherwise it is a comment.
            self.is_between_events = False
        value = value.removeprefix(b" ")
        if name == b"id" and value:
            line_ending = line[len(content) :]
            return b"id: " + self._on_id(value) + line_ending
        return line

    def _end_event(self, line_ending: bytes) -> bytes:
        """Return the event's rewritten data, followed by the blank line that ends the event."""
        data_lines = self._data_lines
        self._data_lines = []
        self.buffered_bytes = 0
        self.is_between_events = True
        data = b"\n".join(line.rstrip(b"\r\n")[len(b"data:") :].removeprefix(b" ") for line in data_lines)
        rewritten = self._on_data(data)
        if rewritten is data:
            return b"".join(data_lines) + line_ending
        if rewritten is None:
            return line_ending
        return b"data: " + rewritten + line_ending + line_ending
