"""Checking access tokens."""

from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache

from authsrv import clock
from authsrv.guard.context import Caller
from authsrv.guard.issuer import Issuer
from authsrv.guard.keys import Keys
from authsrv.protocol import jwt
from authsrv.protocol.errors import InputError

REMEMBERED = 5000


@dataclass(slots=True)
class Verified:
    token: str
    caller: Caller
    held: frozenset[str]
    kid: str | None
    good_until: float
    sdk_user: Any = None


class Tokens:
    def __init__(self, issuer: Issuer, issuer_name: str, resource: str) -> None:
        self.issuer, self.keys = issuer, Keys(issuer)
        self._issuer_name, self._resource = issuer_name, resource
        self._verified: LRUCache[str, Verified] = LRUCache(REMEMBERED)

    async def check(self, unverified: str) -> Verified:
        """Raises InputError, whose message says what is wrong with the token."""
        verified = self._verified.get(unverified)
        if verified is None or verified.kid not in self.keys.by_id:
            verified = self._verified[unverified] = await self._verify(unverified)
        self.keys.keep_fresh()
        if verified.good_until <= clock.now():
            raise InputError("it has expired")
        return verified

    async def _verify(self, unverified: str) -> Verified:
        token = jwt.parse(unverified)
        key = await self.keys.find(token.kid)
        claims = jwt.verify_access_token(token, [key], self._issuer_name, clock.now(), jwt.LEEWAY)
        if self._resource not in jwt.audiences(claims):
            raise InputError(f"it is for {claims.get('aud')}, and this server is {self._resource}")
        who = Caller.from_claims(claims)
        return Verified(unverified, who, frozenset(who.scopes), token.kid, claims["exp"] + jwt.LEEWAY)

    async def close(self) -> None:
        await self.keys.fetch.stop()
        await self.issuer.close()
