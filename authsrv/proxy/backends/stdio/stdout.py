"""Cutting a child's stdout into lines, and reading a flood of it slowly."""

import re
import weakref
from collections.abc import Callable
from typing import ClassVar

from authsrv import clock
from authsrv.guard.http.large_replies import HeldBody
from authsrv.guard.http.memory import Reservation
from authsrv.protocol.errors import InputError

_MANY_LINES = 200
_KEPT_OF_SKIPPED = 200
# The SDKs write a response's id either before its result or after it.
_VERSION = rb'"jsonrpc"\s*:\s*"2\.0"'
_ID = rb'"id"\s*:\s*"?([0-9]{1,18})"?'
_ID_AT_START = re.compile(
    rb'\s*\{\s*(?:%s\s*,\s*)?%s\s*,\s*(?:%s\s*,\s*)?"(?:result|error)"' % (_VERSION, _ID, _VERSION)
)
_ID_AT_END = re.compile(rb"[,{]\s*%s\s*(?:,\s*%s\s*)?\}\s*\Z" % (_ID, _VERSION))
_SHARE_OF_TIME = 0.1
_BURST = 0.5


class Pace:
    """Keeps the output that answers nothing, of all one user's processes, to a tenth of the event loop's time."""

    _by_user: ClassVar[weakref.WeakValueDictionary[str, "Pace"]] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self._paid_off_at = 0.0

    @classmethod
    def of(cls, user: str) -> "Pace":
        return cls._by_user.setdefault(user, cls())

    def pause_after(self, seconds_spent: float) -> float:
        """The seconds for which the pipe should not be read. Zero or less means none."""
        now = clock.ticks()
        cost = min(seconds_spent, _BURST) / _SHARE_OF_TIME  # Any longer, and it was the machine that stood still.
        self._paid_off_at = max(self._paid_off_at, now - _BURST) + cost
        return self._paid_off_at - now


class StdoutReader:
    def __init__(
        self, user: str, on_line: Callable[[bytes], bool], on_skipped: Callable[[int | None, InputError], None]
    ) -> None:
        """`on_line` returns whether the line answered a call. It raises InputError if the line is too large to read.

        `on_skipped` is told of such a line, with the id of the request that it seems to answer.
        """
        self._on_line = on_line
        self._on_skipped = on_skipped
        self._line = HeldBody()
        self._reservation = Reservation(user)
        self._skipping_because: InputError | None = None
        self._start_of_skipped = b""
        self._end_of_skipped = b""

    def feed(self, data: bytes) -> float:
        """Return how much of it was useless, from 0 to 1. Responses are not, and nor is a line that may become one."""
        *lines, rest = data.split(b"\n")
        count = len(lines)
        if count > _MANY_LINES:  # Of a flood, only what may be a message is looked at.
            lines[_MANY_LINES:] = [line for line in lines[_MANY_LINES:] if b"jsonrpc" in line]
        responses = sum(map(self._end_line, lines))
        if rest:
            self._hold(rest)
        if count:
            return 1 - responses / count
        return 1 if self._skipping_because else 0

    def clear(self) -> None:
        self._line.clear()
        self._reservation.resize(0)

    def _end_line(self, line: bytes) -> bool:
        if self._line or self._skipping_because:
            self._hold(line)
            line = bytes(self._line)
            self.clear()
        if self._skipping_because is None:
            try:
                return self._on_line(line)
            except InputError as error:
                self._skip(line, error)
        found = _ID_AT_START.match(self._start_of_skipped) or _ID_AT_END.search(self._end_of_skipped)
        if self._skipping_because:
            self._on_skipped(int(found[1]) if found else None, self._skipping_because)
        self._skipping_because = None
        return False

    def _hold(self, part: bytes) -> None:
        if self._skipping_because is None:
            try:
                self._line.add(part, self._reservation)
                return
            except InputError as error:
                self._skip(self._line or part, error)
                self.clear()
        self._end_of_skipped = (self._end_of_skipped + part[-_KEPT_OF_SKIPPED:])[-_KEPT_OF_SKIPPED:]

    def _skip(self, line: bytes | bytearray, because: InputError) -> None:
        self._skipping_because = InputError(str(because))  # Without the traceback, which holds the line.
        self._start_of_skipped = bytes(line[:_KEPT_OF_SKIPPED])
        self._end_of_skipped = bytes(line[-_KEPT_OF_SKIPPED:])
