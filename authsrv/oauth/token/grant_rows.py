"""A grant with all that a token needs, read and written by two prebuilt statements.

Tokens are most of the server's work, and the ORM would triple their cost. The objects here belong to no session.
"""

import functools
import json
import threading
from contextlib import closing
from typing import Any, TypeVar

from cachetools import LRUCache, cached
from sqlalchemy import JSON, Dialect, Text, Update, bindparam, cast, select, update
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.clients import lookup, rulebook
from authsrv.core import keys
from authsrv.core.db.locks import hold_off_revocations
from authsrv.core.db.models import Base, Client, Grant, Membership, Resource, SigningKey, State, User

M = TypeVar("M", bound=Base)

_GRANTS, _CLIENTS, _RESOURCES, _USERS, _MEMBERS, _KEYS, _STATE = (
    Base.metadata.tables[model.__tablename__]
    for model in (Grant, Client, Resource, User, Membership, SigningKey, State)
)
_COLUMNS: dict[type[Base], tuple[str, ...]] = {
    model: tuple(model.__table__.columns.keys()) for model in (Grant, Client, Resource, User, Membership)
}
_SIGNING = (_KEYS.c.algorithm == _RESOURCES.c.algorithm, _KEYS.c.signs_from <= bindparam("now"))
_READ = select(
    *(cast(one, Text) if isinstance(one.type, JSON) else one for one in (*_CLIENTS.c, *_RESOURCES.c, *_GRANTS.c)),
    _USERS,
    _MEMBERS.c.group_name,
    select(_KEYS.c.kid).where(*_SIGNING).order_by(_KEYS.c.signs_from.desc()).limit(1).scalar_subquery(),
    select(_STATE.c.value).where(_STATE.c.name == rulebook.VERSION).scalar_subquery(),
).select_from(
    _GRANTS.join(_CLIENTS, _CLIENTS.c.id == _GRANTS.c.client_id)
    .join(_RESOURCES, _RESOURCES.c.id == _GRANTS.c.resource_id)
    .outerjoin(_USERS, _USERS.c.id == _GRANTS.c.user_id)
    .outerjoin(_MEMBERS, _MEMBERS.c.user_id == _USERS.c.id)
)
_SHARED = len(_CLIENTS.c) + len(_RESOURCES.c)
_BY_ID = _READ.where(_GRANTS.c.id == bindparam("key"))
_BY_ID_LOCKED = _BY_ID.with_for_update(of=_GRANTS)
_STANDING = _READ.where(_GRANTS.c.standing == bindparam("key"), _GRANTS.c.expires_at > bindparam("now"))
_STANDING_LOCKED = _STANDING.with_for_update(of=_GRANTS)
_CHANGED = ("generation", "rotated_at", "refreshed_from", "used_key", "tokens_expire_at", "last_used_at", "expires_at")
_JSON = {
    model: [column.name for column in model.__table__.columns if isinstance(column.type, JSON)] for model in _COLUMNS
}


@functools.cache
def _update(*names: str) -> Update:
    values: dict[str, Any] = {name: bindparam(name, type_=Text if name in _JSON[Grant] else None) for name in names}
    # PostgreSQL will not store text as JSON unless told to, and SQLite would read a cast to JSON as one to a number.
    values |= {name: cast(values[name], JSON().with_variant(Text, "sqlite")) for name in names if name in _JSON[Grant]}
    return update(_GRANTS).where(_GRANTS.c.id == bindparam("key")).values(values)


@functools.lru_cache(64)
def _compile(statement: Any, dialect: Dialect) -> tuple[str, dict[str, Any], list[str] | None]:
    compiled = statement.compile(dialect=dialect)
    return str(compiled), dict(compiled.params), compiled.positiontup


def _run(db: Session, statement: Any, values: dict[str, Any]) -> list[Any]:
    """On the driver's own cursor: SQLAlchemy's handling of parameters and results costs more than SQLite does."""
    connection = db.connection()
    (sql, constants, order), failure = _compile(statement, connection.dialect), connection.dialect.loaded_dbapi.Error
    values = constants | values
    try:
        with closing(connection.connection.cursor()) as cursor:
            cursor.execute(sql, values if order is None else [values[name] for name in order])
            return list(cursor.fetchall()) if statement.is_select else []
    except failure as error:
        raise DBAPIError.instance(sql, None, error, failure, dialect=connection.dialect) from None


def _build(model: type[M], values: Any) -> M:
    """Takes as many values as the model has columns, with JSON as text."""
    built: M = model.__mapper__.class_manager.new_instance()
    columns = vars(built)
    columns.update(zip(_COLUMNS[model], values, strict=False))
    for name in _JSON[model]:
        columns[name] = columns[name] and json.loads(columns[name])
    return built


@cached(LRUCache(200), key=lambda values: values, lock=threading.Lock())
def _client_and_resource(values: tuple[Any, ...]) -> tuple[Client, Resource]:
    """Keyed by every column, so a copy is never stale. Many grants share it, and callers only read it."""
    remaining = iter(values)
    return _build(Client, remaining), _build(Resource, remaining)


def read(db: Session, grant_id: str, *, lock: bool) -> Grant | None:
    return _read(db, _BY_ID_LOCKED if lock else _BY_ID, grant_id)


def read_standing(db: Session, key: str) -> Grant | None:
    """The live grant that has this key, locked. Once found, it is not read again in that transaction."""
    if db.info.get((_STANDING, key)) is None:
        hold_off_revocations(db)  # Its scopes may grow, which a change of policy must not miss.
        db.info[_STANDING, key] = _read(db, _STANDING_LOCKED, key)
    found: Grant | None = db.info[_STANDING, key]
    return found


def _read(db: Session, statement: Any, key: str) -> Grant | None:
    """What came along with the grant is left in `db.info`, where those who would read it look first."""
    rows = _run(db, statement, {"key": key, "now": clock.now()})
    if not rows:
        return None
    client, resource = _client_and_resource(rows[0][:_SHARED])
    values = iter(rows[0][_SHARED:])
    grant, user = _build(Grant, values), _build(User, values)
    vars(user)["memberships"] = [_build(Membership, (user.id, row[-3])) for row in rows if row[-3]]
    vars(grant).update(client=client, resource=resource, user=user if user.id else None)
    db.info.update(
        {
            (keys.SIGNER, resource.algorithm): rows[0][-2],
            rulebook.VERSION: rows[0][-1],
            (lookup.KNOWN, client.id): client,
        }
    )
    return grant


def write(db: Session, grant: Grant, *also: str) -> None:
    columns, names = vars(grant), (*_CHANGED, *also)
    changed = {name: json.dumps(columns[name]) if name in _JSON[Grant] else columns[name] for name in names}
    _run(db, _update(*names), {"key": grant.id} | changed)
