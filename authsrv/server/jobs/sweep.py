"""Deleting expired rows."""

from typing import Any

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from authsrv.server.core.db import models, state
from authsrv.server.core.db.locks import try_to_sweep
from authsrv.server.core.records import last_uses
from authsrv.server.core.settings import Settings
from authsrv.server.tools import call_log

BATCH = 500
# These rows are kept a while longer, so that a late client is told "expired" rather than "unknown".
_KEEP_AFTER_EXPIRY: dict[Any, int] = {
    models.Code: 86400,
    models.AppLogin: 86400,
    models.Grant: 7 * 86400,
    models.Approval: 30 * 86400,
}


def sweep(db: Session, now: float, audit_retention: int = 0) -> bool:
    """Delete one batch of expired rows from each table. Return True if more may remain."""
    if not try_to_sweep(db):
        return False  # Another replica is sweeping.
    state.put(db, state.SWEPT_TO, repr(now))
    expiring: list[Any] = [*models.Expiring.__subclasses__(), models.Client, models.SigningKey]
    deleted = [_delete_batch(db, model.expires_at, now - _KEEP_AFTER_EXPIRY.get(model, 0)) for model in expiring]
    if audit_retention:
        deleted.append(_delete_audit_batch(db, now - audit_retention))
    return BATCH in deleted


def _delete_audit_batch(db: Session, cutoff: float) -> int:
    """An entry that no feed has read yet uses up a position, so that the feed can say how many were missed."""
    entry = models.AuditEntry
    state.advance(db, state.AUDIT_POSITION, 0)  # The feed also locks this before the entries.
    expired = select(entry.id).where(entry.at < cutoff).limit(BATCH)
    positions = db.scalars(delete(entry).where(entry.id.in_(expired)).returning(entry.position)).all()
    state.advance(db, state.AUDIT_POSITION, positions.count(None))
    return len(positions)


def sweep_calls(db: Session, now: float, settings: Settings) -> bool:
    """Delete one batch of the calls that are too old, and of those past a bound that was lowered. Like `sweep`."""
    if not try_to_sweep(db):
        return False
    return call_log.tidy(db, now, settings.call_retention, settings.call_max_rows, most=BATCH)


def _delete_batch(db: Session, time_column: Any, cutoff: float) -> int:
    table = time_column.class_.__table__
    [key] = table.primary_key
    expired = select(key).where(time_column < cutoff).order_by(time_column).limit(BATCH)
    if time_column.class_ is models.Grant:
        last_uses.keep_for_grants(db, key.in_(expired.correlate(None)))
    return len(db.execute(delete(table).where(key.in_(expired)).returning(key)).all())
