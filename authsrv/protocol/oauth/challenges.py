"""Reading a WWW-Authenticate header (RFC 9110 §11.6.1)."""

import re
from dataclasses import dataclass, field

MAX_LENGTH = 8192
_TOKEN = r"[!#$%&'*+.^_`|~0-9A-Za-z-]++"
# Matches a scheme, name="quoted value" or name=value. An unquoted value should be a token, but we accept more,
# because some servers send a URL without quotes.
_PART = re.compile(rf'({_TOKEN})(?:[ \t]*+=[ \t]*+(?:"((?:[^"\\]|\\.)*+)"?|([^\s,]*+)))?', re.DOTALL)


@dataclass(frozen=True)
class Challenge:
    scheme: str
    """The scheme and the parameter names are in lower case."""
    params: dict[str, str] = field(default_factory=dict)


def parse(header: str) -> list[Challenge]:
    """Return the header's challenges in order. If a parameter is repeated, its first value is kept."""
    challenges: list[Challenge] = []
    for match in _PART.finditer(header[:MAX_LENGTH]):
        name, quoted, unquoted = match.groups()
        if quoted is None and unquoted is None:
            challenges.append(Challenge(name.lower()))
        elif challenges:
            value = unquoted if quoted is None else re.sub(r"\\(.)", r"\1", quoted, flags=re.DOTALL)
            challenges[-1].params.setdefault(name.lower(), value)
    return challenges
