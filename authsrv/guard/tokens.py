"""Checking access tokens, when a request arrives and for as long as it stays open."""

import asyncio
import math
import weakref
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from cachetools import FIFOCache

from authsrv import clock
from authsrv.guard import config
from authsrv.guard.context import Caller
from authsrv.guard.issuer import Issuer, Shared, UnreachableError, log
from authsrv.guard.keys import Keys
from authsrv.guard.permissions import with_implied
from authsrv.guard.revocations import MAX_AGE, Revocations
from authsrv.guard.token_client import Trades
from authsrv.protocol import grant_types, jwt, urls
from authsrv.protocol.errors import InputError

REMEMBERED = 5000
POLL_EVERY = 1
IDLE_AFTER = 60


@dataclass(slots=True, eq=False)
class Verified:
    token: str
    caller: Caller
    held: frozenset[str]
    kid: str | None
    ids: tuple[str, ...]
    """Any of these on the revocation list ends the token."""
    good_until: float
    unreported: bool = True
    # Made by the guard at the token's first request.
    owner: Any = None
    sdk_variable: Any = None
    for_scope: dict[str, Any] = field(default_factory=dict)


class WrongAudienceError(InputError):
    def __init__(self, claims: jwt.Claims, resource: str) -> None:
        super().__init__(f"it is for {claims.get('aud')} and this server is {resource}")
        self.claims, self.resource = claims, resource


class Tokens:
    every: ClassVar[weakref.WeakSet["Tokens"]] = weakref.WeakSet()
    """For `authsrv.guard.testing`."""

    def __init__(
        self,
        *,
        issuer: str,
        resource: str,
        implies: config.ScopeMap | None = None,
        secret: str | None = None,
        introspect: bool = False,
        on_outage: str = "continue",
        connect_to: str | None = None,
        ca_file: str | None = None,
    ) -> None:
        self.issuer_name = urls.parse_issuer(config.url("issuer", issuer))
        self.resource = config.url("resource", resource)
        urls.parse_server(self.resource, "a resource")
        self.issuer = Issuer(config.url("connect_to", connect_to or self.issuer_name), ca_file, secret)
        self.open: dict[asyncio.Task[Any] | None, Verified] = {}
        """The tasks of requests being served. One that we cancel is taken out first."""
        self._implies = config.scope_map("implies", implies)
        self._introspect = config.flag("introspect", introspect)
        self._needs_issuer = config.choice("on_outage", on_outage, ("continue", "refuse")) == "refuse"
        if introspect and not secret:
            raise InputError("introspect needs secret=, the one that `authsrv resource add` printed")
        self._watcher = Shared(self._watch)
        self._used_at = -math.inf
        self.forget()
        self.every.add(self)

    def forget(self) -> None:
        self.keys = Keys(self.issuer)
        self.revocations = Revocations(self.issuer, self.keys.withdraw)
        self.trades = Trades(self.issuer, self.resource, self.revocations)
        self._verified: FIFOCache[bytes | tuple[str, str], Verified] = FIFOCache(REMEMBERED)

    def recall(self, authorization: bytes) -> Verified | None:
        """The usual case, with nothing to wait for: a known token that still counts. Otherwise, ask `check`."""
        try:
            verified = self._verified[authorization]
        except KeyError:
            return None
        self._used_at = now = clock.ticks()
        if now - self.revocations.known_as_of > MAX_AGE or self._introspect or self.fault(verified):
            return None
        return verified if self._watcher.running else None

    async def check(self, unverified: str, jkt: str | None = None) -> Verified:
        """`jkt` is the key that the caller proved. Raises InputError, saying what is wrong, or UnreachableError."""
        # A bound token is kept under a key that no header can equal, so `recall` never finds it.
        as_sent = (jkt, unverified) if jkt else b"Bearer " + unverified.encode(errors="replace")
        verified, is_personal = self._verified.get(as_sent), unverified.startswith(grant_types.PERSONAL_PREFIX)
        if verified and is_personal:
            if not self.revocations.is_current():
                await self.revocations.catch_up()
            # What it was traded for has ended, which the personal token itself need not have.
            verified = None if self.fault(verified) or verified.good_until - jwt.LEEWAY <= clock.now() else verified
        if verified is None:
            token = await self.trades.for_personal(unverified) if is_personal else unverified
            verified = self._verified[as_sent] = await self._verify(token, jkt)
        self._used_at = clock.ticks()
        self._watcher.start()
        if not self.revocations.is_current() and not await self.revocations.catch_up() and self._needs_issuer:
            raise UnreachableError
        if fault := self.fault(verified):
            raise InputError(fault)
        if self._introspect:
            await self._ask_about(verified)
        return verified

    def fault(self, verified: Verified) -> str | None:
        if verified.good_until <= clock.now():
            return "it has expired"
        if verified.kid not in self.keys.by_id or not self.revocations.listed.keys().isdisjoint(verified.ids):
            return "it has been revoked"
        return None

    async def _verify(self, unverified: str, jkt: str | None) -> Verified:
        token = jwt.parse(unverified)
        key = await self.keys.find(token.kid)
        claims = jwt.verify_access_token(token, [key], self.issuer_name, clock.now(), jwt.LEEWAY)
        if self.resource not in jwt.audiences(claims):
            raise WrongAudienceError(claims, self.resource)
        if jwt.bound_key(claims) != jkt:
            raise InputError(
                "it is not bound to the proof's key" if jkt else "it is bound to a key, and needs its DPoP proof"
            )
        who = replace(Caller.from_claims(claims), _token=unverified, _checked_by=self)
        if self._implies:
            who = replace(who, scopes=with_implied(who.scopes, self._implies))
        ids = (claims["jti"], str(claims.get("gid")), str(token.kid))
        return Verified(unverified, who, frozenset(who.scopes), token.kid, ids, claims["exp"] + jwt.LEEWAY)

    async def _ask_about(self, verified: Verified) -> None:
        try:
            answer = await self.issuer.ask("POST", "/introspect", data={"token": verified.token})
        except UnreachableError as error:
            if not self.revocations.failing:
                log.error("Introspection failed: %s", error)
            if self._needs_issuer or error.refused:
                raise
        else:
            if answer.get("active") is not True:
                raise InputError("it is no longer active")

    async def _watch(self) -> None:
        """Runs while there is traffic, so that no request waits on a poll and no stream outlives its token."""
        loop = asyncio.get_running_loop()
        while self.open or clock.ticks() - self._used_at < IDLE_AFTER:
            polling = self.revocations.poll.start()
            self.keys.keep_fresh()
            next_poll = loop.time() + POLL_EVERY
            await asyncio.wait([polling], timeout=POLL_EVERY)
            blind = self._needs_issuer and self.revocations.failing and not self.revocations.is_current()
            for task, verified in list(self.open.items()):
                if task and (blind or self.fault(verified)):
                    del self.open[task]
                    task.cancel()
            await asyncio.sleep(next_poll - loop.time())

    async def close(self) -> None:
        for job in (self._watcher, self.revocations.poll, self.keys.fetch):
            await job.stop()
        await self.issuer.close()
