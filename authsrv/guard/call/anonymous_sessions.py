"""Sessions that begin without a token. Whoever has the id may use one, until its first token claims it for good.

Clients keep the id that `initialize` gave them, so a claim cannot be put into the seal, and must be remembered. With
the resource's secret, authsrv settles claims for all processes, and the others learn of each from the revocation list.
Without it, such an id is good only in the process that sealed it.
"""

import hashlib
import secrets
from collections import OrderedDict

import msgspec
from cachetools import TTLCache

from authsrv import clock
from authsrv.guard import refusals
from authsrv.guard.call.ownership import Owner, Seals, not_found
from authsrv.guard.context import Caller
from authsrv.guard.issuer.client import WRITE_TIMEOUT, UnreachableError
from authsrv.guard.issuer.link import IssuerLink
from authsrv.guard.log import log
from authsrv.guard.shares import SharedCap
from authsrv.protocol import secret
from authsrv.protocol.mcp.anonymous import SESSION_LIFETIME, SessionClaim
from authsrv.protocol.mcp.limits import Limiter
from authsrv.protocol.mcp.tool_rules import ToolRule
from authsrv.single_flight import SharedTasks

SUFFIX = b".anonymous"
"""Such an id is `<id>.<when it ends>.<tag>.anonymous`. No owner's seal ends so."""
MAX_UNCLAIMED = 5000
"""Half of the sessions that the official Python SDK allows. The other half stays free for signed-in users."""
_IDLE_AFTER = 1800
"""That SDK then ends a session."""
_MAX_CLAIMS = 200_000
_LIMITS_ON_CLAIMS = (ToolRule("claims", "*", per_minute=30),)
"""For one user. A client whose claim is refused opens a session of its own."""


class AnonymousSessions:
    def __init__(self, link: IssuerLink, seals: Seals) -> None:
        self._link = link
        self._key = seals.key if link.options.secret else secrets.token_bytes(32)
        self._owners: TTLCache[str, str] = TTLCache(_MAX_CLAIMS, SESSION_LIFETIME + 60, timer=clock.ticks)
        self._claiming: SharedTasks[None] = SharedTasks()
        self._claims_by_user = Limiter()
        self._unclaimed: OrderedDict[bytes, tuple[str, float]] = OrderedDict()
        """The address that opened each, and when it was last used. The longest idle comes first."""
        self._unclaimed_by_address = SharedCap(MAX_UNCLAIMED)

    def has_room(self, address: str) -> bool:
        idle_before = clock.ticks() - _IDLE_AFTER
        while self._unclaimed and next(iter(self._unclaimed.values()))[1] < idle_before:
            self.stop_counting(next(iter(self._unclaimed)))
        return self._unclaimed_by_address.has_room(address)

    def stop_counting(self, sealed: bytes) -> None:
        if counted := self._unclaimed.pop(sealed, None):
            self._unclaimed_by_address.give_back(counted[0])

    def count(self, sealed: bytes, address: str) -> None:
        """Call this at each response in the session, so that it counts for as long as the server keeps it."""
        opened_by, _ = self._unclaimed.get(sealed, (address, 0))
        self.stop_counting(sealed)
        self._unclaimed[sealed] = (opened_by, clock.ticks())
        self._unclaimed_by_address.take_regardless(opened_by)

    def seal(self, plain: bytes) -> bytes:
        return self._with_tag(b"%s.%d" % (plain, clock.now() + SESSION_LIFETIME))

    def _with_tag(self, id_and_end: bytes) -> bytes:
        tag = secret.mac(self._key, "anonymous session", id_and_end.decode("latin-1"))[:22]
        return b"%s.%s%s" % (id_and_end, tag.encode(), SUFFIX)

    def _unseal(self, sealed: bytes) -> bytes:
        id_and_end = sealed.removesuffix(SUFFIX).rpartition(b".")[0]
        plain, _, ends_at = id_and_end.rpartition(b".")
        if not secrets.compare_digest(sealed, self._with_tag(id_and_end)) or int(ends_at) <= clock.now():
            raise not_found("session")
        return plain

    def use_anonymously(self, sealed: bytes) -> bytes:
        """Return the plain id. A session that is a user's needs their token."""
        if not sealed.endswith(SUFFIX):
            raise refusals.no_token()
        plain = self._unseal(sealed)
        claim_id = _claim_id(sealed)
        if claim_id in self._owners or claim_id in self._link.tokens.revocations.revoked:
            raise refusals.no_token()
        return plain

    async def use_as(self, caller: Caller, owner: Owner, sealed: bytes) -> bytes:
        """Return the plain id, if the session is this owner's, or was nobody's."""
        plain = self._unseal(sealed)
        claim = SessionClaim(_claim_id(sealed), owner.digest)
        if claim.session not in self._owners:
            await self._claiming.wait(f"{claim.session} {claim.owner}", lambda: self._claim(caller, claim))
        if self._owners.get(claim.session) != claim.owner:
            raise not_found("session")
        self.stop_counting(sealed)
        return plain

    async def _claim(self, caller: Caller, claim: SessionClaim) -> None:
        # A full cache would forget an earlier claim, and so open that session again.
        is_full = len(self._owners) >= _MAX_CLAIMS - 1000
        if is_full or self._claims_by_user.take(caller.subject, _LIMITS_ON_CLAIMS, clock.ticks()):
            return
        if not self._link.options.secret or await self._is_first_anywhere(caller, claim):
            self._owners.setdefault(claim.session, claim.owner)

    async def _is_first_anywhere(self, caller: Caller, claim: SessionClaim) -> bool:
        body = msgspec.to_builtins(claim)
        try:
            answer = await self._link.client.post_for(caller.subject, "/calls/session-claims", WRITE_TIMEOUT, json=body)
        except UnreachableError as error:
            log.error("Cannot give a session to the user who has signed in: %s", error)
            raise refusals.unreachable() from None
        return answer.get("is_owner") is True


def _claim_id(sealed: bytes) -> str:
    return hashlib.sha256(sealed).hexdigest()[:32]
