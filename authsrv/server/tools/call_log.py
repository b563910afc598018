"""Storing the calls that guards report.

A call that takes long is reported twice. While it runs, its row has a negative position: searches find it, and the
feed does not. The report of its end replaces that row. If none comes, the row gets its place in the feed as it is.
"""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from sqlalchemy import Insert, Row, bindparam, delete, select, update
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import text
from authsrv.protocol.mcp import calls, recorded, tools
from authsrv.protocol.mcp.calls import Batch, Call
from authsrv.server.core.db import prepared, state
from authsrv.server.core.db.models import CallSender, Grant, LoggedCall, Resource, Revocation
from authsrv.server.core.db.models.records import CallRow
from authsrv.server.core.db.statements import among, insert_new, insert_rows
from authsrv.server.core.records import last_uses
from authsrv.server.tools import call_alerts, call_shares, call_tallies
from authsrv.server.tools.call_tallies import Counted, day_of

POSITION = "call_position"
"""In the state table: the position of the newest call."""
_RUNNING_POSITION = "running_call_position"
ROWS_PER_WRITE = 20
"""On SQLite, token requests wait for each write, so a batch is stored a part at a time."""
_GUARD_IS_BEHIND = 500
"""A batch of this many calls is stored at once, since a busy process takes long to come round to each part."""
SENDER_LIFETIME = 86400
SENDER_GONE_AFTER = 4 * calls.REMIND_EVERY
MAX_SENDERS = 2000
"""For one resource."""
_MAX_CLIENT_ID = 600
_MAX_NAME = 300

_ADVANCE_IF_NEXT = (
    update(CallSender)
    .where(CallSender.id == bindparam("sender"), CallSender.next_number == bindparam("first"))
    .values(next_number=bindparam("end"), expires_at=bindparam("until"))
    .returning(CallSender.id)
)


@dataclass(frozen=True)
class Part:
    """Some of a batch's calls, with consecutive numbers from `first`: either dropped ones, or rows."""

    sender: str
    resource_id: str
    resource_url: str
    first: int
    rows: Sequence[CallRow] = ()
    are_running: bool = False
    dropped: int = 0
    dropped_by: Mapping[str, int] = field(default_factory=dict)


def parts(resource: Resource, batch: Batch, grant_ids: Mapping[str, str]) -> Iterator[Part]:
    sender = f"{resource.id} {batch.sender}"
    if batch.dropped or not (batch.calls or batch.running):  # An empty batch says that its sender is alive.
        yield Part(sender, resource.id, resource.url, batch.first, dropped=batch.dropped, dropped_by=batch.dropped_by)
    now = clock.now()
    first = batch.first + batch.dropped
    for reported, are_running in ((batch.calls, False), (batch.running, True)):
        size = len(reported) if are_running or len(reported) >= _GUARD_IS_BEHIND else ROWS_PER_WRITE
        for start in range(0, len(reported), size or 1):
            rows = []
            for call in reported[start : start + size]:
                age = min(max(batch.sent_at - call.at, 0), now)
                rows.append(_row(call, sender, resource.url, grant_ids, at=now - age))
            yield Part(sender, resource.id, resource.url, first, rows, are_running)
            first += len(rows)


def grant_ids(db: Session, resource: Resource, batch: Batch) -> dict[str, str]:
    """A guard knows a grant only by its public id, which may have been replaced since the call."""
    public_ids = {call.gid for call in (*batch.calls, *batch.running) if call.gid.isalnum()}
    its_own = Grant.resource_id == resource.id
    found = dict(
        db.execute(select(Grant.public_id, Grant.id).where(among(db, Grant.public_id, public_ids), its_own)).all()
    )
    if missing := public_ids - found.keys():
        renewed = select(Revocation.revoked_id, Grant.id).join(Grant, Grant.public_id == Revocation.renewed_as)
        found.update(db.execute(renewed.where(among(db, Revocation.revoked_id, missing), its_own)).all())
    return found


def _row(call: Call, sender: str, resource_url: str, grant_ids: Mapping[str, str], at: float) -> CallRow:
    return CallRow(
        at=at,
        subject=_bounded(call.subject, _MAX_NAME),
        user=_bounded_or_none(call.user, _MAX_NAME),
        client_id=_bounded(call.client_id, _MAX_CLIENT_ID),
        grant_id=grant_ids.get(call.gid),
        resource=resource_url,
        tool=_bounded(call.tool, tools.MAX_NAME),
        outcome=call.outcome if call.outcome in calls.OUTCOMES else "unknown",
        cause=_bounded_or_none(call.cause, 40),
        rule=_bounded_or_none(call.rule, 24),
        reference=_bounded_or_none(call.reference, 10),
        duration_ms=round(call.duration_ms, 1),
        trace_id=_bounded_or_none(call.trace_id, 32),
        organization=_bounded_or_none(call.organization, 255),
        approval=_bounded_or_none(call.approval, 24),
        decided_by=_bounded_or_none(call.decided_by, _MAX_NAME),
        decided_with=_bounded_or_none(call.decided_with, 20),
        arguments=call.arguments if call.arguments and recorded.is_usable(call.arguments) else None,
        running_id=f"{sender} {call.running_id}" if call.running_id else None,
    )


def _bounded_or_none(unverified: str | None, limit: int) -> str | None:
    return _bounded(unverified, limit) if unverified else None


def _bounded(unverified: str, limit: int) -> str:
    cut = unverified[:limit]
    return cut if cut.isprintable() else text.clean(cut, limit)


def _lock(db: Session) -> None:
    """It is held until commit, so no call ever appears behind one that a reader of the feed has seen."""
    state.advance(db, POSITION, 0)


def store(db: Session, part: Part, max_rows: int) -> None:
    """Store whatever of the part has not been counted before, and delete the calls that it pushes out."""
    counted = _take_numbers(db, part)
    if counted < part.dropped:
        dropped = _count_dropped(part, part.dropped - counted)
        call_tallies.add(db, part.resource_url, dropped)
        call_alerts.dropped(db, part.resource_url, dropped.total(), [one.user for one in dropped if one.user])
    rows = part.rows[counted:]
    if not rows or (part.are_running and not max_rows):
        return
    counts = Counter(Counted(day_of(row.at), row.outcome) for row in rows)
    if part.are_running:
        last = state.advance(db, _RUNNING_POSITION, len(rows))
        _insert(db, rows, range(-last, -last + len(rows)))
    elif max_rows:
        newest = state.advance(db, POSITION, len(rows))
        counts.subtract(_delete_running(db, [row.running_id for row in rows if row.running_id]))
        ended = [row._replace(running_id=None) if row.running_id else row for row in rows]
        _insert(db, ended, range(newest - len(rows) + 1, newest + 1))
        total = call_shares.add(db, ((row.subject, row.user) for row in rows))
        call_shares.make_room(db, min(total - max_rows, len(rows)))
    call_tallies.add(db, part.resource_url, counts)
    last_uses.note_calls(db, part.resource_id, rows)
    limited = [row for row in rows if row.outcome == "limited"]
    call_alerts.limited(db, part.resource_url, limited)


def _count_dropped(part: Part, total: int) -> Counter[Counted]:
    today = day_of(clock.now())
    counts: Counter[Counted] = Counter()
    for user, count in (*part.dropped_by.items(), ("", total)):  # The rest are those of users who are not named.
        counts[Counted(today, call_tallies.DROPPED, _bounded(user, _MAX_NAME))] += min(count, total - counts.total())
    return +counts


def _insert(db: Session, rows: Sequence[CallRow], positions: range) -> None:
    positioned = [(position, *row) for position, row in zip(positions, rows, strict=True)]
    db.connection().execute(_inserting(db.get_bind().dialect.name), {"rows": msgspec.json.encode(positioned).decode()})


@functools.cache
def _inserting(dialect: str) -> Insert:
    return insert_rows(dialect, LoggedCall, ("position", *CallRow._fields))


def _delete_running(db: Session, running_ids: list[str]) -> list[Counted]:
    """Return what the deleted rows were counted as."""
    if not running_ids:
        return []
    deleting = delete(LoggedCall).where(
        among(db, LoggedCall.running_id, running_ids), LoggedCall.running_id.is_not(None)
    )
    columns = (LoggedCall.position, LoggedCall.subject, LoggedCall.at, LoggedCall.outcome)
    deleted = db.connection().execute(deleting.returning(*columns)).all()
    call_shares.subtract(db, (row.subject for row in deleted if row.position > 0))
    return [Counted(day_of(row.at), row.outcome) for row in deleted]


def _take_numbers(db: Session, part: Part) -> int:
    """Record that the sender has come as far as the end of this part. Return how much of it was counted before."""
    connection = db.connection()
    expires_at = clock.now() + SENDER_LIFETIME
    end = part.first + part.dropped + len(part.rows)
    this_sender = CallSender.id == part.sender
    if prepared.run(db, _ADVANCE_IF_NEXT, sender=part.sender, first=part.first, end=end, until=expires_at):
        return 0
    if insert_new(db, CallSender, id=part.sender, next_number=part.first, expires_at=expires_at):
        _forget_surplus_senders(db, part.sender)
    next_number = connection.execute(select(CallSender.next_number).where(this_sender).with_for_update()).scalar_one()
    connection.execute(
        update(CallSender).where(this_sender).values(next_number=max(next_number, end), expires_at=expires_at)
    )
    return max(next_number - part.first, 0)


def _forget_surplus_senders(db: Session, newest: str) -> None:
    resource_id = newest.partition(" ")[0]
    others = select(CallSender.id).where(CallSender.id.startswith(resource_id), CallSender.id != newest)
    surplus = others.order_by(CallSender.expires_at.desc()).offset(MAX_SENDERS - 1)
    db.execute(delete(CallSender).where(CallSender.id.in_(surplus)))


def tidy(db: Session, now: float, retention: float, max_rows: int, *, most: int) -> bool:
    """Delete some of the calls that are too old, or past a bound that was lowered. Return True if more may remain."""
    _lock(db)
    too_old = select(LoggedCall.position).where(LoggedCall.at < now - retention).limit(most)
    deleting = delete(LoggedCall).where(LoggedCall.position.in_(too_old))
    deleted = db.connection().execute(deleting.returning(LoggedCall.position, LoggedCall.subject)).all()
    call_shares.subtract(db, (row.subject for row in deleted if row.position > 0))
    abandoned = _abandoned(db, now)[:most]
    if abandoned:
        newest = state.advance(db, POSITION, len(abandoned))
        moves = [{"old": row.position, "new": newest - number} for number, row in enumerate(abandoned)]
        moving = update(LoggedCall).where(LoggedCall.position == bindparam("old")).values(position=bindparam("new"))
        db.connection().execute(moving, moves)
    surplus = call_shares.add(db, ((row.subject, row.user) for row in abandoned)) - max_rows
    call_shares.make_room(db, min(surplus, most))
    call_shares.forget_empty(db)
    return max(len(deleted), len(abandoned), surplus) >= most


def _abandoned(db: Session, now: float) -> list[Row[Any]]:
    """The running calls of guards that have fallen silent."""
    columns = (LoggedCall.position, LoggedCall.subject, LoggedCall.user, LoggedCall.running_id)
    running = db.connection().execute(select(*columns).where(LoggedCall.position < 0)).all()
    if not running:
        return []
    heard_lately = CallSender.expires_at > now - SENDER_GONE_AFTER + SENDER_LIFETIME
    alive = set(db.scalars(select(CallSender.id).where(heard_lately)))
    return [row for row in running if row.running_id.rpartition(" ")[0] not in alive]


def newest_position(db: Session) -> int:
    return int(state.get(db, POSITION) or 0)
