"""Whether a tool rule's pattern matches a call.

A rule that allows matches only the exact spelling. Any other also matches what a lax server might take for it.
"""

import fnmatch
import functools
import re
from typing import Protocol

from authsrv.protocol.mcp import jsonrpc, uris
from authsrv.protocol.mcp.targets import Target
from authsrv.protocol.mcp.tool_rules import CLASS_PATTERNS, ToolRule
from authsrv.protocol.mcp.tools import ToolClass
from authsrv.protocol.mcp.uris import UriPattern

_WILDCARD = re.compile(r"[*?]")

# These are given only patterns and known names, which are short and come up again and again.
_fold = functools.lru_cache(10_000)(jsonrpc.fold)
_parse_uri_pattern = functools.lru_cache(10_000)(UriPattern.parse)
_parse_target = functools.lru_cache(10_000)(Target.parse)


class Spelling(Protocol):
    """A name or a URI, as a client sent it."""

    def matches_exactly(self, pattern: str) -> bool: ...

    def resembles_pattern(self, pattern: str) -> bool: ...


class NameSpelling:
    """The name of a tool, a prompt or a method."""

    def __init__(self, name: str, *, is_known: bool) -> None:
        self._name = name
        self._is_known = is_known
        self._lower_case = name.casefold()
        self._folded = jsonrpc.fold(name)
        self._aliased = jsonrpc.fold_fastmcp_alias(name)
        self.is_alias = self._aliased is not None and not is_known
        self.could_be_anything = False

    def matches_exactly(self, pattern: str) -> bool:
        return _glob_matches(pattern, self._name) if is_glob(pattern) else pattern == self._name

    def resembles(self, other_name: str) -> bool:
        other = _fold(other_name)
        return other == self._folded or (self._aliased is not None and other.endswith(self._aliased))

    def resembles_pattern(self, pattern: str) -> bool:
        if not is_glob(pattern):
            return self.resembles(pattern)
        if self._is_known:  # It keeps its punctuation, so that delete_* does not catch a real tool named deleted_items.
            return _glob_matches(pattern.casefold(), self._lower_case)
        return self.could_be_anything or _glob_matches(_fold_glob(pattern), self._folded)


class UriSpelling:
    """The URI of an MCP resource."""

    def __init__(self, uri: str) -> None:
        self._uri = uri

    @functools.cached_property
    def _readings(self) -> set[str]:
        return uris.likely_readings(self._uri)

    def matches_exactly(self, pattern: str) -> bool:
        return _parse_uri_pattern(pattern).matches_exactly(self._uri)

    def resembles_pattern(self, pattern: str) -> bool:
        return _parse_uri_pattern(pattern).matches_any(self._readings)


class Matcher:
    """Matches rules against one target."""

    def __init__(self, target: Target, tool_class: ToolClass, spelling: Spelling) -> None:
        self._kind = target.kind
        self._is_tool_with_prefix = target.kind == "tool" and str(target) != target.name
        self._tool_class = tool_class
        self._spelling = spelling

    def matches(self, rule: ToolRule) -> bool:
        may_resemble = rule.verdict != "allow" and rule.pattern not in CLASS_PATTERNS
        return (may_resemble and self._resembles(rule)) or self.matches_exactly(rule)

    def _resembles(self, rule: ToolRule) -> bool:
        # A server may have a tool named resource:list, and the rule may mean that one.
        if self._is_tool_with_prefix and self._spelling.resembles_pattern(rule.pattern):
            return True
        pattern = self._pattern_for_name(rule.pattern)
        return pattern is not None and self._spelling.resembles_pattern(pattern)

    def matches_exactly(self, rule: ToolRule) -> bool:
        if rule.pattern == "*":
            return True
        if rule.pattern in CLASS_PATTERNS:
            return self._tool_class in CLASS_PATTERNS[rule.pattern]
        pattern = self._pattern_for_name(rule.pattern)
        return pattern is not None and self._spelling.matches_exactly(pattern)

    def _pattern_for_name(self, pattern: str) -> str | None:
        """The pattern without its prefix, or None if it is for another kind of target."""
        kind, rest = _parse_target(pattern)
        return rest if kind == self._kind else None


@functools.lru_cache(10_000)
def _fold_glob(pattern: str) -> str:
    return "*".join(map(jsonrpc.fold, _WILDCARD.split(pattern)))


def _glob_matches(pattern: str, name: str) -> bool:
    before, _, after = pattern.partition("*")
    if is_glob(before + after) or before == pattern:
        return fnmatch.fnmatchcase(name, pattern.replace("[", "[[]"))  # Only * and ? are wildcards.
    # Most globs have one *, and are spared the 0.1 ms that fnmatch takes to compile each.
    return name.startswith(before) and name[len(before) :].endswith(after)


def is_glob(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern
