"""All children of one proxy: whose each is, how many there may be, and how soon one that failed is started again."""

import asyncio
import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from cachetools import TTLCache

from authsrv import clock
from authsrv.guard.context import Caller
from authsrv.protocol.errors import Refusal
from authsrv.protocol.mcp.jsonrpc import Message
from authsrv.proxy import records
from authsrv.proxy.backends.stdio import failures
from authsrv.proxy.backends.stdio.child import Child, Recipe
from authsrv.proxy.backends.stdio.outbox import Outbox
from authsrv.proxy.backends.stdio.revisions import Client
from authsrv.proxy.confinement.confiner import Confiner

MAX_BACK_OFF = 30
_HEALTHY_AFTER = 60
"""A child that fails after this many seconds has not failed twice in a row."""


class Key(NamedTuple):
    """Whom a child serves. Never a session: hosted clients open one for every call."""

    resource: str
    subject: str | None = None
    client_id: str | None = None
    organization: str | None = None

    @classmethod
    def of(cls, resource: str, caller: Caller, *, is_shared: bool) -> "Key":
        return cls(resource) if is_shared else cls(resource, caller.subject, caller.client_id, caller.organization)


@dataclass(frozen=True)
class _Failed:
    recipe: Recipe
    failure: Refusal
    times_in_a_row: int
    at: float

    @property
    def seconds_left(self) -> int:
        """The first failure causes no wait. Then it is 1 second, 2, 4 and so on."""
        back_off = 0 if self.times_in_a_row == 1 else min(2 ** min(self.times_in_a_row - 2, 10), MAX_BACK_OFF)
        return math.ceil(self.at + back_off - clock.ticks())


class Children:
    def __init__(self, max_processes: int, max_processes_per_user: int) -> None:
        self._max_processes = max_processes
        self._max_per_user = max_processes_per_user
        self._by_key: dict[Key, list[Child]] = {}
        """The last of each list is the current one. Any before it are finishing their calls."""
        self._not_stopped: set[Child] = set()
        self._failed: TTLCache[Key, _Failed] = TTLCache(maxsize=10_000, ttl=10 * MAX_BACK_OFF, timer=clock.ticks)
        self._listeners: dict[Key, dict[str, Outbox]] = {}

    def running_for(self, key: Key) -> list[Child]:
        return self._by_key.get(key, [])

    def get_or_start(self, key: Key, recipe: Recipe, confiner: Confiner, client: Client) -> Child:
        """Raises Refusal at a limit, and during a back-off."""
        if running := self._by_key.get(key):
            current = running[-1]
            if current.takes_calls and current.recipe == recipe:
                return current
            current.retire()
        failed = self._failed.get(key)
        if failed and failed.recipe == recipe and failed.seconds_left > 0:
            raise failures.backing_off(failed.failure, failed.seconds_left)
        self._require_room(key)
        child = Child(recipe, confiner, client, partial(self._broadcast, key), partial(self._on_end, key))
        self._by_key.setdefault(key, []).append(child)
        self._not_stopped.add(child)
        records.PROCESSES.inc()
        child.task.add_done_callback(lambda _: self._on_stopped(child))
        return child

    def _require_room(self, key: Key) -> None:
        """A child that is about to be stopped does not count, so that its successor can start."""
        subjects = [other.subject for other, running in self._by_key.items() for child in running if child.is_needed]
        if key.subject is not None and subjects.count(key.subject) >= self._max_per_user:
            raise failures.at_limit(self._max_per_user, "max_processes_per_user", "for each user")
        if len(subjects) >= self._max_processes:
            raise failures.at_limit(self._max_processes, "max_processes", "in all")

    def _on_end(self, key: Key, child: Child) -> None:
        self._by_key[key].remove(child)
        if not self._by_key[key]:
            del self._by_key[key]
        earlier = self._failed.pop(key, None)
        if child.failure:
            was_healthy = child.server and asyncio.get_running_loop().time() - child.started_at > _HEALTHY_AFTER
            times = earlier.times_in_a_row + 1 if earlier and not was_healthy else 1
            self._failed[key] = _Failed(child.recipe, child.failure, times, clock.ticks())

    def _on_stopped(self, child: Child) -> None:
        self._not_stopped.discard(child)
        records.PROCESSES.dec()

    async def close(self) -> None:
        for child in self._not_stopped:
            child.stop()
        await asyncio.gather(*(child.task for child in self._not_stopped), return_exceptions=True)

    # The streams that legacy sessions open by GET. They neither start a child nor keep one from ending.

    def add_listener(self, key: Key, session: str, outbox: Outbox) -> None:
        """A session gets each notification once, so its earlier stream is closed."""
        listeners = self._listeners.setdefault(key, {})
        if session in listeners:
            listeners[session].end()
        listeners[session] = outbox

    def remove_listener(self, key: Key, session: str, outbox: Outbox) -> None:
        listeners = self._listeners.get(key, {})
        if listeners.get(session) is outbox:
            del listeners[session]
            if not listeners:
                del self._listeners[key]

    def _broadcast(self, key: Key, notification: Message, size: int) -> None:
        for outbox in self._listeners.get(key, {}).values():
            outbox.pass_on(notification, size)
