"""Stored approvals: who may decide one, and what voids it.

An approval is `waiting`, then `allowed` or `denied`, and an allowed one is then `used`. Until it is used or denied, it
can become `void`, as it does when it expires. One that is remembered is never `used`.
Its state is changed only while its row is locked.
"""

import math
from collections.abc import Collection, Sequence

from sqlalchemy import Select, func, select, update
from sqlalchemy.orm import Session, contains_eager

from authsrv import clock
from authsrv.protocol.mcp.judge import Judge
from authsrv.protocol.mcp.tool_rules import Asker
from authsrv.protocol.mcp.tools import Sighting, Viewer
from authsrv.protocol.oauth import grant_types
from authsrv.server.core.db.models import Approval, AuditEntry, Grant, Resource, User
from authsrv.server.core.db.statements import among
from authsrv.server.core.records import events
from authsrv.server.tools import rulebooks

USER_DECIDES_WITHIN = 15 * 60
APPROVER_DECIDES_WITHIN = 60 * 60
USE_WITHIN = 15 * 60
DENIED_FOR = 15 * 60
CONTINUE_WITHIN = 60 * 60
"""From a call's first step to its last."""
MAX_STEPS = 20
MAX_WAITING = 10
"""For one user or machine."""
REVOKED = "the app's access was revoked"
DECIDER_IS_OUT = "whoever allowed it may no longer decide"
_EXPIRED_AT_ONCE = 100
_OUTCOMES_BY_ACTION = {
    "approval.allow": "allowed",
    "approval.cover": "allowed",
    "approval.deny": "denied",
    "approval.void": "void",
    "approval.expire": "expired",
}


def unexpired() -> Select[Approval]:
    return select(Approval).where(Approval.expires_at > clock.now())


def waiting() -> Select[Approval]:
    """Those that can still be decided."""
    return unexpired().join(Approval.grant).where(Approval.state == "waiting", Grant.revoked_at.is_(None))


def remembered() -> Select[Approval]:
    return unexpired().where(Approval.state == "allowed", Approval.is_remembered)


def url(issuer: str, approval: Approval) -> str:
    return f"{issuer}/approvals/{approval.id}"


def place(approval: Approval) -> str:
    """What its arguments are encrypted for."""
    return f"approval {approval.id}"


def caller_name(approval: Approval) -> str:
    return approval.grant.user_name or approval.subject


def last_run_at(db: Session, approval: Approval) -> float | None:
    """When the very same call last ran under another approval, if that was within the hour."""
    return db.scalar(
        select(func.max(Approval.used_at)).where(
            Approval.binding == approval.binding, Approval.used_at > clock.now() - CONTINUE_WITHIN
        )
    )


def follows_a_denial(db: Session, approval: Approval) -> bool:
    """Whether a no to the same caller's call of this tool still stands. It may have come through another app."""
    alike = (Approval.subject == approval.subject, Approval.tool == approval.tool, Approval.state == "denied")
    denied = unexpired().join(Approval.grant).where(*alike, Grant.resource_id == approval.grant.resource_id)
    return db.scalar(denied.limit(1)) is not None


def may_decide(user: User, approval: Approval) -> bool:
    """A role gives no say: an admin decides only as the caller, or as a member of the approver groups."""
    if user.disabled:
        return False
    is_caller = user.id == approval.subject
    terms = approval.terms
    if terms.approver_groups:
        # An app can sign in as any of its users, and they must not read the calls of other organizations.
        is_someone_else = not is_caller and not _shares_address(user, approval.grant.user)
        return user.app is None and is_someone_else and terms.admit_approver(user.groups)
    return is_caller


def _shares_address(user: User, caller: User | None) -> bool:
    """Staff who call at an app's resource do so under a second account."""
    if caller is None or not caller.email or not user.email:
        return False
    return user.email.casefold() == caller.email.casefold()


def personal_token_behind(db: Session, grant: Grant) -> Grant | None:
    """The personal access token that the call began with, however many exchanges ago."""
    if grant.client_id != grant_types.PERSONAL_CLIENT_ID:
        return None
    while grant.parent_id and (parent := db.get(Grant, grant.parent_id)):
        grant = parent
    return grant


def audit(db: Session, actor: str, action: str, approval: Approval, **details: object) -> None:
    grant = approval.grant
    call = {"caller": caller_name(approval), "client": grant.client_id, "resource": grant.resource.url}
    if grant.organization_id:
        call["organization"] = grant.organization_id
    events.audit(db, actor, f"approval.{action}", approval.id, tool=approval.tool, **call, **details)


def keep_grant_revocable(db: Session, approval: Approval) -> None:
    """Only a live grant can be revoked, and one without a refresh token would expire long before the approval.

    The grants that it was made from must stay too, since revoking one of those is what ends it.
    """
    chain = [approval.grant]
    while chain[0].parent_id and (parent := db.get(Grant, chain[0].parent_id)):
        chain.insert(0, parent)
    until = approval.expires_at
    for grant in chain:
        until = min(until, grant.ends_at or math.inf)
        ends_sooner = (Grant.id == grant.id, Grant.revoked_at.is_(None), Grant.expires_at < until)
        db.connection().execute(update(Grant).where(*ends_sooner).values(expires_at=until))


def void_those_allowed_by(db: Session, user_ids: Collection[str], *, even_if_they_may_decide: bool = False) -> int:
    """Call this when these users have changed, so that no yes counts again if that is undone. Returns how many."""
    theirs = unexpired().where(Approval.state == "allowed", among(db, Approval.decider_id, user_ids))
    voided = 0
    for approval in db.scalars(theirs.order_by(Approval.id).with_for_update(of=Approval)).all():
        decider = db.get_one(User, approval.decider_id)
        db.expire(decider, ["memberships"])  # They may have been changed by SQL.
        if even_if_they_may_decide or not may_decide(decider, approval):
            void(db, approval, DECIDER_IS_OUT)
            voided += 1
    return voided


def why_void(approval: Approval, judge: Judge, asker: Asker, seen_digest: str) -> str | None:
    """What has changed since it was asked for, such that it no longer counts.

    `seen_digest` is of the definition that the caller has now. If that is not known, anyone's sighting counts.
    """
    if approval.grant.revoked_at is not None:
        return REVOKED
    if approval.is_remembered and approval.grant.expires_at <= clock.now():  # It could no longer be revoked.
        return "the app's access has ended"
    if approval.seen_digest and seen_digest:
        has_changed = seen_digest != approval.seen_digest
    else:
        has_changed = approval.tool_digest not in ("", judge.digest_of(approval.target))
    if has_changed:
        return "the tool changed"
    has_accepted = judge.accepts(approval.target, approval.subject, seen_digest)
    decision = judge.decide_at_best(approval.target, asker, has_accepted)
    conditions_digest = judge.digest_of_conditions(approval.target, asker)
    # The arguments are no longer kept. Under the same conditions, they would get the same verdict.
    is_asked_alike = decision.allowed if conditions_digest else decision.asks == approval.terms
    if conditions_digest != approval.conditions_digest or not is_asked_alike:
        return "the rules for the tool changed"
    return None


def why_expired(approval: Approval) -> str:
    """For one that was still waiting or allowed at its end."""
    if approval.grant.revoked_at is not None and approval.grant.revoked_at < approval.expires_at:
        return REVOKED
    if approval.state == "waiting":
        return "nobody decided it in time"
    return "its time was up" if approval.is_remembered else "the app did not repeat it in time"


def _expired(now: float) -> Select[Approval]:
    return select(Approval).where(Approval.state.in_(("waiting", "allowed")), Approval.expires_at <= now)


def has_expired(db: Session, now: float) -> bool:
    return db.scalar(select(_expired(now).exists())) or False


def expire(db: Session, now: float) -> None:
    """Void some of those whose time is up, which erases their arguments."""
    for approval in db.scalars(_expired(now).order_by(Approval.id).limit(_EXPIRED_AT_ONCE).with_for_update()).all():
        void(db, approval, why_expired(approval), action="expire")


def void(db: Session, approval: Approval, because: str, actor: str = events.SERVER, action: str = "void") -> None:
    approval.state = "void"
    approval.void_because = because
    approval.arguments_encrypted = None
    # Calls may have run under a remembered yes, so its end must not read as their refusal.
    audit(db, actor, "end" if approval.is_remembered else action, approval, why=because)


def void_outdated(db: Session, resource: Resource, sightings: Sequence[Sighting] = ()) -> None:
    """Call this when the resource's rulebook has changed. A change that is later undone then still voids."""
    undecided_or_unused = unexpired().where(Approval.state.in_(("waiting", "allowed")))
    of_resource = undecided_or_unused.join(Approval.grant).where(Grant.resource_id == resource.id)
    locking = of_resource.options(contains_eager(Approval.grant)).order_by(Approval.id).with_for_update(of=Approval)
    found = db.scalars(locking).all()
    if not found:
        return
    judge = Judge(rulebooks.load(db, resource))
    just_seen = {(sighting.viewer, sighting.name): sighting.digest for sighting in sightings}
    for approval in found:
        viewer = Viewer(approval.subject, approval.grant.client_id, approval.grant.organization_id)
        seen_digest = just_seen.get((viewer.key, approval.target.name), approval.seen_digest)
        grant = approval.grant
        asker = Asker(
            frozenset(approval.groups), grant.client_id, grant.read_only, approval.subject, grant.organization_id
        )
        if because := why_void(approval, judge, asker, seen_digest):
            void(db, approval, because)
        elif not approval.tool_digest:
            approval.tool_digest = judge.digest_of(approval.target)  # The tool may have been seen for the first time.


def outcomes(db: Session, approval_ids: Collection[str]) -> dict[str, str]:
    """What has become of each, by its id. The audit log says, since it outlasts an approval's row."""
    if not approval_ids:
        return {}
    found = dict.fromkeys(approval_ids, "expired")
    entries = select(AuditEntry.target, AuditEntry.action).where(AuditEntry.target.in_(approval_ids))
    for approval_id, action in db.execute(entries.order_by(AuditEntry.id)):
        found[approval_id] = _OUTCOMES_BY_ACTION.get(action, found[approval_id])
    for approval in db.scalars(waiting().where(Approval.id.in_(approval_ids))):
        found[approval.id] = "waiting"
    return found
