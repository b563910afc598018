"""Rate limits, counted in each process's memory."""

import math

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
