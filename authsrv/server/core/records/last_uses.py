"""When each user or machine last used each resource. Grants and calls are deleted too soon to tell."""

import functools
from collections.abc import Collection, Iterable

import msgspec
from sqlalchemy import ColumnElement, Insert, func, select
from sqlalchemy.orm import Session

from authsrv.server.core.db import state
from authsrv.server.core.db.models import Grant, LastUse
from authsrv.server.core.db.models.records import CallRow
from authsrv.server.core.db.statements import among, insert_rows

LIFETIME = 400 * 86400
"""A yearly review then sees every use since the last one."""
_KNOWN_SINCE = "uses_known_since"
"""In the state table, if the data comes from a release that did not keep uses."""
_SUBJECT = func.coalesce(Grant.user_id, Grant.client_id)
# The portal gets a token for every ticked member, whether or not it is used.
_HAS_HAD_TOKEN = Grant.last_used_at.is_not(None) & (Grant.kind != "portal member")


def note_calls(db: Session, resource_id: str, calls: Iterable[CallRow]) -> None:
    latest = {call.grant_id: call for call in sorted(calls, key=lambda call: call.at) if call.grant_id}
    uses = [(id_, call.subject if call.user else call.client_id, resource_id, call.at) for id_, call in latest.items()]
    _store(db, uses)


def keep_for_grants(db: Session, which: ColumnElement[bool]) -> None:
    """Call this before deleting these grants."""
    used = select(Grant.id, _SUBJECT, Grant.resource_id, Grant.last_used_at).where(which, _HAS_HAD_TOKEN)
    _store(db, [(id_, subject, resource_id, at or 0) for id_, subject, resource_id, at in db.execute(used)])


def _store(db: Session, uses: list[tuple[str, str, str, float]]) -> None:
    if uses:
        rows = msgspec.json.encode([(*use, use[-1] + LIFETIME) for use in sorted(uses)]).decode()
        db.connection().execute(_storing(db.get_bind().dialect.name), {"rows": rows})


@functools.cache
def _storing(dialect: str) -> Insert:
    storing = insert_rows(dialect, LastUse, ("grant_id", "subject", "resource_id", "at", "expires_at"))
    new = storing.excluded
    later = {"at": new["at"], "expires_at": new["expires_at"]}
    return storing.on_conflict_do_update(index_elements=[LastUse.grant_id], set_=later, where=new["at"] > LastUse.at)


def of(db: Session, subjects: Collection[str], *, are_machines: bool) -> dict[tuple[str, str], float]:
    """By subject and resource id: the last call, or the last token if that is later."""
    kept = select(LastUse.subject, LastUse.resource_id, LastUse.at).where(among(db, LastUse.subject, subjects))
    tokens = select(_SUBJECT, Grant.resource_id, Grant.last_used_at).where(_HAS_HAD_TOKEN)
    if are_machines:
        tokens = tokens.where(among(db, Grant.client_id, subjects), Grant.user_id.is_(None))
    else:
        tokens = tokens.where(among(db, Grant.user_id, subjects))
    latest: dict[tuple[str, str], float] = {}
    for subject, resource_id, at in db.execute(kept.union_all(tokens)):
        latest[subject, resource_id] = max(at, latest.get((subject, resource_id), 0))
    return latest


def known_since(db: Session) -> float:
    """A use before this may have been forgotten."""
    return float(state.get(db, _KNOWN_SINCE) or 0)
