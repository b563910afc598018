"""Which clients a change of rules or of a default verdict treats differently, and at which resources.

The work is in proportion to what the changed rules can match. Only such clients are read, and all the resources that
a client's rules treat alike are decided once.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from sqlalchemy import ColumnElement, Text, cast, false, or_, select, true
from sqlalchemy.orm import Session

from authsrv.protocol.errors import Refusal
from authsrv.protocol.oauth import patterns, policy
from authsrv.protocol.oauth.policy import PolicyDecision, Rule, Verdict
from authsrv.protocol.reasons import Reason
from authsrv.server.access import entitlement, facts
from authsrv.server.access.diff import Diff
from authsrv.server.access.facts import ClientFacts, ResourceFacts
from authsrv.server.clients import rulebook
from authsrv.server.clients.rulebook import PolicyRules
from authsrv.server.core.db.models import Client, Grant, Resource, ReviewRequest
from authsrv.server.core.db.statements import among
from authsrv.server.resources import PORTAL

# With more changed patterns than this, reading every client is quicker than searching for each pattern.
_MAX_SEARCHED_PATTERNS = 50


@dataclass(frozen=True)
class VerdictChange:
    client_id: str
    resources: list[ResourceFacts]
    """Empty if the server has no resource yet."""
    before: Verdict
    after: Verdict


@dataclass
class Pairs:
    """Each of some clients at each of some resources."""

    client_ids: set[str] = field(default_factory=set)
    resource_ids: set[str] = field(default_factory=set)

    def grants(self, db: Session) -> ColumnElement[bool]:
        # The || keeps the database on the index of clients. With both lists indexed, it might look up every pair.
        return among(db, Grant.client_id, self.client_ids) & among(db, Grant.resource_id.concat(""), self.resource_ids)


@dataclass
class PolicyDiff:
    verdict_changes: list[VerdictChange] = field(default_factory=list)
    narrowed: Pairs = field(default_factory=Pairs)
    """Only the grants among these can lose something. It may include pairs that are not affected."""
    refused: dict[tuple[Reason, object], Pairs] = field(default_factory=dict)
    """Pairs whose new verdict admits nobody, by the reason and the resources. Every pair here is affected."""


@dataclass(frozen=True, eq=False)
class _ResourceGroup:
    """Resources that some rules treat alike. The first stands for all of them."""

    members: list[ResourceFacts]
    first_before: ResourceFacts | None
    first_after: ResourceFacts | None

    @cached_property
    def ids(self) -> frozenset[str]:
        return frozenset(resource.id for resource in self.members)


def compare(db: Session, diff: Diff, now: float) -> PolicyDiff:
    result = PolicyDiff()
    default_changed_at_a_resource = any(
        diff.before[Resource][resource_id].default_verdict != diff.after[Resource][resource_id].default_verdict
        for resource_id in diff.changed(Resource)
    )
    if diff.rules_before is None and not default_changed_at_a_resource:
        return result
    before = diff.rules_before or rulebook.load(db)
    after = diff.rules_after or before
    default_changed = default_changed_at_a_resource or before.options.default != after.options.default
    changed_patterns = _changed_patterns(before, after)
    resources = facts.read_all(db, Resource, Resource.id != PORTAL) | diff.after[Resource]
    groupings: dict[tuple[tuple[str, ...], ...], list[_ResourceGroup]] = {}

    for client in _clients(db, diff, changed_patterns, every_one=default_changed):
        client_before = diff.before[Client].get(client.id, client)
        its_patterns = policy.patterns_for(client.subject)
        if not default_changed and changed_patterns.isdisjoint(its_patterns) and client_before == client:
            continue
        rules = [rule for book in (before, after) for pattern in its_patterns for rule in book.rules.get(pattern, ())]
        named = _named_resources(rules)
        if named not in groupings:
            groupings[named] = _group(resources, diff.before[Resource], named)
        stricter = {}
        for group in groupings[named]:
            old = before.decide(client_before.subject, group.first_before, now)
            new = after.decide(client.subject, group.first_after, now)
            # Grants that rest on a rule which has just expired have not been revoked yet.
            old_with_expired = before.decide(client_before.subject, group.first_before, -math.inf)
            if old.verdict != new.verdict:
                result.verdict_changes.append(VerdictChange(client.id, group.members, old.verdict, new.verdict))
            if not (new.allows_all_of(old) and new.allows_all_of(old_with_expired)):
                stricter[group] = new
        _add_narrowings(result, client.id, stricter)
    return result


def _add_narrowings(result: PolicyDiff, client_id: str, decisions: dict[_ResourceGroup, PolicyDecision]) -> None:
    refused_at: dict[Reason, list[_ResourceGroup]] = {}
    for group, decision in decisions.items():
        try:
            entitlement.check_verdict(decision)
        except Refusal as refusal:
            refused_at.setdefault(refusal.reason, []).append(group)
        else:
            result.narrowed.client_ids.add(client_id)
            result.narrowed.resource_ids |= group.ids
    for reason, groups in refused_at.items():
        # Clients that are refused at the same resources share one entry, and so one statement.
        key = (reason, tuple(groups))
        if key not in result.refused:
            result.refused[key] = Pairs(resource_ids={resource_id for group in groups for resource_id in group.ids})
        result.refused[key].client_ids.add(client_id)


def _changed_patterns(before: PolicyRules, after: PolicyRules) -> set[str]:
    every = before.rules.keys() | after.rules.keys()
    return {pattern for pattern in every if before.rules.get(pattern) != after.rules.get(pattern)}


def _clients(db: Session, diff: Diff, changed_patterns: set[str], *, every_one: bool) -> list[ClientFacts]:
    """The clients that these patterns may match, or else every one, as they are after the change."""
    # Registrations that nobody has used or named have no grants, and strangers decide how many there are.
    matters = or_(
        Client.kind != "registered",
        Client.expires_at.is_(None),
        Client.id.in_(select(ReviewRequest.client_id)),
        among(db, Client.id, changed_patterns),
    )
    which = [matters]
    if not every_one and len(changed_patterns) <= _MAX_SEARCHED_PATTERNS:
        which.append(or_(false(), *map(_may_match, changed_patterns)))
    return list((facts.read_all(db, Client, *which) | diff.after[Client]).values())


def _may_match(pattern: str) -> ColumnElement[bool]:
    """A quick search that finds every client which the pattern matches and a few more."""
    mark = patterns.text_in_every_match(pattern)
    if mark is None:
        return true()
    redirects = cast(Client.redirect_uris, Text)
    return or_(Client.id.icontains(mark, autoescape=True), redirects.icontains(mark, autoescape=True))


def _named_resources(rules: list[Rule]) -> tuple[tuple[str, ...], ...]:
    """Each distinct list of resources that one of the rules is limited to."""
    return tuple(sorted({tuple(rule.resources) for rule in rules if rule.resources}))


def _group(
    resources: Mapping[str, ResourceFacts], earlier: Mapping[str, ResourceFacts], named: tuple[tuple[str, ...], ...]
) -> list[_ResourceGroup]:
    """Resources are alike if the same rules name them, and they have the same default verdict before and after."""
    lists = [frozenset(keys) for keys in named]
    groups: dict[object, _ResourceGroup] = {}
    for after in resources.values():
        before = earlier.get(after.id, after)
        likeness = (before.default_verdict, after.default_verdict, *(after.key in keys for keys in lists))
        if likeness not in groups:
            groups[likeness] = _ResourceGroup([], before, after)
        groups[likeness].members.append(after)
    return list(groups.values()) or [_ResourceGroup([], None, None)]
