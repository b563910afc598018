"""Replay protection that holds across all server processes."""

from sqlalchemy.orm import Session

from authsrv.core.db.models import SingleUse
from authsrv.core.db.statements import insert_new
from authsrv.protocol import secret


def use(db: Session, *name: str, until: float) -> bool:
    """Record `name` as used until the given time. Of all callers with the same name, only the first gets True."""
    return insert_new(db, SingleUse, digest=secret.digest(repr(name)), expires_at=until)
