"""The rulebook for a guard that cannot enforce all of it. Such a guard ignores what it does not know."""

from collections.abc import Collection, Iterator

from msgspec.structs import replace

from authsrv.protocol.mcp.targets import Target
from authsrv.protocol.mcp.tool_rules import CLASS_PATTERNS, Rulebook, ToolRule
from authsrv.server.core.db.models import Resource


def fit(rulebook: Rulebook, resource: Resource, enforced_features: Collection[str]) -> Rulebook:
    """The result never allows a call that the whole rulebook would not."""
    if resource.paused_at is not None and "pause" not in enforced_features:
        return replace(rulebook, default="deny", rules=(ToolRule("paused", "*", "deny"),))
    rules = rulebook.rules
    if not {"conditions", "per_day"}.issubset(enforced_features):
        rules = tuple(kept for rule in rules for kept in _without_conditions_or_daily_limit(rule))
    if "prefixes" not in enforced_features:
        rules = tuple(kept for rule in rules for kept in _without_prefix(rule))
    if "users" not in enforced_features:
        rules = tuple(kept for rule in rules for kept in _without_users(rule))
    return replace(rulebook, rules=rules)


def _without_conditions_or_daily_limit(rule: ToolRule) -> Iterator[ToolRule]:
    """The guard would ignore both. So what they might restrict is denied, and what they might allow is not."""
    if not rule.has_conditions and not rule.per_day:
        yield rule
    elif rule.has_limit or rule.verdict not in (None, "allow"):
        callers = {"groups": rule.groups, "except_groups": rule.except_groups, "clients": rule.clients}
        yield replace(ToolRule(rule.id, rule.pattern, "deny", users=rule.users), **callers)


def _without_prefix(rule: ToolRule) -> Iterator[ToolRule]:
    """The guard would take a prefix such as `tool:` or `prompt:` for a part of a tool's name."""
    kind, name = Target.parse(rule.pattern)
    if kind == "tool" and (name == rule.pattern or name not in CLASS_PATTERNS):
        yield replace(rule, pattern=name)
    elif rule.verdict != "allow":  # A tool's name that reads as a class is matched by a glob.
        yield replace(rule, pattern=name.replace(":", "?")) if kind == "tool" else rule


def _without_users(rule: ToolRule) -> Iterator[ToolRule]:
    """The guard would apply it to everyone. So a limit holds for all, a permission for none, and a question denies."""
    if not rule.users:
        yield rule
        return
    for_everyone = replace(rule, users=(), user_names=(), approver_groups=(), passkey=False)
    if rule.verdict not in (None, "allow"):
        yield replace(for_everyone, verdict="deny", per_minute=None)
    elif rule.per_minute:
        yield replace(for_everyone, verdict=None)
