"""Counting each day's calls for the charts, and saying whose calls the log lacks."""

import functools
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, date, datetime
from typing import NamedTuple

import msgspec
from sqlalchemy import Insert, func, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import text
from authsrv.protocol.mcp import calls
from authsrv.server.core.db.models import CallTally, Resource
from authsrv.server.core.db.statements import insert_rows
from authsrv.server.tools import call_shares

DROPPED = "dropped"
LIFETIME_DAYS = 90
_NAMED = 3


class Counted(NamedTuple):
    day: int
    outcome: str
    user: str = ""


def day_of(moment: float) -> int:
    return int(moment // 86400)


def add(db: Session, resource_url: str, counts: Counter[Counted]) -> None:
    rows = []
    for (day, outcome, user), count in sorted(counts.items()):
        key = f"{day} {outcome} {resource_url} {user}" if user else f"{day} {outcome} {resource_url}"
        rows.append((key, resource_url, day, outcome, user, count, (day + LIFETIME_DAYS) * 86400))
    if rows:
        db.connection().execute(_adding(db.get_bind().dialect.name), {"rows": msgspec.json.encode(rows).decode()})


@functools.cache
def _adding(dialect: str) -> Insert:
    adding = insert_rows(dialect, CallTally, ("key", "resource", "day", "outcome", "user", "count", "expires_at"))
    total = CallTally.count + adding.excluded["count"]
    return adding.on_conflict_do_update(index_elements=[CallTally.key], set_={"count": total})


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
    today = day_of(clock.now())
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


def losses(db: Session, count: int, resource: Resource | None = None) -> list[str]:
    """What the log has lost in the last days, and whose it was, in sentences."""
    by_user = select(CallTally.user, func.sum(CallTally.count)).group_by(CallTally.user)
    by_user = by_user.where(CallTally.outcome == DROPPED, CallTally.day > day_of(clock.now()) - count)
    if resource:
        by_user = by_user.where(CallTally.resource == resource.url)
    sentences = []
    if dropped := Counter({user: int(total) for user, total in db.execute(by_user)}):
        lost = text.count(dropped.total(), "call")
        sentences.append(
            f"Guards dropped {lost} in {count} days, which the log lacks{_whose(dropped)}. "
            "Either a guard could not reach this server for long, or a user was refused over 300 times a minute."
        )
    if resource is None and (pushed_out := call_shares.pushed_out_since(db, clock.now() - count * 86400)):
        sentences.append(
            f"The log is full, so those with the most calls in it have lost their oldest{_whose(pushed_out)}. "
            "To keep more, raise AUTHSRV_CALL_MAX_ROWS."
        )
    return sentences


def _whose(counts: Counter[str]) -> str:
    """Such as: ": 900 of ivan, 12 of alice, and 3 of others"."""
    named = [(user, count) for user, count in counts.most_common(_NAMED + 1) if user][:_NAMED]
    if not named:
        return ""
    others = counts.total() - sum(count for _, count in named)
    listed = ", ".join(f"{count:,} of {user}" for user, count in named)
    return f": {listed}, and {others:,} of others" if others else f": {listed}"
