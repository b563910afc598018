"""Rate limits and a queue, kept in each process's memory."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from cachetools import LRUCache

from authsrv import clock
from authsrv.protocol.errors import Refusal


class Limit:
    """A token bucket for each key, which holds one minute's allowance. Use it only on the event loop's thread."""

    def __init__(self, what: str, per_minute: int, *, enabled: bool = True) -> None:
        self.what = what
        self.per_minute = per_minute
        self.enabled = enabled
        # Each bucket is the number of requests left, and the time at which that was counted.
        self._buckets: LRUCache[str, tuple[float, float]] = LRUCache(20_000)

    def take(self, key: str) -> None:
        """Count one request against `key`. Refuse with 429 if its allowance is used up."""
        if not self.enabled:
            return
        now = clock.ticks()
        per_second = self.per_minute / 60
        left, counted_at = self._buckets.get(key, (self.per_minute, now))
        left = min(self.per_minute, left + (now - counted_at) * per_second)
        if left < 1:
            raise Refusal(
                "temporarily_unavailable",
                f"Too many {self.what}: the limit is {self.per_minute} a minute. Try again shortly.",
                reason="rate limit",
                remedy="Behind a reverse proxy, list it in AUTHSRV_TRUSTED_PROXIES, so that users are counted apart.",
                status=429,
                retry_after=math.ceil((1 - left) / per_second),
            )
        self._buckets[key] = (left - 1, now)


class PasswordQueue:
    """Lets a few password checks run at a time, and only one with the same key. The rest wait in order."""

    AT_A_TIME = 4
    MAX_WAITING = 1000

    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(self.AT_A_TIME)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._length = 0

    @asynccontextmanager
    async def turn(self, key: str) -> AsyncIterator[None]:
        if self._length >= self.AT_A_TIME + self.MAX_WAITING:
            raise too_many_sign_ins()
        self._length += 1
        lock = self._locks.setdefault(key, asyncio.Lock())
        try:
            async with lock, self._slots:
                yield
        finally:
            self._length -= 1


def too_many_sign_ins() -> Refusal:
    return Refusal(
        "temporarily_unavailable",
        "Too many people are signing in at once. Try again in a moment.",
        reason="password queue full",
        remedy="Look in the log for a flood of wrong passwords, or add workers.",
        status=503,
        retry_after=2,
    )
