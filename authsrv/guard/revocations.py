"""Following the issuer's list of revoked ids: those of tokens, grants and signing keys."""

import math
from collections.abc import Callable

from authsrv import clock
from authsrv.guard.background import SharedTask
from authsrv.guard.issuer import Issuer, UnreachableError
from authsrv.guard.log import log
from authsrv.protocol import jwt

# No request is decided on a list older than this, so a revocation takes effect within 2 seconds.
MAX_AGE = 1.9
_PRUNE_EVERY = 60
_POLL_ERRORS = (UnreachableError, KeyError, TypeError, ValueError)  # No answer, or one of the wrong shape.


class Revocations:
    def __init__(self, issuer: Issuer, on_revoked: Callable[[str], None]) -> None:
        self.revoked: dict[str, float] = {}
        """Each revoked id, and when the last token under it expires."""
        self.poll = SharedTask(self._poll)
        self.failing = False
        self.known_as_of = -math.inf
        self._issuer = issuer
        self._on_revoked = on_revoked
        self._cursor = ""
        self._failed_at = -math.inf
        self._pruned_at = clock.ticks()

    def is_current(self) -> bool:
        return clock.ticks() - self.known_as_of <= MAX_AGE

    async def catch_up(self) -> bool:
        """Wait until the list is current. Return False during an outage."""
        arrived_at = clock.ticks()
        just_failed = arrived_at - self._failed_at <= MAX_AGE
        retrying = self.failing and self.poll.running
        if just_failed or retrying:  # Requests do not queue behind an issuer that is down.
            return not self.failing
        await self.poll.wait()
        if not self.failing and arrived_at - self.known_as_of > MAX_AGE:  # That poll had begun long before.
            await self.poll.wait()
        return not self.failing

    async def _poll(self) -> None:
        try:
            known_as_of = await self._fetch_with_one_retry()
        except _POLL_ERRORS as error:
            if not self.failing:
                log.error("Cannot follow revocations, so new ones go unseen until authsrv is back: %s", error)
            self.failing = True
            self._failed_at = clock.ticks()
            return
        if self.failing:
            log.warning("Following revocations again.")
        self.failing = False
        self._failed_at = -math.inf
        self.known_as_of = known_as_of
        if known_as_of - self._pruned_at > _PRUNE_EVERY:
            self._drop_expired_entries()
            self._pruned_at = known_as_of

    async def _fetch_with_one_retry(self) -> float:
        """One failure is no outage: the connection may have gone stale, or this process been too busy to read it."""
        try:
            return await self._fetch_new_entries()
        except _POLL_ERRORS:
            if self.failing:
                raise
        return await self._fetch_new_entries()

    async def _fetch_new_entries(self) -> float:
        """Read to the end of the list. Return when the last page was asked for: the list is at least that new."""
        while True:
            asked_at = clock.ticks()
            page = await self._issuer.request("GET", "/revocations", params={"cursor": self._cursor})
            for entry in page["revoked"]:
                self.revoked[entry["id"]] = float(entry["expires_at"])
                self._on_revoked(entry["id"])
            has_more = page["more"]
            self._cursor = str(page["cursor"])
            if not has_more:
                return asked_at

    def _drop_expired_entries(self) -> None:
        cutoff = clock.now() - jwt.LEEWAY
        self.revoked = {id_: expiry for id_, expiry in self.revoked.items() if expiry > cutoff}
