"""What follows from a change to a resource's tools or tool rules: its guards hear of it, and a dry run replays it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import get_args

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import text
from authsrv.protocol.mcp import recorded
from authsrv.protocol.mcp.judge import Judge
from authsrv.protocol.mcp.limits import DAY, Limiter
from authsrv.protocol.mcp.targets import Target
from authsrv.protocol.mcp.tool_rules import Asker, Cause, Rulebook, ToolRule
from authsrv.server import resources
from authsrv.server.accounts import users
from authsrv.server.core.db.models import Grant, LoggedCall, Resource
from authsrv.server.core.db.statements import among
from authsrv.server.manage.base.effects import Forecast
from authsrv.server.manage.base.operation import Operation
from authsrv.server.tools import approvals, enforcement, rulebooks

REPLAYED_DAYS = 7
MAX_REPLAYED = 200_000
_CAUSES_FROM_RULES = (*get_args(Cause), "approval", "approval denied", "no approval")
_VERBS = {"deny": "refused", "ask": "asked about", "allow": "allowed"}


def watch(op: Operation, resource: Resource) -> None:
    """Call this before changing anything that is part of the resource's rulebook, or of every resource's."""
    if resource.id != resources.ALL:
        return _watch(op, resource, is_one_of_all=False)
    for each in op.db.scalars(select(Resource).where(resources.REGISTERED).order_by(Resource.id)).all():
        _watch(op, each, is_one_of_all=True)


def _watch(op: Operation, resource: Resource, *, is_one_of_all: bool) -> None:
    key = ("rulebook", resource.id)
    if key not in op.last_steps:
        rulebooks.lock(op.db, resource)
        op.last_steps[key] = partial(_publish, op, resource, rulebooks.load(op.db, resource), is_one_of_all)


def _publish(op: Operation, resource: Resource, before: Rulebook, is_one_of_all: bool) -> None:
    """Of a change to every resource, the operator is told only where it matters."""
    after = rulebooks.load(op.db, resource)
    if after == before:
        return
    rulebooks.publish(op.db, resource, after)
    approvals.void_outdated(op.db, resource)
    op.preview_notes.append(partial(replay, url=resource.url, before=before, after=after, is_quiet=is_one_of_all))
    if consequence := _what_stops(resource, before, after, is_one_of_all):
        op.require_confirmation(consequence)
    elif after.has_rules and not is_one_of_all and (resource.served_path is None or resource.confirmed_at):
        op.notes.append(f"At {resource.url}: {enforcement.status(resource).advice}")


def _what_stops(resource: Resource, before: Rulebook, after: Rulebook, is_one_of_all: bool) -> str:
    if resource.served_path is not None:
        return ""
    if after.has_rules and not before.has_rules:
        if enforcement.has_verifier(resource):
            return f"This stops {resource.url}. {enforcement.VERIFIER_STOPS}"
        if is_one_of_all and not enforcement.is_enforced(resource):
            return f"This stops {resource.url}, unless its guard has the secret. None has said that it has."
    new_rules = set(after.rules).difference(before.rules)
    if enforcement.judges_only_tools(resource) and any(rule.users for rule in new_rules):
        return (
            f"The guard of {resource.url} is of release 0.2.0, and cannot tell users apart. There, a user's deny "
            "or ask denies everyone, their limit holds for everyone, and their allow for nobody."
        )
    if enforcement.judges_only_tools(resource) and any(rule.has_conditions or rule.per_day for rule in new_rules):
        return (
            f"The guard of {resource.url} is of release 0.2.0, and knows no conditions and no daily limits. There, "
            "such a rule allows nothing, and denies every call that it might have restricted."
        )
    if enforcement.judges_only_tools(resource) and not all(
        rule.is_for_tools or rule.verdict == "allow" for rule in new_rules
    ):
        return f"The guard of {resource.url} is of release 0.2.0, and judges only tools. There, this rule does nothing."
    return ""


def preview_without_group(op: Operation, resource: Resource, group: str) -> None:
    rulebook = rulebooks.load(op.db, resource)
    op.preview_notes.append(partial(replay, url=resource.url, before=rulebook, after=rulebook, removed_group=group))


@dataclass(slots=True)
class _PastCall:
    at: float
    subject: str
    tool: str
    asker: Asker
    arguments: str


class _Replayer:
    """Decides past calls by one rulebook, as one guard process would have."""

    def __init__(self, rulebook: Rulebook, removed_group: str = "") -> None:
        self._judge = Judge(rulebook)
        self._has_conditions = any(rule.has_conditions for rule in rulebook.rules)
        self._limiter = Limiter()
        self._daily_counts: Counter[tuple[str, str, float]] = Counter()
        self._removed_group = removed_group

    def _asker(self, call: _PastCall) -> Asker:
        if not self._removed_group:
            return call.asker
        return call.asker._replace(groups=call.asker.groups - {self._removed_group})

    def rules_for(self, call: _PastCall) -> list[ToolRule]:
        return self._judge.matching_rules(Target.parse(call.tool), self._asker(call))

    def verdict(self, call: _PastCall) -> str | None:
        """None if it depends on an argument that was not recorded."""
        target = Target.parse(call.tool)
        asker = self._asker(call)
        arguments = None
        if self._has_conditions and (needed := self._judge.judged_arguments(target, asker)):
            arguments = recorded.as_arguments(call.arguments, needed, self._judge.declared_by(target) or {})
            if arguments is None:
                return None if self._judge.decide_at_best(target, asker).allowed else "deny"
        decision = self._judge.decide(target, asker, arguments=arguments)
        return "deny" if decision.limits and self._is_limited(call, decision.limits) else decision.verdict

    def _is_limited(self, call: _PastCall, limits: Sequence[ToolRule]) -> bool:
        daily = {(call.subject, rule.id, call.at // DAY): rule.per_day for rule in limits if rule.per_day}
        if any(self._daily_counts[key] >= most for key, most in daily.items()):
            return True
        if self._limiter.take(call.subject, limits, call.at):
            return True
        self._daily_counts.update(daily.keys())
        return False


@dataclass
class _Count:
    calls: int = 0
    subjects: set[str] = field(default_factory=set)

    def add(self, call: _PastCall) -> None:
        self.calls += 1
        self.subjects.add(call.subject)

    def __str__(self) -> str:
        return f"{text.count(self.calls, 'call')} by {text.count(len(self.subjects), 'user')}"


def replay(
    db: Session, *, url: str, before: Rulebook, after: Rulebook, removed_group: str = "", is_quiet: bool = False
) -> Forecast | None:
    """Say which logged calls the change would have decided differently. Users count with today's groups.

    With `is_quiet`, say nothing if there are none.
    """
    old = _Replayer(before)
    new = _Replayer(after, removed_group)
    changed_to = {verdict: _Count() for verdict in _VERBS}
    replayed = 0
    unjudged = _Count()
    for call in _past_calls(db, url):
        replayed += 1
        verdict = new.verdict(call)
        earlier = old.verdict(call)
        if verdict is None or earlier is None:
            if old.rules_for(call) != new.rules_for(call) or before.default != after.default:
                unjudged.add(call)
        elif verdict != earlier:
            changed_to[verdict].add(call)
    if is_quiet and not any(count.calls for count in (*changed_to.values(), unjudged)):
        return None
    if not replayed:
        return Forecast(f"The call log has no calls to {url} in the last {REPLAYED_DAYS} days to try this on.")
    effects = [f"{_VERBS[verdict]} {count}" for verdict, count in changed_to.items() if count.calls]
    effect = " and ".join(effects) or "decided no call differently"
    period = f"among the latest {MAX_REPLAYED:,}" if replayed == MAX_REPLAYED else f"in the last {REPLAYED_DAYS} days"
    said = f"At {url}, this would have {effect} {period}."
    if unjudged.calls:
        said += f" It could not judge {unjudged}, whose arguments were not recorded (--record)."
    return Forecast(said, has_effect=bool(effects))


def _past_calls(db: Session, url: str) -> Iterator[_PastCall]:
    """Oldest first. A call that was refused for another cause, such as a scope, is left out."""
    columns = (LoggedCall.at, LoggedCall.subject, LoggedCall.tool, LoggedCall.client_id, LoggedCall.grant_id)
    recent = select(*columns, LoggedCall.organization, LoggedCall.arguments).where(
        LoggedCall.resource == url,
        LoggedCall.at > clock.now() - REPLAYED_DAYS * 86400,
        LoggedCall.cause.is_(None) | LoggedCall.cause.in_(_CAUSES_FROM_RULES),
    )
    newest_first = recent.order_by(LoggedCall.at.desc(), LoggedCall.position.desc()).limit(MAX_REPLAYED)
    rows = db.connection().execute(newest_first).all()
    subjects = {subject for _, subject, *_ in rows}
    groups = {subject: frozenset(names) for subject, names in users.groups_by_user(db, subjects).items()}
    grant_ids = {row.grant_id for row in rows if row.grant_id}
    read_only = set(db.scalars(select(Grant.id).where(among(db, Grant.id, grant_ids), Grant.read_only)))
    for at, subject, tool, client_id, grant_id, organization, arguments in reversed(rows):
        asker = Asker(groups[subject], client_id, grant_id in read_only, subject, organization or "")
        yield _PastCall(at, subject, tool, asker, arguments or "")
