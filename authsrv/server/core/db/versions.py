"""Telling guards, on any replica, that a row which they rely on has changed.

A guard keeps a user's credential, or holds a call for an approval, without asking again. It is given an opaque id for
the present version of each row behind that answer. When the row changes, that id goes on the revocation list, which the
guard polls anyway.

Whatever the ORM writes is noticed here. Before changing or deleting such a row by SQL, call `outdate`. A grant's
version counts only the changes to a portal's members, so it always needs that call.
"""

import hashlib
from typing import Any, cast

from sqlalchemy import ColumnElement, event, insert, update
from sqlalchemy.orm import Session, object_session
from sqlalchemy.orm.attributes import instance_state

from authsrv import clock
from authsrv.server.core.db import state
from authsrv.server.core.db.models import Approval, Connection, ConnectionLink, Grant, Revocation, Service

KEPT_AT_MOST = 900
"""The seconds for which a guard may keep a credential, or the portal its members' tokens."""
_HELD_AT_MOST = 120
_CLOCKS_MAY_DIFFER = 300
_OUTDATED = "outdated versions"

VersionedRow = Approval | Connection | ConnectionLink | Grant | Service
_UNIMPORTANT = {"last_used_at", "refreshing_until", "registering_until", "expires_at", "step", "tool_digest"}


def id_of(row: VersionedRow) -> str:
    return _opaque_id(row.id, row.version or 0)


def _opaque_id(row_id: str, version: int) -> str:
    """The list is public, and some of the rows' own ids are in links."""
    return hashlib.sha256(f"version {version} of {row_id}".encode()).hexdigest()[:24]


def outdate(db: Session, model: type[VersionedRow], *which: ColumnElement[bool]) -> None:
    """Give these rows a new version. The database counts, since a row that the session has read may be stale."""
    counting = update(model).where(*which).values(version=model.version + 1).returning(model.id, model.version)
    relied_on_for = KEPT_AT_MOST if model in (Connection, Grant, Service) else _HELD_AT_MOST
    for row_id, version in db.connection().execute(counting):
        db.info.setdefault(_OUTDATED, []).append((_opaque_id(row_id, version - 1), relied_on_for))


def list_outdated(db: Session) -> None:
    """Call this just before the commit, since the list's lock is the last that a transaction may take."""
    db.flush()
    if outdated := db.info.pop(_OUTDATED, None):
        newest = state.advance(db, state.REVOCATION_POSITION, len(outdated))
        from_now = clock.now() + _CLOCKS_MAY_DIFFER
        entries = [
            {"position": newest - number, "revoked_id": listed_id, "expires_at": from_now + seconds}
            for number, (listed_id, seconds) in enumerate(outdated)
        ]
        db.connection().execute(insert(Revocation), entries)


def _on_update(mapper: Any, connection: Any, row: VersionedRow) -> None:
    attributes = instance_state(row).attrs
    if any(attributes[name].history.has_changes() for name in set(mapper.columns.keys()) - _UNIMPORTANT):
        _on_change(mapper, connection, row)


def _on_change(_mapper: Any, _connection: Any, row: VersionedRow) -> None:
    outdate(_session_of(row), type(row), type(row).id == row.id)
    if isinstance(row, Connection):
        _outdate_links(_mapper, _connection, row)


def _outdate_links(_mapper: Any, _connection: Any, row: Connection) -> None:
    """The connection may be what a call is waiting for, whichever link the user has followed."""
    its_own = (ConnectionLink.user_id == row.user_id, ConnectionLink.service_id == row.service_id)
    outdate(_session_of(row), ConnectionLink, *its_own)


def _session_of(row: VersionedRow) -> Session:
    return cast(Session, object_session(row))


for _model in (Approval, Connection, ConnectionLink, Service):
    event.listen(_model, "before_update", _on_update)
    event.listen(_model, "before_delete", _on_change)
event.listen(Connection, "after_insert", _outdate_links)
event.listen(Session, "after_rollback", lambda db: db.info.pop(_OUTDATED, None))
