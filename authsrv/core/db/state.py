"""Single values that belong to the whole server."""

from sqlalchemy import BigInteger, Text, cast, select
from sqlalchemy.orm import Session

from authsrv.core.db.models import State
from authsrv.core.db.statements import dialect_insert

SWEPT_TO = "swept_to"
"""The time by which expired rows were last deleted."""
AUDIT_POSITION = "audit_position"
"""The last position that was given out in the audit log's feed."""


def get(db: Session, name: str) -> str | None:
    return db.scalar(select(State.value).where(State.name == name))


def put(db: Session, name: str, value: str) -> None:
    insert = dialect_insert(db, State).values(name=name, value=value)
    db.execute(insert.on_conflict_do_update(index_elements=[State.name], set_={"value": value}))


def advance(db: Session, name: str, by: int = 1) -> int:
    """Add to a counter. Its row stays locked until commit, so counts become visible in order, unlike a sequence's."""
    insert = dialect_insert(db, State).values(name=name, value=str(by))
    added = cast(cast(State.value, BigInteger) + by, Text)
    counted = insert.on_conflict_do_update(index_elements=[State.name], set_={"value": added})
    return int(db.execute(counted.returning(State.value)).scalar_one())
