"""Core statements that are built once and run often, and the frozen dataclasses that their rows are read into."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from sqlalchemy import JSON, Boolean, ColumnElement, Dialect, Text, cast
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from authsrv.server.core.db.models import Base

T = TypeVar("T")
Row = tuple[Any, ...]


class Pipelined:
    """Stands in for the session of a job that `pipelining.py` runs."""

    def run(self, statement: Any, parameters: dict[str, object]) -> list[Row]:
        raise NotImplementedError


def run(db: Session, statement: Any, **parameters: object) -> list[Row]:
    """Run a statement on the driver's own cursor, which `python -m benchmarks.statements` shows to be worth it.

    The statement must be a constant, since it is compiled only once. SQLAlchemy converts no value in either direction,
    and pending ORM changes are not flushed first.
    """
    if isinstance(db, Pipelined):
        return db.run(statement, parameters)
    connection = db.connection()
    sql, constants, order = compile_once(statement, connection.dialect)
    values = constants | parameters
    driver_error = connection.dialect.loaded_dbapi.Error
    try:
        cursor = connection.connection.cursor()
        cursor.execute(sql, values if order is None else [values[name] for name in order])
        return list(cursor.fetchall()) if cursor.description else []
    except driver_error as error:
        raise DBAPIError.instance(sql, None, error, driver_error, dialect=connection.dialect) from None


@functools.lru_cache(256)
def compile_once(statement: Any, dialect: Dialect) -> tuple[str, dict[str, Any], list[str] | None]:
    compiled = statement.compile(dialect=dialect)
    return str(compiled), dict(compiled.params), compiled.positiontup


class RowReader(Generic[T]):
    """Reads a model's columns into a dataclass whose fields have the same names.

    Fields that the model has no column for must come last, and are passed to `build` by name.
    """

    def __init__(self, dataclass: type[T], model: type[Base]) -> None:
        self._dataclass = dataclass
        mapped = model.__mapper__.columns
        fields = dataclasses.fields(dataclass)  # type: ignore[arg-type]
        columns = [mapped[field.name] for field in fields if field.name in mapped]
        self._json_positions = [n for n, column in enumerate(columns) if isinstance(column.type, JSON)]
        self._boolean_positions = [n for n, column in enumerate(columns) if isinstance(column.type, Boolean)]
        self.columns: list[ColumnElement[Any]] = [
            cast(column, Text) if isinstance(column.type, JSON) else column for column in columns
        ]
        """What to select. JSON comes as text, which makes a row hashable and alike on both databases."""
        self.build_cached = functools.lru_cache(256)(self.build)
        """For rows that many requests share. The key is the whole row, so an entry is never out of date."""

    def build(self, row: Sequence[Any], **more: Any) -> T:
        values = list(row)
        for position in self._json_positions:
            values[position] = _decode(values[position])
        for position in self._boolean_positions:
            values[position] = bool(values[position])  # SQLite gives 0 or 1.
        return self._dataclass(*values, **more)


def _decode(json_text: str | None) -> Any:
    value = None if json_text is None else json.loads(json_text)
    return tuple(value) if isinstance(value, list) else value
