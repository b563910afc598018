"""Matching the URI of an MCP resource against a pattern, allowing for how servers read URIs."""

import fnmatch
import re
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import unquote

from pydantic_core import Url

from authsrv.protocol import urls

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")
_VARIABLE = re.compile(r"\{[^}]*\}")
_SPANS_SEGMENTS = re.compile(r"\*|\{[+/]")  # *, or RFC 6570's {+name} and {/name}


@dataclass(frozen=True)
class UriPattern:
    """A URI in which `*` stands for any text, and `{name}` for one segment."""

    _as_written: re.Pattern[str]
    _normalized: re.Pattern[str]
    _slashes: int | None
    """How many a normalized URI must have to match strictly. None for any number."""
    _has_query: bool
    _path: re.Pattern[str]
    _parameters: tuple[re.Pattern[str], ...]

    @classmethod
    def parse(cls, pattern: str) -> "UriPattern":
        glob = _VARIABLE.sub("*", pattern)
        slashes = None if _SPANS_SEGMENTS.search(pattern) else _normalize(_without_query(glob)).count("/")
        path, parameters = _split_query(_normalize(glob))
        has_query = _without_query(glob) != glob
        return cls(
            _compile(glob),
            _compile(_normalize(glob)),
            slashes,
            has_query,
            _compile(path),
            tuple(map(_compile, parameters)),
        )

    def matches_any(self, readings: set[str]) -> bool:
        """For a pattern that restricts. `readings` come from `likely_readings`."""
        if any(map(self._normalized.match, readings)):
            return True
        return self._has_query and any(map(self._has_path_and_parameters, readings))

    def _has_path_and_parameters(self, reading: str) -> bool:
        """A server reads the parameters in any order, and ignores those that it does not know."""
        path, sent = _split_query(reading)
        return self._path.match(path) is not None and all(any(map(wanted.match, sent)) for wanted in self._parameters)

    def matches_strictly(self, uri: str) -> bool:
        """Whether it matches without its query, and each `{name}` with one segment. Case and escapes may differ."""
        normalized = _normalize(_without_query(uri))
        return self._normalized.match(normalized) is not None and self._slashes in (None, normalized.count("/"))

    def matches_exactly(self, uri: str) -> bool:
        """For a pattern that allows: the URI matches as it is written, and not only thanks to its query."""
        if not self._as_written.match(uri):
            return False
        if self._has_query:
            return self._slashes in (None, _normalize(_without_query(uri)).count("/"))
        return self.matches_strictly(uri)


def could_lead_elsewhere(uri: str) -> bool:
    """Whether it has . or .. segments or control characters, so that no pattern can say what it names."""
    # A server that takes all that follows its scheme for a path resolves them after a ? or a # too.
    paths = (spelling.replace(":", "/").strip() for spelling in (_without_query(uri), uri))
    return _CONTROL_CHARACTER.search(uri) is not None or any(map(urls.has_dot_segment, paths))


def likely_readings(uri: str) -> set[str]:
    """What a server might take the URI for: with and without its query, and with and without a trailing slash."""
    spellings = {uri}
    with suppress(ValueError):  # As mcp 1.x reads it: without a default port, an empty user or file://localhost.
        spellings.add(str(Url(uri)))
    readings = set()
    for spelling in spellings:
        for reading in (_normalize(spelling), _normalize(_without_query(spelling))):
            readings |= {reading, reading.rstrip("/"), f"{reading}/"}
    return readings


def _compile(glob: str) -> re.Pattern[str]:
    escaped = re.sub(r"[\[?]", r"[\g<0>]", glob)  # To fnmatch, [ and ? would be wildcards too.
    return re.compile(fnmatch.translate(escaped))


def _without_query(uri: str) -> str:
    """The URI up to its query or fragment."""
    return re.split("[?#]", uri)[0]


def _split_query(normalized: str) -> tuple[str, list[str]]:
    """The path without a final slash, and each parameter. A fragment counts as one."""
    path = _without_query(normalized)
    parameters = re.split("[?#&;]", normalized[len(path) :].replace("+", " "))
    return path.rstrip("/"), list(filter(None, parameters))


def _normalize(uri: str) -> str:
    """Decode, fold the case, and make each run of slashes or backslashes one slash."""
    decoded = unquote(unquote(uri.strip()))  # Twice, since a framework may decode it and then a handler again.
    return re.sub(r"[/\\]+", "/", decoded.casefold())
