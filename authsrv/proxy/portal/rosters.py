"""The members that each of the portal's grants opens, with a token for each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from urllib.parse import urlencode

from starlette.types import ASGIApp

from authsrv import clock
from authsrv.guard import UnreachableError, refusals
from authsrv.guard.call.request import Request
from authsrv.guard.shares import SharedCache
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp.portal import MemberListing, MemberToken
from authsrv.protocol.oauth import jwt
from authsrv.proxy.portal.issuer import PortalIssuer
from authsrv.proxy.portal.proofs import ProofKey
from authsrv.proxy.upstream import Upstream
from authsrv.single_flight import SharedTasks

MAX_TOKENS = 50_000
_RENEW_BEFORE = 5
_NOT_SERVED = "This authsrv does not serve it. Tell your admin."


@dataclass(frozen=True)
class Route:
    """The way to one member's guard."""

    listing: MemberListing
    path: str
    app: ASGIApp | None
    """None if it should be served here, and is not."""
    upstream: Upstream | None
    """None for a member with a guard of its own."""


@dataclass(frozen=True)
class Member:
    """One member, as one grant has it."""

    route: Route
    token: str = field(repr=False)
    proof_key: ProofKey | None
    """Set if the token is bound to it."""
    problem: str
    """Why it cannot be asked at all. Empty if it can."""
    awaits_review: bool

    @property
    def short_name(self) -> str:
        return self.route.listing.short_name

    @property
    def id(self) -> str:
        return self.route.listing.resource_id

    @property
    def label(self) -> str:
        return self.route.listing.label

    @property
    def is_command(self) -> bool:
        return self.route.upstream is not None and self.route.upstream.command is not None

    @property
    def access(self) -> tuple[object, ...]:
        """While this stays the same, a new token has changed nothing of what the client is shown."""
        claims = jwt.parse(self.token).unverified_claims if self.token else {}
        return self.route, self.problem, claims.get("gid"), claims.get("scope")


@dataclass(frozen=True)
class Roster:
    members: Mapping[str, Member]
    """By short name."""
    settings_url: str
    until: float
    ends_with: tuple[str, ...]
    list_restarts: int
    routes: Mapping[str, Route]
    """Those of all members, when it was made."""

    def link_to_give(self, short_name: str, scopes: Sequence[str] = ()) -> str:
        wanted = {"server": short_name} | ({"scope": " ".join(scopes)} if scopes else {})
        return f"{self.settings_url}&{urlencode(wanted)}"


class Rosters:
    def __init__(self, issuer: PortalIssuer) -> None:
        self.routes: Mapping[str, Route] = {}
        """By the member's id. Replacing it outdates every roster."""
        self._issuer = issuer
        self._proof_key = ProofKey()
        self._kept: SharedCache[str, Roster] = SharedCache(MAX_TOKENS)
        self._in_flight: SharedTasks[Roster] = SharedTasks()

    def is_current(self, roster: Roster, request: Request) -> bool:
        revocations = request.link.tokens.revocations
        if roster.routes is not self.routes or roster.list_restarts != revocations.restarts:
            return False
        return clock.ticks() < roster.until and not revocations.lists_any(roster.ends_with)

    async def of(self, request: Request) -> Roster:
        """Raises Refusal if the portal's own grant has ended, or if the database cannot be used."""
        is_bound = "cnf" in request.caller.claims
        key = f"{request.token_state.gid} bound" if is_bound else request.token_state.gid
        roster = self._kept.get(key)
        if roster and self.is_current(roster, request):
            return roster
        try:
            return await self._in_flight.wait(key, partial(self._fetch, request, key, is_bound=is_bound))
        except UnreachableError:
            if roster:  # Each member's guard still judges its token.
                return roster
            raise refusals.unreachable() from None

    async def after_refusal(self, request: Request, refused: Member) -> Member | None:
        """The member's guard may have heard of a change before we have. None if the member has been withdrawn."""
        for _ in range(2):  # The first poll may have begun before the change.
            member = (await self.of(request)).members.get(refused.short_name)
            if member is None or member.token != refused.token:
                return member
            await request.link.tokens.revocations.poll.wait()
        return (await self.of(request)).members.get(refused.short_name)

    async def _fetch(self, request: Request, key: str, *, is_bound: bool) -> Roster:
        asked_at = clock.ticks()
        restarts = request.link.tokens.revocations.restarts
        proof_key = self._proof_key if is_bound else None
        issued = await self._issuer.member_tokens(request.token_state.gid, proof_key.thumbprint if proof_key else None)
        if issued is None:
            raise refusals.bad_token(InputError("it has been revoked"))
        routes = self.routes
        members = [
            _member(routes[one.resource_id], one, proof_key) for one in issued.tokens if one.resource_id in routes
        ]
        by_name = {member.short_name: member for member in sorted(members, key=lambda member: member.short_name)}
        until = asked_at + issued.good_for - _RENEW_BEFORE
        roster = Roster(by_name, issued.settings_url, until, issued.ends_with, restarts, routes)
        self._kept.put(request.caller.subject, key, roster, size=len(members) + 1)
        return roster


def _member(route: Route, issued: MemberToken, proof_key: ProofKey | None) -> Member:
    problem = issued.problem or ("" if route.app else _NOT_SERVED)
    return Member(route, issued.token, proof_key, problem, issued.awaits_review)
