"""Deleting rows whose time is up."""

from typing import Any

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.core.db import models
from authsrv.core.db.locks import try_to_sweep

BATCH = 500
# Kept a while longer, so that a late client is told "expired" rather than "unknown".
_LINGER: dict[Any, int] = {models.Code: 86400, models.Grant: 7 * 86400}


def sweep(db: Session) -> bool:
    """Delete one batch from each table. True if there may be more."""
    more = False
    if not try_to_sweep(db):
        return False  # Another replica is at it.
    for model in (*models.Expiring.__subclasses__(), models.Client, models.SigningKey):
        table: Any = model
        [key] = table.__table__.primary_key
        expired = select(key).where(table.expires_at < clock.now() - _LINGER.get(model, 0)).limit(BATCH)
        deleted = db.execute(delete(table.__table__).where(key.in_(expired)).returning(key)).all()
        more |= len(deleted) == BATCH
    return more
