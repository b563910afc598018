"""Sharing a limited thing out among users, so that one who floods loses only their own.

A user is a token's subject: a person with all their clients, or a machine.
"""

import asyncio
import math
import weakref
from collections.abc import Hashable
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

from authsrv import clock

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class SharedCap:
    """A limit on what all users hold together, such as open requests or bytes.

    A user gets more only while they hold less than is still free. So the first to flood gets at most half,
    the next at most half of the rest, and so on. What is left stays free for those who hold little.
    """

    def __init__(self, limit: int, guaranteed: int = 0) -> None:
        """Each user can have the `guaranteed` amount, even if that goes past the limit."""
        self.limit = limit
        self.total = 0
        self._guaranteed = guaranteed
        self._held: dict[str, int] = {}

    def held_by(self, user: str) -> int:
        return self._held.get(user, 0)

    def has_room(self, user: str, amount: int = 1) -> bool:
        wanted = self._held.get(user, 0) + amount
        return wanted <= self.limit - self.total or wanted <= self._guaranteed

    def take(self, user: str, amount: int = 1) -> bool:
        """Return False, and take nothing, if that would go past the user's share."""
        if not self.has_room(user, amount):
            return False
        self.take_regardless(user, amount)
        return True

    def take_regardless(self, user: str, amount: int = 1) -> None:
        if amount:
            self._held[user] = self._held.get(user, 0) + amount
            self.total += amount

    def give_back(self, user: str, amount: int = 1) -> None:
        left = self._held.pop(user, 0) - amount
        if left:
            self._held[user] = left
        self.total -= amount


class _CacheEntry(NamedTuple, Generic[V]):
    user: str
    value: V
    size: int
    until: float


class SharedCache(Generic[K, V]):
    """A cache in which each entry is some user's. When it is full, whoever has the most loses their oldest."""

    def __init__(self, limit: int, lifetime: float = math.inf) -> None:
        self._lifetime = lifetime
        self._sizes = SharedCap(limit)
        self._entries: dict[K, _CacheEntry[V]] = {}
        self._keys_by_user: dict[str, dict[K, None]] = {}

    def get(self, key: K) -> V | None:
        entry = self._entries.get(key)
        return entry.value if entry and clock.ticks() < entry.until else None

    def put(self, user: str, key: K, value: V, size: int = 1) -> None:
        self.discard(key)
        while self._entries and self._sizes.total + size > self._sizes.limit:
            keys = self._keys_by_user[max(self._keys_by_user, key=self._sizes.held_by)]
            for oldest in list(islice(keys, len(keys) // 10 + 1)):  # Several, since finding the user takes time.
                self.discard(oldest)
        self._entries[key] = _CacheEntry(user, value, size, clock.ticks() + self._lifetime)
        self._keys_by_user.setdefault(user, {})[key] = None
        self._sizes.take_regardless(user, size)

    def discard(self, key: K) -> None:
        if entry := self._entries.pop(key, None):
            self._sizes.give_back(entry.user, entry.size)
            del self._keys_by_user[entry.user][key]
            if not self._keys_by_user[entry.user]:
                del self._keys_by_user[entry.user]


class Turns:
    """Lets each user do a few things at a time. Their further ones wait, and nobody else waits behind those."""

    def __init__(self, at_a_time: int) -> None:
        self._at_a_time = at_a_time
        self._by_user: weakref.WeakValueDictionary[str, asyncio.Semaphore] = weakref.WeakValueDictionary()

    def of(self, user: str) -> asyncio.Semaphore:
        return self._by_user.setdefault(user, asyncio.Semaphore(self._at_a_time))
