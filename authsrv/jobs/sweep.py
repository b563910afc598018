"""Deleting expired rows."""

from typing import Any

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.core.db import models
from authsrv.core.db.locks import try_to_sweep

BATCH = 500
# These rows are kept a while longer, so that a late client is told "expired" rather than "unknown".
_KEEP_AFTER_EXPIRY: dict[Any, int] = {models.Code: 86400, models.Grant: 7 * 86400}


def sweep(db: Session) -> bool:
    """Delete one batch of expired rows from each table. Return True if more may remain."""
    if not try_to_sweep(db):
        return False  # Another replica is sweeping.
    more = False
    for model in (*models.Expiring.__subclasses__(), models.Client, models.SigningKey):
        table: Any = model
        [key] = table.__table__.primary_key
        cutoff = clock.now() - _KEEP_AFTER_EXPIRY.get(model, 0)
        expired = select(key).where(table.expires_at < cutoff).limit(BATCH)
        deleted = db.execute(delete(table.__table__).where(key.in_(expired)).returning(key)).all()
        if len(deleted) == BATCH:
            more = True
    return more
