"""Checking access tokens."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from cachetools import FIFOCache

from authsrv import clock
from authsrv.guard.context import Caller
from authsrv.guard.issuer.client import UnreachableError
from authsrv.guard.issuer.keys import IssuerKeys
from authsrv.guard.issuer.revocations import MAX_AGE, Revocations
from authsrv.guard.issuer.token_client import TokenClient
from authsrv.guard.log import log
from authsrv.guard.permissions import with_implied
from authsrv.protocol.errors import InputError
from authsrv.protocol.oauth import grant_types, jwt

if TYPE_CHECKING:
    from authsrv.guard.issuer.link import IssuerLink

MAX_CACHED_TOKENS = 5000


@dataclass(slots=True, eq=False)
class VerifiedToken:
    """An access token whose signature and claims were good. It may since have expired or been revoked."""

    encoded: str
    """Empty in the stand-in that a request without a token gets, where there are public tools."""
    caller: Caller
    scopes: frozenset[str]
    kid: str | None
    revocation_ids: tuple[str, ...]
    """Any of these on the revocation list ends the token."""
    valid_until: float
    """Its expiry, plus the leeway."""
    guard_state: Any = None
    """The guard's `TokenState`, kept here so that it leaves the cache with the token."""

    @property
    def is_anonymous(self) -> bool:
        return not self.encoded


class WrongAudienceError(InputError):
    def __init__(self, claims: jwt.Claims, resource: str) -> None:
        super().__init__(f"it is for {claims.get('aud')} and this server is {resource}")
        self.claims = claims
        self.resource = resource


class TokenChecker:
    """Verifies tokens, and remembers those that it has verified."""

    def __init__(self, link: "IssuerLink") -> None:
        self.options = link.options
        self.issuer = link.client
        self.keys = IssuerKeys(link.client)
        self.revocations = Revocations(link.client, link.options.resource, link.tool_rules, self.keys.withdraw)
        self.token_client = TokenClient(link.client, link.options.resource, self.revocations)
        self.last_used_at = -math.inf
        self._link = link
        self._refuse_in_outage = link.options.on_outage == "refuse"
        self._cache: FIFOCache[bytes | tuple[str, str], VerifiedToken] = FIFOCache(MAX_CACHED_TOKENS)

    def cached_bearer(self, authorization: bytes) -> VerifiedToken | None:
        """The fast path: a bearer token seen before, which is known to be valid still. On None, call `check`."""
        try:
            token = self._cache[authorization]
        except KeyError:
            return None
        now = clock.ticks()
        self.last_used_at = now
        if now - self.revocations.known_as_of > MAX_AGE:
            return None
        if self.options.introspect or self.why_invalid(token):
            return None
        return token

    async def check(self, unverified: str, jkt: str | None = None) -> VerifiedToken:
        """Raises InputError, saying what is wrong with the token, or UnreachableError.

        `jkt` is the thumbprint of the key that signed the request's DPoP proof, if it had one.
        """
        token = await self._find_or_verify(unverified, jkt)
        await self.catch_up()
        if problem := self.why_invalid(token):
            raise InputError(problem)
        if self.options.introspect:
            await self._introspect(token)
        return token

    async def catch_up(self) -> None:
        """Keep the revocation list current from now on, and wait until it is. Raises UnreachableError."""
        self.last_used_at = clock.ticks()
        self._link.polling.start()
        if not self.revocations.is_current():
            caught_up = await self.revocations.catch_up()
            if not caught_up and self._refuse_in_outage:
                raise UnreachableError

    def why_invalid(self, token: VerifiedToken) -> str | None:
        if token.valid_until <= clock.now():
            return "it has expired"
        if token.kid not in self.keys.by_id or not self.revocations.revoked.keys().isdisjoint(token.revocation_ids):
            return "it has been revoked"
        return None

    async def _find_or_verify(self, unverified: str, jkt: str | None) -> VerifiedToken:
        # A bound token is kept under a key that no header can equal, so `cached_bearer` never finds it.
        cache_key = (jkt, unverified) if jkt else b"Bearer " + unverified.encode(errors="replace")
        is_personal = unverified.startswith(grant_types.PERSONAL_PREFIX)
        cached = self._cache.get(cache_key)
        if cached and not is_personal:
            return cached
        # A personal token outlives the access token that it was exchanged for, and is then exchanged again.
        if cached and not await self._has_ended(cached):
            return cached
        if is_personal:
            unverified = await self.token_client.exchange_personal_token(unverified)
        token = await self._verify(unverified, jkt)
        self._cache[cache_key] = token
        return token

    async def _has_ended(self, token: VerifiedToken) -> bool:
        if not self.revocations.is_current():
            await self.revocations.catch_up()
        expires_at = token.valid_until - jwt.LEEWAY
        return self.why_invalid(token) is not None or expires_at <= clock.now()

    async def _verify(self, unverified: str, jkt: str | None) -> VerifiedToken:
        parsed = jwt.parse(unverified)
        key = await self.keys.find(parsed.kid)
        claims = jwt.verify_access_token(parsed, [key], self.options.issuer, clock.now(), jwt.LEEWAY)
        if self.options.resource not in jwt.audiences(claims):
            raise WrongAudienceError(claims, self.options.resource)
        if jwt.bound_key(claims) != jkt:
            if jkt:
                raise InputError("it is not bound to the proof's key")
            raise InputError("it is bound to a key, and needs its DPoP proof")
        if claims.get("read_only") and not self._link.enforces_tool_rules:
            log.error("A token for only tools that read was refused, since a Verifier cannot enforce that. Use Guard.")
            raise InputError("it is only for tools that read, which this server cannot enforce")
        caller = Caller.from_claims(claims, _token=unverified, _checked_by=self._link)
        if self.options.implies:
            caller = replace(caller, scopes=with_implied(caller.scopes, self.options.implies))
        return VerifiedToken(
            encoded=unverified,
            caller=caller,
            scopes=frozenset(caller.scopes),
            kid=parsed.kid,
            revocation_ids=(claims["jti"], str(claims.get("gid")), str(parsed.kid)),
            valid_until=claims["exp"] + jwt.LEEWAY,
        )

    async def _introspect(self, token: VerifiedToken) -> None:
        outage_is_known = self.revocations.failing or self.issuer.is_hanging
        try:
            answer = await self.issuer.post_for(token.caller.subject, "/introspect", data={"token": token.encoded})
        except UnreachableError as error:
            if not outage_is_known:
                log.error("Introspection failed: %s", error)
            if self._refuse_in_outage or error.refused:
                raise
            return
        if answer.get("active") is not True:
            raise InputError("it is no longer active")
