"""Following the issuer's list of revoked ids: those of tokens, grants, signing keys and outdated answers."""

import asyncio
import math
from collections.abc import Callable, Iterable

import msgspec

from authsrv import clock
from authsrv.guard.issuer.client import Issuer, ServerTooOldError, UnreachableError
from authsrv.guard.issuer.rule_follower import RuleFollower
from authsrv.guard.log import log
from authsrv.protocol.oauth import jwt
from authsrv.single_flight import SharedTask

# Unless authsrv is down, no request is decided on a list older than this: a revocation has 2 seconds.
MAX_AGE = 1.9
LONGEST_WAIT = 10
"""A request that has waited this long for the end of the list is refused with 503."""
_PRUNE_EVERY = 60
_POLL_ERRORS = (UnreachableError, msgspec.DecodeError)  # No answer, or one of the wrong shape.


class _Entry(msgspec.Struct, gc=False):
    id: str
    expires_at: float
    renewed_as: str | None = None


class _Page(msgspec.Struct):
    revoked: list[_Entry]
    cursor: str
    more: bool
    tools_version: str | None = None
    """Absent only if the server is too old for this guard."""
    has_tool_rules: bool = False
    pause_reason: str | None = None
    is_open_to_all: bool = False
    limited_scope_ids: list[str] = []


class Revocations:
    def __init__(
        self, issuer: Issuer, resource: str, tool_rules: RuleFollower, on_revoked: Callable[[str], None]
    ) -> None:
        self.revoked: dict[str, float] = {}
        """Each revoked id, and when the last use of a token under it must have ended."""
        self.poll = SharedTask(self._poll)
        self.failing = False
        self.known_as_of = -math.inf
        self.pause_reason: str | None = None
        """None unless an admin has paused the resource."""
        self.is_open_to_all = False
        """Whether every user may use the resource."""
        self.limited_scope_ids: frozenset[str] = frozenset()
        """Of the scopes that only some groups may have."""
        self.restarts = 0
        """How often the list has begun anew, as after a restore. It then lacks what ended in between."""
        self._renewed_as: dict[str, str] = {}
        """The new id of each grant whose tokens were revoked only because their claims were out of date."""
        self._issuer = issuer
        self._resource = resource
        self._tool_rules = tool_rules
        self._on_revoked = on_revoked
        self._cursor = ""
        self._is_server_too_old = False
        self._failed_at = -math.inf
        self._outdated_at = -math.inf
        self._pruned_at = clock.ticks()
        self._steady_clock = clock.SteadyClock()

    def is_current(self) -> bool:
        return clock.ticks() - self.known_as_of <= MAX_AGE

    def mark_outdated(self) -> None:
        """Make the next request wait for a poll that begins after now."""
        self._outdated_at = clock.ticks()
        self.known_as_of = -math.inf

    def lists_any(self, ids: Iterable[str]) -> bool:
        return not self.revoked.keys().isdisjoint(ids)

    def is_withdrawn(self, listed_id: str) -> bool:
        """Whether this id is revoked for a graver cause than renewal, itself or under an id that it was renewed as."""
        return self.latest_id(listed_id) in self.revoked

    def latest_id(self, listed_id: str) -> str:
        """The id that a grant has now, however often it has been renewed."""
        followed = set()
        while listed_id in self._renewed_as and listed_id not in followed:
            followed.add(listed_id)
            listed_id = self._renewed_as[listed_id]
        return listed_id

    async def catch_up(self) -> bool:
        """Wait until the list is current. Return False during an outage.

        A list that is still arriving is no outage, and nothing may be decided on it: that raises UnreachableError.
        So does a server that is too old.
        """
        arrived_at = clock.ticks()
        just_failed = arrived_at - self._failed_at <= MAX_AGE
        retrying = self.failing and self.poll.running
        if not just_failed and not retrying:  # Requests do not queue behind an issuer that is down.
            await self._wait_for_poll(arrived_at)
        if self._is_server_too_old:
            raise ServerTooOldError
        return not self.failing

    async def _wait_for_poll(self, arrived_at: float) -> None:
        try:
            async with asyncio.timeout(LONGEST_WAIT):
                await self.poll.wait()
                if not self.failing and arrived_at - self.known_as_of > MAX_AGE:  # That poll had begun long before.
                    await self.poll.wait()
        except TimeoutError:
            raise UnreachableError("the list of revocations is still arriving") from None

    async def _poll(self) -> None:
        try:
            has_more = True
            while has_more:
                asked_at = clock.ticks()
                page = await self._fetch_with_one_retry()
                self._take(page)
                has_more = page.more
        except _POLL_ERRORS as error:
            if not self.failing:
                log.error("Cannot follow revocations, so new ones go unseen until authsrv is back: %s", error)
            self.failing = True
            self._failed_at = clock.ticks()
            self._tool_rules.note_outage()
            return
        if page.tools_version is None and not self._is_server_too_old:
            log.error("Every request is refused, because authsrv is too old for this guard. Upgrade authsrv.")
        self._is_server_too_old = page.tools_version is None
        if page.tools_version is None:
            return
        await self._follow_rules_and_pause(page, page.tools_version, asked_at)
        if asked_at >= self._outdated_at:
            self.known_as_of = asked_at  # The list is at least as new as the request for its last page.
        if asked_at - self._pruned_at > _PRUNE_EVERY:
            self._drop_expired_entries()
            self._pruned_at = asked_at

    async def _follow_rules_and_pause(self, page: _Page, version: str, asked_at: float) -> None:
        """A pause or a limit on users begins at once. It ends only when the rules made during it are in force."""
        self.is_open_to_all = self.is_open_to_all and page.is_open_to_all
        self.limited_scope_ids = self.limited_scope_ids.union(page.limited_scope_ids)
        has_rules = page.has_tool_rules
        if page.pause_reason is not None:
            self.pause_reason = page.pause_reason
            has_rules = bool(self._tool_rules.has_rules)  # A paused resource is always said to have some.
        await self._tool_rules.follow(version, has_rules, asked_at)
        self.pause_reason = page.pause_reason
        self.is_open_to_all = page.is_open_to_all
        self.limited_scope_ids = frozenset(page.limited_scope_ids)

    async def _fetch_with_one_retry(self) -> _Page:
        """One failure is no outage: the connection may have gone stale, or this process been too busy to read it."""
        try:
            return await self._fetch_page()
        except _POLL_ERRORS:
            if self.failing:
                raise
        return await self._fetch_page()

    async def _fetch_page(self) -> _Page:
        body = await self._issuer.download("/revocations", {"cursor": self._cursor, "resource": self._resource})
        return msgspec.json.decode(body, type=_Page)

    def _take(self, page: _Page) -> None:
        # An outage ends with the first page, so that requests wait for the rest of a long list.
        if self.failing:
            log.warning("Following revocations again.")
        self.failing = False
        self._failed_at = -math.inf
        for entry in page.revoked:
            self.revoked[entry.id] = entry.expires_at
            if entry.renewed_as:
                self._renewed_as[entry.id] = entry.renewed_as
            else:
                self._renewed_as.pop(entry.id, None)
                self._on_revoked(entry.id)
        if _is_of_another_list(page.cursor, self._cursor):
            self.restarts += 1
        self._cursor = page.cursor

    def _drop_expired_entries(self) -> None:
        cutoff = self._steady_clock.read() - jwt.LEEWAY
        self.revoked = {id_: expiry for id_, expiry in self.revoked.items() if expiry > cutoff}
        self._renewed_as = {old: new for old, new in self._renewed_as.items() if old in self.revoked}


def _is_of_another_list(cursor: str, earlier: str) -> bool:
    """A cursor is `EPOCH.POSITION`. A restore changes the epoch. Copying a database back lowers the position."""
    epoch, _, position = cursor.partition(".")
    earlier_epoch, _, earlier_position = earlier.partition(".")
    return epoch != earlier_epoch or position.zfill(20) < earlier_position.zfill(20)
