"""Conditions on a call's arguments, such as `amount > 500`: reading them as typed, and testing a call by them."""

import functools
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from authsrv.protocol import text
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp import arguments, comparisons
from authsrv.protocol.mcp.arguments import Declared, DoubtError
from authsrv.protocol.mcp.comparisons import ORDERINGS, PLACEHOLDER, Filling

OPERATORS = ("=", "in", "like", *ORDERINGS, "under", "host", "domain")
MAX_LENGTH = 1000
MAX_PER_RULE = 10
_MAX_PARTS = 50
"""Of one condition's arguments, and of its operands."""
_PARTS = re.compile(r"([^\s|=<>!]+(?:\s*\|\s*[^\s|=<>!]+)*)(?:\s*([=<>!]+)|\s+(\S+))\s*(.*)")
_OPERAND = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|([^,]*[^,\s]))\s*(?:,|\Z)""")
_JOINED = re.compile(r"\s(and|or|&&|\|\|)\s", re.IGNORECASE)
_NEEDS_QUOTES = re.compile(r""",|^[\s\[]|\s\Z|\A\Z""")
_WILD_HOST = re.compile(r"(?:https?|[^/]*\*)://[^/]*[*?]", re.IGNORECASE)
_TYPOGRAPHY = str.maketrans({"“": '"', "”": '"', "‘": "'", "’": "'", "≥": ">=", "≤": "<=", "\xa0": " ", "\t": " "})  # noqa: RUF001
_EXAMPLES = "such as 'branch = main', 'amount > 500' or 'path under /projects'"
_TESTS = {
    "like": comparisons.is_like,
    "under": comparisons.is_under,
    "host": comparisons.is_at_host,
    "domain": comparisons.is_at_domain,
}


@dataclass(frozen=True, slots=True)
class Condition:
    paths: tuple[str, ...]
    operator: str
    operands: tuple[str, ...]
    """A value must meet one of them."""

    def __str__(self) -> str:
        """The form in which it is stored, which `parse` reads back."""
        return f"{'|'.join(self.paths)} {self.operator} {','.join(map(self._quoted, self.operands))}"

    def _quoted(self, operand: str) -> str:
        if not (_NEEDS_QUOTES.search(operand) or _mistake_in_unquoted(self.operator, operand)):
            return operand
        return f"'{operand}'" if '"' in operand else f'"{operand}"'

    def is_met_by(self, value: object, filling: Filling, types: str) -> bool:
        """Raises DoubtError."""
        doubt = None
        for operand in self.operands:
            try:
                if self._compare(value, operand, filling, types):
                    return True
            except DoubtError as error:
                doubt = error
        if doubt:
            raise doubt
        return False

    def _compare(self, value: object, operand: str, filling: Filling, types: str) -> bool:
        if self.operator in ORDERINGS:
            return comparisons.is_ordered(self.operator, value, operand)
        if self.operator in _TESTS:
            return _TESTS[self.operator](value, operand, filling)
        return comparisons.equals(value, operand, filling, types)


# Reading a condition


def parse(typed: str) -> Condition:
    written = unicodedata.normalize("NFC", typed).translate(_TYPOGRAPHY).strip()
    try:
        condition = _parse(written)
        if len(str(condition)) > MAX_LENGTH or _parse(str(condition)) != condition:
            raise InputError("it is too long, or its quotes are unclear")
    except InputError as error:
        raise InputError(f"the condition {text.clean(written, 80)!r} cannot be used: {error}") from None
    return condition


def parse_all(typed: Sequence[str]) -> tuple[str, ...]:
    """Each in the form in which it is stored."""
    if len(typed) > MAX_PER_RULE:
        raise InputError(f"a rule may have at most {MAX_PER_RULE} conditions of each kind")
    return tuple(sorted({str(parse(one)) for one in typed}))


def _parse(written: str) -> Condition:
    if len(written) > MAX_LENGTH or not written.isprintable():
        raise InputError(f"write it on one line, in at most {MAX_LENGTH:,} visible characters")
    parts = _PARTS.fullmatch(written)
    if parts is None or not parts[4]:
        raise InputError(f"write an argument, an operator and a value, {_EXAMPLES}")
    operator = (parts[2] or parts[3]).lower().replace("==", "=")
    if operator in ("!=", "<>", "not"):
        raise InputError("write the opposite, with --unless in place of --when or the reverse")
    if operator not in OPERATORS:
        raise InputError(f"{text.clean(operator, 20)!r} is not one of {' '.join(OPERATORS)}")
    paths = arguments.parse_paths(parts[1])
    operands = tuple(dict.fromkeys(_checked(operator, one) for one in _split_operands(operator, parts[4])))
    if max(len(paths), len(operands)) > _MAX_PARTS:
        raise InputError(f"it may have at most {_MAX_PARTS} arguments, and as many values")
    return Condition(paths, operator, operands)


def _split_operands(operator: str, written: str) -> list[str]:
    if operator == "in" and written[0] + written[-1] in ("()", "[]"):
        written = written[1:-1]
    operands: list[str] = []
    position = 0
    while position < len(written) or not operands:
        found = _OPERAND.match(written, position)
        if found is None:
            raise InputError("one of its values is empty")
        position = found.end()
        if found[3] is not None and (mistake := _mistake_in_unquoted(operator, found[3])):
            raise InputError(f"{mistake}, or put the value in quotes")
        operands.append(found[found.lastindex or 0])
    if len(operands) > 1 and operator == "=":
        raise InputError("write in for several values, or put a value that has a comma in quotes")
    if len(operands) > 1 and operator in ORDERINGS:
        raise InputError("write one number, with no comma")
    return operands


def _mistake_in_unquoted(operator: str, operand: str) -> str | None:
    """Each of these would be taken as plain text, so that the rule would silently never match."""
    if _JOINED.search(operand):
        return "give each condition by itself"
    if operand.startswith(("'", '"')):
        return "a quote is not closed; close it"
    if operator in ("=", "in") and "*" in operand:
        return "write like for a pattern"
    if "|" in operand or (operator == "in" and " " in operand):
        return "put commas between several values, after in if they are exact"
    if re.search("[{}]", PLACEHOLDER.sub("", operand)):
        return "what is in braces is not a placeholder; write {user_id} or {organization}"
    if operand.startswith(("~", "(")) or (operator == "like" and re.search(r"[\[%]", operand)):
        return "there are no regular expressions; write like, with * and ?"
    return None


def _checked(operator: str, operand: str) -> str:
    filled = PLACEHOLDER.sub("x", operand)
    if unknown := re.search(r"\{\w+\}", filled):
        raise InputError(f"{unknown[0]} is not a placeholder; there are {{user_id}} and {{organization}}")
    if operator in ORDERINGS and not comparisons.NUMBER.fullmatch(operand):
        raise InputError("write a number such as 500 or 0.25")
    if operator == "like" and _WILD_HOST.match(operand):
        raise InputError("a * in a URL's host would match other hosts too; write host, or end the host with a /")
    if operator == "under":
        if not comparisons.is_plain_path(filled) or "*" in operand:
            raise InputError("write a whole folder from /, such as /projects/public, with no *, .. or //")
        return operand.rstrip("/") or "/"
    if operator in ("host", "domain"):
        host = operand.lower().removeprefix("@")
        if not comparisons.HOST.fullmatch(PLACEHOLDER.sub("x", host).removeprefix("*.")):
            raise InputError("write a host in ASCII, such as example.com or *.example.com, with no scheme or port")
        return host
    return operand


@functools.lru_cache(20_000)
def stored(written: str) -> Condition | None:
    """None for one that only a later release can read."""
    try:
        return _parse(written)
    except InputError:
        return None


# Testing a call


class Finding(NamedTuple):
    """What a condition comes to, for one argument or for all that it names."""

    truth: bool | None
    """None if it is doubtful, or is true of only some of the values."""
    argument: str = ""
    doubt: str = ""


class CallArguments:
    """Those of one call, beside what its tool declares. Each is read once, however many conditions name it."""

    def __init__(self, given: object, declared: Declared | None, former: Sequence[str], filling: Filling) -> None:
        """`declared` is None if the tool has not been listed. `former` is as in `KnownTool.former_arguments`."""
        self._given = given
        self._declared = declared
        self._former = former
        self._filling = filling
        self._values: dict[str, list[Any] | DoubtError] = {}

    def could_decide(self, written: str) -> bool:
        """Whether some arguments would make the condition true, and some false."""
        condition = stored(written)
        if condition is None or ("{organization}" in written and not self._filling.organization):
            return False
        return any(path in (self._declared or ()) for path in condition.paths)

    def test(self, written: str, *, suspect: bool) -> Finding:
        """The finding names an argument for which the condition is `suspect` or doubtful, if there is one."""
        condition = stored(written)
        declared = self._declared
        if condition is None:
            return Finding(None, "", "this guard is too old to judge it")
        if declared is None:
            return Finding(None, condition.paths[0], "cannot be judged until the tools have been listed")
        if len(condition.paths) == 1 and condition.paths[0] in declared:
            return self._test_one(condition, condition.paths[0], declared)
        paths = [path for path in condition.paths if path in declared]
        if not paths:
            return Finding(None, " or ".join(condition.paths), "is not among those that the tool declares")
        # An undeclared argument never stands in for a declared one. It may still be one that the server reads.
        if len(paths) < len(condition.paths):
            paths += [path for path in condition.paths if path not in declared and self._is_spare(path, declared)]
        findings = [self._test_one(condition, path, declared) for path in paths]
        if all(finding.truth == findings[0].truth for finding in findings):
            return findings[0]
        at_fault = next(finding for finding in findings if finding.truth in (suspect, None))
        return at_fault._replace(truth=None)

    def _is_spare(self, path: str, declared: Declared) -> bool:
        return path in self._former or arguments.may_be_read(self._given, path, declared)

    def _test_one(self, condition: Condition, path: str, declared: Declared) -> Finding:
        try:
            types = declared.get(path, "number")  # An undeclared argument may have any.
            truths = {condition.is_met_by(value, self._filling, types) for value in self._values_at(path, declared)}
        except DoubtError as doubt:
            return Finding(None, path, str(doubt))
        return Finding(truths.pop() if len(truths) == 1 else None, path)

    def _values_at(self, path: str, declared: Declared) -> list[Any]:
        if path not in self._values:
            try:
                self._values[path] = arguments.values_at(self._given, path, declared)
            except DoubtError as doubt:
                self._values[path] = doubt
        values = self._values[path]
        if isinstance(values, DoubtError):
            raise DoubtError(*values.args)
        return values
