"""Rate limits, counted in each process's memory."""

import math

from cachetools import LRUCache

from authsrv import clock
from authsrv.protocol.errors import Refusal


class Limit:
    """Token buckets, one per key: a minute's allowance may be spent at once. For the event loop's thread only."""

    def __init__(self, what: str, per_minute: int, *, enabled: bool = True) -> None:
        self.what, self.per_minute, self.enabled = what, per_minute, enabled
        self._buckets: LRUCache[str, tuple[float, float]] = LRUCache(20_000)

    def take(self, key: str) -> None:
        if not self.enabled:
            return
        now, rate = clock.ticks(), self.per_minute / 60
        left, then = self._buckets.get(key, (self.per_minute, now))
        left = min(self.per_minute, left + (now - then) * rate)
        if left < 1:
            raise Refusal(
                "temporarily_unavailable",
                f"Too many {self.what}: the limit is {self.per_minute} a minute. Try again shortly.",
                reason="rate limit",
                remedy="Behind a reverse proxy, list it in AUTHSRV_TRUSTED_PROXIES, so that users are counted apart.",
                status=429,
                retry_after=math.ceil((1 - left) / rate),
            )
        self._buckets[key] = (left - 1, now)
