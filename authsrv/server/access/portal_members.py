"""The members that a grant of the portal opens.

For each member that the user ticks there is a grant of its own, whose parent is the portal's. It has the parent's
client, redirect and sign-in, so it is judged, narrowed and ended exactly as a direct grant to that member is.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.protocol.errors import Refusal
from authsrv.server.access import entitlement, facts, grant_kinds, revocation
from authsrv.server.access.facts import Facts, GrantFacts
from authsrv.server.access.refusals import NeedsReview, NeedsSecondFactor
from authsrv.server.access.revocation import Narrowing, RevocationPlan
from authsrv.server.clients import reviews
from authsrv.server.core.db import versions
from authsrv.server.core.db.models import Grant, PendingRequest, Resource, SignIn
from authsrv.server.core.records import events
from authsrv.server.resources import portal


@dataclass(frozen=True)
class Proposal:
    """The parties of a grant that is only being considered."""

    user_id: str | None
    client_id: str
    redirect_uri: str
    sign_in: SignIn | None


Parent = Grant | PendingRequest
"""A grant of the portal, or the request for one."""
Choices = Mapping[str, Sequence[str]]
"""For the id of each member that is ticked, the scopes that are."""


@dataclass(frozen=True)
class Judged:
    """What a direct request for one member would come to."""

    member: Resource
    scopes: list[str]
    """Those that the user may give, at the latest when `refusal` has been overcome."""
    refusal: Refusal | None = None

    @property
    def awaits_review(self) -> bool:
        return isinstance(self.refusal, NeedsReview)

    @property
    def needs_second_factor(self) -> bool:
        return isinstance(self.refusal, NeedsSecondFactor)

    @property
    def can_be_ticked(self) -> bool:
        return self.refusal is None or self.awaits_review


def _facts_for(db: Session, parent: Parent | Proposal, member: Resource, scopes: Sequence[str]) -> Facts:
    proposed = GrantFacts(grant_kinds.PORTAL_MEMBER.name, scopes, parent.redirect_uri, parent.sign_in)
    return facts.read(db, proposed, parent.user_id, parent.client_id, member.id)


def judge(db: Session, parent: Parent | Proposal, member: Resource, wanted: Sequence[str]) -> Judged:
    try:
        return Judged(member, entitlement.judge(_facts_for(db, parent, member, wanted)).scopes)
    except (NeedsReview, NeedsSecondFactor) as refusal:
        return Judged(member, refusal.scopes, refusal)
    except Refusal as refusal:
        return Judged(member, [], refusal)


def judge_all(db: Session, parent: Parent) -> list[Judged]:
    return [judge(db, parent, member, list(member.scopes)) for member in portal.members(db)]


def grants_of(db: Session, parent_ids: Collection[str]) -> Sequence[Grant]:
    """The live grants to members."""
    of_parents = (Grant.parent_id.in_(parent_ids), Grant.kind == grant_kinds.PORTAL_MEMBER.name)
    return db.scalars(select(Grant).where(revocation.live(), *of_parents).order_by(Grant.id)).all()


def choose(db: Session, parent: Grant, choices: Choices, touched: Collection[str]) -> None:
    """Make the grant open what the user has ticked. A member whose id is not in `touched` stays as it is.

    The caller holds the grant lock and the parent's row.
    """
    held = {grant.resource_id: grant for grant in grants_of(db, [parent.id])}
    awaited = {
        member_id: names for member_id, names in (parent.awaited_members or {}).items() if member_id not in touched
    }
    plan = RevocationPlan()
    for member in portal.members(db):
        if member.id not in touched:
            continue
        grant = held.get(member.id)
        judged = judge(db, parent, member, choices[member.id]) if member.id in choices else None
        if judged and judged.awaits_review and parent.user:
            awaited[member.id] = judged.scopes
            reviews.ask(db, parent.user, parent.client, member, parent.id)
        elif judged and judged.refusal is None:
            _give(db, parent, grant, judged, plan)
        elif grant:
            plan.end(grant.id, grant.user_id, "the user unticked it")
    parent.awaited_members = awaited or None
    db.flush()
    versions.outdate(db, Grant, Grant.id == parent.id)
    plan.end_exchanged(db, [*plan.ended, *plan.narrowed], lock=True)
    revocation.carry_out(db, _actor(parent), plan)


def _give(db: Session, parent: Grant, grant: Grant | None, judged: Judged, plan: RevocationPlan) -> None:
    if grant is None:
        _add(db, parent, judged)
        return
    if not set(judged.scopes) <= set(grant.scopes):
        _audit(db, parent, grant, judged)
    if set(grant.scopes) <= set(judged.scopes):
        grant.scopes = judged.scopes
    else:
        plan.narrowed[grant.id] = Narrowing(tuple(judged.scopes), tuple(judged.scopes))


def admit_reviewed(db: Session, parent: Grant) -> None:
    """Open the ticked members for which an admin has since approved the client. Locks are as for `choose`."""
    still_awaited = {}
    for member_id, scopes in (parent.awaited_members or {}).items():
        member = db.get(Resource, member_id)
        judged = judge(db, parent, member, scopes) if member else None
        if judged and judged.awaits_review:
            still_awaited[member_id] = scopes
        elif judged and judged.refusal is None:
            _add(db, parent, judged)
    if parent.awaited_members and still_awaited != parent.awaited_members:
        parent.awaited_members = still_awaited or None
        db.flush()
        versions.outdate(db, Grant, Grant.id == parent.id)


def admit_all_reviewed(db: Session) -> None:
    """For a change of policy, so that whatever is withdrawn afterwards finds these grants. It holds the grant lock."""
    awaiting = select(Grant).where(Grant.awaited_members.is_not(None), revocation.live())
    for parent in db.scalars(awaiting.order_by(Grant.id).with_for_update()).all():
        admit_reviewed(db, parent)


def renew_review_requests(db: Session, parent: Grant) -> None:
    """A request for a review expires, and one user can have only so many."""
    for member_id in list(parent.awaited_members or ())[: reviews.MAX_PER_USER]:
        member = db.get(Resource, member_id)
        if member and parent.user:
            reviews.ask(db, parent.user, parent.client, member, parent.id)


def _was_limited_to_reading(db: Session, parent: Grant, member: Resource) -> bool:
    """That choice at the member's own URL limits the app's earlier sign-ins, and so this one."""
    parties = (Grant.user_id == parent.user_id, Grant.client_id == parent.client_id, Grant.resource_id == member.id)
    is_later = Grant.created_at > parent.created_at
    limited = select(Grant.id).where(*parties, Grant.read_only, is_later | (Grant.parent_id == parent.id))
    return db.scalar(limited.limit(1)) is not None


def _add(db: Session, parent: Grant, judged: Judged) -> None:
    grant = Grant(
        kind=grant_kinds.PORTAL_MEMBER.name,
        parent_id=parent.id,
        attempt_id=parent.attempt_id,
        user_id=parent.user_id,
        client_id=parent.client_id,
        resource_id=judged.member.id,
        redirect_uri=parent.redirect_uri,
        scopes=judged.scopes,
        asked_scopes=[],
        sign_in=parent.sign_in,
        read_only=parent.read_only or _was_limited_to_reading(db, parent, judged.member),
        expires_at=parent.expires_at,
    )
    db.add(grant)
    db.flush()
    _audit(db, parent, grant, judged)


def _audit(db: Session, parent: Grant, grant: Grant, judged: Judged) -> None:
    details = {"grant": grant.id, "resource": judged.member.url, "scopes": judged.scopes, "portal_grant": parent.id}
    events.audit(db, _actor(parent), "consent.allow", parent.client_id, **details)


def _actor(parent: Grant) -> str:
    return events.actor(parent.user) if parent.user else events.SERVER
