"""Following the issuer's list of revoked ids."""

import math
from collections.abc import Callable

from authsrv import clock
from authsrv.guard.issuer import Issuer, Shared, UnreachableError, log
from authsrv.protocol import jwt

# No request is decided on knowledge older than this, which is the promise of 2 seconds.
MAX_AGE = 1.9


class Revocations:
    def __init__(self, issuer: Issuer, on_revoked: Callable[[str], None]) -> None:
        self.listed: dict[str, float] = {}
        self.poll = Shared(self._poll)
        self.failing = False
        self.known_as_of = self.failed_at = -math.inf
        self._issuer, self._on_revoked = issuer, on_revoked
        self._cursor = ""
        self._pruned_at = clock.ticks()

    def is_current(self) -> bool:
        return clock.ticks() - self.known_as_of <= MAX_AGE

    async def catch_up(self) -> bool:
        """False during an outage. Requests do not queue behind an issuer that has only just failed."""
        arrived_at = clock.ticks()
        if arrived_at - self.failed_at > MAX_AGE and not (self.failing and self.poll.running):
            await self.poll.wait()
            if not self.failing and arrived_at - self.known_as_of > MAX_AGE:  # That poll had begun long before.
                await self.poll.wait()
        return not self.failing

    async def _poll(self, retrying: bool = False) -> None:
        try:
            more = True
            while more:
                asked_at = clock.ticks()  # The answer is at least this new.
                page = await self._issuer.ask("GET", "/revocations", params={"cursor": self._cursor})
                for entry in page["revoked"]:
                    self.listed[entry["id"]] = float(entry["expires_at"])
                    self._on_revoked(entry["id"])
                self._cursor, more = str(page["cursor"]), page["more"]
        except (UnreachableError, KeyError, TypeError, ValueError) as error:
            # One failure is no outage: the connection may have gone stale, or this process been too busy to read it.
            if not self.failing and not retrying:
                return await self._poll(retrying=True)
            if not self.failing:
                log.error("Cannot follow revocations, so new ones go unseen until authsrv is back: %s", error)
            self.failing, self.failed_at = True, clock.ticks()
            return
        if self.failing:
            log.warning("Following revocations again.")
        self.failing, self.failed_at, self.known_as_of = False, -math.inf, asked_at
        if asked_at - self._pruned_at > 60:
            long_ago = clock.now() - jwt.LEEWAY
            self.listed = {one: until for one, until in self.listed.items() if until > long_ago}
            self._pruned_at = asked_at
