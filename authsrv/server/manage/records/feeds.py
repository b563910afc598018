"""The call log and the audit log, oldest first from a cursor, for a SIEM. No entry ever appears behind a cursor."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic

from pydantic import BaseModel, Field
from sqlalchemy import bindparam, select, update
from sqlalchemy.orm import Session

from authsrv.protocol import secret
from authsrv.protocol.errors import InputError
from authsrv.server.access import revocation
from authsrv.server.core.db import state
from authsrv.server.core.db.models import AuditEntry, LoggedCall
from authsrv.server.core.instance import Instance
from authsrv.server.manage.base.listing import V, View
from authsrv.server.manage.records.audit import AuditView
from authsrv.server.manage.records.calls import CallView
from authsrv.server.tools import call_log

MAX_ITEMS = 1000
_CURSOR = re.compile(r"(?P<log>[a-z]+)\.(?P<epoch>[0-9a-f]{8})\.(?P<position>[0-9]{1,18})")


class Following(BaseModel):
    cursor: str = Field("", max_length=100, description="The last one that you were given. Empty for the beginning.")
    limit: int = Field(MAX_ITEMS, ge=1, le=MAX_ITEMS)


class FeedPage(BaseModel, Generic[V]):
    items: list[V]
    cursor: str = Field(description="Ask with this next, even if there were no items.")
    missed: int = Field(description="Entries after your cursor that were deleted, by age or number, before this read.")


class WithCursor(View):
    cursor: str = ""
    """To go on after this entry."""


class FedCall(CallView, WithCursor):
    pass


class FedAuditEntry(AuditView, WithCursor):
    pass


@dataclass(frozen=True)
class Feed:
    name: str
    model: Any
    view: type[WithCursor]
    newest_position: Callable[[Session], int]


CALLS = Feed("calls", LoggedCall, FedCall, call_log.newest_position)
AUDIT = Feed("audit", AuditEntry, FedAuditEntry, lambda db: int(state.get(db, state.AUDIT_POSITION) or 0))


async def read(instance: Instance, feed: Feed, following: Following) -> FeedPage[Any]:
    if feed is AUDIT:
        unnumbered = await instance.database.read(_unnumbered_audit_ids)
        if unnumbered:
            await instance.database.write(_number_audit_entries)
    return await instance.database.read(_read_page, instance, feed, following)


def _unnumbered_audit_ids(db: Session) -> list[int]:
    unnumbered = select(AuditEntry.id).where(AuditEntry.position.is_(None))
    return list(db.scalars(unnumbered.order_by(AuditEntry.id).limit(MAX_ITEMS)))


def _number_audit_entries(db: Session) -> None:
    """Only committed entries can be seen here, so one that commits late gets a later position."""
    last = state.advance(db, state.AUDIT_POSITION, 0)  # This takes the counter's lock.
    ids = _unnumbered_audit_ids(db)
    if ids:
        numbering = update(AuditEntry).where(AuditEntry.id == bindparam("entry")).values(position=bindparam("number"))
        db.connection().execute(numbering, [{"entry": id_, "number": last + n} for n, id_ in enumerate(ids, 1)])
        state.advance(db, state.AUDIT_POSITION, len(ids))


def _read_page(db: Session, instance: Instance, feed: Feed, following: Following) -> FeedPage[Any]:
    epoch = secret.decode(instance.keys.mac("feed epoch", state.get(db, revocation.EPOCH) or "")).hex()[:8]
    newest = feed.newest_position(db)
    after = _position(feed, following.cursor, epoch, newest)
    position = feed.model.position
    query = select(feed.model).where(position > (after or 0)).order_by(position)
    rows = db.scalars(query.limit(following.limit)).all()
    items = []
    for row in rows:
        item = feed.view.model_validate(row)
        item.cursor = f"{feed.name}.{epoch}.{row.position}"
        items.append(item)
    read_to = rows[-1].position if len(rows) == following.limit else newest
    missed = 0 if after is None else read_to - after - len(rows)
    return FeedPage(items=items, cursor=f"{feed.name}.{epoch}.{read_to}", missed=missed)


def _position(feed: Feed, cursor: str, epoch: str, newest: int) -> int | None:
    """None for the beginning. After a restore a cursor starts there again, since its positions have been reused."""
    if not cursor.strip():
        return None
    match = _CURSOR.fullmatch(cursor.strip())
    if match is None or match["log"] != feed.name:
        raise InputError(
            f"the cursor is not one that the {feed.name} feed gave; leave it out to start at the beginning"
        )
    position = int(match["position"])
    return position if match["epoch"] == epoch and position <= newest else None
