"""Storing the calls that guards report, within the log's bounds, and counting them for the charts."""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime
from typing import Any

from sqlalchemy import Insert, bindparam, delete, func, insert, select, update
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import text
from authsrv.protocol.mcp import calls, tools
from authsrv.protocol.mcp.calls import Batch, Call
from authsrv.server.core.db import prepared, state
from authsrv.server.core.db.models import CallSender, CallTally, Grant, LoggedCall, Resource, Revocation
from authsrv.server.core.db.statements import among, insert_new

POSITION = "call_position"
"""In the state table: the position of the newest call."""
DROPPED = "dropped"
ROWS_PER_WRITE = 20
"""On SQLite, token requests wait for each write, so a batch is stored a part at a time."""
SENDER_LIFETIME = 86400
MAX_SENDERS = 2000
"""For one resource."""
TALLY_LIFETIME_DAYS = 90
_MAX_CLIENT_ID = 600

Row = dict[str, Any]

_ADVANCE_IF_NEXT = (
    update(CallSender)
    .where(CallSender.id == bindparam("sender"), CallSender.next_number == bindparam("first"))
    .values(next_number=bindparam("end"), expires_at=bindparam("until"))
    .returning(CallSender.id)
)
_INSERT = insert(LoggedCall)
_OLDEST = select(LoggedCall.position).where(LoggedCall.position <= bindparam("last")).order_by(LoggedCall.position)
_DELETE_OLDEST = delete(LoggedCall).where(LoggedCall.position.in_(_OLDEST.limit(bindparam("most"))))


@dataclass(frozen=True)
class Part:
    """Some of a batch's calls, with consecutive numbers from `first`: the dropped ones, and then the rows."""

    sender: str
    resource_url: str
    first: int
    dropped: int
    rows: Sequence[Row]


def parts(resource: Resource, batch: Batch, grant_ids: Mapping[str, str]) -> Iterator[Part]:
    sender = f"{resource.id} {batch.sender}"
    if batch.dropped:
        yield Part(sender, resource.url, batch.first, batch.dropped, [])
    now = clock.now()
    for start in range(0, len(batch.calls), ROWS_PER_WRITE):
        rows = []
        for call in batch.calls[start : start + ROWS_PER_WRITE]:
            age = min(max(batch.sent_at - call.at, 0), now)
            rows.append(_row(call, resource, grant_ids, at=now - age))
        yield Part(sender, resource.url, batch.first + batch.dropped + start, 0, rows)


def grant_ids(db: Session, resource: Resource, batch: Batch) -> dict[str, str]:
    """A guard knows a grant only by its public id, which may have been replaced since the call."""
    public_ids = {call.gid for call in batch.calls if call.gid.isalnum()}
    its_own = Grant.resource_id == resource.id
    found = dict(
        db.execute(select(Grant.public_id, Grant.id).where(among(db, Grant.public_id, public_ids), its_own)).all()
    )
    if missing := public_ids - found.keys():
        renewed = select(Revocation.revoked_id, Grant.id).join(Grant, Grant.public_id == Revocation.renewed_as)
        found.update(db.execute(renewed.where(among(db, Revocation.revoked_id, missing), its_own)).all())
    return found


def _row(call: Call, resource: Resource, grant_ids: Mapping[str, str], at: float) -> Row:
    return {
        "at": at,
        "subject": _bounded(call.subject, 300),
        "user": _bounded(call.user or "", 300) or None,
        "client_id": _bounded(call.client_id, _MAX_CLIENT_ID),
        "grant_id": grant_ids.get(call.gid),
        "resource": resource.url,
        "tool": _bounded(call.tool, tools.MAX_NAME),
        "outcome": call.outcome if call.outcome in calls.OUTCOMES else "unknown",
        "cause": _bounded(call.cause, 40) or None,
        "rule": _bounded(call.rule, 24) or None,
        "reference": _bounded(call.reference, 10) or None,
        "duration_ms": round(call.duration_ms, 1),
        "trace_id": _bounded(call.trace_id, 32) or None,
        "organization": _bounded(call.organization or "", 255) or None,
        "approval": _bounded(call.approval, 24) or None,
        "decided_by": _bounded(call.decided_by, 300) or None,
        "decided_with": _bounded(call.decided_with, 20) or None,
    }


def _bounded(unverified: str, limit: int) -> str:
    cut = unverified[:limit]
    return cut if cut.isprintable() else text.clean(cut, limit)


def store(db: Session, part: Part, max_rows: int) -> None:
    """Store whatever of the part has not been counted before, and delete the calls that it pushes out."""
    counted = _take_numbers(db, part)
    dropped = max(part.dropped - counted, 0)
    rows = part.rows[max(counted - part.dropped, 0) :]
    counts = Counter((int(row["at"] // 86400), row["outcome"]) for row in rows)
    if dropped:
        counts[int(clock.now() // 86400), DROPPED] = dropped
    _add_to_tallies(db, part.resource_url, counts)
    if rows and max_rows:
        # The counter stays locked until commit, so no call ever appears behind one that a reader has seen.
        newest = state.advance(db, POSITION, len(rows))
        positioned = [row | {"position": newest - len(rows) + number} for number, row in enumerate(rows, 1)]
        db.connection().execute(_INSERT, positioned)
        delete_up_to(db, newest - max_rows, most=len(rows))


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


def _add_to_tallies(db: Session, resource_url: str, counts: Counter[tuple[int, str]]) -> None:
    tallies = [
        {
            "key": f"{day} {outcome} {resource_url}",
            "resource": resource_url,
            "day": day,
            "outcome": outcome,
            "count": count,
            "expires_at": (day + TALLY_LIFETIME_DAYS) * 86400,
        }
        for (day, outcome), count in sorted(counts.items())
    ]
    if tallies:
        db.connection().execute(_adding_to_tally(db.get_bind().dialect.name), tallies)


@functools.cache
def _adding_to_tally(dialect: str) -> Insert:
    adding = sqlite.insert(CallTally) if dialect == "sqlite" else postgresql.insert(CallTally)
    total = CallTally.count + adding.excluded["count"]
    return adding.on_conflict_do_update(index_elements=[CallTally.key], set_={"count": total})


def delete_up_to(db: Session, last_position: int, *, most: int) -> int:
    """Delete some of the oldest calls, and return how many."""
    return db.connection().execute(_DELETE_OLDEST, {"last": last_position, "most": most}).rowcount


def newest_position(db: Session) -> int:
    return int(state.get(db, POSITION) or 0)


@dataclass
class CallDay:
    day: date
    calls: int = 0
    refused: int = 0
    """Those of `calls` that were not run."""
    dropped: int = 0
    """Calls that guards could not report. They are not among `calls`."""


def days(db: Session, count: int, resource: Resource | None = None) -> list[CallDay]:
    """The last days in UTC, oldest first."""
    today = int(clock.now() // 86400)
    by_day = {
        day: CallDay(datetime.fromtimestamp(day * 86400, UTC).date()) for day in range(today - count + 1, today + 1)
    }
    totals = select(CallTally.day, CallTally.outcome, func.sum(CallTally.count)).where(CallTally.day.in_(by_day))
    if resource:
        totals = totals.where(CallTally.resource == resource.url)
    for day, outcome, total in db.execute(totals.group_by(CallTally.day, CallTally.outcome)):
        if outcome == DROPPED:
            by_day[day].dropped += int(total)
            continue
        by_day[day].calls += int(total)
        if outcome in calls.NOT_RUN:
            by_day[day].refused += int(total)
    return list(by_day.values())
