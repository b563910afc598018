"""After a change: find the grants whose next token would be refused or narrowed, so that their current ones are too.

`plan` only reads. A real change runs it in its own transaction and carries the plan out. A preview runs it on a
snapshot after the change has been rolled back, so that it holds up no token request.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy import ColumnElement, select, true
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol.errors import Refusal
from authsrv.server import resources
from authsrv.server.access import entitlement, facts, grant_kinds, policy_diff, revocation
from authsrv.server.access.diff import CASE_COLUMNS, GRANT_COLUMNS, Diff, GrantRow, only_widens
from authsrv.server.access.entitlement import Entitlement
from authsrv.server.access.facts import Facts, GrantFacts, UserFacts
from authsrv.server.access.revocation import Narrowing, RevocationPlan
from authsrv.server.accounts.users import MAX_GROUPS
from authsrv.server.clients import rulebook
from authsrv.server.core.db.models import Client, Grant, Provider, Resource, SignIn, User
from authsrv.server.core.db.statements import among
from authsrv.server.core.settings import MAX_TOKEN_TTL

# A token's expiry is rounded, and is at least a second away, so it may pass its deadline by this much.
_ROUNDING = 2
_IS_DELEGATED = Grant.kind.in_([kind.name for kind in grant_kinds.BY_NAME.values() if kind.delegated])
_IS_FOR_PORTAL = Grant.resource_id.concat("") == resources.PORTAL  # The || keeps the database on the index of clients.


@dataclass(frozen=True)
class Reconciliation:
    plan: RevocationPlan
    verdict_changes: list[policy_diff.VerdictChange]


@dataclass(frozen=True)
class _Outcome:
    """What is to happen to all the grants of one case. With nothing set, they are left alone."""

    end_because: str | None = None
    narrowing: Narrowing | None = None
    renew: bool = False
    is_outdated: bool = False
    """The tokens are renewed too, but calls that are under way may finish."""
    joined_a_group: bool = False
    """The user joined a group that no tool rule of the resource names, so the tokens can stay as they are."""
    in_newly_named_group: bool = False
    """A tool rule has come to name one of the user's groups."""


def plan(db: Session, diff: Diff) -> Reconciliation:
    now = clock.now()
    policy = policy_diff.compare(db, diff, now)
    planned = RevocationPlan()
    for why, which in diff.revoked:
        planned.end_matching(db, why, *which)
    for (reason, _), pairs in policy.refused.items():
        planned.end_matching(db, reason, pairs.grants(db), ~_IS_DELEGATED)
    grants = [grant for grant in _affected_grants(db, diff, policy) if grant.id not in planned.ended]
    if grants:
        _judge_all(db, diff, grants, planned, now)
    for which in diff.renewed:
        ids = set(db.scalars(select(Grant.id).where(revocation.live(), *which)))
        planned.renewed |= ids - planned.ended.keys() - planned.narrowed.keys()
        planned.outdated -= ids
    planned.end_exchanged(db, [*planned.ended, *planned.narrowed, *(planned.renewed - planned.outdated)])
    planned.renew_exchanged(db)
    return Reconciliation(planned, policy.verdict_changes)


def _affected_grants(db: Session, diff: Diff, policy: policy_diff.PolicyDiff) -> list[GrantRow]:
    """The live grants that the change may take something from."""
    conditions: list[ColumnElement[bool]] = []
    if diff.rules_before and diff.rules_after and not only_widens(diff.rules_before.options, diff.rules_after.options):
        conditions.append(true())
    if policy.narrowed.client_ids:
        conditions.append(policy.narrowed.grants(db))
    if policy.refused:  # A verdict may not bind a delegated grant, or one of the portal, so those are judged.
        refused_clients = {client_id for pairs in policy.refused.values() for client_id in pairs.client_ids}
        conditions.append(among(db, Grant.client_id, refused_clients) & (_IS_DELEGATED | _IS_FOR_PORTAL))
    owners = {User: Grant.user_id, Client: Grant.client_id, Resource: Grant.resource_id, Provider: Grant.provider_id}
    for model, column in owners.items():
        if ids := diff.narrowed(model):
            conditions.append(among(db, column, ids))
    if resource_ids := diff.narrowed(Resource):
        conditions.append(exchanged_by(db, resource_ids))

    found: dict[str, GrantRow] = {}
    for condition in conditions:  # One at a time, so that each can use its own index.
        rows = db.connection().execute(select(*GRANT_COLUMNS).where(revocation.live(), condition))
        found |= {row[0]: GrantRow._make(row) for row in rows.all()}
    return list((found | diff.updated_grants).values())


def exchanged_by(db: Session, resource_ids: Sequence[str]) -> ColumnElement[bool]:
    """The grants that these resources got by token exchange."""
    their_callers = select(Grant.id).where(among(db, Grant.resource_id, resource_ids)).correlate(None)
    return Grant.parent_id.in_(their_callers)


def _judge_all(db: Session, diff: Diff, grants: list[GrantRow], planned: RevocationPlan, now: float) -> None:
    """Judge each distinct case once. Grants are the same case if they differ only in who the user is, and in times."""
    judge = _Judge(db, diff, grants, now)
    outcomes: dict[tuple[object, ...], _Outcome] = {}
    for grant in grants:
        case = judge.case_of(grant)
        outcome = outcomes.get(case)
        if outcome is None:
            outcome = outcomes[case] = judge.outcome_for(grant)
        if outcome.end_because:
            planned.end(grant.id, grant.user_id, outcome.end_because)
        elif outcome.narrowing:
            planned.narrowed[grant.id] = outcome.narrowing
        elif outcome.renew:
            planned.renewed.add(grant.id)
        elif judge.has_outdated_tokens(grant, outcome):
            planned.renewed.add(grant.id)
            planned.outdated.add(grant.id)
        elif outcome.joined_a_group:
            planned.joined_a_group.add(grant.id)


class _Judge:
    """Holds the facts of everything that some grants refer to, from before the change and from after it."""

    def __init__(self, db: Session, diff: Diff, grants: list[GrantRow], now: float) -> None:
        self.now = now
        self.rules = diff.rules_after or rulebook.load(db)
        self.diff = diff
        ids: dict[Any, set[str]] = {
            User: {grant.user_id for grant in grants if grant.user_id},
            Client: {grant.client_id for grant in grants},
            Resource: {grant.resource_id for grant in grants},
            Provider: {grant.provider_id for grant in grants if grant.provider_id},
        }
        acting_urls = {grant.actors.split()[0] for grant in grants if grant.actors}
        self.resource_id_by_url = dict(
            db.execute(select(Resource.url, Resource.id).where(among(db, Resource.url, acting_urls))).all()
        )
        ids[Resource].update(self.resource_id_by_url.values())
        # A preview's snapshot does not have the change, so the diff's facts go on top.
        self.after: dict[Any, dict[Any, Any]] = {
            model: facts.read_all(db, model, among(db, model.id, wanted)) | diff.after[model]
            for model, wanted in ids.items()
        }
        self.before = {model: known | diff.before[model] for model, known in self.after.items()}
        numbers: dict[object, int] = {}
        self.user_case: dict[str | None, int] = {}
        for user_id, user in self.after[User].items():
            both = (self._without_times(self.before[User][user_id]), self._without_times(user))
            self.user_case[user_id] = numbers.setdefault(both, len(numbers))

    def _without_times(self, user: UserFacts) -> UserFacts:
        """Of a time, only whether it has passed matters to entitlement."""
        if user.confirmed_until is None:
            return user
        return replace(user, confirmed_until=0 if user.confirmed_until <= self.now else math.inf)

    def case_of(self, grant: GrantRow) -> tuple[object, ...]:
        sign_in_ended = grant.ends_at is not None and grant.ends_at <= self.now
        return (self.user_case.get(grant.user_id), sign_in_ended, grant[CASE_COLUMNS])

    def outcome_for(self, grant: GrantRow) -> _Outcome:
        sign_in = SignIn(0, grant.methods, grant.provider_id, grant.ends_at)
        held = GrantFacts(grant.kind, json.loads(grant.scopes_json), grant.redirect_uri, sign_in)
        facts_after = self._facts(grant, held, self.after, self.rules)
        try:
            after = entitlement.judge(facts_after)
        except Refusal as refusal:
            return _Outcome(end_because=refusal.reason)

        before = self._entitlement_before(grant, facts_after)
        if before and before.refreshable and not after.refreshable:
            return _Outcome(end_because="grant type not allowed")
        if after.scopes != held.scopes:
            asked = dict.fromkeys([*json.loads(grant.asked_scopes_json), *held.scopes])
            return _Outcome(narrowing=Narrowing(tuple(after.scopes), tuple(asked)))
        if before is None:
            return _Outcome(renew=True)
        # Tools read a token's groups, so no token may go on claiming one that was lost.
        lost_a_group = not set(before.groups) <= set(after.groups)
        # Guards apply tool rules by those claims, so no token may lack a group that a rule names.
        joined = set(after.groups) - set(before.groups)
        named = set(facts_after.resource.tool_groups)
        newly_named = named.difference(self.before[Resource][grant.resource_id].tool_groups)
        in_newly_named_group = not newly_named.isdisjoint(after.groups)
        may_be_left_out = in_newly_named_group and len(after.groups) > MAX_GROUPS
        may_have_bearer_tokens = not before.needs_dpop and grant.jkt is None
        return _Outcome(
            renew=after.needs_dpop and may_have_bearer_tokens,
            is_outdated=lost_a_group or not joined.isdisjoint(named) or may_be_left_out,
            joined_a_group=bool(joined),
            in_newly_named_group=in_newly_named_group,
        )

    def _entitlement_before(self, grant: GrantRow, facts_after: Facts) -> Entitlement | None:
        """None if the grant was already being refused, in which case nothing is known of its current tokens."""
        facts_before = self._facts(grant, facts_after.grant, self.before, self.diff.rules_before or self.rules)
        try:
            return entitlement.judge(facts_before)
        except Refusal:
            return None

    def _facts(self, grant: GrantRow, held: GrantFacts, known: dict[Any, Any], rules: rulebook.PolicyRules) -> Facts:
        acting_resource_id = self.resource_id_by_url.get(grant.actors.partition(" ")[0])
        return Facts(
            grant=held,
            user=known[User].get(grant.user_id),
            client=known[Client][grant.client_id],
            resource=known[Resource][grant.resource_id],
            rules=rules,
            now=self.now,
            provider=known[Provider].get(grant.provider_id),
            acting_resource=known[Resource].get(acting_resource_id),
        )

    def has_outdated_tokens(self, grant: GrantRow, outcome: _Outcome) -> bool:
        may_lack_a_group = (grant.joined_group_at or 0) > self.now - MAX_TOKEN_TTL - revocation.REVOCABLE_PAST_EXPIRY
        if outcome.is_outdated or (outcome.in_newly_named_group and may_lack_a_group):
            return True
        return self._tokens_may_outlast_deadline(grant)

    def _tokens_may_outlast_deadline(self, grant: GrantRow) -> bool:
        deadline = entitlement.deadline(grant.ends_at, self.after[User].get(grant.user_id))
        if deadline is None:
            return False
        earlier = entitlement.deadline(grant.ends_at, self.before[User].get(grant.user_id))
        if deadline < min(earlier or math.inf, self.now + MAX_TOKEN_TTL):
            return True  # A refresh that is under way may still be issuing a token under the earlier deadline.
        return grant.tokens_expire_at > deadline + _ROUNDING
