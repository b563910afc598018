"""Replay protection that holds across all server processes."""

from sqlalchemy.orm import Session

from authsrv.protocol import secret
from authsrv.server.core.db.models import SingleUse
from authsrv.server.core.db.statements import insert_new


def use(db: Session, *name: str, until: float) -> bool:
    """Record `name` as used until the given time. Of all callers with the same name, only the first gets True."""
    return insert_new(db, SingleUse, digest=_digest(name), expires_at=until)


def was_used(db: Session, *name: str) -> bool:
    return db.get(SingleUse, _digest(name)) is not None


def _digest(name: tuple[str, ...]) -> str:
    return secret.digest(repr(name))
