"""The only clock. Tests move time by replacing this module's `time`."""

import time
from dataclasses import dataclass


def now() -> float:
    """Seconds since the epoch: the form of every stored time."""
    return time.time()


def ticks() -> float:
    """Seconds that never run backwards, for caches and timers within one process."""
    return time.monotonic()


@dataclass(frozen=True)
class Jump:
    seen_at: float
    """By the steady clock."""
    size: float


class SteadyClock:
    """The time by which to delete things. It follows `now`, but not through a jump ahead, which may be a mistake.

    After a jump it goes on at the usual pace from where it was, and adds the jump only once that has held.
    """

    SMALLEST_JUMP = 60
    ACCEPTED_AFTER = 6 * 3600

    def __init__(self, start: float | None = None, doubted: Jump | None = None) -> None:
        self.doubted = doubted
        """The jump that is to be accepted next. A later one waits for its turn."""
        self._offset = (now() if start is None else start) - ticks()

    def read(self) -> float:
        steady = ticks() + self._offset
        gap = now() - steady
        accepted = 0.0
        if gap <= self.SMALLEST_JUMP:
            accepted = gap
            self.doubted = None
        elif self.doubted is None:
            self.doubted = Jump(steady, gap)
        elif steady - self.doubted.seen_at > self.ACCEPTED_AFTER:
            accepted = min(gap, self.doubted.size)
            self.doubted = None
        elif gap < self.doubted.size:  # The clock was set back part of the way.
            self.doubted = Jump(self.doubted.seen_at, gap)
        self._offset += accepted
        return steady + accepted
