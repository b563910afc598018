"""Enough of the arguments of waiting calls to tell them apart in a list. A call's own page shows them whole."""

import os
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from authsrv.protocol.mcp.approvals import encode

_MAX_ARGUMENTS = 3
_MAX_LENGTH = 80
_LEAD_IN = 30
"""How much is shown of a long beginning that several values share."""


class Excerpt(NamedTuple):
    name: str
    value: str


def telling_apart(calls: Mapping[str, tuple[str, dict[str, Any]]]) -> dict[str, list[Excerpt]]:
    """Each call is a tool with its arguments. Those that differ among the calls to one tool come first."""
    texts = {key: {name: _as_text(value) for name, value in arguments.items()} for key, (_, arguments) in calls.items()}
    values: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    for key, (tool, _) in calls.items():
        for name, value in texts[key].items():
            values[tool, name].add(value)
    found = {}
    for key, (tool, _) in calls.items():
        differing_first = sorted(texts[key], key=lambda name: -len(values[tool, name]))[:_MAX_ARGUMENTS]
        found[key] = [Excerpt(_cut(name), _excerpt(texts[key][name], values[tool, name])) for name in differing_first]
    return found


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else encode(value).decode()


def _excerpt(value: str, alike: set[str]) -> str:
    shared = len(os.path.commonprefix(list(alike))) if len(alike) > 1 else 0  # noqa: RUF071 (they are no paths)
    if len(value) <= _MAX_LENGTH or shared <= _LEAD_IN:
        return _cut(value)
    return "…" + _cut(value[shared - _LEAD_IN :])


def _cut(value: str) -> str:
    return value if len(value) <= _MAX_LENGTH else value[:_MAX_LENGTH] + "…"
