"""Removing rules whose time is up. Policy already ignores them; this revokes the tokens that rested on them."""

from sqlalchemy import delete
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.access.change import changing
from authsrv.clients import rulebook
from authsrv.core.db.models import RuleRow
from authsrv.core.records import events


def has_expired_rules(db: Session) -> bool:
    earliest_expiry = rulebook.load(db).earliest_expiry
    return earliest_expiry is not None and earliest_expiry <= clock.now()


def expire_rules(db: Session) -> None:
    with changing(db, events.SERVER) as change:
        change.watch_rules()
        expired = delete(RuleRow).where(RuleRow.expires_at <= clock.now())
        for pattern in db.scalars(expired.returning(RuleRow.pattern)).all():
            change.audit("rule.expire", pattern)
