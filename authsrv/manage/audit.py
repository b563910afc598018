"""Reading the audit log."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.core.models import AuditEntry


def newest(db: Session, limit: int, actor: str | None, action: str | None, target: str | None) -> Sequence[AuditEntry]:
    given = {"actor": actor, "action": action, "target": target}
    query = select(AuditEntry).filter_by(**{name: value.strip() for name, value in given.items() if value})
    return db.scalars(query.order_by(AuditEntry.id.desc()).limit(limit)).all()
