"""A grant with all that a refresh needs, read and written by two prebuilt statements.

Refreshing is most of the server's work, and the ORM would triple its cost. The objects here belong to no session.
"""

from collections.abc import Sequence
from typing import Any, TypeVar, cast

from sqlalchemy import bindparam, select, update
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.clients import lookup, rulebook
from authsrv.core import keys
from authsrv.core.models import Base, Client, Grant, Membership, Resource, SigningKey, State, User

M = TypeVar("M", bound=Base)

_GRANTS, _CLIENTS, _RESOURCES, _USERS, _MEMBERS, _KEYS, _STATE = (
    Base.metadata.tables[model.__tablename__]
    for model in (Grant, Client, Resource, User, Membership, SigningKey, State)
)
_SIGNING = (_KEYS.c.algorithm == _RESOURCES.c.algorithm, _KEYS.c.signs_from <= bindparam("now"))
_READ = (
    select(
        _GRANTS,
        _CLIENTS,
        _RESOURCES,
        _USERS,
        _MEMBERS.c.group_name,
        select(_KEYS.c.kid).where(*_SIGNING).order_by(_KEYS.c.signs_from.desc()).limit(1).scalar_subquery(),
        select(_STATE.c.value).where(_STATE.c.name == rulebook.VERSION).scalar_subquery(),
    )
    .select_from(_GRANTS.join(_CLIENTS).join(_RESOURCES).join(_USERS).outerjoin(_MEMBERS))
    .where(_GRANTS.c.id == bindparam("id"))
)
_READ_AND_LOCK = _READ.with_for_update(of=_GRANTS)
_CHANGED = ("generation", "rotated_at", "refreshed_from", "used_key", "tokens_expire_at", "last_used_at", "expires_at")
_WRITE = update(_GRANTS).where(_GRANTS.c.id == bindparam("grant_id"))
_COLUMNS: dict[type[Base], tuple[str, ...]] = {
    model: tuple(model.__table__.columns.keys()) for model in (Grant, Client, Resource, User, Membership)
}


def _build(model: type[M], values: Any) -> M:
    """Takes as many values as the model has columns."""
    built: Any = model.__mapper__.class_manager.new_instance()
    vars(built).update(zip(_COLUMNS[model], values, strict=False))
    return cast(M, built)


def read(db: Session, grant_id: str, *, lock: bool) -> Grant | None:
    """What came along with the grant is left in `db.info`, where those who would read it look first."""
    rows: Sequence[Any] = (
        db.connection().execute(_READ_AND_LOCK if lock else _READ, {"id": grant_id, "now": clock.now()}).all()
    )
    if not rows:
        return None
    values = iter(rows[0])
    grant, client, resource, user = (
        _build(Grant, values),
        _build(Client, values),
        _build(Resource, values),
        _build(User, values),
    )
    vars(user)["memberships"] = [_build(Membership, (user.id, row[-3])) for row in rows if row[-3]]
    vars(grant).update(client=client, resource=resource, user=user)
    db.info.update({keys.SIGNER: rows[0][-2], rulebook.VERSION: rows[0][-1], (lookup.KNOWN, client.id): client})
    return grant


def write(db: Session, grant: Grant) -> None:
    db.connection().execute(_WRITE, {"grant_id": grant.id} | {name: getattr(grant, name) for name in _CHANGED})
