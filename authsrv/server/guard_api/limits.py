"""The counts of limited calls that a resource's guard processes have in common."""

import msgspec
from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import secret
from authsrv.protocol.mcp.limits import DAY, DailyAnswer, DailyQuestion, MinuteReport, OthersCounts, OthersQuestion
from authsrv.server.core.db import state
from authsrv.server.core.db.locks import lock_name
from authsrv.server.core.db.models import DailyCount, MinuteCount, Resource, ToolRuleRow
from authsrv.server.core.db.statements import among, insert_new

_POSITION = "minute_count_position"


def store_minute(db: Session, resource: Resource, report: MinuteReport) -> None:
    insert_new(
        db,
        MinuteCount,
        id=f"{resource.id} {report.id}",
        resource_id=resource.id,
        position=state.advance(db, _POSITION),
        sender=report.sender,
        counts=msgspec.json.encode(report.counts).decode(),
        expires_at=clock.now() - report.age + 60,
    )


def counts_of_others(db: Session, resource: Resource, question: OthersQuestion) -> OthersCounts:
    now = clock.now()
    newest = int(state.get(db, _POSITION) or 0)
    after = question.after if question.after <= newest else 0  # The database may have been restored.
    unread = select(MinuteCount.expires_at, MinuteCount.counts).where(
        MinuteCount.resource_id == resource.id,
        MinuteCount.position.between(after + 1, newest),
        MinuteCount.sender != question.sender,
        MinuteCount.expires_at > now,
    )
    rows = db.execute(unread.order_by(MinuteCount.position))
    return OthersCounts([(max(now + 60 - until, 0), msgspec.json.decode(counts)) for until, counts in rows], newest)


def count_today(db: Session, resource: Resource, question: DailyQuestion, *, may_write: bool) -> DailyAnswer | None:
    """A day begins at 00:00 UTC. Returns None if the calls must be counted, and writing is not allowed."""
    if may_write:
        lock_name(db, "daily limits", resource.id, question.subject)
    now = clock.now()
    midnight = (now // DAY + 1) * DAY
    counted: dict[str, tuple[DailyCount, int]] = {}
    rules = db.scalars(
        select(ToolRuleRow).where(among(db, ToolRuleRow.id, question.calls)).order_by(ToolRuleRow.id)
    ).all()
    if len(rules) < len(question.calls):
        return DailyAnswer("", are_rules_outdated=True)
    for rule in rules:
        # Not by the rule's id, since `apply` replaces a rule whose number is changed.
        which_calls = (rule.pattern, rule.clients, rule.when, rule.unless)
        row_id = secret.digest(ascii((resource.id, which_calls, question.subject, int(midnight))))
        row = db.get(DailyCount, row_id, populate_existing=True) or DailyCount(id=row_id, count=0, expires_at=midnight)
        if rule.per_day and row.count + question.calls[rule.id] > rule.per_day:
            return DailyAnswer(rule.id, midnight - now)
        counted[row_id] = (row, question.calls[rule.id])
    if question.only_asks:
        return DailyAnswer("")
    if not may_write:
        return None
    for row, calls in counted.values():
        row.count += calls
        db.add(row)
    db.flush()
    return DailyAnswer("")
