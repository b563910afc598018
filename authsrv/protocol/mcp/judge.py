"""Deciding a call by a rulebook. The guard, approvals, `tool test` and dry runs all decide with this module."""

import functools
import math
import threading
from collections.abc import Collection, Mapping, Sequence

import msgspec
from cachetools import FIFOCache

from authsrv.protocol import secret
from authsrv.protocol.mcp import conditions, jsonrpc, recorded, rule_index, tools, uris
from authsrv.protocol.mcp.arguments import Declared
from authsrv.protocol.mcp.comparisons import Filling
from authsrv.protocol.mcp.conditions import CallArguments
from authsrv.protocol.mcp.targets import Target
from authsrv.protocol.mcp.tool_patterns import Matcher, NameSpelling, UriSpelling
from authsrv.protocol.mcp.tool_rules import ApprovalTerms, Asker, Decision, Fault, Rulebook, ToolRule
from authsrv.protocol.mcp.tools import ToolClass

MAX_URI = 2000
"""The longest that is judged, if any rule names a URI."""
_MAX_RESEMBLED = 10
_CACHE_SIZE = 200_000
"""In matching rules. Each entry counts as `_ENTRY_SIZE` more."""
_ENTRY_SIZE = 10
_MAX_NARROWED = 4
_BEST_ARGUMENTS = object()


class _Matches(msgspec.Struct, frozen=True):
    """The rules that match one target for one asker."""

    rules: list[ToolRule]
    denying: list[ToolRule]
    asking: list[ToolRule]
    allowing: list[ToolRule]
    limits: tuple[ToolRule, ...]
    resembled_tools: list[str]
    conditional: list[ToolRule]
    """The lists above have these too, whether or not they apply to a call."""
    narrowed: dict[tuple[bool | None, ...], "_Matches"] = {}
    """What is left of them for some of the calls so far, by whether each of `conditional` applied."""
    faults: Mapping[ToolRule, Sequence[Fault]] = {}
    doubtful: Collection[ToolRule] = frozenset()

    @classmethod
    def of(cls, rules: list[ToolRule], resembled_tools: list[str]) -> "_Matches":
        return cls(
            rules,
            denying=[rule for rule in rules if rule.verdict not in (None, "allow", "ask")],
            asking=[rule for rule in rules if rule.verdict == "ask"],
            allowing=[rule for rule in rules if rule.verdict == "allow"],
            limits=tuple(sorted((rule for rule in rules if rule.has_limit), key=_lowest_first)),
            resembled_tools=resembled_tools,
            conditional=[rule for rule in rules if rule.has_conditions],
        )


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
        self.has_minute_limits = any(rule.per_minute for rule in rulebook.rules)
        self.records_arguments = any(rule.record for rule in rulebook.rules)
        self._adding_to_cache = threading.Lock()
        self._tools_by_page: dict[str, list[str]] = {}
        for name, tool in rulebook.tools.items():
            for page in tool.pages:
                self._tools_by_page.setdefault(page, []).append(name)

    def decide(self, target: Target, asker: Asker, has_accepted: bool = False, arguments: object = None) -> Decision:
        """`has_accepted` says that the caller was last sent an accepted definition of this tool."""
        if target.kind == "resource":
            return self._decide_read(target, asker)
        if len(target.name) > tools.MAX_NAME:
            return Decision(False, "long name")
        matches = self._matches(target, asker)
        if len(matches.resembled_tools) > _MAX_RESEMBLED:
            return Decision(False, "spelling")
        is_held = self.rulebook.reviews_changes and not has_accepted and self._awaits_review(target)
        decision = self._decide_by(matches, target, asker, arguments, is_held=is_held)
        if not matches.resembled_tools:
            return decision
        # A server that is lax about spelling may run any tool that the name resembles, so each must be allowed too.
        others = [self.decide(Target("tool", name), asker, False, arguments) for name in matches.resembled_tools]
        return _strictest([decision, *others])

    def decide_at_best(self, target: Target, asker: Asker, has_accepted: bool = False) -> Decision:
        """For a list: it is a refusal only if no arguments could get a call through."""
        return self.decide(target, asker, has_accepted, _BEST_ARGUMENTS)

    def declared_by(self, target: Target) -> Declared | None:
        """None for a tool whose arguments are not known. Only tools have any that are judged."""
        if target.kind != "tool":
            return {}
        known = self.rulebook.tools.get(target.name)
        return known.arguments if known else None

    def arguments_to_record(self, target: Target, asker: Asker, arguments: object) -> str:
        """As `recorded.py` writes them."""
        if target.kind != "tool" or len(target.name) > tools.MAX_NAME:
            return ""
        recording = [rule for rule in self._rules_for_any_reading(target, asker) if rule.record]
        call = self._call_arguments(target, asker, arguments)
        paths = {path for rule in recording if _test(rule, call)[0] is not False for path in rule.record}
        return recorded.encode(arguments, sorted(paths), self.declared_by(target) or {})

    def judged_arguments(self, target: Target, asker: Asker) -> set[str]:
        """The paths of those on which the verdict may depend."""
        rules = [rule for rule in self.matching_rules(target, asker) if rule.verdict or rule.has_limit]
        parsed = [conditions.stored(written) for rule in rules for written in (*rule.when, *rule.unless)]
        return {path for one in parsed if one for path in one.paths if path in (self.declared_by(target) or ())}

    def digest_of_conditions(self, target: Target, asker: Asker) -> str:
        """While it stays the same, so does the verdict on any arguments. Empty if no arguments could change that."""
        rules = [rule for rule in self._rules_for_any_reading(target, asker) if rule.verdict]
        if not any(rule.has_conditions for rule in rules):
            return ""
        deciding = [(rule.id, rule.verdict, rule.when, rule.unless, ApprovalTerms.of(rule)) for rule in rules]
        return secret.digest(repr((self.rulebook.default, deciding)))

    def _rules_for_any_reading(self, target: Target, asker: Asker) -> list[ToolRule]:
        matches = self._matches(target, asker)
        resembled = [self._matches(Target("tool", name), asker) for name in matches.resembled_tools[:_MAX_RESEMBLED]]
        return [rule for one in (matches, *resembled) for rule in one.rules]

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
        return bool(self.rulebook.tools) and rule.is_for_tools and not self.tools_matched_by(rule)

    def tools_matched_by(self, rule: ToolRule) -> list[str]:
        return self._tools_by_rule.get(rule, [])

    @functools.cached_property
    def _tools_by_rule(self) -> dict[ToolRule, list[str]]:
        matched: dict[ToolRule, list[str]] = {}
        names_by_class: dict[str, list[str]] = {}
        for name, tool in self.rulebook.tools.items():
            target = Target("tool", name)
            names_by_class.setdefault(tool.tool_class, []).append(name)
            for rule in set(filter(self._matcher(target).matches, self._index.naming(target))):
                matched.setdefault(rule, []).append(name)
        for names in names_by_class.values():
            for rule in filter(self._matcher(Target("tool", names[0])).matches, self._index.for_classes):
                matched.setdefault(rule, []).extend(names)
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
        return _Matches.of(rules, self._resembled_tools(target))

    def _call_arguments(self, target: Target, asker: Asker, arguments: object) -> CallArguments:
        known = self.rulebook.tools.get(target.name)
        former = known.former_arguments if known else ()
        return CallArguments(arguments, self.declared_by(target), former, Filling(asker.subject, asker.organization))

    def _that_apply(self, matches: _Matches, target: Target, asker: Asker, arguments: object) -> _Matches:
        """A rule that is in doubt restricts, and allows nothing."""
        call = self._call_arguments(target, asker, arguments)
        outcomes = []
        faults = {}
        for rule in matches.conditional:
            if arguments is _BEST_ARGUMENTS:
                is_closed = self.rulebook.default not in ("allow", "ask")
                lets_in = rule.verdict == "allow" or (rule.verdict == "ask" and is_closed)
                outcomes.append(_test_at_best(rule, call, should_apply=lets_in))
                continue
            applies, found = _test(rule, call)
            outcomes.append(applies)
            if found:
                faults[rule] = found
        key = tuple(outcomes)
        narrowed = matches.narrowed.get(key)
        if narrowed is None:
            narrowed = _narrow(matches, key)
            if len(matches.narrowed) < _MAX_NARROWED:
                matches.narrowed[key] = narrowed
        return msgspec.structs.replace(narrowed, faults=faults) if faults else narrowed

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
        return self._decide_by(matches, target, asker, None, is_held=False)

    def _may_use_accepted(self, tool: str, asker: Asker) -> bool:
        """A held change does not count, since those who have the accepted definition go on using the tool."""
        was_accepted = bool(self.rulebook.tools[tool].accepted_digest)
        return self.decide_at_best(Target("tool", tool), asker, was_accepted).allowed

    def _decide_by(
        self, matches: _Matches, target: Target, asker: Asker, arguments: object, *, is_held: bool
    ) -> Decision:
        if matches.conditional:
            matches = self._that_apply(matches, target, asker, arguments)
        if matches.denying:
            final = min(matches.denying, key=lambda rule: rule.has_conditions)
            return Decision(False, "rule", final, faults=tuple(matches.faults.get(final, ())))
        allowing = matches.allowing
        asking = matches.asking
        if not allowing and self.rulebook.default not in ("allow", "ask"):
            surely_asking = [rule for rule in asking if rule not in matches.doubtful]
            if not (surely_asking and any(map(self._matcher(target).matches_exactly, surely_asking))):
                return Decision(False, "default", faults=_why_none_lets_in(matches))
        if is_held:
            return Decision(False, "review")
        if asker.read_only and self.class_of(target) != "read":
            return Decision(False, "read-only")
        limits = matches.limits
        if asking:
            strictest = max(asking, key=lambda rule: (bool(rule.approver_groups), rule.passkey))
            terms = ApprovalTerms.all_of(list(map(ApprovalTerms.of, asking)))
            faults = tuple(fault for rule in asking for fault in matches.faults.get(rule, ()))
            return Decision(True, "rule", strictest, limits, terms, tuple(asking), faults)
        if allowing:
            return Decision(True, "rule", allowing[0], limits)
        if self.rulebook.default == "ask":
            return Decision(True, "default", None, limits, ApprovalTerms(), faults=_why_none_lets_in(matches))
        return Decision(True, "default", None, limits)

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


def _narrow(matches: _Matches, outcomes: Sequence[bool | None]) -> _Matches:
    applies = dict(zip(matches.conditional, outcomes, strict=True))
    doubtful = {rule for rule in matches.conditional if applies[rule] is None}
    applying = _Matches.of([rule for rule in matches.rules if applies.get(rule) is not False], matches.resembled_tools)
    allowing = [rule for rule in applying.allowing if rule not in doubtful]
    return msgspec.structs.replace(applying, allowing=allowing, doubtful=doubtful)


def _why_none_lets_in(matches: _Matches) -> tuple[Fault, ...]:
    """The faults under the first rule that might have let the call in."""
    for rule, faults in matches.faults.items():
        if rule.verdict == "allow":
            return tuple(faults)
    return tuple(fault for rule in matches.asking for fault in matches.faults.get(rule, ()) if fault.doubt)


def _strictest(decisions: list[Decision]) -> Decision:
    for decision in decisions:
        if not decision.allowed:
            return decision
    limits = {rule for decision in decisions for rule in decision.limits}
    asking = [decision for decision in decisions if decision.asks]
    asks = ApprovalTerms.all_of([decision.asks for decision in asking if decision.asks]) if asking else None
    strictest = (asking or decisions)[0]
    return Decision(
        True,
        strictest.cause,
        strictest.rule,
        tuple(sorted(limits, key=_lowest_first)),
        asks,
        asking=tuple(rule for decision in asking for rule in decision.asking),
        faults=strictest.faults,
    )


def _test(rule: ToolRule, call: CallArguments) -> tuple[bool | None, list[Fault]]:
    """Whether the rule applies, which is None if that is in doubt; and the conditions that count against the call."""
    restricts = rule.verdict != "allow"
    applies: bool | None = True
    faults = []
    for written_conditions, must_be in ((rule.when, True), (rule.unless, False)):
        for written in written_conditions:
            good_truth = must_be != restricts
            finding = call.test(written, suspect=not good_truth)
            if finding.truth != good_truth:
                faults.append(Fault(written, good_truth, finding.argument, finding.doubt))
            if finding.truth is None:
                applies = None
            elif finding.truth != must_be:
                return False, [] if restricts else faults
    return applies, faults


def _test_at_best(rule: ToolRule, call: CallArguments, *, should_apply: bool) -> bool | None:
    could_decide = map(call.could_decide, (*rule.when, *rule.unless))
    is_possible = all(could_decide) if should_apply else any(could_decide)
    return should_apply if is_possible else None


def _lowest_first(rule: ToolRule) -> tuple[float, str]:
    return rule.per_minute or math.inf, rule.id
