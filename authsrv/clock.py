"""The only clock. Tests move time by replacing this module's `time`."""

import time


def now() -> float:
    """Seconds since the epoch: the form of every stored time."""
    return time.time()


def ticks() -> float:
    """Seconds that never run backwards, for caches and timers within one process."""
    return time.monotonic()
