"""Tool rules, which say who may call what, and the decisions that `judge.py` makes by them."""

from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec

from authsrv.protocol import text
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp import targets, tools
from authsrv.protocol.mcp.tools import KnownTool, ToolClass

VERDICTS = ("allow", "ask", "deny")
MAX_RULES = 2000
"""For one resource."""
MAX_PER_MINUTE = 100_000
FEATURES = ("pause", "users")
"""What a guard of this release tells authsrv that it enforces. One of 0.2.0 names nothing, and enforces neither."""
CLASS_PATTERNS: dict[str, tuple[ToolClass, ...]] = {
    "class:read": ("read",),
    "class:write": ("write", "destructive"),
    "class:destructive": ("destructive",),
}

Cause = Literal["rule", "default", "read-only", "review", "spelling", "long name", "tool page"]


class Asker(NamedTuple):
    """All that a decision needs to know of a caller."""

    groups: frozenset[str]
    client_id: str
    read_only: bool = False
    subject: str = ""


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
    users: tuple[str, ...] = ()
    """Their ids."""
    user_names: tuple[str, ...] = ()
    """Only for showing the rule."""

    def applies_to(self, asker: Asker) -> bool:
        if self.users and asker.subject not in self.users:
            return False
        if self.groups and asker.groups.isdisjoint(self.groups):
            return False
        if self.clients and asker.client_id not in self.clients:
            return False
        return asker.groups.isdisjoint(self.except_groups)

    @property
    def is_for_tools(self) -> bool:
        """False if its pattern names only MCP resources, prompts or methods."""
        return targets.Target.parse(self.pattern).kind == "tool"

    def __str__(self) -> str:
        """Such as: deny class:write for interns"""
        words = [self.verdict or "limit", self.pattern]
        if self.per_minute:
            words.append(f"to {self.per_minute:,} a minute")
        if self.users:
            words.append(f"for the user {' or '.join(self.user_names)}")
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

    @property
    def has_rules(self) -> bool:
        """A default other than `allow` counts as a rule, and so does the review of changes."""
        return bool(self.rules) or self.default != "allow" or self.reviews_changes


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


class Decision(msgspec.Struct, frozen=True):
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


def parse_pattern(typed: str) -> str:
    pattern = typed.strip()
    prefix, colon, rest = pattern.partition(":")
    prefix = prefix.strip().lower() if colon else ""
    if prefix == "class":
        pattern = f"class:{rest.strip().lower()}"
        if pattern not in CLASS_PATTERNS:
            raise InputError(f"{text.clean(typed, 60)!r} is not a class; write {', '.join(CLASS_PATTERNS)}")
    elif prefix in targets.KINDS:
        pattern = f"{prefix}:{rest.strip()}"
        if not rest.strip():
            raise InputError(f"name a {prefix} after the colon, or write {prefix}:* for all")
    elif rest.startswith("//"):
        raise InputError(f"for an MCP resource, write resource:{text.clean(pattern, 200)}")
    if not tools.is_usable_name(pattern):
        raise InputError(
            f"a pattern is a tool's name, a glob such as delete_*, a class such as class:write, or resource:URI, "
            f"prompt:NAME or method:NAME, in 1 to {tools.MAX_NAME} printable characters"
        )
    if "," in pattern and prefix != "resource":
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
