"""Single values that belong to the whole server."""

from sqlalchemy import BigInteger, Text, bindparam, cast, select, update
from sqlalchemy.orm import Session

from authsrv.server.core.db import prepared
from authsrv.server.core.db.models import State
from authsrv.server.core.db.statements import dialect_insert, insert_new

SWEPT_TO = "swept_to"
"""The time by which expired rows were last deleted."""
REVOCATION_POSITION = "revocation_position"
"""The position of the revocation list's newest entry."""
AUDIT_POSITION = "audit_position"
"""The last position that was given out in the audit log's feed."""
_ADVANCE = (
    update(State)
    .where(State.name == bindparam("counter"))
    .values(value=cast(cast(State.value, BigInteger) + bindparam("by"), Text))
    .returning(State.value)
)


def get(db: Session, name: str) -> str | None:
    return db.scalar(select(State.value).where(State.name == name))


def put(db: Session, name: str, value: str) -> None:
    insert = dialect_insert(db, State).values(name=name, value=value)
    db.execute(insert.on_conflict_do_update(index_elements=[State.name], set_={"value": value}))


def advance(db: Session, name: str, by: int = 1) -> int:
    """Add to a counter. Its row stays locked until commit, so counts become visible in order, unlike a sequence's."""
    db.flush()
    rows = prepared.run(db, _ADVANCE, counter=name, by=by)
    if not rows:
        insert_new(db, State, name=name, value="0")
        rows = prepared.run(db, _ADVANCE, counter=name, by=by)
    return int(rows[0][0])
