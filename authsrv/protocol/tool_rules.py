"""Tool rules: who may call which tools. The guard, `tool test` and dry runs all decide with this module."""

import fnmatch
import functools
import re
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec

from authsrv.protocol import jsonrpc, text, tools
from authsrv.protocol.errors import InputError
from authsrv.protocol.tools import KnownTool, ToolClass

VERDICTS = ("allow", "ask", "deny")
MAX_RULES = 2000
"""For one resource."""
MAX_PER_MINUTE = 100_000
CLASS_PATTERNS: dict[str, tuple[ToolClass, ...]] = {
    "class:read": ("read",),
    "class:write": ("write", "destructive"),
    "class:destructive": ("destructive",),
}
_WILDCARD = re.compile(r"[*?]")
_MAX_CACHED_DECISIONS = 20_000
_MAX_RESEMBLED = 10

Cause = Literal["rule", "default", "read-only", "review", "spelling"]


class Asker(NamedTuple):
    """All that a decision needs to know of a caller."""

    groups: frozenset[str]
    client_id: str
    read_only: bool = False


class ToolRule(msgspec.Struct, frozen=True, omit_defaults=True):
    id: str
    pattern: str
    verdict: str | None = None
    """None for a rule that only limits calls. A verdict that this release does not know counts as `deny`."""
    groups: tuple[str, ...] = ()
    except_groups: tuple[str, ...] = ()
    clients: tuple[str, ...] = ()
    per_minute: int | None = None
    approver_groups: tuple[str, ...] = ()
    passkey: bool = False

    def applies_to(self, asker: Asker) -> bool:
        if self.groups and asker.groups.isdisjoint(self.groups):
            return False
        if self.clients and asker.client_id not in self.clients:
            return False
        return asker.groups.isdisjoint(self.except_groups)

    def __str__(self) -> str:
        """Such as: deny class:write for interns"""
        words = [self.verdict or "limit", self.pattern]
        if self.per_minute:
            words.append(f"to {self.per_minute:,} a minute")
        if self.groups:
            words.append(f"for {', '.join(self.groups)}")
        if self.except_groups:
            words.append(f"except for {', '.join(self.except_groups)}")
        if self.clients:
            words.append(f"with {', '.join(self.clients)}")
        if self.approver_groups:
            words.append(f"approved by {' or '.join(self.approver_groups)}")
        if self.passkey:
            words.append("using a passkey")
        return " ".join(words)


class Rulebook(msgspec.Struct, frozen=True):
    """All that a guard needs in order to decide for one resource. authsrv sends it from /tool-rules."""

    version: str = ""
    default: str = "allow"
    reviews_changes: bool = False
    awaits_first_list: bool = True
    rules: tuple[ToolRule, ...] = ()
    tools: dict[str, KnownTool] = {}


@dataclass(frozen=True, slots=True)
class Conditions:
    """Who must approve a call, and how."""

    approver_groups: tuple[tuple[str, ...], ...] = ()
    """The groups of each rule that names some. With none, the calling user decides."""
    passkey: bool = False

    @classmethod
    def of(cls, rule: ToolRule) -> "Conditions":
        return cls((rule.approver_groups,) if rule.approver_groups else (), rule.passkey)

    @classmethod
    def all_of(cls, several: Sequence["Conditions"]) -> "Conditions":
        approver_groups = {groups for conditions in several for groups in conditions.approver_groups}
        return cls(tuple(sorted(approver_groups)), any(conditions.passkey for conditions in several))

    def admit_approver(self, groups: Collection[str]) -> bool:
        """An approver must be in one group of every rule that names some."""
        return all(not set(of_rule).isdisjoint(groups) for of_rule in self.approver_groups)

    @property
    def approvers(self) -> str:
        """Such as: a member of finance or legal, and of managers"""
        return "a member of " + ", and of ".join(" or ".join(groups) for groups in self.approver_groups)


@dataclass(frozen=True, slots=True)
class Decision:
    allowed: bool
    cause: Cause
    rule: ToolRule | None = None
    """The rule that won, if the cause is a rule."""
    limits: tuple[ToolRule, ...] = ()
    """The matching rules that limit calls, the lowest first."""
    asks: Conditions | None = None
    """Set if the call is allowed only with an approval."""

    @property
    def verdict(self) -> str:
        if not self.allowed:
            return "deny"
        return "ask" if self.asks else "allow"


class Judge:
    """Decides by one rulebook, and remembers its decisions."""

    def __init__(self, rulebook: Rulebook) -> None:
        self.rulebook = rulebook
        self._decide_cached = functools.lru_cache(_MAX_CACHED_DECISIONS)(self._decide)

    def decide(self, name: str, asker: Asker) -> Decision:
        if len(name) > tools.MAX_NAME:  # Such names would make the cache large.
            return self._decide(name, asker)
        return self._decide_cached(name, asker)

    def class_of(self, name: str) -> ToolClass:
        known = self.rulebook.tools.get(name)
        return known.tool_class if known else "destructive"

    def digest_of(self, name: str) -> str:
        """It changes with the definition of any tool that this name may run. It is empty if none is known."""
        names = [name] if name in self.rulebook.tools else sorted(self._resembled_tools(name))
        return " ".join(self.rulebook.tools[known].digest for known in names)

    def matching_rules(self, name: str, asker: Asker) -> list[ToolRule]:
        spelling = _Spelling(name, is_known=name in self.rulebook.tools)
        if spelling.is_alias and not self._resembled_tools(name):
            spelling.could_be_anything = True  # An alias leaves out the namespace, which is what globs often name.
        tool_class = self.class_of(name)
        return [rule for rule in self.rulebook.rules if rule.applies_to(asker) and _matches(rule, spelling, tool_class)]

    def _decide(self, name: str, asker: Asker) -> Decision:
        # A server that is lax about spelling may run any tool that the name resembles, so each must be allowed too.
        resembled = self._resembled_tools(name)
        if len(resembled) > _MAX_RESEMBLED:
            return Decision(False, "spelling")
        decisions = [self._decide_as_spelt(name, asker), *(self.decide(other, asker) for other in resembled)]
        for decision in decisions:
            if not decision.allowed:
                return decision
        limits = {rule for decision in decisions for rule in decision.limits}
        lowest_first = sorted(limits, key=lambda rule: (rule.per_minute, rule.id))
        asking = [decision for decision in decisions if decision.asks]
        asks = Conditions.all_of([decision.asks for decision in asking if decision.asks]) if asking else None
        strictest = (asking or decisions)[0]
        return Decision(True, strictest.cause, strictest.rule, tuple(lowest_first), asks)

    def _decide_as_spelt(self, name: str, asker: Asker) -> Decision:
        matching = self.matching_rules(name, asker)
        allowing = [rule for rule in matching if rule.verdict == "allow"]
        asking = [rule for rule in matching if rule.verdict == "ask"]
        denying = [rule for rule in matching if rule.verdict not in (None, "allow", "ask")]
        is_named = bool(allowing) or any(_matches_exactly(rule, name) for rule in asking)
        known = self.rulebook.tools.get(name)
        if denying:
            return Decision(False, "rule", denying[0])
        if not is_named and self.rulebook.default not in ("allow", "ask"):
            return Decision(False, "default")
        if self.rulebook.reviews_changes and (known is None or known.held):
            return Decision(False, "review")
        if asker.read_only and self.class_of(name) != "read":
            return Decision(False, "read-only")
        limits = tuple(rule for rule in matching if rule.per_minute)
        if asking:
            strictest = max(asking, key=lambda rule: (bool(rule.approver_groups), rule.passkey))
            return Decision(True, "rule", strictest, limits, Conditions.all_of(list(map(Conditions.of, asking))))
        if allowing:
            return Decision(True, "rule", allowing[0], limits)
        return Decision(True, "default", None, limits, Conditions() if self.rulebook.default == "ask" else None)

    def _resembled_tools(self, name: str) -> list[str]:
        if name in self.rulebook.tools:
            return []
        spelling = _Spelling(name, is_known=False)
        return [known for known in self.rulebook.tools if spelling.resembles(known)]


class _Spelling:
    """A tool's name as a client sent it, and what a lax server might take it for."""

    def __init__(self, name: str, *, is_known: bool) -> None:
        self.name = name
        self._is_known = is_known
        self._lower_case = name.casefold()
        self._folded = jsonrpc.fold(name)
        self._aliased = jsonrpc.fold_fastmcp_alias(name)
        self.is_alias = self._aliased is not None and not is_known
        self.could_be_anything = False

    def resembles(self, other_name: str) -> bool:
        other = _fold(other_name)
        return other == self._folded or (self._aliased is not None and other.endswith(self._aliased))

    def resembles_glob(self, pattern: str) -> bool:
        """A known name keeps its punctuation, so that delete_* does not catch a real tool named deleted_items."""
        if self._is_known:
            return _glob_matches(pattern.casefold(), self._lower_case)
        return self.could_be_anything or _glob_matches(_fold_glob(pattern), self._folded)


# These are given only patterns and known names, which are short and come up again and again.
_fold = functools.lru_cache(10_000)(jsonrpc.fold)


@functools.lru_cache(10_000)
def _fold_glob(pattern: str) -> str:
    return "*".join(map(jsonrpc.fold, _WILDCARD.split(pattern)))


def _glob_matches(pattern: str, name: str) -> bool:
    return fnmatch.fnmatchcase(name, pattern.replace("[", "[[]"))  # Only * and ? are wildcards.


def _matches(rule: ToolRule, spelling: _Spelling, tool_class: ToolClass) -> bool:
    """A rule that allows matches only the exact spelling. Any other also matches near spellings."""
    pattern = rule.pattern
    if pattern in CLASS_PATTERNS:
        return tool_class in CLASS_PATTERNS[pattern]
    if _matches_exactly(rule, spelling.name):
        return True
    if rule.verdict == "allow":
        return False
    return spelling.resembles_glob(pattern) if _is_glob(pattern) else spelling.resembles(pattern)


def _matches_exactly(rule: ToolRule, name: str) -> bool:
    """For a rule that is known to match the name's class, if it names a class."""
    if rule.pattern in CLASS_PATTERNS:
        return True
    return _glob_matches(rule.pattern, name) if _is_glob(rule.pattern) else rule.pattern == name


def _is_glob(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern


def pattern_matches(rule: ToolRule, name: str, tool: KnownTool) -> bool:
    """Whether the rule is about this known tool, whoever calls it."""
    return _matches(rule, _Spelling(name, is_known=True), tool.tool_class)


def parse_pattern(typed: str) -> str:
    pattern = typed.strip()
    prefix, colon, class_name = pattern.lower().partition(":")
    if colon and prefix.strip() == "class":
        pattern = f"class:{class_name.strip()}"
        if pattern not in CLASS_PATTERNS:
            raise InputError(f"{text.clean(typed, 60)!r} is not a class; write {', '.join(CLASS_PATTERNS)}")
    if not tools.is_usable_name(pattern):
        raise InputError(
            f"a pattern is a tool's name, a glob such as delete_*, or a class such as class:write, "
            f"in 1 to {tools.MAX_NAME} printable characters"
        )
    if "," in pattern:
        raise InputError("a pattern has no comma; add one rule for each tool, or use a glob or a class")
    return pattern


class Limiter:
    """Counts each user's calls under each limiting rule, over the last 60 seconds."""

    def __init__(self) -> None:
        # Not a TTLCache, which would cost more than all the rest of the decision. This holds two minutes' calls.
        self._call_times: defaultdict[tuple[str, str], deque[float]] = defaultdict(deque)
        self._pruned_at = 0.0

    def take(self, subject: str, limits: Sequence[ToolRule], now: float) -> tuple[ToolRule, float] | None:
        """Count one call. Or else count nothing, and return the limit that is reached and the seconds to wait."""
        minute_ago = now - 60
        if self._pruned_at <= minute_ago:
            self._forget_idle_users(minute_ago)
            self._pruned_at = now
        windows = []
        for rule in limits:
            times = self._call_times[subject, rule.id]
            while times and times[0] <= minute_ago:
                times.popleft()
            if rule.per_minute and len(times) >= rule.per_minute:
                return rule, times[-rule.per_minute] - minute_ago
            windows.append(times)
        for times in windows:
            times.append(now)
        return None

    def give_back(self, subject: str, limits: Sequence[ToolRule], taken_at: float) -> None:
        """Do not count a call after all."""
        for rule in limits:
            with suppress(ValueError):
                self._call_times[subject, rule.id].remove(taken_at)

    def _forget_idle_users(self, since: float) -> None:
        idle = [key for key, times in self._call_times.items() if not times or times[-1] <= since]
        for key in idle:
            del self._call_times[key]
