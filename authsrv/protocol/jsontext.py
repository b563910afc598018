"""JSON that means the same to every parser."""

import json
import re
from typing import Any, NoReturn

from authsrv.protocol.errors import InputError

MAX_DEPTH = 32
MAX_VALUES = 200_000
_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) != len(pairs):
        seen: set[str] = set()
        for name, _ in pairs:
            if name in seen:
                raise InputError(f"the JSON member {name[:60]!r} appears twice")
            seen.add(name)
    return members


def _not_json(constant: str) -> NoReturn:
    raise InputError(f"{constant} is not JSON")


_ENCODER = json.JSONEncoder(separators=(",", ":"))
_DECODER = json.JSONDecoder(object_pairs_hook=_unique, parse_constant=_not_json)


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
    """Long strings are cheap to parse. Millions of tiny values would hold the process for seconds."""

    def count(some: bytes) -> int:
        return some.count(b",") + some.count(b"[") + some.count(b"{")

    return count(raw) > MAX_VALUES and count(_STRING.sub(b"", raw, count=2 * MAX_VALUES)) > MAX_VALUES


def loads(raw: bytes, max_depth: int = MAX_DEPTH) -> Any:
    """Unlike `json.loads`, refuse UTF-16, NaN, repeated members and deep nesting. A byte-order mark may lead."""
    if len(raw) > MAX_VALUES and _has_too_many_values(raw):
        raise InputError(f"the JSON holds more than {MAX_VALUES:,} values")
    try:
        source = raw.decode().removeprefix("\ufeff")
        # raw_decode is the quicker, and decode the one that copes with white space around the value.
        value, end = _DECODER.raw_decode(source) if source[:1] == "{" else (None, -1)
        if end != len(source):
            value = _DECODER.decode(source)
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
