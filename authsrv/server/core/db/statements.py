"""Statements that work alike on SQLite and PostgreSQL."""

import json
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from sqlalchemy import (
    ColumnElement,
    SQLColumnExpression,
    Text,
    bindparam,
    cast,
    delete,
    func,
    literal,
    literal_column,
    select,
    true,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.server.core.db.models import Base


def _is_sqlite(db: Session) -> bool:
    return db.get_bind().dialect.name == "sqlite"


def dialect_insert(db: Session, model: type[Base]) -> postgresql.Insert | sqlite.Insert:
    """An INSERT that takes an ON CONFLICT clause."""
    return sqlite.insert(model) if _is_sqlite(db) else postgresql.insert(model)


def insert_new(db: Session, model: type[Base], **values: object) -> bool:
    """Insert unless a unique column is taken. Of any concurrent callers, exactly one gets True."""
    statement = dialect_insert(db, model).values(values).on_conflict_do_nothing()
    return db.execute(statement.returning(*model.__table__.primary_key)).first() is not None


def among(db: Session, column: SQLColumnExpression[Any], values: Iterable[str]) -> ColumnElement[bool]:
    """`column IN values`, for any number of values. They go as one parameter, since parameters are limited.

    The values must be printable, as ids and URLs are.
    """
    return column.in_(select(_as_table(db, values)))


def joined_to(db: Session, column: SQLColumnExpression[Any], values: Collection[str]) -> ColumnElement[bool]:
    """Like `among`, but quicker for very many values.

    On PostgreSQL it is a join, so repeated values, or an OR around it, would repeat rows.
    """
    if _is_sqlite(db):
        return among(db, column, values)
    # PostgreSQL takes any subquery to have 200 distinct values, and would look each of them up singly.
    return column == _as_table(db, values)


def _as_table(db: Session, values: Iterable[str]) -> ColumnElement[str]:
    as_json = json.dumps(sorted(values), ensure_ascii=False)  # An index is quicker to search in order.
    if _is_sqlite(db):
        return func.json_each(as_json).table_valued("value").c.value
    # An array of printable strings is written as in JSON, but in braces.
    as_array = cast(literal("{" + as_json[1:-1] + "}", Text), postgresql.ARRAY(Text))
    return func.unnest(as_array).column_valued()


def insert_rows(dialect: str, model: type[Base], names: Sequence[str]) -> postgresql.Insert | sqlite.Insert:
    """An INSERT of any number of rows, which come as one parameter: `rows`, a JSON array of arrays.

    Python's SQLite driver gives up the interpreter's lock for every row of an `executemany`. While the event loop is
    busy, getting it back takes milliseconds each time.
    """
    columns = [model.__table__.c[name] for name in names]
    rows = bindparam("rows", type_=Text)
    if dialect == "sqlite":
        row = func.json_each(rows).table_valued("value").c.value
        values = [func.json_extract(row, literal_column(f"'$[{place}]'")) for place in range(len(columns))]
        # Without a WHERE, SQLite would take an ON CONFLICT for part of a join.
        return sqlite.insert(model).from_select(columns, select(*values).where(true()), include_defaults=False)
    element = func.jsonb_array_elements(cast(rows, postgresql.JSONB)).column_valued()
    typed = [cast(element.op("->>")(literal_column(str(place))), column.type) for place, column in enumerate(columns)]
    return postgresql.insert(model).from_select(columns, select(*typed), include_defaults=False)


def new_id(db: Session) -> ColumnElement[str]:
    """Like `secret.new_id`, but made by the database for each row: 24 random hexadecimal digits."""
    if _is_sqlite(db):
        return func.lower(func.hex(func.randomblob(12)))
    return func.left(func.encode(func.sha256(func.uuid_send(func.gen_random_uuid())), "hex"), 24)


def enforce_quotas(db: Session, model: Any, network: str, max_per_network: int, max_total: int) -> None:
    """Make room for an anonymous request's row, in a table with the columns `digest`, `network` and `expires_at`.

    A full table loses the oldest rows of the network that has the most, so one network cannot push out the others.
    """

    def keep_newest(of_network: str, count: int) -> None:
        newest_first = select(model.digest).where(model.network == of_network).order_by(model.expires_at.desc())
        db.execute(delete(model).where(model.digest.in_(newest_first.offset(count))))

    keep_newest(network, max_per_network - 1)
    if (db.scalar(select(func.count()).select_from(model)) or 0) < max_total:
        return
    db.execute(delete(model).where(model.expires_at <= clock.now()))
    # Of networks with equally many rows, the one with the oldest row sorts highest.
    by_network = select(func.count(), -func.min(model.expires_at), model.network).group_by(model.network)
    counts = db.execute(by_network).all()
    surplus = sum(count for count, _, _ in counts) - max_total + 1
    if surplus > 0:
        largest_count, _, largest_network = max(counts)
        keep_newest(largest_network, max(largest_count - surplus, 0))
