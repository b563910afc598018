"""Checking a rule's arguments against the tools' schemas: what it names in vain, and what it leaves open."""

import re
from collections.abc import Iterable, Iterator

from authsrv.protocol import text
from authsrv.protocol.mcp import conditions
from authsrv.protocol.mcp.arguments import Declared
from authsrv.protocol.mcp.comparisons import ORDERINGS
from authsrv.protocol.mcp.conditions import Condition
from authsrv.protocol.mcp.judge import Judge
from authsrv.protocol.mcp.tool_rules import ToolRule

_MAX_NAMED = 8
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_WORDS_THAT_SAY_LITTLE = frozenset(("name", "id", "list", "value", "option"))
_USUAL_WORDS = {
    "under": {"path", "file", "filename", "dir", "directory", "folder", "source", "destination", "cwd"},
    "host": {"url", "uri", "link", "endpoint", "host"},
    "domain": {"to", "cc", "bcc", "email", "recipient", "address"},
}


def _words(path: str) -> set[str]:
    words = {word.lower().removesuffix("s") or "s" for word in _WORD.findall(path.rpartition(".")[2])}
    return (words - _WORDS_THAT_SAY_LITTLE) or words


def _some(names: Iterable[str]) -> str:
    first, *others = listed = sorted(set(names))
    more = f", and {len(listed) - _MAX_NAMED:,} more" if len(listed) > _MAX_NAMED else ""
    return ", ".join([first, *others[: _MAX_NAMED - 1]]) + more


class ArgumentNotes:
    """For one rulebook. Each note is a sentence, or two."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._declared = {name: tool.arguments for name, tool in judge.rulebook.tools.items() if tool.arguments}
        self._by_word: dict[str, list[tuple[str, str]]] = {}
        """The tool and the path of each argument that has this word in its name."""
        for name, declared in self._declared.items():
            for path in declared:
                for word in _words(path):
                    self._by_word.setdefault(word, []).append((name, path))

    def about_every_rule(self) -> Iterator[tuple[ToolRule, str]]:
        for rule in self._judge.rulebook.rules:
            for note in self.problems(rule):
                yield rule, note

    def problems(self, rule: ToolRule) -> Iterator[str]:
        """What is probably a mistake."""
        parsed = _conditions_of(rule)
        if not (parsed or rule.record or rule.vary):
            return
        matched = self._matched(rule)
        if not matched:
            return
        taken = {path for declared in matched.values() for path in declared}
        for path in dict.fromkeys([*(path for one in parsed for path in one.paths), *rule.record, *rule.vary]):
            if path not in taken:
                yield f"No tool that it matches has the argument {path}.{text.did_you_mean(path, taken, 0.4)}"
        known = self._judge.rulebook.tools
        judged = _judged_by(rule)
        for name, declared in matched.items():
            dropped = judged.intersection(known[name].former_arguments).difference(declared)
            if dropped and not judged.isdisjoint(declared):
                yield f"{name} no longer declares {_some(dropped)}, which is judged until you accept the tool."
        for condition in parsed:
            yield from _of_another_type(condition, matched)
            if rule.verdict or rule.has_limit:
                yield from self._left_open(rule, condition, matched)

    def for_its_author(self, rule: ToolRule) -> Iterator[str]:
        """The problems, and also what may well be meant."""
        yield from self.problems(rule)
        matched = self._matched(rule)
        if rule.has_conditions and (unread := set(self._judge.tools_matched_by(rule)) - matched.keys()):
            yield f"The arguments of {_some(unread)} are not known until the tools are listed again, and are in doubt."
        effect = "In doubt, the rule allows nothing." if rule.verdict == "allow" else "In doubt, the rule applies."
        for condition in _conditions_of(rule):
            if lacking := [name for name, declared in matched.items() if declared.keys().isdisjoint(condition.paths)]:
                tools = _some(lacking)
                yield f"“{condition}” is always in doubt for tools that take no such argument: {tools}. {effect}"
        if rule.has_conditions and rule.pattern in ("*", "class:read"):
            yield f"The rule covers MCP resources and prompts too, for which every condition is in doubt. {effect}"
        if rule.has_conditions and len(matched) == 1:
            [(name, declared)] = matched.items()
            if others := declared.keys() - _judged_by(rule):
                yield f"It leaves open the other arguments of {name}: {_some(others)}."

    def _matched(self, rule: ToolRule) -> dict[str, Declared]:
        known = self._judge.rulebook.tools
        declared = {name: known[name].arguments for name in self._judge.tools_matched_by(rule)}
        return {name: arguments for name, arguments in declared.items() if arguments is not None}

    def _left_open(self, rule: ToolRule, condition: Condition, matched: dict[str, Declared]) -> Iterator[str]:
        words = _USUAL_WORDS.get(condition.operator, set()).union(*map(_words, condition.paths))
        alike = {found for word in words for found in self._by_word.get(word, ())}
        judged = _judged_by(rule)
        in_same_tools = [
            f"{path} of {name}"
            for name, path in alike
            if name in matched and path not in judged and not matched[name].keys().isdisjoint(condition.paths)
        ]
        if in_same_tools:
            yield f"It leaves open arguments that may take such a value too: {_some(in_same_tools)}."
        if rule.verdict == "allow" or self._judge.rulebook.default == "deny":
            return
        covered = self._covered_like(rule)
        if in_other_tools := [f"{name} ({path})" for name, path in alike if name not in covered]:
            yield f"It leaves open other tools that may take such a value: {_some(in_other_tools)}."

    def _covered_like(self, rule: ToolRule) -> set[str]:
        """The tools that this rule matches, or another that restricts the same callers."""
        callers = (rule.groups, rule.except_groups, rule.users, rule.clients)
        return {
            name
            for other in self._judge.rulebook.rules
            if (other.groups, other.except_groups, other.users, other.clients) == callers
            and other.verdict in (rule.verdict, "deny")
            for name in self._judge.tools_matched_by(other)
        }


def _conditions_of(rule: ToolRule) -> list[Condition]:
    return [parsed for written in (*rule.when, *rule.unless) if (parsed := conditions.stored(written))]


def _judged_by(rule: ToolRule) -> set[str]:
    return {path for condition in _conditions_of(rule) for path in condition.paths}


def _of_another_type(condition: Condition, matched: dict[str, Declared]) -> Iterator[str]:
    needed: tuple[str, ...] = ("number",) if condition.operator in ORDERINGS else ("string",)
    if condition.operator in ("=", "in"):
        needed = ("string", "number", "boolean")
    unfit = [
        f"{path} of {name}"
        for name, declared in matched.items()
        for path in condition.paths
        if path in declared and not any(type_name in declared[path] for type_name in needed)
    ]
    if unfit:
        yield f"“{condition}” needs a {' or '.join(needed)}, and so is always in doubt for {_some(unfit)}."
