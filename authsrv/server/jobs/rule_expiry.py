"""Removing rules whose time is up. Policy already ignores them; this revokes the tokens that rested on them."""

from sqlalchemy import ColumnElement, delete, or_, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.server.access.change import changing
from authsrv.server.clients import rulebook
from authsrv.server.core.db.models import RuleRow
from authsrv.server.core.records import events


def _is_due(steady_now: float) -> ColumnElement[bool]:
    """A rule goes as the clock passes its expiry. One that a jump of the clock skipped waits for the steady time."""
    now = clock.now()
    return or_(RuleRow.expires_at <= steady_now, RuleRow.expires_at.between(now - clock.SteadyClock.SMALLEST_JUMP, now))


def has_expired_rules(db: Session, steady_now: float) -> bool:
    earliest_expiry = rulebook.load(db).earliest_expiry
    if earliest_expiry is None or earliest_expiry > clock.now():
        return False
    return db.scalar(select(RuleRow.id).where(_is_due(steady_now)).limit(1)) is not None


def expire_rules(db: Session, steady_now: float) -> None:
    with changing(db, events.SERVER) as change:
        change.watch_rules()
        expired = delete(RuleRow).where(_is_due(steady_now))
        for pattern in db.scalars(expired.returning(RuleRow.pattern)).all():
            change.audit("rule.expire", pattern)
