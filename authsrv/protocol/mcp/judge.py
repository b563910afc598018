"""Deciding a call by a rulebook. The guard, approvals, `tool test` and dry runs all decide with this module."""

import functools

from authsrv.protocol.mcp import tools, uris
from authsrv.protocol.mcp.targets import Target
from authsrv.protocol.mcp.tool_patterns import Matcher, NameSpelling, UriSpelling
from authsrv.protocol.mcp.tool_rules import Asker, Conditions, Decision, Rulebook, ToolRule
from authsrv.protocol.mcp.tools import ToolClass

_MAX_CACHED_DECISIONS = 20_000
_MAX_RESEMBLED = 10


class Judge:
    """Decides by one rulebook, and remembers its decisions."""

    def __init__(self, rulebook: Rulebook) -> None:
        self.rulebook = rulebook
        self._decide_cached = functools.lru_cache(_MAX_CACHED_DECISIONS)(self._decide)
        self.has_uri_patterns = any(rule.pattern.startswith("resource:") for rule in rulebook.rules)
        self._tools_by_page: dict[str, list[str]] = {}
        for name, tool in rulebook.tools.items():
            for page in tool.pages:
                self._tools_by_page.setdefault(page, []).append(name)

    def decide(self, target: Target, asker: Asker, has_accepted: bool = False) -> Decision:
        """`has_accepted` says that the caller was last sent an accepted definition of this tool."""
        if len(target.name) > tools.MAX_NAME:  # Such names would make the cache large.
            return self._decide(target, asker, has_accepted)
        return self._decide_cached(target, asker, has_accepted)

    def accepts(self, target: Target, subject: str, digest: str) -> bool:
        """Whether this definition of a tool is accepted for this user."""
        known = self.rulebook.tools.get(target.name) if target.kind == "tool" else None
        return known is not None and known.accepts(subject, digest)

    def class_of(self, target: Target) -> ToolClass:
        if target.kind in ("resource", "prompt"):
            return "read"
        known = self.rulebook.tools.get(target.name) if target.kind == "tool" else None
        return known.tool_class if known else "destructive"

    def digest_of(self, target: Target) -> str:
        """It changes with the definition of any tool that this call may run. It is empty if none is known."""
        if target.kind != "tool":
            return ""
        names = [target.name] if target.name in self.rulebook.tools else sorted(self._resembled_tools(target))
        return " ".join(self.rulebook.tools[known].digest for known in names)

    def matching_rules(self, target: Target, asker: Asker) -> list[ToolRule]:
        matcher = self._matcher(target)
        return [rule for rule in self.rulebook.rules if rule.applies_to(asker) and matcher.matches(rule)]

    def _matcher(self, target: Target) -> Matcher:
        if target.kind == "resource":
            return Matcher(target, self.class_of(target), UriSpelling(target.name))
        spelling = NameSpelling(target.name, is_known=target.kind == "tool" and target.name in self.rulebook.tools)
        if spelling.is_alias and not self._resembled_tools(target):
            spelling.could_be_anything = True  # An alias leaves out the namespace, which is what globs often name.
        return Matcher(target, self.class_of(target), spelling)

    def _decide(self, target: Target, asker: Asker, has_accepted: bool) -> Decision:
        if target.kind == "resource":
            return self._decide_read(target, asker)
        # A server that is lax about spelling may run any tool that the name resembles, so each must be allowed too.
        resembled = self._resembled_tools(target)
        if len(resembled) > _MAX_RESEMBLED:
            return Decision(False, "spelling")
        is_held = self._awaits_review(target) and not has_accepted
        decisions = [self._decide_by(self.matching_rules(target, asker), target, asker, is_held=is_held)]
        decisions += [self.decide(Target("tool", other), asker) for other in resembled]
        for decision in decisions:
            if not decision.allowed:
                return decision
        limits = {rule for decision in decisions for rule in decision.limits}
        asking = [decision for decision in decisions if decision.asks]
        asks = Conditions.all_of([decision.asks for decision in asking if decision.asks]) if asking else None
        strictest = (asking or decisions)[0]
        return Decision(True, strictest.cause, strictest.rule, tuple(sorted(limits, key=_lowest_first)), asks)

    def _decide_read(self, target: Target, asker: Asker) -> Decision:
        if self.has_uri_patterns and uris.could_lead_elsewhere(target.name):
            return Decision(False, "spelling")
        matching = self.matching_rules(target, asker)
        is_named = any(rule.verdict and rule.pattern.startswith("resource:") for rule in matching)
        its_tools = self._tools_by_page.get(target.name, ())
        if not is_named and any(self._may_use_accepted(name, asker) for name in its_tools):
            return Decision(True, "tool page", limits=_limits(matching))
        return self._decide_by(matching, target, asker, is_held=False)

    def _may_use_accepted(self, tool: str, asker: Asker) -> bool:
        """A held change does not count, since those who have the accepted definition go on using the tool."""
        was_accepted = bool(self.rulebook.tools[tool].accepted_digest)
        return self.decide(Target("tool", tool), asker, was_accepted).allowed

    def _decide_by(self, matching: list[ToolRule], target: Target, asker: Asker, *, is_held: bool) -> Decision:
        allowing = [rule for rule in matching if rule.verdict == "allow"]
        asking = [rule for rule in matching if rule.verdict == "ask"]
        denying = [rule for rule in matching if rule.verdict not in (None, "allow", "ask")]
        if denying:
            return Decision(False, "rule", denying[0])
        is_named = bool(allowing) or (bool(asking) and any(map(self._matcher(target).matches_exactly, asking)))
        if not is_named and self.rulebook.default not in ("allow", "ask"):
            return Decision(False, "default")
        if is_held:
            return Decision(False, "review")
        if asker.read_only and self.class_of(target) != "read":
            return Decision(False, "read-only")
        limits = _limits(matching)
        if asking:
            strictest = max(asking, key=lambda rule: (bool(rule.approver_groups), rule.passkey))
            return Decision(True, "rule", strictest, limits, Conditions.all_of(list(map(Conditions.of, asking))))
        if allowing:
            return Decision(True, "rule", allowing[0], limits)
        return Decision(True, "default", None, limits, Conditions() if self.rulebook.default == "ask" else None)

    def _awaits_review(self, target: Target) -> bool:
        if target.kind != "tool" or not self.rulebook.reviews_changes:
            return False
        known = self.rulebook.tools.get(target.name)
        return known is None or known.held

    def _resembled_tools(self, target: Target) -> list[str]:
        if target.kind != "tool" or target.name in self.rulebook.tools:
            return []
        spelling = NameSpelling(target.name, is_known=False)
        return [known for known in self.rulebook.tools if spelling.resembles(known)]


def _limits(matching: list[ToolRule]) -> tuple[ToolRule, ...]:
    return tuple(sorted((rule for rule in matching if rule.per_minute), key=_lowest_first))


def _lowest_first(rule: ToolRule) -> tuple[int | None, str]:
    return rule.per_minute, rule.id
