"""Comparing one value with one of a condition's operands. Each comparison raises DoubtError if it is not certain."""

import functools
import operator
import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from typing import Any, NamedTuple

import msgspec

from authsrv.protocol.mcp.arguments import DoubtError, type_of

ORDERINGS: dict[str, Callable[[Any, Any], bool]] = {
    ">": operator.gt,
    ">=": operator.ge,
    "<": operator.lt,
    "<=": operator.le,
}
NUMBER = re.compile(r"-?[0-9]{1,40}(\.[0-9]{1,40})?")
PLACEHOLDER = re.compile(r"(\{user_id\}|\{organization\})")
_BOOLEANS = {"true": True, "false": False}
_MAX_DIGITS = 200
_OTHER_TYPE = "is of another type than the rule expects"
_NEARLY = "differs only in case, spacing or Unicode form from what the rule names"
_EMPTY = "is empty, so the server may fill in a default"
_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_OCTET = r"(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
# URL parsers read a host whose last label begins with a digit as an IP address, in any of several notations.
_HOST = rf"(?:{_LABEL}\.)*(?![0-9]){_LABEL}|{_OCTET}(?:\.{_OCTET}){{3}}"
HOST = re.compile(_HOST)
_URL = re.compile(rf"https?://({_HOST})(?::[0-9]{{1,5}})?(?:[/?#][!-\[\]-~]*)?", re.IGNORECASE | re.ASCII)
_ADDRESS = re.compile(rf"[a-z0-9._+'-]{{1,64}}@({_HOST})", re.IGNORECASE | re.ASCII)
_NOT_PLAIN_IN_PATH = re.compile(
    r"""
    \.\. | // | \\
    | %[0-9a-fA-Fu]                         # An escape
    | \$[\w{(]                              # A variable
    | [\s,;:]/                              # A second path
    | /[. ]+(?:/|\Z)                        # A segment of only dots and spaces
    | /\.[*?\[] | \[[^\[\]]*\. | \{[^{}]*,  # A glob that could expand to .. or to another path
    """,
    re.VERBOSE,
)
_LEADS_ELSEWHERE = re.compile(
    r"""
    (?: \A[\s'"]*\.\.? | [/\\](?:\.|\s*\.\.) )  # A segment of one or two dots,
    [\s'"]* (?:[/\\?\#%;]|\Z)                   # with spaces or quotes that a server may trim
    | %(?:2e|2f|5c|25)                          # An escaped dot, separator or escape
    | \A\s*[/\\][/\\?]\?[/\\]                   # The prefix of a long or a native path on Windows
    """,
    re.IGNORECASE | re.VERBOSE,
)
_WINDOWS_STREAM = re.compile(r":[^/:]*:\$(?:data|index_allocation)")
"""After the name of a file or a folder, it names that one's contents."""
_SEPARATORS = re.compile(r"[/\\]+")
_WILDCARD_IN_PATH = re.compile(r"[*?\[{]")


class Filling(NamedTuple):
    """What a caller has for the placeholders."""

    user_id: str
    organization: str

    def of(self, placeholder: str) -> str:
        value = self.user_id if placeholder == "{user_id}" else self.organization
        if not value:
            raise DoubtError(f"must be compared with {placeholder}, which the caller lacks")
        return value

    def put_into(self, operand: str) -> str:
        return PLACEHOLDER.sub(lambda found: self.of(found[0]), operand) if "{" in operand else operand


def loosely(value: str) -> str:
    return (value.lower() if value.isascii() else _folded(value)).strip()


@functools.lru_cache(128)  # A value is compared with each operand in turn.
def _folded(part: str) -> str:
    return unicodedata.normalize("NFKC", part).casefold()


def _require_text(value: object) -> str:
    if not isinstance(value, str):
        raise DoubtError(_OTHER_TYPE)
    return value


def equals(value: object, operand: str, filling: Filling, types: str) -> bool:
    """`types` are those that the argument may have, as in `Declared`."""
    operand = filling.put_into(operand)
    if not isinstance(value, str):
        if isinstance(value, bool) and operand.lower() in _BOOLEANS:
            return value is _BOOLEANS[operand.lower()]
        if type_of(value) == "number" and NUMBER.fullmatch(operand):
            return _compare_numbers(operator.eq, value, operand)
        raise DoubtError(_OTHER_TYPE)
    if value == operand:
        return True
    if loosely(value) == loosely(operand):
        raise DoubtError(_NEARLY)
    if not value.strip():
        raise DoubtError(_EMPTY)
    takes_other_types = "number" in types or "boolean" in types
    if takes_other_types and (NUMBER.fullmatch(operand) or operand.lower() in _BOOLEANS):  # It may read "05" as 5.
        raise DoubtError(_OTHER_TYPE)
    return False


def is_ordered(sign: str, value: object, operand: str) -> bool:
    if type_of(value) != "number":
        raise DoubtError("is not a number")
    return _compare_numbers(ORDERINGS[sign], value, operand)


def _compare_numbers(compare: Callable[[Any, Any], bool], value: Any, operand: str) -> bool:
    """A server may read the number exactly, or as a float."""
    if isinstance(value, int) and abs(value) < 2**53 and len(operand) < 15:
        return compare(value, float(operand))
    is_written_out = isinstance(value, msgspec.Raw)
    if len(value) > _MAX_DIGITS if is_written_out else abs(value) > 10**_MAX_DIGITS:
        raise DoubtError("has too many digits")
    digits = bytes(value).decode() if is_written_out else str(value)
    try:
        exactly = compare(Decimal(digits), Decimal(operand))
    except InvalidOperation:
        raise DoubtError("has too many digits") from None
    if exactly != compare(float(digits), float(operand)):
        raise DoubtError("has more digits than some servers read")
    return exactly


def is_like(value: object, pattern: str, filling: Filling) -> bool:
    text = _require_text(value)
    exact, loose, as_path = _globs(pattern, filling if "{" in pattern else None)
    if _leads_elsewhere(text) or ((pattern.startswith("/") or text.startswith("/")) and not is_plain_path(text)):
        raise DoubtError("is a path or URL that is not in its plain form")
    if exact.fullmatch(text):
        return True
    if not text.strip():
        raise DoubtError(_EMPTY)
    folded = loosely(text)
    if pattern.strip("*?/\\"):
        is_alike_as_path = any(map(as_path.fullmatch, _path_readings(folded)))
    else:
        is_alike_as_path = _has_separators_of(pattern, folded)
    if is_alike_as_path or loose.fullmatch(folded) or loose.fullmatch(folded.rstrip("/")):
        raise DoubtError(
            "matches the rule's pattern only in another case or form, or with a space or one of :,; for a *"
        )
    return False


def _leads_elsewhere(value: str) -> bool:
    if _LEADS_ELSEWHERE.search(value):
        return True
    return not value.isascii() and bool(_LEADS_ELSEWHERE.search(_folded(value)))


@functools.lru_cache(2000)
def _globs(pattern: str, filling: Filling | None) -> tuple[re.Pattern[str], ...]:
    """For the exact value, for one in another case or form, and for a path with other separators."""
    return (
        _compile_glob(pattern, filling, r"[^:,;\s]", str),
        _compile_glob(pattern, filling, ".", _folded),
        _compile_glob(pattern, filling, ".", lambda literal: _with_single_slashes(_folded(literal))),
    )


def _has_separators_of(pattern: str, value: str) -> bool:
    """For a pattern of only separators and wildcards. In a value that has a backslash, both separators are alike."""
    _, with_slashes, _ = _globs(pattern.replace("\\", "/"), None)
    return "\\" in value and bool(with_slashes.fullmatch(value.replace("\\", "/")))


def _path_readings(value: str) -> set[str]:
    """The paths that a lax server might take it for."""
    path = _with_single_slashes(value)
    relative = "/".join(_loose_segments(_WINDOWS_STREAM.sub("", path).lstrip("'\"")))
    return {path, path.strip("/"), f"/{path.lstrip('/')}", relative, f"/{relative}"}


def _with_single_slashes(part: str) -> str:
    return _SEPARATORS.sub("/", part)


def _compile_glob(pattern: str, filling: Filling | None, wild: str, fold: Callable[[str], str]) -> re.Pattern[str]:
    def translate(between_stars: str) -> str:
        literals = [filling.put_into(part) if filling else part for part in between_stars.split("?")]
        return wild.join(re.escape(fold(literal)) for literal in literals)

    first, *others = map(translate, pattern.split("*"))
    # Atomic groups, so that no value makes the match try every way to share itself out among the stars.
    middle = "".join(f"(?>{wild}*?{piece})" for piece in others[:-1])
    return re.compile(first + middle + (f"{wild}*{others[-1]}" if others else ""))


def is_plain_path(path: str) -> bool:
    is_in_one_form = path.isascii() or unicodedata.is_normalized("NFKC", path)
    return path.startswith("/") and path == path.strip() and is_in_one_form and not _NOT_PLAIN_IN_PATH.search(path)


def _why_not_plain(path: str) -> str:
    found = _NOT_PLAIN_IN_PATH.search(path) if path.startswith("/") else None
    if found and len(found[0]) <= 3:  # A longer part of a value is never repeated, since it may hold instructions.
        return f"is not a plain absolute path: a server might expand or resolve its {found[0]!r}"
    return "is not a plain absolute path: write it from /, with no .., // or escapes"


def is_under(value: object, folder: str, filling: Filling) -> bool:
    path = _require_text(value)
    if not is_plain_path(path):
        raise DoubtError(_why_not_plain(path))
    filled = filling.put_into(folder)
    if filled is not folder and (filled.count("/") != folder.count("/") or not is_plain_path(filled)):
        raise DoubtError("must be compared with a folder that the caller's organization cannot name")
    if f"{path}/".startswith(f"{filled.rstrip('/')}/"):
        return True
    for segment, of_folder in zip(_loose_segments(path), _loose_segments(filled), strict=False):
        if segment != of_folder and not _WILDCARD_IN_PATH.search(segment):
            return False
        if "**" in segment:
            break
    raise DoubtError(f"holds {filled}, or could be read as a path there")


def _loose_segments(path: str) -> list[str]:
    """Windows drops dots and spaces at the end of a name, and server-filesystem a quote at the end of a path."""
    trimmed = (segment.rstrip(". '\"") for segment in loosely(path).split("/"))
    return [segment for segment in trimmed if segment]


def is_at_host(value: object, host: str, filling: Filling) -> bool:
    url = _require_text(value)
    found = _URL.fullmatch(url)
    if found is None or url.count("://") > 1:
        raise DoubtError(
            "is not one plain http or https URL: write it in ASCII, with other characters percent-encoded, and with "
            "no user name or other URL in it"
        )
    return _is_host(found[1], host, filling)


def is_at_domain(value: object, domain: str, filling: Filling) -> bool:
    found = _ADDRESS.fullmatch(_require_text(value))
    if found is None:
        raise DoubtError("is not one plain address, such as name@example.com")
    return _is_host(found[1], domain, filling)


def _is_host(host: str, pattern: str, filling: Filling) -> bool:
    wanted = filling.put_into(pattern.removeprefix("*")).lower()
    if wanted.count(".") != pattern.count("."):
        raise DoubtError("must be compared with a host that the caller's organization cannot name")
    is_it = host.lower().endswith(wanted) if pattern.startswith("*.") else host.lower() == wanted
    if is_it and not host.endswith(wanted):
        raise DoubtError(_NEARLY)
    return is_it
