"""Rewriting a stream of server-sent events without holding any event back."""

from collections.abc import Callable

from authsrv.protocol.errors import InputError


class Rewriter:
    """`on_id` and `on_data` return the value to send instead; `on_data` returns None to drop the data."""

    def __init__(self, on_id: Callable[[bytes], bytes], on_data: Callable[[bytes], bytes | None], limit: int) -> None:
        self._on_id, self._on_data, self._limit = on_id, on_data, limit
        self._partial: list[bytes] = []
        self._data: list[bytes] = []
        self._held = 0
        self._after_cr = False

    def feed(self, chunk: bytes) -> bytes:
        """Only an unfinished line and an unfinished event's data wait, and no client acts on either."""
        out = []
        if self._after_cr and chunk.startswith(b"\n"):
            chunk = chunk[1:]  # The second half of a line ending that has been dealt with.
            self._after_cr = False
        for piece in chunk.splitlines(keepends=True):
            self._held += len(piece)
            if self._held > self._limit:
                raise InputError(f"an event is larger than {self._limit // 2**20} MiB")
            self._after_cr = piece.endswith(b"\r")
            if not piece.endswith((b"\n", b"\r")):
                self._partial.append(piece)
                continue
            # A lone CR goes out as CRLF, since a client may wait to see whether LF follows.
            line = b"".join((*self._partial, piece, b"\n" if self._after_cr else b""))
            self._partial = []
            out.append(self._line(line))
        return b"".join(out)

    def _line(self, line: bytes) -> bytes:
        content = line.rstrip(b"\r\n")
        name, _, value = content.partition(b":")
        if name == b"data":
            self._data.append(line)
            return b""
        if content:
            self._held -= len(line)
            value = value.removeprefix(b" ")
            return b"id: " + self._on_id(value) + line[len(content) :] if name == b"id" and value else line
        lines, self._data, self._held = self._data, [], 0
        data = b"\n".join(one.rstrip(b"\r\n")[5:].removeprefix(b" ") for one in lines)
        rewritten = self._on_data(data)
        if rewritten is data:
            return b"".join(lines) + line
        return line if rewritten is None else b"data: " + rewritten + line + line
