"""Asking authsrv for users' credentials at services, and keeping each until it or its token ends."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from authsrv import clock
from authsrv.guard.context import Caller
from authsrv.guard.issuer.client import Issuer
from authsrv.guard.issuer.revocations import Revocations
from authsrv.guard.shares import SharedCache
from authsrv.protocol import secret
from authsrv.protocol.oauth import jwt
from authsrv.single_flight import SharedTasks

MAX_KEPT = 20_000
_TIMEOUT = 20.0  # authsrv may have to refresh the credential first.


@dataclass(frozen=True)
class WantedCredential:
    service: str
    scopes: Sequence[str] = ()
    refused: str = field(default="", repr=False)
    """A credential that the service has just answered with 401."""
    may_sign_out: bool = False
    """The request cannot be answered with a link, and may get a 401 in its place."""
    upstream: str = ""
    """As in `RequiredConnection`."""


@dataclass(frozen=True)
class ServiceCredential:
    value: str = field(repr=False)
    is_mcp: bool
    """The service is itself an MCP server."""

    @classmethod
    def of(cls, answer: dict[str, Any]) -> "ServiceCredential":
        return cls(str(answer["credential"]), bool(answer.get("is_mcp")))


@dataclass(frozen=True)
class _KeptCredential:
    credential: ServiceCredential
    scopes: frozenset[str]
    """Those that authsrv has released it for."""
    ends_with: tuple[str, ...]
    """Ids on the revocation list: of the connection, the service, the token, its grant and its key."""
    until: float
    """In the clock's ticks."""
    list_restarts: int
    """Those of the revocation list, when it was asked for."""


class CredentialClient:
    def __init__(self, issuer: Issuer, revocations: Revocations) -> None:
        self._issuer = issuer
        self._revocations = revocations
        self._kept: SharedCache[tuple[str, str], _KeptCredential] = SharedCache(MAX_KEPT)
        self._in_flight: SharedTasks[dict[str, Any]] = SharedTasks()

    def find_kept(self, who: Caller, wanted: WantedCredential) -> ServiceCredential | None:
        """None unless the revocation list is current, and shows that authsrv would release it again."""
        kept = self._kept.get((who._token, wanted.service))
        if kept is None or wanted.refused or not kept.scopes.issuperset(wanted.scopes):
            return None
        revocations = self._revocations
        can_tell = revocations.is_current() and revocations.restarts == kept.list_restarts
        has_ended = clock.ticks() >= kept.until or revocations.lists_any(kept.ends_with)
        return kept.credential if can_tell and not has_ended else None

    async def ask(self, who: Caller, wanted: WantedCredential) -> dict[str, Any]:
        """authsrv answers with the credential, or else with a link at which the user can connect.

        Calls that come together share one answer. Raises UnreachableError.
        """
        form = {"token": who._token, "service": wanted.service, "scope": " ".join(wanted.scopes)}
        if wanted.refused:
            form["refused"] = secret.digest(wanted.refused)
        if wanted.upstream:
            form["upstream"] = wanted.upstream
        if wanted.may_sign_out:
            form["may_sign_out"] = "yes"
        return await self._in_flight.wait(repr(form), partial(self._ask, who, wanted, form))

    async def _ask(self, who: Caller, wanted: WantedCredential, form: dict[str, str]) -> dict[str, Any]:
        key = (who._token, wanted.service)
        earlier = self._kept.get(key)
        self._kept.discard(key)  # Whatever comes of this, the earlier answer may be about to change.
        asked_at = clock.ticks()
        restarts = self._revocations.restarts
        answer = await self._issuer.post_for(who.subject, "/connections", _TIMEOUT, data=form)
        is_about_to_change = "awaited_scopes" in answer  # The user has a link for more scopes.
        if "credential" in answer and "keep_for" in answer and not is_about_to_change:
            ends_with = (*answer["ends_with"], who.claims["jti"], who.claims["gid"], str(jwt.parse(who._token).kid))
            scopes = frozenset(wanted.scopes)
            if earlier and (earlier.ends_with, earlier.list_restarts) == (ends_with, restarts):
                scopes |= earlier.scopes
            until = min(asked_at + answer["keep_for"], clock.ticks() + who.claims["exp"] - clock.now())
            kept = _KeptCredential(ServiceCredential.of(answer), scopes, ends_with, until, restarts)
            self._kept.put(who.subject, key, kept)
        return answer
