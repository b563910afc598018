"""Finding the few tool rules that may match a name, without trying all of them.

Whatever a pattern matches, in any spelling, has the pattern's letters and digits in it. So each rule is filed under
three such characters in a row, and a name is looked up by each three of its own. `tool_patterns.py` then decides.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from authsrv.protocol.mcp import jsonrpc, uris
from authsrv.protocol.mcp.targets import Target
from authsrv.protocol.mcp.tool_patterns import is_glob
from authsrv.protocol.mcp.tool_rules import CLASS_PATTERNS, Asker, ToolRule

_KEY_LENGTH = 3
_NAME_WILDCARD = re.compile(r"[*?]")
_URI_WILDCARD = re.compile(r"\*|\{[^}]*\}")
_QUERY_OR_ESCAPE = re.compile(r"[?#%]")
_NOT_LETTERS_OR_DIGITS = re.compile(r"[\W_]+")


def _letters(text: str) -> str:
    """As `jsonrpc.fold`, but it goes on past a NUL."""
    return _NOT_LETTERS_OR_DIGITS.sub("", text.upper().casefold())


def _keys(letters: str) -> set[str]:
    return {letters[start : start + _KEY_LENGTH] for start in range(len(letters) - _KEY_LENGTH + 1)}


class _Table:
    """Rules, as their places in the rulebook, by the text that their patterns have between the wildcards."""

    def __init__(self) -> None:
        self.unfiled: list[int] = []
        """Those whose patterns have too little text."""
        self._by_key: defaultdict[str, list[tuple[list[str], int]]] = defaultdict(list)

    def add(self, place: int, between_wildcards: Iterable[str]) -> None:
        pieces = list(filter(None, map(_letters, between_wildcards)))
        keys = sorted(key for piece in pieces for key in _keys(piece))
        if keys:
            least_used = min(keys, key=lambda key: len(self._by_key[key]))
            self._by_key[least_used].append((pieces, place))
        else:
            self.unfiled.append(place)

    def find(self, text: str) -> Iterator[int]:
        letters = _letters(text)
        for key in self._by_key.keys() & _keys(letters):
            for pieces, place in self._by_key[key]:
                if all(map(letters.__contains__, pieces)):
                    yield place


class RuleIndex:
    def __init__(self, rules: Sequence[ToolRule]) -> None:
        self.has_uri_patterns = any(rule.pattern.startswith("resource:") for rule in rules)
        self._rules = rules
        self._by_name = _Table()
        self._by_uri = _Table()
        self._for_classes: list[int] = []
        self._globs: list[int] = []
        self._folded_names: dict[int, str] = {}
        for place, rule in enumerate(rules):
            self._add(place, rule.pattern)
        self._unfiled_for = functools.lru_cache(1000)(self._find_unfiled)

    def _add(self, place: int, pattern: str) -> None:
        if pattern == "*" or pattern in CLASS_PATTERNS:
            self._for_classes.append(place)
            return
        kind, name = Target.parse(pattern)
        self._by_name.add(place, _NAME_WILDCARD.split(name))  # A URI too, since a tool may be named resource:list.
        if kind == "resource":
            # A server reads parameters in any order and decodes escapes, so only what comes before them is certain.
            certain = _QUERY_OR_ESCAPE.split(_URI_WILDCARD.sub("*", name))[0]
            self._by_uri.add(place, certain.split("*"))
        if is_glob(name):
            self._globs.append(place)
        else:
            self._folded_names[place] = jsonrpc.fold(pattern)

    def candidates(self, target: Target, asker: Asker) -> list[ToolRule]:
        """The asker's rules that may match, in the rulebook's order. Every rule that does match is among them."""
        is_uri = target.kind == "resource"
        found = self._for_uri(target.name) if is_uri else self._for_name(target.name)
        places = {place for place in found if self._rules[place].applies_to(asker)}
        places.update(self._unfiled_for(asker, is_uri))
        return [self._rules[place] for place in sorted(places)]

    @property
    def for_classes(self) -> list[ToolRule]:
        """Anyone's rules for a class, or for `*`."""
        return [self._rules[place] for place in self._for_classes]

    def naming(self, tool: Target) -> list[ToolRule]:
        """Anyone's rules that may match a tool by its name."""
        return [self._rules[place] for place in (*self._for_name(tool.name), *self._by_name.unfiled)]

    def _find_unfiled(self, asker: Asker, is_uri: bool) -> list[int]:
        table = self._by_uri if is_uri else self._by_name
        return [place for place in (*self._for_classes, *table.unfiled) if self._rules[place].applies_to(asker)]

    def _for_name(self, name: str) -> Iterator[int]:
        yield from self._by_name.find(name)
        aliased = jsonrpc.fold_fastmcp_alias(name)
        if aliased is not None:  # An alias leaves out the beginning of the name.
            yield from self._globs
            yield from (place for place, folded in self._folded_names.items() if folded.endswith(aliased))

    def _for_uri(self, uri: str) -> Iterator[int]:
        if self.has_uri_patterns:
            for reading in {reading.rstrip("/") for reading in (uri, *uris.likely_readings(uri))}:
                yield from self._by_uri.find(reading)


@functools.lru_cache(16)
def index_of(rules: tuple[ToolRule, ...]) -> RuleIndex:
    """A rulebook is replaced at every change to a tool, and mostly keeps its rules."""
    return RuleIndex(rules)
