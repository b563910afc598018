"""The only clock. Tests move time by replacing this module's `time`."""

import time


def now() -> float:
    """Seconds since the epoch: the form of every stored time."""
    return time.time()


def ticks() -> float:
    """Seconds that never run backwards, for caches and timers within one process."""
    return time.monotonic()


class SteadyClock:
    """The time by which to delete things. It follows `now`, but not through a jump ahead, which may be a mistake.

    After a jump it goes on at the usual pace from where it was, and accepts the new time only once that has held.
    """

    SMALLEST_JUMP = 60
    ACCEPTED_AFTER = 6 * 3600

    def __init__(self, start: float | None = None) -> None:
        self.behind_by = 0.0
        """The size of the jump that has not been accepted yet, or 0."""
        self._offset = (now() if start is None else start) - ticks()
        self._jumped_at = 0.0

    def read(self) -> float:
        elapsed = ticks()
        gap = now() - (elapsed + self._offset)
        is_new_jump = gap > self.behind_by + self.SMALLEST_JUMP
        if is_new_jump:
            self._jumped_at = elapsed
        if gap <= self.SMALLEST_JUMP or elapsed - self._jumped_at > self.ACCEPTED_AFTER:
            self._offset += gap
            self.behind_by = 0
        else:
            self.behind_by = gap
        return elapsed + self._offset
