"""The issuer's public keys."""

import math

from authsrv import clock
from authsrv.guard.issuer.client import Issuer, UnreachableError
from authsrv.guard.log import log
from authsrv.protocol import jsontext
from authsrv.protocol.errors import InputError
from authsrv.protocol.oauth import jwt
from authsrv.single_flight import SharedTask

FRESH_FOR = 300
# Anyone can make up a kid, so an unknown one causes a fetch only this often.
REFETCH_EVERY = 5
RETRY_EVERY = 1


class IssuerKeys:
    def __init__(self, issuer: Issuer) -> None:
        self.by_id: dict[str, jwt.Key] = {}
        self.fetch = SharedTask(self._fetch)
        self._issuer = issuer
        self._tried_at = -math.inf
        self._failed = False

    def withdraw(self, revoked_id: str) -> None:
        """Drop the key with this id, if the id is a key's."""
        if self.by_id.pop(revoked_id, None):
            self._tried_at = -math.inf  # Tokens signed by the next key will follow, so allow a fetch at once.

    def keep_fresh(self) -> None:
        interval = REFETCH_EVERY if self._failed else FRESH_FOR
        if clock.ticks() - self._tried_at > interval:
            self.fetch.start()

    async def find(self, kid: str | None) -> jwt.Key:
        if kid not in self.by_id:
            interval = RETRY_EVERY if self._failed else REFETCH_EVERY
            due = clock.ticks() - self._tried_at > interval
            if due:
                self.fetch.start()
            known_to_hang = self._failed and self._issuer.is_hanging
            if self.fetch.running and not known_to_hang:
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
            usable = jwt.public_keys(jsontext.loads(await self._issuer.download("/jwks")))
        except (UnreachableError, InputError) as error:
            if not self._failed:
                log.error("Cannot load the issuer's keys. Is authsrv running at issuer=, or at connect_to=? %s", error)
            self._failed = True
        else:
            self.by_id = {key["kid"]: jwt.import_key(key) for key in usable if "kid" in key}
            self._failed = False
