"""All children of one proxy: whose each is, how many there may be, and how soon one that failed is started again."""

import asyncio
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from cachetools import TTLCache

from authsrv import clock
from authsrv.guard.call.reply import Reply
from authsrv.guard.shares import Turns
from authsrv.protocol import jsontext
from authsrv.protocol.errors import Refusal
from authsrv.protocol.mcp.message import Message
from authsrv.proxy import records
from authsrv.proxy.backends.outbox import Outbox
from authsrv.proxy.backends.stdio import failures
from authsrv.proxy.backends.stdio.child import Child, Recipe
from authsrv.proxy.backends.stdio.command import Command
from authsrv.proxy.backends.stdio.revisions import Sender
from authsrv.proxy.backends.stdio.sessions import Sessions
from authsrv.proxy.confinement.confiner import Confiner
from authsrv.proxy.confinement.spec import Permission

MAX_BACK_OFF = 30
_HEALTHY_AFTER = 60
"""A child that fails after this many seconds has not failed twice in a row."""


class ChildKey(NamedTuple):
    """Whom a child serves. Never a session: hosted clients open one for every call."""

    resource: str
    subject: str | None = None
    client_id: str | None = None
    organization: str | None = None
    capabilities: bytes = b""
    """A legacy child learns once, as it starts, what its client can do. So other capabilities need another child."""

    @classmethod
    def of(cls, resource: str, client: Sender, *, is_shared: bool) -> "ChildKey":
        if is_shared:
            return cls(resource)
        caller = client.caller
        capabilities = jsontext.encode_message(client.capabilities_for(modern_child=False, is_shared=False))
        return cls(resource, caller.subject, caller.client_id, caller.organization, capabilities)

    @property
    def for_back_off(self) -> "ChildKey":
        return self._replace(capabilities=b"")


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
        self._by_key: dict[ChildKey, list[Child]] = {}
        """The last of each list is the current one. Any before it are finishing their calls."""
        self._not_stopped: set[Child] = set()
        self._slots = asyncio.Semaphore(max_processes)
        self._slots_by_user = Turns(max_processes_per_user)
        self._failed: TTLCache[ChildKey, _Failed] = TTLCache(maxsize=10_000, ttl=10 * MAX_BACK_OFF, timer=clock.ticks)
        self._listeners: dict[ChildKey, dict[str, Outbox]] = {}
        self._awaiting_start: dict[ChildKey, set[Outbox]] = {}
        self._commands: dict[str, Command] = {}
        """The one that each resource is served by now."""
        self._permissions: dict[str, Sequence[Permission]] = {}

    def begin_serving(self, resource: str, command: Command, permissions: Sequence[Permission]) -> None:
        self._commands[resource] = command
        self._permissions[resource] = permissions
        self.retire_outdated(resource)

    def stop_serving(self, resource: str, command: Command) -> None:
        """After a reload, the resource's next backend is serving already, and keeps the children that suit it."""
        if self._commands.get(resource, command) is command:
            self._commands.pop(resource, None)
            self._permissions.pop(resource, None)
            for key, listeners in self._listeners.items():
                if key.resource == resource:
                    for outbox in listeners.values():
                        outbox.end()
            for key, waiting in self._awaiting_start.items():
                if key.resource == resource:
                    for outbox in waiting:
                        outbox.end()
        self.retire_outdated(resource)

    def retire_outdated(self, resource: str) -> None:
        """Children with a command or with permissions that the resource no longer has end when their calls have."""
        current = (self._commands.get(resource), self._permissions.get(resource))
        for key, running in self._by_key.items():
            for child in running:
                if key.resource == resource and (child.recipe.command, child.recipe.permissions) != current:
                    child.retire()

    def running_for(self, key: ChildKey) -> list[Child]:
        return self._by_key.get(key, [])

    def count_by_resource(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for key, running in self._by_key.items():
            counts[key.resource] += len(running)
        return counts

    def get_or_start(self, key: ChildKey, recipe: Recipe, confiner: Confiner, client: Sender) -> Child:
        """Raises Refusal at a limit, and during a back-off."""
        if running := self._by_key.get(key):
            current = running[-1]
            if current.takes_calls and current.recipe == recipe:
                return current
            current.retire()
        failed = self._failed.get(key.for_back_off)
        if failed and failed.recipe == recipe and failed.seconds_left > 0:
            raise failures.backing_off(failed.failure, failed.seconds_left)
        self._require_room(key)
        slots = [self._slots] if key.subject is None else [self._slots_by_user.of(key.subject), self._slots]
        child = Child(recipe, confiner, client, slots, partial(self.broadcast, key), partial(self._on_end, key))
        self._by_key.setdefault(key, []).append(child)
        self._not_stopped.add(child)
        records.PROCESSES.inc()
        for outbox in self._awaiting_start.get(key, ()):
            outbox.end()
        child.task.add_done_callback(lambda _: self._on_stopped(child))
        return child

    def _require_room(self, key: ChildKey) -> None:
        """A child that is about to be stopped does not count. Its successor is accepted, and waits for its slot."""
        if key.subject is not None and not _make_room(self._needed(key.subject), self._max_per_user):
            raise failures.at_limit(self._max_per_user, "max_processes_per_user", "for each user")
        if not _make_room(self._needed(), self._max_processes):
            raise failures.at_limit(self._max_processes, "max_processes", "in all")

    def _needed(self, subject: str | None = None) -> dict[Child, ChildKey]:
        """Of one user, or of all."""
        chosen = (key for key in self._by_key if subject in (None, key.subject))
        return {child: key for key in chosen for child in self._by_key[key] if child.is_needed}

    def _on_end(self, key: ChildKey, child: Child) -> None:
        self._by_key[key].remove(child)
        if not self._by_key[key]:
            del self._by_key[key]
        earlier = self._failed.pop(key.for_back_off, None)
        if child.failure:
            was_healthy = child.server and asyncio.get_running_loop().time() - child.started_at > _HEALTHY_AFTER
            times = earlier.times_in_a_row + 1 if earlier and not was_healthy else 1
            self._failed[key.for_back_off] = _Failed(child.recipe, child.failure, times, clock.ticks())

    def _on_stopped(self, child: Child) -> None:
        self._not_stopped.discard(child)
        records.PROCESSES.dec()

    async def close(self) -> None:
        for child in self._not_stopped:
            child.stop()
        await asyncio.gather(*(child.task for child in self._not_stopped), return_exceptions=True)

    # The streams that legacy sessions open by GET. They neither start a child nor keep one from ending.

    def add_listener(self, key: ChildKey, session: str, outbox: Outbox) -> None:
        """A session gets each notification once, so its earlier stream is closed."""
        listeners = self._listeners.setdefault(key, {})
        if session in listeners:
            listeners[session].end()
        listeners[session] = outbox

    def remove_listener(self, key: ChildKey, session: str, outbox: Outbox) -> None:
        listeners = self._listeners.get(key, {})
        if listeners.get(session) is outbox:
            del listeners[session]
            if not listeners:
                del self._listeners[key]

    @contextmanager
    def ending_at_start(self, key: ChildKey, outbox: Outbox) -> Iterator[None]:
        """For a stream that stands in for a modern subscription until there is a child."""
        self._awaiting_start.setdefault(key, set()).add(outbox)
        try:
            yield
        finally:
            self._awaiting_start[key].discard(outbox)
            if not self._awaiting_start[key]:
                del self._awaiting_start[key]

    def broadcast(self, key: ChildKey, notification: Message, sessions: Sessions) -> None:
        encoded = notification.encode()  # Each stream gets a reply of its own, since the steps edit it for its caller.
        for session, outbox in self._listeners.get(key, {}).items():
            if sessions.wants(session, notification):
                outbox.pass_on(Reply(encoded))


def _make_room(children: dict[Child, ChildKey], limit: int) -> bool:
    """At the limit an idle child gives way: the longest idle, of the users with the most. False if all are busy."""
    if len(children) < limit:
        return True
    owners = {child: key.subject or key.resource for child, key in children.items()}
    counts = Counter(owners.values())
    ranks = {child: (-counts[owners[child]], child.idle_since) for child in children if child.idle_since is not None}
    if ranks:
        min(ranks, key=ranks.__getitem__).retire()
    return bool(ranks)
