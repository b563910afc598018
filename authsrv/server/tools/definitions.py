"""Showing a tool's definition, and how it has changed. It is a stranger's text, and every character of it is shown."""

import difflib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from authsrv.protocol import text
from authsrv.protocol.mcp import tools

MAX_LINES = 3000
_ABSENT = object()
_SENTENCE_END = re.compile(r"(?<=[.!?] )")
_CUT_SHORT = "(It is too long to be shown whole. Read the rest at the server before you accept it.)"


@dataclass(frozen=True)
class Line:
    change: Literal["same", "added", "removed"]
    text: str


def changed_members(earlier: str, later: str) -> list[str]:
    """Such as `description`. It is empty if either definition cannot be taken apart."""
    before = _members(earlier)
    after = _members(later)
    if before is None or after is None:
        return []
    return [text.clean(name, 40) for name in before | after if before.get(name) != after.get(name)][:10]


def description(definition: str) -> str | None:
    found = (_members(definition) or {}).get("description")
    return found if isinstance(found, str) else None


def compare(earlier: str, later: str) -> list[Line]:
    """Every line of both. With no earlier definition, each line of the later one counts as unchanged."""
    after = _lines(later)
    before = _lines(earlier) if earlier else after
    lines = []
    for operation, old_start, old_end, new_start, new_end in difflib.SequenceMatcher(None, before, after).get_opcodes():
        if operation == "equal":
            lines += [Line("same", line) for line in after[new_start:new_end]]
        else:
            lines += [Line("removed", line) for line in before[old_start:old_end]]
            lines += [Line("added", line) for line in after[new_start:new_end]]
    if len(later) >= tools.MAX_DEFINITION or len(after) >= MAX_LINES:
        lines.append(Line("added", _CUT_SHORT))
    return lines


class ValueChange(NamedTuple):
    path: str
    before: str | None
    after: str | None
    """These two are JSON, or None for a member that is absent."""


def changed_values(earlier: str, later: str) -> tuple[ValueChange, ...]:
    """Every difference between the two. It is empty if either definition cannot be taken apart."""
    before = _members(earlier)
    after = _members(later)
    if before is None or after is None or max(len(earlier), len(later)) >= tools.MAX_DEFINITION:
        return ()
    try:
        return tuple(_differences((), before, after))
    except RecursionError:
        return ()


def _differences(path: tuple[str, ...], before: object, after: object) -> Iterator[ValueChange]:
    if isinstance(before, dict) and isinstance(after, dict):
        for name in sorted(before.keys() | after.keys()):
            step = name if name.isascii() and name.isidentifier() else json.dumps(name)
            yield from _differences((*path, step), before.get(name, _ABSENT), after.get(name, _ABSENT))
    elif _as_json(before) != _as_json(after):
        yield ValueChange(".".join(path), _as_json(before), _as_json(after))


def _as_json(value: object) -> str | None:
    return None if value is _ABSENT else text.reveal(json.dumps(value, ensure_ascii=False, sort_keys=True))


def _members(definition: str) -> dict[str, object] | None:
    """None for a definition that was cut short, or that stands for several tools with one name."""
    try:
        parsed = json.loads(definition)
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None


def _lines(definition: str) -> list[str]:
    members = _members(definition)
    if members is None:
        return [definition[start : start + 100] for start in range(0, len(definition), 100)]
    lines = []
    for name, value in members.items():
        lines.append(f"{name}:")
        lines += [f"  {line}" for line in _lines_of_value(value)]
    return [text.reveal(line) for line in lines[:MAX_LINES]]


def _lines_of_value(value: object) -> list[str]:
    """Prose gets a line for each sentence, so that a changed one stands out."""
    if isinstance(value, str):
        return [sentence.rstrip(" ") for line in value.split("\n") for sentence in _SENTENCE_END.split(line)]
    try:
        return json.dumps(value, indent=2, ensure_ascii=False).split("\n")
    except RecursionError:
        return [_CUT_SHORT]
