"""After a change: whatever would refuse a grant's next token ends its current ones."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sqlalchemy import ColumnElement, delete, select
from sqlalchemy.orm import Session, selectinload

from authsrv import clock
from authsrv.access import entitlement, revocation
from authsrv.clients import rulebook
from authsrv.core.db.locks import hold_off_new_grants
from authsrv.core.db.models import Grant, RuleRow
from authsrv.core.records import events
from authsrv.protocol.errors import Refusal


@dataclass
class Cut:
    ended: list[Grant] = field(default_factory=list)
    narrowed: list[Grant] = field(default_factory=list)


def reconcile(db: Session, actor: str, *which: ColumnElement[bool], ids: Sequence[str] | None = None) -> Cut:
    hold_off_new_grants(db)
    db.flush()
    cut = Cut()
    if ids is not None:
        for start in range(0, len(ids), 500):
            part = reconcile(db, actor, Grant.id.in_(ids[start : start + 500]))
            cut = Cut(cut.ended + part.ended, cut.narrowed + part.narrowed)
        return cut
    related = [selectinload(relation) for relation in (Grant.user, Grant.client, Grant.resource)]
    grants = db.scalars(select(Grant).where(revocation.live(), *which).order_by(Grant.id).options(*related)).all()
    refused: dict[str, list[Grant]] = {}
    for grant in grants:
        try:
            allowed = entitlement.check_grant(db, grant)
        except Refusal as refusal:
            refused.setdefault(refusal.reason, []).append(grant)
        else:
            if allowed != grant.scopes:
                cut.narrowed.append(grant)
                # What was lost counts as asked for, so that a client which repeats it at refresh is not refused.
                grant.asked_scopes, grant.scopes = list(dict.fromkeys(grant.asked_scopes + grant.scopes)), allowed
                events.audit(db, actor, "grant.narrow", grant.id, user=grant.user_name, scopes=allowed)
    revocation.renew_tokens(db, cut.narrowed)
    for reason, same in refused.items():
        cut.ended += revocation.end(db, actor, reason, same)
    return cut


def has_expired_rules(db: Session) -> bool:
    next_expiry = rulebook.load(db).next_expiry
    return next_expiry is not None and next_expiry <= clock.now()


def expire_rules(db: Session) -> None:
    """Policy already ignores an expired rule; this ends the grants that rested on it."""
    expired = db.scalars(delete(RuleRow).where(RuleRow.expires_at <= clock.now()).returning(RuleRow.pattern)).all()
    if expired:
        for pattern in expired:
            events.audit(db, events.SERVER, "rule.expire", pattern)
        rulebook.mark_changed(db)
        reconcile(db, events.SERVER)
