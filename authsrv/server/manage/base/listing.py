"""Lists, searched and paged by cursor. None counts or skips rows, so a page costs the same however long the list is."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any, Generic, TypeVar

from pydantic import AliasPath, BaseModel, ConfigDict, Field, PlainSerializer, ValidationError, WithJsonSchema
from sqlalchemy import ColumnElement, Select, false, or_, select, tuple_
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import jsontext, secret, text
from authsrv.protocol.errors import InputError
from authsrv.server.core.db import text_search
from authsrv.server.manage.base import inputs

MAX_PAGE = 500


def format_time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"


Moment = Annotated[
    float,
    PlainSerializer(format_time, str, when_used="json"),
    WithJsonSchema({"type": "string", "format": "date-time"}),
]


class View(BaseModel):
    """What the console, the API and the command line show of a thing. No view holds a secret, or a digest of one."""

    model_config = ConfigDict(from_attributes=True, validate_by_name=True)

    @classmethod
    def record(cls, row: object) -> dict[str, Any]:
        return cls.model_validate(row).model_dump(mode="json")

    def hide_from_viewer(self) -> None:
        """Take out what only admins may see."""


def read_from(*path: str) -> Any:
    """For a view's field that is found under another name, or on a related row."""
    return Field(validation_alias=AliasPath(*path))


T = TypeVar("T")
V = TypeVar("V", bound=View)


class Page(BaseModel, Generic[V]):
    items: list[V]
    next_cursor: str | None


class Search(BaseModel):
    q: str = Field("", max_length=600, description="What to look for.")
    cursor: str = Field("", max_length=2000, description="The last page's next_cursor.")
    limit: int = Field(50, ge=1, le=MAX_PAGE)

    @property
    def words(self) -> str:
        return self.q.strip()


class EventSearch(Search):
    since: str = Field("", max_length=60, description="A date, an ISO time, or an age such as 1h.")
    until: str = Field("", max_length=60, description="Likewise. It includes its day, minute or second.")

    def within(self, column: Any) -> list[ColumnElement[bool]]:
        """The conditions that the time in this column is in the range."""
        now = clock.now()
        start = text.parse_past_time(self.since, now) if self.since.strip() else None
        end = text.parse_past_time(self.until, now, to_its_end=True) if self.until.strip() else None
        if start is not None and end is not None and start > end:
            raise InputError("since is later than until; swap them")
        conditions = []
        if start is not None:
            conditions.append(column >= start)
        if end is not None:
            conditions.append(column < end)
        return conditions


Read = Callable[[Session, Any], Page[Any]]


@dataclass(frozen=True)
class Listing:
    view: type[View]
    read: Read
    when_empty: str
    """What the command line prints."""
    search: type[Search] = Search
    new_reader: Callable[[], Read] | None = None
    """For a list whose first page is costly: makes a `read` that keeps its work for the next pages of one search."""

    def reader(self) -> Read:
        return self.new_reader() if self.new_reader else self.read

    def read_all(self, db: Session, **filters: Any) -> Iterator[Any]:
        """Every item. They are read a page at a time, as they are needed."""
        try:
            search = self.search(limit=MAX_PAGE, **filters)
        except ValidationError as error:
            raise inputs.explain(error, []) from None
        read = self.reader()
        while True:
            found = read(db, search)
            yield from found.items
            if found.next_cursor is None:
                return
            search.cursor = found.next_cursor


def of_table(view: type[V], key: Any, *also_searched: Any, when_empty: str) -> Listing:
    """List a whole table in the order of its `key` column."""

    def read(db: Session, search: Search) -> Page[V]:
        query = select(key.class_).where(*containing(search, key, *also_searched))
        return page(db, view, query, search, key)

    return Listing(view, read, when_empty)


def page(db: Session, view: type[V], query: Select[Any], search: Search, *order: Any, newest: bool = False) -> Page[V]:
    """One page of a query. The `order` columns must be unique together, and have an index."""
    if search.cursor:
        last_seen = tuple_(*parse_cursor(search.cursor, [column.type.python_type for column in order]))
        query = query.where(tuple_(*order) < last_seen if newest else tuple_(*order) > last_seen)
    ordering = [column.desc() if newest else column for column in order]
    rows = db.scalars(query.order_by(*ordering).limit(search.limit + 1)).all()
    shown = rows[: search.limit]
    cursor = make_cursor([getattr(shown[-1], column.key) for column in order]) if len(rows) > len(shown) else None
    return Page(items=[view.model_validate(row) for row in shown], next_cursor=cursor)


def page_in_memory(view: type[V], rows: Sequence[object], search: Search) -> Page[V]:
    """One page of a list that can never be long."""
    items = [view.model_validate(row) for row in rows]
    words = search.words.casefold()
    items = [item for item in items if words in str(list(item.model_dump().values())).casefold()]
    return page_by_position(items, search, lambda item: item)


def page_by_position(found: Sequence[T], search: Search, view: Callable[[T], V]) -> Page[V]:
    """One page of what a search has found outside the database."""
    start = parse_cursor(search.cursor, [int])[0] if search.cursor else 0
    end = start + search.limit
    return Page(items=list(map(view, found[start:end])), next_cursor=make_cursor([end]) if end < len(found) else None)


def containing(search: Search, *columns: Any) -> list[ColumnElement[bool]]:
    """The condition that any of the columns contains the search's words, if it has any."""
    if not search.words:
        return []
    return [or_(*(text_search.contains(column, search.words) for column in columns))]


def first_that_matches(db: Session, search: Search, *conditions: ColumnElement[bool]) -> list[ColumnElement[bool]]:
    """For long lists: the first condition that finds anything. Each is tried alone, so that it uses its own index."""
    if not search.words:
        return []
    for condition in conditions:
        if db.scalar(select(1).where(condition).limit(1)):
            return [condition]
    return [false()]


def reference_in(typed: str) -> str | None:
    """A refusal's reference is often pasted with the words, brackets or quotes that stood around it."""
    found = re.search(r"(?<![\w/.-])([0-9a-f]{10})\b", typed.lower())
    return found[1] if found else None


def make_cursor(values: list[Any]) -> str:
    return secret.encode(jsontext.dumps(values))


def parse_cursor(cursor: str, types: Sequence[type]) -> list[Any]:
    try:
        values = jsontext.loads(secret.decode(cursor))
    except ValueError:
        values = None
    has_its_shape = isinstance(values, list) and [type(value) for value in values] == list(types)
    if not has_its_shape or not all(map(_fits_the_database, values)):
        raise InputError("the cursor is not one that this list gave; start again from the first page")
    return list(values)


def _fits_the_database(value: str | float) -> bool:
    return value.isprintable() if isinstance(value, str) else 0 <= value < 2**62
