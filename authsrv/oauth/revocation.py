"""Ending grants and tokens. Access tokens are checked offline, so each ending also goes on a list."""

from collections.abc import Sequence

from sqlalchemy import ColumnElement, and_, insert, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.core import events, state
from authsrv.core.models import Grant, Revocation
from authsrv.protocol import jwt

_POSITION = "revocation_position"
# A guard's clock may be behind ours by its leeway, and it then allows that leeway again.
_KEPT_PAST_EXPIRY = 2 * jwt.LEEWAY


def live() -> ColumnElement[bool]:
    return and_(Grant.revoked_at.is_(None), Grant.expires_at > clock.now())


def is_live(grant: Grant) -> bool:
    return grant.revoked_at is None and grant.expires_at > clock.now()


def revoke_grants(db: Session, actor: str, why: str, *which: ColumnElement[bool]) -> list[Grant]:
    # Locked, so that a refresh under way finishes first and the entry outlasts its token too.
    chosen = select(Grant).where(live(), *which).order_by(Grant.id).with_for_update()
    grants = list(db.scalars(chosen))
    now = clock.now()
    for grant in grants:
        grant.revoked_at, grant.revoked_why, grant.expires_at = now, why, now
        facts = {"user": grant.user.name, "client": grant.client_id, "resource": grant.resource.url}
        events.audit(db, actor, "grant.revoke", grant.id, why=why, **facts)
    publish(db, [(grant.public_id, grant.tokens_expire_at) for grant in grants])
    return grants


def publish(db: Session, revoked: Sequence[tuple[str, float]]) -> None:
    """List ids, each with the time at which the last token that it covers expires."""
    entries = [(revoked_id, last + _KEPT_PAST_EXPIRY) for revoked_id, last in revoked]
    entries = [entry for entry in entries if entry[1] > clock.now()]
    if entries:
        first = state.advance(db, _POSITION, len(entries)) - len(entries) + 1
        rows = [
            {"position": position, "revoked_id": revoked_id, "expires_at": expires_at}
            for position, (revoked_id, expires_at) in enumerate(entries, first)
        ]
        db.execute(insert(Revocation), rows)


def is_listed(db: Session, *ids: str) -> bool:
    return db.scalar(select(Revocation.position).where(Revocation.revoked_id.in_(ids)).limit(1)) is not None
