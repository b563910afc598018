"""Trust policy: one pure function from rules and a client to a verdict."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from authsrv.protocol import text
from authsrv.protocol.errors import InputError
from authsrv.protocol.oauth import patterns

Verdict = Literal["trust", "allow", "review", "deny"]
VERDICTS: tuple[Verdict, ...] = ("trust", "allow", "review", "deny")
"""From the most lenient to the strictest."""


@dataclass(frozen=True)
class Rule:
    id: str
    pattern: str
    verdict: Verdict
    resources: Sequence[str] = ()
    scopes: Sequence[str] = ()
    groups: Sequence[str] = ()
    note: str = ""
    expires_at: float | None = None
    approved: bool = False
    """Made by approving a review."""
    grants: Sequence[str] = ()
    """Grant types that it gives beyond the code flow."""

    def __str__(self) -> str:
        return f"{self.verdict} {self.pattern}"


Rules = Mapping[str, Sequence[Rule]]
"""Keyed by pattern."""


@dataclass(frozen=True)
class Subject:
    """All of a client that policy looks at. Its name and links prove nothing, so they are not here."""

    kind: str
    id: str
    redirect_uris: Sequence[str] = ()
    changed: bool = False
    """Its redirects or keys have changed since an admin accepted it."""


@dataclass(frozen=True)
class PolicyDecision:
    verdict: Verdict
    rule: Rule | None
    why: str
    binding: Sequence[Rule] = ()
    """The rules whose groups and scopes apply: the winner, any that tie with it, and each redirect's."""
    matched: Sequence[Rule] = ()

    def excluding(self, groups: Collection[str]) -> Rule | None:
        """The rule that keeps out a user who has these groups."""
        return next((rule for rule in self.binding if rule.groups and set(rule.groups).isdisjoint(groups)), None)

    def gives(self, grant_type: str) -> bool:
        return any(grant_type in rule.grants for rule in self.binding)

    def permits(self, scope: str) -> bool:
        return all(scope in rule.scopes for rule in self.binding if rule.scopes)

    def withholding(self, scopes: Collection[str]) -> list[Rule]:
        """The rules that do not permit all of these scopes."""
        return [rule for rule in self.binding if rule.scopes and not set(scopes) <= set(rule.scopes)]

    @property
    def names_the_client(self) -> bool:
        """An admin wrote the winning rule for this very client. An approval from review does not count."""
        return self.rule is not None and patterns.is_exact(self.rule.pattern) and not self.rule.approved

    def allows_all_of(self, earlier: "PolicyDecision") -> bool:
        """True only if whatever `earlier` allowed a grant is sure to be allowed still."""
        if (self.verdict, self.rule, list(self.binding)) == (earlier.verdict, earlier.rule, list(earlier.binding)):
            return True
        if self.verdict not in ("trust", "allow") or _strictness(self) > _strictness(earlier):
            return False
        if earlier.names_the_client and not self.names_the_client:
            return False
        if any(rule.grants for rule in earlier.binding):
            return False  # Such rules give as well as limit, so they are not compared here.
        groups = [rule.groups for rule in self.binding]
        scopes = [rule.scopes for rule in self.binding]
        earlier_groups = [rule.groups for rule in earlier.binding]
        earlier_scopes = [rule.scopes for rule in earlier.binding]
        return _are_no_tighter(groups, earlier_groups) and _are_no_tighter(scopes, earlier_scopes)


def _are_no_tighter(limits: list[Sequence[str]], earlier_limits: list[Sequence[str]]) -> bool:
    """Each limit is empty, which means no limit, or else includes the whole of an earlier one."""
    earlier_sets = [set(earlier) for earlier in earlier_limits if earlier]
    return all(any(earlier <= set(limit) for earlier in earlier_sets) for limit in limits if limit)


def parse_verdict(typed: str) -> Verdict:
    verdict = typed.strip().lower()
    if verdict not in VERDICTS:
        raise InputError(f"{typed!r} is not one of {', '.join(VERDICTS)}.{text.did_you_mean(verdict, VERDICTS)}")
    return verdict


def index(rules: Iterable[Rule]) -> Rules:
    by_pattern: dict[str, list[Rule]] = {}
    for rule in sorted(rules, key=lambda rule: rule.id):
        by_pattern.setdefault(rule.pattern, []).append(rule)
    return by_pattern


def patterns_for(subject: Subject) -> list[str]:
    """Every pattern whose rules `decide` may look at for this client."""
    if subject.kind == "document":
        return [*patterns.for_document(subject.id), *patterns.for_loose_reading(subject.id)]
    if subject.kind == "registered":
        return [subject.id, *(pattern for uri in subject.redirect_uris for pattern in patterns.for_redirect(uri))]
    return [subject.id]


def decide(rules: Rules, default: Verdict, subject: Subject, resource: str | None, now: float) -> PolicyDecision:
    """The verdict on one client at one resource, which is given by its key."""

    def matching(candidates: Sequence[str]) -> list[Rule]:
        return [
            rule
            for pattern in candidates
            for rule in rules.get(pattern, ())
            if (not rule.resources or resource in rule.resources) and (rule.expires_at is None or rule.expires_at > now)
        ]

    matched = matching(patterns.for_document(subject.id) if subject.kind == "document" else [subject.id])
    by_redirect = []
    # Rules that match only indirectly. They cannot let the client in, but a deny among them counts.
    if subject.kind == "document":
        indirect = matching(patterns.for_loose_reading(subject.id))
    elif subject.kind == "registered" and all(rule.approved for rule in matched):
        # An approval answers a review; unlike a rule written for the client, it is no exception to a deny.
        by_redirect = [matching(patterns.for_redirect(uri)) for uri in subject.redirect_uris]
        indirect = [rule for found in by_redirect for rule in found] if matched else []
    else:
        indirect = []
    indirect_denies = [rule for rule in indirect if rule.verdict == "deny" and rule not in matched]
    decision = _choose(matched + indirect_denies, default)
    if subject.kind == "static" and (decision.rule is None or decision.verdict != "deny"):
        return replace(decision, verdict="trust", why="a static client is trusted unless a rule denies it")
    if subject.kind == "registered" and decision.rule is None:
        decision = _worst([_choose(found, default) for found in by_redirect] or [decision])
    if subject.changed and decision.verdict in ("trust", "allow"):
        return replace(decision, verdict="review", why="its redirects or keys changed after it was accepted")
    return decision


def _strictness(judged: Rule | PolicyDecision) -> int:
    return VERDICTS.index(judged.verdict)


def _choose(matched: list[Rule], default: Verdict) -> PolicyDecision:
    """`matched` has the most specific pattern first."""
    if not matched:
        return PolicyDecision(default, None, "no rule matches, so the default applies")
    for rule in matched:
        if rule.verdict == "deny":
            return PolicyDecision("deny", rule, f"the rule {rule} matches, and a deny always wins", (), matched)

    # An approval outranks its pattern's other rules; else it could never overcome the review rule that caused it.
    nearest = [rule for rule in matched if rule.pattern == matched[0].pattern]
    nearest = [rule for rule in nearest if rule.approved] or nearest
    winner = max(nearest, key=_strictness)
    tied = [rule for rule in nearest if rule.verdict == winner.verdict]
    why = "the strictest of the most specific rules" if len(nearest) > 1 else "the most specific rule"
    return PolicyDecision(winner.verdict, winner, f"{winner} is {why} that matches", tied, matched)


def _worst(by_redirect: list[PolicyDecision]) -> PolicyDecision:
    """Take the worst verdict, and never more than allow, since anyone can register any redirect."""
    worst = max(by_redirect, key=_strictness)
    worst = replace(
        worst,
        why=f"by its redirects: {worst.why}",
        binding=list({rule.id: rule for decision in by_redirect for rule in decision.binding}.values()),
        matched=list({rule.id: rule for decision in by_redirect for rule in decision.matched}.values()),
    )
    if worst.verdict == "trust":
        return replace(worst, verdict="allow", why=f"{worst.why}; but redirects cannot lift a client above allow")
    return worst
