"""Strict JSON parsing, which refuses input that parsers disagree about or that is costly to parse."""

import json
import re
from typing import Any, NoReturn

import msgspec

from authsrv.protocol.errors import InputError

MAX_DEPTH = 32
MAX_VALUES = 200_000
_MAX_INTEGER_DIGITS = 100
_BYTES_A_VALUE = 100
_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)


def _refuse_duplicate_members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) != len(pairs):
        seen: set[str] = set()
        for name, _ in pairs:
            if name in seen:
                raise InputError(f"the JSON member {name[:60]!r} appears twice")
            seen.add(name)
    return members


def _refuse_constant(constant: str) -> NoReturn:
    raise InputError(f"{constant} is not JSON")


def _exact_integer(digits: str) -> int | msgspec.Raw:
    """Python has no integer -0, and refuses to convert thousands of digits."""
    return msgspec.Raw(digits) if digits == "-0" or len(digits) > _MAX_INTEGER_DIGITS else int(digits)


_ENCODER = json.JSONEncoder(separators=(",", ":"))
_DECODER = json.JSONDecoder(object_pairs_hook=_refuse_duplicate_members, parse_constant=_refuse_constant)
_EXACT_DECODER = json.JSONDecoder(
    object_pairs_hook=_refuse_duplicate_members,
    parse_constant=_refuse_constant,
    parse_float=msgspec.Raw,
    parse_int=_exact_integer,
)
_REPLY_DECODER = json.JSONDecoder(parse_constant=msgspec.Raw, parse_float=msgspec.Raw, parse_int=_exact_integer)


_QUICK_DECODER = msgspec.json.Decoder(float_hook=msgspec.Raw)
_MAX_QUICK = 4096


def _load_quickly(raw: bytes) -> Any:
    """What the exact decoder would give, in a fraction of its time. None if that one must decide.

    msgspec keeps only the last of two members with one name. Each member has a colon, so none was lost if the value has
    as many colons, when it is written out again, as the input had. An integer of any length is an `int` here.
    """
    may_have_escaped_colon = raw.find(b"\\u003") >= 0
    may_have_negative_zero = raw.find(b"-0") >= 0
    if len(raw) > _MAX_QUICK or may_have_escaped_colon or may_have_negative_zero:
        return None
    try:
        value = _QUICK_DECODER.decode(raw)
        return value if msgspec.json.encode(value).count(b":") == raw.count(b":") else None
    except (ValueError, RecursionError):
        return None


def _deeper_than(value: object, limit: int) -> bool:
    level = [value]
    for _ in range(limit):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
        if not level:
            return False
    return True


def _has_too_many_values(raw: bytes) -> bool:
    """Estimate the number of values without parsing. Millions of tiny values would block the process for seconds."""
    if _count_separators(raw) <= MAX_VALUES:
        return False
    # Punctuation inside strings does not count, since long strings are cheap to parse.
    without_strings = _STRING.sub(b"", raw, count=2 * MAX_VALUES)
    return _count_separators(without_strings) > MAX_VALUES


def _count_separators(raw: bytes) -> int:
    return raw.count(b",") + raw.count(b"[") + raw.count(b"{")


def memory_when_parsed(raw: bytes) -> int:
    """At most about this many bytes. One character beyond U+FFFF makes all in its string take four."""
    bytes_a_character = 1 if raw.isascii() and b"\\u" not in raw else 4
    return bytes_a_character * len(raw) + _BYTES_A_VALUE * min(_count_separators(raw), MAX_VALUES)


def _decode(decoder: json.JSONDecoder, source: str) -> Any:
    # `raw_decode` is faster, but only `decode` handles white space around the value and refuses trailing text.
    if source[:1] == "{":
        value, end = decoder.raw_decode(source)
        if end == len(source):
            return value
    return decoder.decode(source)


def loads(raw: bytes, max_depth: int = MAX_DEPTH, *, exact: bool = False) -> Any:
    """Parse UTF-8 JSON, with or without a byte-order mark. Refuse NaN, duplicate members and deep nesting.

    With `exact`, a number that is not a plain integer stays as it was written, for `encode_message` to write back.
    """
    if len(raw) > MAX_VALUES and _has_too_many_values(raw):
        raise InputError(f"the JSON holds more than {MAX_VALUES:,} values")
    try:
        value = _load_quickly(raw) if exact else None
        if value is None:
            value = _decode(_EXACT_DECODER if exact else _DECODER, raw.decode().removeprefix("\ufeff"))
    except UnicodeDecodeError:
        raise InputError("the JSON is not encoded as UTF-8") from None
    except json.JSONDecodeError as error:
        raise InputError(f"the JSON is broken at line {error.lineno}, column {error.colno}: {error.msg}") from None
    except RecursionError:
        raise InputError(f"the JSON is nested deeper than {max_depth} levels") from None
    except InputError:
        raise
    except ValueError:
        raise InputError("the JSON holds a number with too many digits") from None
    if raw.count(b"{") + raw.count(b"[") > max_depth and _deeper_than(value, max_depth):
        raise InputError(f"the JSON is nested deeper than {max_depth} levels")
    return value


def load_object(raw: bytes) -> dict[str, Any]:
    value = loads(raw)
    if not isinstance(value, dict):
        raise InputError("the JSON is not an object")
    return value


def dumps(value: object) -> bytes:
    return _ENCODER.encode(value).encode()


def load_reply(source: bytes | str) -> Any:
    """Parse what an MCP server wrote, as leniently as its clients do. Numbers stay as they were written."""
    text = source if isinstance(source, str) else source.decode("utf-8-sig", errors="surrogatepass")
    return _REPLY_DECODER.decode(text)


def encode_message(value: object) -> bytes:
    """Compact JSON in UTF-8. Each `msgspec.Raw` in the value is written as it is. Raises InputError."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # JavaScript writes half of a surrogate pair when it cuts a string short.
        try:
            return _encode_with_escapes(value)
        except RecursionError:
            raise InputError("it is nested too deeply") from None
    except RecursionError:
        raise InputError("it is nested too deeply") from None


def _encode_with_escapes(value: object) -> bytes:
    if isinstance(value, dict):
        members = [dumps(name) + b":" + _encode_with_escapes(member) for name, member in value.items()]
        return b"{" + b",".join(members) + b"}"
    if isinstance(value, list):
        return b"[" + b",".join(map(_encode_with_escapes, value)) + b"]"
    return bytes(value) if isinstance(value, msgspec.Raw) else dumps(value)
