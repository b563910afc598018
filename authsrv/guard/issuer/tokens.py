"""Checking access tokens, when a request arrives and for as long as it stays open."""

import asyncio
import math
import weakref
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from cachetools import FIFOCache

from authsrv import clock
from authsrv.guard.background import SharedTask
from authsrv.guard.context import Caller
from authsrv.guard.issuer.call_log import CallLog
from authsrv.guard.issuer.client import Issuer, UnreachableError
from authsrv.guard.issuer.keys import Keys
from authsrv.guard.issuer.revocations import MAX_AGE, Revocations
from authsrv.guard.issuer.rule_follower import RuleFollower
from authsrv.guard.issuer.token_client import TokenClient
from authsrv.guard.log import log
from authsrv.guard.options import TokenOptions
from authsrv.guard.permissions import with_implied
from authsrv.protocol import text
from authsrv.protocol.errors import InputError
from authsrv.protocol.oauth import grant_types, jwt

MAX_CACHED_TOKENS = 5000
POLL_EVERY = 1
IDLE_AFTER = 60
IDLE_POLL_EVERY = 60


@dataclass(slots=True, eq=False)
class VerifiedToken:
    """An access token whose signature and claims were good. It may since have expired or been revoked."""

    encoded: str
    caller: Caller
    scopes: frozenset[str]
    kid: str | None
    revocation_ids: tuple[str, ...]
    """Any of these on the revocation list ends the token."""
    valid_until: float
    """Its expiry, plus the leeway."""
    guard_state: Any = None
    """The guard's `TokenState`, kept here so that it leaves the cache with the token."""


@dataclass(slots=True, eq=False)
class OpenRequest:
    """A request whose task is cancelled when it may no longer go on."""

    task: asyncio.Task[Any]
    token: VerifiedToken
    may_finish: bool = False
    """It is a call that has reached the app, so it outlasts a token that merely expires or is renewed."""
    token_ended_at: float | None = None
    ended_because: str | None = None
    """Set just before the task is cancelled."""


class WrongAudienceError(InputError):
    def __init__(self, claims: jwt.Claims, resource: str) -> None:
        super().__init__(f"it is for {claims.get('aud')} and this server is {resource}")
        self.claims = claims
        self.resource = resource


class TokenChecker:
    instances: ClassVar[weakref.WeakSet["TokenChecker"]] = weakref.WeakSet()
    """Every checker in the process. Behind a Verifier, and in FastMCP's background tasks, a tool has only the SDK's
    copy of its token, and `of` must find the checker from that. FakeIssuer uses this to reach every guard."""

    def __init__(self, options: TokenOptions, *, enforces_tool_rules: bool = False) -> None:
        self.options = options
        self._enforces_tool_rules = enforces_tool_rules
        self.issuer = Issuer(options.connect_to, options.ca_file, options.secret, options.resource)
        self.open_requests: set[OpenRequest] = set()
        self._refuse_in_outage = options.on_outage == "refuse"
        self._watcher = SharedTask(self._poll_and_cancel)
        self._heartbeat = SharedTask(self._poll_while_idle)
        self._last_used_at = -math.inf
        self.call_log = CallLog(self.issuer)
        self._start_afresh()
        self.instances.add(self)

    @classmethod
    def of(cls, caller: Caller) -> "TokenChecker | None":
        """The checker that verified this caller's token."""
        if isinstance(caller._checked_by, cls):
            return caller._checked_by
        audiences = jwt.audiences(dict(caller.claims))
        for checker in cls.instances:
            if checker.options.issuer == caller.claims.get("iss") and checker.options.resource in audiences:
                return checker
        return None

    def reset(self) -> None:
        """Forget what was learned from the issuer, and what it has yet to be told: FakeIssuer's calls are not real."""
        self.call_log.discard()
        self.tool_rules.retire()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.keys = Keys(self.issuer)
        self.tool_rules = RuleFollower(self.issuer, enforces=self._enforces_tool_rules)
        self.revocations = Revocations(self.issuer, self.options.resource, self.tool_rules, self.keys.withdraw)
        self.token_client = TokenClient(self.issuer, self.options.resource, self.revocations)
        self._cache: FIFOCache[bytes | tuple[str, str], VerifiedToken] = FIFOCache(MAX_CACHED_TOKENS)

    def cached_bearer(self, authorization: bytes) -> VerifiedToken | None:
        """The fast path: a bearer token seen before, which is known to be valid still. On None, call `check`."""
        try:
            token = self._cache[authorization]
        except KeyError:
            return None
        now = clock.ticks()
        self._last_used_at = now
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
        self._last_used_at = clock.ticks()
        self._watcher.start()
        if not self.revocations.is_current():
            caught_up = await self.revocations.catch_up()
            if not caught_up and self._refuse_in_outage:
                raise UnreachableError
        if problem := self.why_invalid(token):
            raise InputError(problem)
        if self.options.introspect:
            await self._introspect(token)
        return token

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
        if claims.get("read_only") and not self._enforces_tool_rules:
            log.error("A token for only tools that read was refused, since a Verifier cannot enforce that. Use Guard.")
            raise InputError("it is only for tools that read, which this server cannot enforce")
        caller = Caller.from_claims(claims, _token=unverified, _checked_by=self)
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
            answer = await self.issuer.request("POST", "/introspect", data={"token": token.encoded})
        except UnreachableError as error:
            if not outage_is_known:
                log.error("Introspection failed: %s", error)
            if self._refuse_in_outage or error.refused:
                raise
            return
        if answer.get("active") is not True:
            raise InputError("it is no longer active")

    def watch(self, task: asyncio.Task[Any], token: VerifiedToken) -> OpenRequest:
        """Cancel the task when it may no longer go on, unless `unwatch` is called first."""
        request = OpenRequest(task, token)
        self.open_requests.add(request)
        if not self._watcher.is_running_on(task.get_loop()):
            self._watcher.start()
        return request

    def unwatch(self, request: OpenRequest) -> None:
        self.open_requests.discard(request)

    def keep_in_touch(self) -> None:
        """Poll now and then even without traffic, so that authsrv knows that a guard enforces its tool rules."""
        if self._enforces_tool_rules and self.issuer.secret:
            self._heartbeat.start()

    async def _poll_while_idle(self) -> None:
        while True:
            await self.revocations.poll.wait()
            await asyncio.sleep(IDLE_POLL_EVERY)

    async def _poll_and_cancel(self) -> None:
        """Runs while there is traffic, so that no request waits on a poll and no stream outlives its token."""
        self.keep_in_touch()
        loop = asyncio.get_running_loop()
        while self.open_requests or clock.ticks() - self._last_used_at < IDLE_AFTER:
            polling = self.revocations.poll.start()
            self.keys.keep_fresh()
            self.call_log.keep_sending()
            next_poll_at = loop.time() + POLL_EVERY
            await asyncio.wait([polling], timeout=POLL_EVERY)
            self._cancel_ended_requests()
            await asyncio.sleep(next_poll_at - loop.time())

    def _cancel_ended_requests(self) -> None:
        in_outage = self.revocations.failing and not self.revocations.is_current()
        cancel_all = in_outage and self._refuse_in_outage
        for request in list(self.open_requests):
            if cancel_all:
                self.end(request, "the authorization server cannot be reached")
            elif self.why_invalid(request.token) and (cause := self._why_to_end(request)):
                self.end(request, cause)

    def end(self, request: OpenRequest, because: str) -> None:
        if request.may_finish:
            log.warning("A call by %s was ended because %s.", text.clean(request.token.caller.display_name), because)
        request.ended_because = because
        self.unwatch(request)
        request.task.cancel()

    def _why_to_end(self, request: OpenRequest) -> str | None:
        """For a request whose token is no longer valid. None if it may go on all the same."""
        token = request.token
        if token.kid not in self.keys.by_id or any(map(self.revocations.is_withdrawn, token.revocation_ids)):
            return "its access was revoked or narrowed"
        if not request.may_finish:
            return "its token has ended"
        if request.token_ended_at is None:
            request.token_ended_at = min(clock.now(), token.valid_until)
        if clock.now() >= request.token_ended_at + jwt.OVERTIME:
            return f"it outlasted its token by {text.describe_duration(jwt.OVERTIME)}"
        return None

    async def close(self) -> None:
        for job in (self._watcher, self._heartbeat, self.revocations.poll, self.tool_rules.reporting, self.keys.fetch):
            await job.stop()
        await self.call_log.flush()
        await self.issuer.close()


def checker_with_secret(caller: Caller, feature: str) -> TokenChecker:
    """The caller's checker, for a feature that must authenticate to authsrv as the resource."""
    checker = TokenChecker.of(caller)
    if checker is None or checker.options.secret is None:
        raise RuntimeError(
            f"{feature} needs the guard's secret=, from `authsrv resource add` or `resource rotate-secret`"
        )
    return checker
