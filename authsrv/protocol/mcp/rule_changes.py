"""Which of a caller's lists may be different under a new rulebook."""

from authsrv.protocol.mcp.judge import Judge
from authsrv.protocol.mcp.targets import Target
from authsrv.protocol.mcp.tool_rules import Asker, ToolRule
from authsrv.protocol.mcp.tools import KnownTool

_ALL_LISTS = frozenset(("tools", "prompts", "resources"))
_LISTS_BY_KIND = {"tool": {"tools"}, "prompt": {"prompts"}, "resource": {"resources"}, "method": set()}


class RulebookChange:
    """It compares rules, and not the verdicts on every entry, so it may name a list that comes out the same."""

    def __init__(self, before: Judge, after: Judge) -> None:
        self._before = before
        self._after = after
        old = before.rulebook
        new = after.rulebook
        self._changed_rules = [rule for rule in set(old.rules) ^ set(new.rules) if rule.verdict]
        # A tool that is seen for the first time is left out: the server tells its clients of that itself.
        known_to_both = old.tools.keys() & new.tools.keys()
        self._reclassed = [name for name in known_to_both if _as_judged(old.tools[name]) != _as_judged(new.tools[name])]
        self._for_everyone: set[str] = set()
        if old.default != new.default:
            self._for_everyone |= _ALL_LISTS
        was_any_reviewed = any(old.tools[name].held != new.tools[name].held for name in known_to_both)
        if was_any_reviewed or old.reviews_changes != new.reviews_changes:
            self._for_everyone.add("tools")
        self._by_asker: dict[Asker, list[str]] = {}

    def lists_changed_for(self, asker: Asker) -> list[str]:
        """Some of "prompts", "resources" and "tools"."""
        if asker not in self._by_asker:
            self._by_asker[asker] = sorted(self._find_lists(asker))
        return self._by_asker[asker]

    def _find_lists(self, asker: Asker) -> set[str]:
        lists = set(self._for_everyone)
        for rule in self._changed_rules:
            if rule.applies_to(asker):
                lists |= _lists_governed_by(rule)
        if "tools" not in lists and any(self._has_new_verdict(name, asker) for name in self._reclassed):
            lists.add("tools")
        return lists

    def _has_new_verdict(self, tool: str, asker: Asker) -> bool:
        target = Target("tool", tool)
        return self._before.decide_at_best(target, asker).allowed != self._after.decide_at_best(target, asker).allowed


def _as_judged(tool: KnownTool) -> object:
    return tool.tool_class, tool.arguments


def _lists_governed_by(rule: ToolRule) -> set[str]:
    if rule.pattern in ("*", "class:read"):  # Reading a resource and getting a prompt have the class `read`.
        return set(_ALL_LISTS)
    return _LISTS_BY_KIND[Target.parse(rule.pattern).kind]
