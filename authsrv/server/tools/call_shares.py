"""Keeping the call log within its bound. Whoever has the most calls in it loses their oldest first.

Only `call_log.py` changes the shares, and it holds the lock on the log's position meanwhile.
"""

import functools
from collections import Counter
from collections.abc import Iterable, Mapping

import msgspec
from sqlalchemy import Insert, bindparam, delete, func, select, update
from sqlalchemy.orm import Session, aliased

from authsrv import clock
from authsrv.server.core.db import state
from authsrv.server.core.db.models import CallShare, LoggedCall
from authsrv.server.core.db.statements import insert_rows

COUNT = "call_count"
"""In the state table: the sum of all shares."""
_NEARLY = 10
"""Those within a tenth of the largest share lose together, and at most a tenth at a time."""

_LARGEST = select(func.max(CallShare.count))
_are_large = CallShare.count > bindparam("above")
_COUNT_LARGE = select(func.count()).where(_are_large)
_losers = select(CallShare.subject).where(_are_large).order_by(CallShare.count.desc(), CallShare.subject)
_losers = _losers.limit(bindparam("losers"))
_loser = _losers.subquery()
_own = aliased(LoggedCall)
_lost = aliased(LoggedCall)
_last_to_go = (
    select(_own.position)
    .where(_own.subject == _loser.c.subject, _own.position > 0)
    .order_by(_own.position)
    .offset(bindparam("each") - 1)
    .limit(1)
    .scalar_subquery()
)
# The LIMIT makes SQLite and PostgreSQL work each loser's last position out once, and not for each of their calls.
_bounds = select(_loser.c.subject, _last_to_go.label("last")).limit(bindparam("losers")).subquery()
_DELETE_OLDEST = delete(LoggedCall).where(
    LoggedCall.position.in_(
        select(_lost.position).where(
            _lost.subject == _bounds.c.subject, _lost.position > 0, _lost.position <= _bounds.c.last
        )
    )
)
_COUNT_LOSSES = (
    update(CallShare)
    .where(CallShare.subject.in_(_losers))
    .values(
        count=CallShare.count - bindparam("each"),
        pushed_out=CallShare.pushed_out + bindparam("each"),
        pushed_out_at=bindparam("now"),
    )
)


def add(db: Session, calls: Iterable[tuple[str, str | None]]) -> int:
    """Count calls that were stored, each given as its subject and user. Return how many the log has now."""
    counts = Counter(calls)
    by_subject: Counter[str] = Counter()
    for (subject, _), count in counts.items():
        by_subject[subject] += count
    return _change(db, by_subject, {subject: user for subject, user in counts if user})


def subtract(db: Session, subjects: Iterable[str]) -> None:
    """For calls that were deleted for any other cause than room."""
    if counts := Counter(subjects):
        _change(db, {subject: -count for subject, count in counts.items()}, {})


def _change(db: Session, by_subject: Mapping[str, int], names: Mapping[str, str]) -> int:
    rows = [(subject, names.get(subject, subject), change) for subject, change in by_subject.items()]
    if rows:
        db.connection().execute(_adding(db.get_bind().dialect.name), {"rows": msgspec.json.encode(rows).decode()})
    return state.advance(db, COUNT, sum(by_subject.values()))


@functools.cache
def _adding(dialect: str) -> Insert:
    adding = insert_rows(dialect, CallShare, ("subject", "name", "count"))
    new = adding.excluded
    changed = {
        "count": CallShare.count + new["count"],
        "name": func.coalesce(func.nullif(new["name"], new["subject"]), CallShare.name),
    }
    return adding.on_conflict_do_update(index_elements=[CallShare.subject], set_=changed)


def make_room(db: Session, surplus: int) -> None:
    """Delete this many calls."""
    connection = db.connection()
    deleted = 0
    while deleted < surplus and (largest := connection.scalar(_LARGEST)):
        step = max(largest // _NEARLY, 1)
        above = largest - step
        losers = min(connection.execute(_COUNT_LARGE, {"above": above}).scalar_one(), surplus - deleted)
        each = min((surplus - deleted) // losers, step)
        connection.execute(_DELETE_OLDEST, {"above": above, "losers": losers, "each": each})
        connection.execute(_COUNT_LOSSES, {"above": above, "losers": losers, "each": each, "now": clock.now()})
        deleted += losers * each
    if deleted:
        state.advance(db, COUNT, -deleted)


def forget_empty(db: Session) -> None:
    db.execute(delete(CallShare).where(CallShare.count <= 0))


def pushed_out_since(db: Session, moment: float) -> Counter[str]:
    """By name, for those who have lost any call since then: how many they have lost in all."""
    losses: Counter[str] = Counter()
    for name, count in db.execute(select(CallShare.name, CallShare.pushed_out).where(CallShare.pushed_out_at > moment)):
        losses[name] += count
    return losses
