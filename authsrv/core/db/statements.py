"""Statements that work alike on SQLite and PostgreSQL."""

from typing import Any

from sqlalchemy import delete, func, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.core.db.models import Base


def upsert(db: Session, model: type[Base]) -> postgresql.Insert | sqlite.Insert:
    """An INSERT that takes ON CONFLICT, which the two databases write alike."""
    return sqlite.insert(model) if db.get_bind().dialect.name == "sqlite" else postgresql.insert(model)


def insert_new(db: Session, model: type[Base], **values: object) -> bool:
    """Insert unless a unique column is taken. Of any concurrent callers, exactly one gets True."""
    statement = upsert(db, model).values(values).on_conflict_do_nothing()
    return db.execute(statement.returning(*model.__table__.primary_key)).first() is not None


def make_room(db: Session, model: Any, network: str, each: int, in_all: int) -> None:
    """Before a stranger adds a row: past a quota, the oldest of the network that has the most goes."""

    def trim(of: str, keep: int) -> None:
        surplus = select(model.digest).where(model.network == of).order_by(model.expires_at.desc()).offset(keep)
        db.execute(delete(model).where(model.digest.in_(surplus)))

    trim(network, each - 1)
    if (db.scalar(select(func.count()).select_from(model)) or 0) >= in_all:
        db.execute(delete(model).where(model.expires_at <= clock.now()))
        by_network = select(func.count(), -func.min(model.expires_at), model.network).group_by(model.network)
        counts = db.execute(by_network).all()
        if (over := sum(row[0] for row in counts) - in_all + 1) > 0:
            most, _, greediest = max(counts)
            trim(greediest, max(most - over, 0))
