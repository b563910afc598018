"""The issuer's public keys."""

import math

from authsrv import clock
from authsrv.guard.issuer import Issuer, Shared, UnreachableError, log
from authsrv.protocol import jwt
from authsrv.protocol.errors import InputError

FRESH_FOR = 300
# Anyone can make up a kid, so an unknown one causes a fetch only this often.
REFETCH_EVERY = 5
RETRY_EVERY = 1


class Keys:
    def __init__(self, issuer: Issuer) -> None:
        self.by_id: dict[str, jwt.Key] = {}
        self.fetch = Shared(self._fetch)
        self._issuer = issuer
        self._tried_at = -math.inf
        self._failed = False

    def withdraw(self, revoked_id: str) -> None:
        if self.by_id.pop(revoked_id, None):
            self._tried_at = -math.inf  # Tokens under its successor are on their way.

    def keep_fresh(self) -> None:
        if clock.ticks() - self._tried_at > (REFETCH_EVERY if self._failed else FRESH_FOR):
            self.fetch.start()

    async def find(self, kid: str | None) -> jwt.Key:
        if kid not in self.by_id:
            due = clock.ticks() - self._tried_at > (RETRY_EVERY if self._failed else REFETCH_EVERY)
            if due or self.fetch.running:
                await self.fetch.wait()
        if kid in self.by_id:
            return self.by_id[kid]
        if self._failed:
            # The token may be good, and a 401 would make the client throw it away.
            raise UnreachableError
        raise InputError("it is not signed by a key of this server's issuer")

    async def _fetch(self) -> None:
        self._tried_at = clock.ticks()
        try:
            usable = jwt.public_keys(await self._issuer.ask("GET", "/jwks"))
        except (UnreachableError, InputError) as error:
            if not self._failed:
                log.error("Cannot load the issuer's keys. Is authsrv running, and is issuer= its URL? %s", error)
            self._failed = True
        else:
            self.by_id, self._failed = {key["kid"]: jwt.import_key(key) for key in usable if "kid" in key}, False
