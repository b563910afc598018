"""The guard as a client of authsrv's token endpoint: for personal tokens, and for token exchange (RFC 8693)."""

from dataclasses import dataclass
from functools import partial

from cachetools import LRUCache, TTLCache

from authsrv import clock
from authsrv.guard.issuer.client import Issuer, UnreachableError, error_description
from authsrv.guard.issuer.revocations import Revocations
from authsrv.protocol import secret
from authsrv.protocol.errors import InputError
from authsrv.protocol.oauth import grant_types, jwt
from authsrv.single_flight import SharedTasks

MAX_REFUSED_A_MINUTE = 1000
_MAX_IN_FLIGHT = 50
_MAX_PERSONAL_TOKEN_LENGTH = 200


@dataclass(frozen=True)
class _ExchangedToken:
    encoded: str
    claims: jwt.Claims


class TokenClient:
    """Its methods raise InputError if authsrv refuses, and UnreachableError if it cannot be asked."""

    def __init__(self, issuer: Issuer, resource: str, revocations: Revocations) -> None:
        self._issuer = issuer
        self._resource = resource
        self._revocations = revocations
        self._exchanged: LRUCache[tuple[str, str, str], _ExchangedToken] = LRUCache(maxsize=2000)
        self._why_refused: TTLCache[str, str] = TTLCache(maxsize=2000, ttl=2, timer=clock.ticks)
        # Personal tokens, by digest.
        self._accepted: LRUCache[str, bool] = LRUCache(maxsize=10_000)
        # One entry for each refusal in the last minute. Only its length is read.
        self._recent_refusals: TTLCache[str, bool] = TTLCache(maxsize=MAX_REFUSED_A_MINUTE, ttl=60, timer=clock.ticks)
        self._in_flight: SharedTasks[str] = SharedTasks()

    async def exchange_personal_token(self, unverified: str) -> str:
        """Return a short-lived access token for this resource. Calls that come together share one exchange."""
        digest = secret.digest(unverified)
        why_refused = self._why_refused.get(digest)
        if why_refused is not None:
            raise InputError(why_refused)
        if len(unverified) > _MAX_PERSONAL_TOKEN_LENGTH:
            raise InputError("it is too long")
        if digest not in self._in_flight and not self._has_room_for(digest):
            raise UnreachableError
        return await self._in_flight.wait(digest, partial(self._exchange_personal, digest, unverified))

    async def _exchange_personal(self, digest: str, unverified: str) -> str:
        try:
            token = await self._post(digest, grant_type=grant_types.PERSONAL, token=unverified, resource=self._resource)
        except InputError as error:
            self._why_refused[digest] = str(error)
            self._recent_refusals[secret.new_id()] = True
            self._accepted.pop(digest, None)
            raise
        self._accepted[digest] = True
        return token

    def _has_room_for(self, digest: str) -> bool:
        """Anyone can make up personal tokens. A flood of them must swamp neither authsrv nor those accepted before."""
        if digest in self._accepted:
            return len(self._in_flight) < 2 * _MAX_IN_FLIGHT
        return len(self._in_flight) < _MAX_IN_FLIGHT and len(self._recent_refusals) < MAX_REFUSED_A_MINUTE

    async def exchange(self, subject_token: str, resource: str, scope: str, subject_expires_at: float) -> str:
        """Return an access token for another resource."""
        cache_key = (subject_token, resource, scope)
        cached = self._exchanged.get(cache_key)
        if cached and self._is_reusable(cached.claims, subject_expires_at):
            return cached.encoded
        # All users share this guard's rate limit at authsrv, so one who is refused must not use it up.
        digest = secret.digest(repr(cache_key))
        if why_refused := self._why_refused.get(digest):
            raise InputError(why_refused)
        try:
            token = await self._post(
                jwt.parse(subject_token).unverified_claims["sub"],  # The guard has verified it.
                grant_type=grant_types.EXCHANGE,
                resource=resource,
                scope=scope,
                subject_token=subject_token,
                subject_token_type=grant_types.ACCESS_TOKEN,
            )
        except InputError as error:
            self._why_refused[digest] = str(error)
            raise
        self._exchanged[cache_key] = _ExchangedToken(token, jwt.parse(token).unverified_claims)
        return token

    def _is_reusable(self, claims: jwt.Claims, subject_expires_at: float) -> bool:
        # A token that is about to expire is replaced, unless its subject token ends as soon: a new one would too.
        needed_until = min(subject_expires_at, clock.now() + jwt.LEEWAY)
        if claims["exp"] < needed_until or claims["exp"] <= clock.now():
            return False
        return claims["gid"] not in self._revocations.revoked and claims["jti"] not in self._revocations.revoked

    async def _post(self, user: str, **form: str) -> str:
        try:
            answer = await self._issuer.post_for(user, "/token", data=form)
        except UnreachableError as error:
            if error.answer is None:
                raise
            raise InputError(error_description(error.answer)) from None
        return str(answer.get("access_token"))
