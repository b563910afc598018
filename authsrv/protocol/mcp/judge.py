"""Deciding a call by a rulebook. The guard, approvals, `tool test` and dry runs all decide with this module."""

import functools
import threading

import msgspec
from cachetools import FIFOCache

from authsrv.protocol.mcp import jsonrpc, rule_index, tools, uris
from authsrv.protocol.mcp.targets import Target
from authsrv.protocol.mcp.tool_patterns import Matcher, NameSpelling, UriSpelling
from authsrv.protocol.mcp.tool_rules import Asker, Conditions, Decision, Rulebook, ToolRule
from authsrv.protocol.mcp.tools import ToolClass

MAX_URI = 2000
"""The longest that is judged, if any rule names a URI."""
_MAX_RESEMBLED = 10
_CACHE_SIZE = 200_000
"""In matching rules. Each entry counts as `_ENTRY_SIZE` more."""
_ENTRY_SIZE = 10


class _Matches(msgspec.Struct, frozen=True):
    """The rules that match one target for one asker."""

    rules: list[ToolRule]
    denying: list[ToolRule]
    asking: list[ToolRule]
    allowing: list[ToolRule]
    limits: tuple[ToolRule, ...]
    resembled_tools: list[str]


class Judge:
    """Decides by one rulebook, and remembers which rules match what. Threads may share it."""

    def __init__(self, rulebook: Rulebook) -> None:
        self.rulebook = rulebook
        self._index = rule_index.index_of(rulebook.rules)
        self.has_uri_patterns = self._index.has_uri_patterns
        self._cache: FIFOCache[tuple[object, ...], _Matches] = FIFOCache(
            _CACHE_SIZE, lambda matches: _ENTRY_SIZE + len(matches.rules) + len(matches.resembled_tools)
        )
        self._named_users = frozenset(user for rule in rulebook.rules for user in rule.users)
        self._adding_to_cache = threading.Lock()
        self._tools_by_page: dict[str, list[str]] = {}
        for name, tool in rulebook.tools.items():
            for page in tool.pages:
                self._tools_by_page.setdefault(page, []).append(name)

    def decide(self, target: Target, asker: Asker, has_accepted: bool = False) -> Decision:
        """`has_accepted` says that the caller was last sent an accepted definition of this tool."""
        if target.kind == "resource":
            return self._decide_read(target, asker)
        if len(target.name) > tools.MAX_NAME:
            return Decision(False, "long name")
        matches = self._matches(target, asker)
        if len(matches.resembled_tools) > _MAX_RESEMBLED:
            return Decision(False, "spelling")
        is_held = self.rulebook.reviews_changes and not has_accepted and self._awaits_review(target)
        decision = self._decide_by(matches, target, asker, is_held=is_held)
        if not matches.resembled_tools:
            return decision
        # A server that is lax about spelling may run any tool that the name resembles, so each must be allowed too.
        return _strictest([decision, *(self.decide(Target("tool", name), asker) for name in matches.resembled_tools)])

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
        return self._matches(target, asker).rules

    def misses_every_tool(self, rule: ToolRule) -> bool:
        """Whether a rule for tools matches none of them, though some are known. Its pattern may be misspelt."""
        return bool(self.rulebook.tools) and rule.is_for_tools and rule not in self._rules_that_match_a_tool

    @functools.cached_property
    def _rules_that_match_a_tool(self) -> set[ToolRule]:
        matched: set[ToolRule] = set()
        for name in self.rulebook.tools:
            target = Target("tool", name)
            matched.update(filter(self._matcher(target).matches, self._index.naming(target)))
        one_of_each_class = {tool.tool_class: name for name, tool in self.rulebook.tools.items()}
        for name in one_of_each_class.values():
            matched.update(filter(self._matcher(Target("tool", name)).matches, self._index.for_classes))
        return matched

    def _matches(self, target: Target, asker: Asker) -> _Matches:
        subject = asker.subject if asker.subject in self._named_users else ""  # So that all other users share entries.
        key = (target, asker.groups, asker.client_id, subject)
        try:
            return self._cache[key]
        except KeyError:
            matches = self._find_matches(target, asker)
        if len(target.name) <= tools.MAX_NAME:  # Long URIs would make the cache large.
            with self._adding_to_cache:
                self._cache[key] = matches
        return matches

    def _find_matches(self, target: Target, asker: Asker) -> _Matches:
        candidates = self._index.candidates(target, asker)
        rules = list(filter(self._matcher(target).matches, candidates)) if candidates else []
        return _Matches(
            rules,
            denying=[rule for rule in rules if rule.verdict not in (None, "allow", "ask")],
            asking=[rule for rule in rules if rule.verdict == "ask"],
            allowing=[rule for rule in rules if rule.verdict == "allow"],
            limits=tuple(sorted((rule for rule in rules if rule.per_minute), key=_lowest_first)),
            resembled_tools=self._resembled_tools(target),
        )

    def _matcher(self, target: Target) -> Matcher:
        if target.kind == "resource":
            return Matcher(target, self.class_of(target), UriSpelling(target.name))
        spelling = NameSpelling(target.name, is_known=target.kind == "tool" and target.name in self.rulebook.tools)
        if spelling.is_alias and not self._resembled_tools(target):
            spelling.could_be_anything = True  # An alias leaves out the namespace, which is what globs often name.
        return Matcher(target, self.class_of(target), spelling)

    def _decide_read(self, target: Target, asker: Asker) -> Decision:
        if self.has_uri_patterns and len(target.name) > MAX_URI:
            return Decision(False, "long name")
        if self.has_uri_patterns and uris.could_lead_elsewhere(target.name):
            return Decision(False, "spelling")
        matches = self._matches(target, asker)
        is_named = any(rule.verdict and rule.pattern.startswith("resource:") for rule in matches.rules)
        its_tools = self._tools_by_page.get(target.name, ())
        if not is_named and any(self._may_use_accepted(name, asker) for name in its_tools):
            return Decision(True, "tool page", limits=matches.limits)
        return self._decide_by(matches, target, asker, is_held=False)

    def _may_use_accepted(self, tool: str, asker: Asker) -> bool:
        """A held change does not count, since those who have the accepted definition go on using the tool."""
        was_accepted = bool(self.rulebook.tools[tool].accepted_digest)
        return self.decide(Target("tool", tool), asker, was_accepted).allowed

    def _decide_by(self, matches: _Matches, target: Target, asker: Asker, *, is_held: bool) -> Decision:
        if matches.denying:
            return Decision(False, "rule", matches.denying[0])
        allowing = matches.allowing
        asking = matches.asking
        is_named = bool(allowing) or (bool(asking) and any(map(self._matcher(target).matches_exactly, asking)))
        if not is_named and self.rulebook.default not in ("allow", "ask"):
            return Decision(False, "default")
        if is_held:
            return Decision(False, "review")
        if asker.read_only and self.class_of(target) != "read":
            return Decision(False, "read-only")
        limits = matches.limits
        if asking:
            strictest = max(asking, key=lambda rule: (bool(rule.approver_groups), rule.passkey))
            return Decision(True, "rule", strictest, limits, Conditions.all_of(list(map(Conditions.of, asking))))
        if allowing:
            return Decision(True, "rule", allowing[0], limits)
        return Decision(True, "default", None, limits, Conditions() if self.rulebook.default == "ask" else None)

    def _awaits_review(self, target: Target) -> bool:
        if target.kind != "tool":
            return False
        known = self.rulebook.tools.get(target.name)
        return known is None or known.held

    def _resembled_tools(self, target: Target) -> list[str]:
        if target.kind != "tool" or target.name in self.rulebook.tools:
            return []
        aliased = jsonrpc.fold_fastmcp_alias(target.name)
        folded = jsonrpc.fold(target.name)
        if aliased is None:
            return self._tools_by_folded_name.get(folded, [])
        by_folded_name = self._tools_by_folded_name.items()
        return [name for key, names in by_folded_name if key == folded or key.endswith(aliased) for name in names]

    @functools.cached_property
    def _tools_by_folded_name(self) -> dict[str, list[str]]:
        by_folded_name: dict[str, list[str]] = {}
        for name in self.rulebook.tools:
            by_folded_name.setdefault(jsonrpc.fold(name), []).append(name)
        return by_folded_name


def _strictest(decisions: list[Decision]) -> Decision:
    for decision in decisions:
        if not decision.allowed:
            return decision
    limits = {rule for decision in decisions for rule in decision.limits}
    asking = [decision for decision in decisions if decision.asks]
    asks = Conditions.all_of([decision.asks for decision in asking if decision.asks]) if asking else None
    strictest = (asking or decisions)[0]
    return Decision(True, strictest.cause, strictest.rule, tuple(sorted(limits, key=_lowest_first)), asks)


def _lowest_first(rule: ToolRule) -> tuple[int | None, str]:
    return rule.per_minute, rule.id
