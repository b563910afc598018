"""Trading one token for another at authsrv."""

from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache, TTLCache

from authsrv import clock
from authsrv.guard.issuer import Issuer, UnreachableError
from authsrv.guard.revocations import Revocations
from authsrv.protocol import grant_types, jwt, secret, text
from authsrv.protocol.errors import InputError

_MAX_AT_ONCE = 50
MAX_REFUSED_A_MINUTE = 1000


@dataclass(frozen=True)
class _Exchanged:
    token: str
    claims: jwt.Claims


def said(answer: dict[str, Any]) -> str:
    return text.clean(str(answer.get("error_description")), 400).rstrip(".")


class Trades:
    def __init__(self, issuer: Issuer, resource: str, revocations: Revocations) -> None:
        self._issuer, self._resource, self._revocations = issuer, resource, revocations
        self._exchanged: LRUCache[tuple[str, str, str], _Exchanged] = LRUCache(2000)
        self._refused: TTLCache[str, str] = TTLCache(2000, 2, clock.ticks)
        self._recent_failures: TTLCache[str, bool] = TTLCache(MAX_REFUSED_A_MINUTE, 60, clock.ticks)
        self._genuine: LRUCache[str, bool] = LRUCache(10_000)
        self._waiting = 0

    async def _trade(self, **form: str) -> str:
        try:
            return str((await self._issuer.ask("POST", "/token", data=form)).get("access_token"))
        except UnreachableError as error:
            if error.answer is None:
                raise
            raise InputError(said(error.answer)) from None

    async def for_personal(self, unverified: str) -> str:
        """Anyone can make one up, so these calls are few at a time, and a flood stops only tokens not seen before."""
        digest = secret.digest(unverified)
        if len(unverified) > 200 or digest in self._refused:
            raise InputError(self._refused.get(digest, "it is too long"))
        flooded = len(self._recent_failures) >= MAX_REFUSED_A_MINUTE or self._waiting >= _MAX_AT_ONCE
        if flooded and (digest not in self._genuine or self._waiting >= 2 * _MAX_AT_ONCE):
            raise UnreachableError
        self._waiting += 1
        try:
            traded = await self._trade(grant_type=grant_types.PERSONAL, token=unverified, resource=self._resource)
            self._genuine[digest] = True
            return traded
        except InputError as error:
            self._refused[digest], self._recent_failures[secret.new_id()] = str(error), True
            self._genuine.pop(digest, None)
            raise
        finally:
            self._waiting -= 1

    async def exchange(self, token: str, resource: str, scope: str, subject_expires_at: float) -> str:
        known = self._exchanged.get((token, resource, scope))
        if known is None or not self._is_usable(known.claims, subject_expires_at):
            subject = {"subject_token": token, "subject_token_type": grant_types.ACCESS_TOKEN}
            new = await self._trade(grant_type=grant_types.EXCHANGE, resource=resource, scope=scope, **subject)
            known = self._exchanged[token, resource, scope] = _Exchanged(new, jwt.parse(new).unverified_claims)
        return known.token

    def _is_usable(self, claims: jwt.Claims, subject_expires_at: float) -> bool:
        """One that ends with its subject token could not be bettered by asking again."""
        lasts = claims["exp"] >= min(subject_expires_at, clock.now() + jwt.LEEWAY)
        return lasts and self._revocations.listed.keys().isdisjoint((claims["gid"], claims["jti"]))
