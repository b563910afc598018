"""Things that may be used only once, by any process."""

from sqlalchemy.orm import Session

from authsrv.core.db.models import SingleUse
from authsrv.core.db.statements import insert_new
from authsrv.protocol import secret


def use(db: Session, *name: str, until: float) -> bool:
    """Of all callers with this name before `until`, exactly one gets True."""
    return insert_new(db, SingleUse, digest=secret.digest(repr(name)), expires_at=until)
