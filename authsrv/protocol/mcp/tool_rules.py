"""Tool rules, which say who may call what, and the decisions that `judge.py` makes by them."""

from collections.abc import Collection, Sequence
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
MAX_PER_DAY = 100_000_000
MAX_REMEMBER = 7 * 86400
FEATURES = ("pause", "users", "conditions", "per_day", "prefixes")
"""What a guard of this release tells authsrv that it enforces. One of 0.2.0 names nothing, and enforces none."""
CLASS_PATTERNS: dict[str, tuple[ToolClass, ...]] = {
    "class:read": ("read",),
    "class:write": ("write", "destructive"),
    "class:destructive": ("destructive",),
}

Cause = Literal["rule", "default", "read-only", "review", "spelling", "long name", "tool page", "sign-in"]


class Asker(NamedTuple):
    """All that a decision needs to know of a caller."""

    groups: frozenset[str]
    client_id: str
    read_only: bool = False
    subject: str = ""
    organization: str = ""


class ToolRule(msgspec.Struct, frozen=True, omit_defaults=True):
    id: str
    pattern: str
    verdict: str | None = None
    """None for a rule that only limits or records calls. A verdict that this release does not know counts as `deny`."""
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
    when: tuple[str, ...] = ()
    unless: tuple[str, ...] = ()
    """Conditions, as `conditions.py` writes them. The rule applies if all of `when` are true, and none of these."""
    record: tuple[str, ...] = ()
    remember: int = 0
    """The seconds for which a yes may cover calls that are alike."""
    vary: tuple[str, ...] = ()
    """The arguments in which those calls may differ."""
    per_day: int | None = None

    @property
    def has_conditions(self) -> bool:
        return bool(self.when or self.unless)

    @property
    def is_restriction(self) -> bool:
        """Whether it does more than allow: it denies, asks, limits or records."""
        return self.verdict != "allow" or self.has_limit or bool(self.record)

    @property
    def has_limit(self) -> bool:
        return bool(self.per_minute or self.per_day)

    @property
    def names_arguments(self) -> bool:
        return self.has_conditions or bool(self.record or self.vary)

    @property
    def names_callers(self) -> bool:
        return bool(self.users or self.groups or self.except_groups or self.clients)

    @property
    def is_for_some(self) -> bool:
        """It leaves out some callers, or some calls."""
        return self.names_callers or self.has_conditions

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
        words = [self.verdict or ("limit" if self.has_limit else "record"), self.pattern]
        limits = ((self.per_minute, "minute"), (self.per_day, "day"))
        if self.has_limit:
            words.append("to " + " and ".join(f"{number:,} a {period}" for number, period in limits if number))
        if self.users:
            words.append(f"for the user {' or '.join(self.user_names)}")
        if self.groups:
            words.append(f"for {', '.join(self.groups)}")
        if self.except_groups:
            words.append(f"except for {', '.join(self.except_groups)}")
        if self.clients:
            words.append(f"with {', '.join(self.clients)}")
        if self.when:
            words.append(f"when {' and '.join(self.when)}")
        if self.unless:
            words.append(f"unless {' or '.join(self.unless)}")
        if self.approver_groups:
            words.append(f"approved by {' or '.join(self.approver_groups)}")
        if self.passkey:
            words.append("using a passkey")
        if self.remember:
            varying = f", with any {', '.join(self.vary)}" if self.vary else ""
            words.append(f"(a yes may last {text.describe_duration(self.remember)}{varying})")
        if self.record:
            words.append(f"(records {', '.join(self.record)})")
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
class ApprovalTerms:
    """Who must approve a call, and how."""

    approver_groups: tuple[tuple[str, ...], ...] = ()
    """The groups of each rule that names some. With none, the calling user decides."""
    passkey: bool = False
    remember: int = 0
    vary: tuple[str, ...] = ()
    """These two are as in a rule. Of several rules, they are what all allow."""

    @classmethod
    def of(cls, rule: ToolRule) -> "ApprovalTerms":
        return cls((rule.approver_groups,) if rule.approver_groups else (), rule.passkey, rule.remember, rule.vary)

    @classmethod
    def all_of(cls, several: Sequence["ApprovalTerms"]) -> "ApprovalTerms":
        approver_groups = {groups for terms in several for groups in terms.approver_groups}
        passkey = any(terms.passkey for terms in several)
        remember = 0 if passkey else min(terms.remember for terms in several)
        vary = [path for path in several[0].vary if remember and all(path in terms.vary for terms in several)]
        return cls(tuple(sorted(approver_groups)), passkey, remember, tuple(vary))

    def cover(self, other: "ApprovalTerms") -> bool:
        """Whether a yes on these terms is also one on the others."""
        if (other.passkey and not self.passkey) or self.remember > other.remember:
            return False
        return all(any(set(ours) <= set(theirs) for ours in self.approver_groups) for theirs in other.approver_groups)

    def admit_approver(self, groups: Collection[str]) -> bool:
        """An approver must be in one group of every rule that names some."""
        return all(not set(of_rule).isdisjoint(groups) for of_rule in self.approver_groups)

    @property
    def approvers(self) -> str:
        """Such as: a member of finance or legal, and of managers"""
        return "a member of " + ", and of ".join(" or ".join(groups) for groups in self.approver_groups)


class Fault(NamedTuple):
    """A condition by which a call was refused or asked about."""

    condition: str
    is_required: bool
    """The call would have passed if the condition were true. Otherwise it would have if it were false."""
    argument: str
    doubt: str
    """Why the argument could not be judged. Empty if it could."""

    def __str__(self) -> str:
        """For an approver or an admin."""
        if self.doubt:
            return f"“{self.condition}” is in doubt: {self.argument} {self.doubt}"
        of_one = "" if self.condition.startswith(f"{self.argument} ") else f" of {self.argument}"
        return f"“{self.condition}” is {'not ' if self.is_required else ''}true{of_one}"


class Decision(msgspec.Struct, frozen=True):
    allowed: bool
    cause: Cause
    rule: ToolRule | None = None
    """The rule that won, if the cause is a rule."""
    limits: tuple[ToolRule, ...] = ()
    """The matching rules that limit calls, the lowest first."""
    asks: ApprovalTerms | None = None
    """Set if the call is allowed only with an approval."""
    asking: tuple[ToolRule, ...] = ()
    """The rules that ask for it."""
    faults: tuple[Fault, ...] = ()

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
