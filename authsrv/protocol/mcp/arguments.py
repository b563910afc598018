"""A tool's arguments: those that its schema declares, and the values that one call has for them.

An argument goes by its dotted path, such as `options.branch`. A path may lead through a list of objects.
"""

import json
import re
import unicodedata
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from authsrv.protocol import text
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp.jsonrpc import JsonObject, fold, object_at

Declared = Mapping[str, str]
"""For each path, the types that it may have, with spaces between them. `string[]` is a list of strings."""

MAX_DECLARED = 100
MAX_PATH = 100
MAX_VALUES = 1000
MAX_TEXT = 4096
MAX_TOTAL_TEXT = 65_536
"""These three are for one argument of one call. Past any of them, it is doubtful."""
_MAX_DEPTH = 4
_MAX_ALTERNATIVES = 50
_MAX_PROPERTIES = 1000
_MAX_KEYS = 1000
_MAX_MARKS = 30
"""In a row, as in Unicode's stream-safe format. Normalizing more takes quadratic time."""
_TYPES = {"string": "string", "number": "number", "integer": "number", "boolean": "boolean", "object": "object"}
_ANY_TYPE = frozenset(_TYPES.values())
_ANYTHING = " ".join(sorted(_ANY_TYPE | {f"{name}[]" for name in _ANY_TYPE}))
_NAME = re.compile(r"[^\s.|=<>!,'\"]+")


class DoubtError(Exception):
    """A value cannot be judged. The message follows the argument's name, as in `is missing`."""


def parse_paths(typed: str) -> tuple[str, ...]:
    """One path, or several with `|` between them."""
    paths = [path.strip() for path in typed.split("|")]
    for path in paths:
        if not is_path(path):
            raise InputError(
                f"{text.clean(path, 60)!r} is not an argument's name. Write one such as path, or options.branch, "
                "and | between several"
            )
    return tuple(dict.fromkeys(paths))


def is_path(path: str) -> bool:
    return len(path) <= MAX_PATH and path.isprintable() and all(map(_NAME.fullmatch, path.split(".")))


# What a schema declares


def declared_by(schema: object) -> dict[str, str]:
    """The outermost come first. If even those are too many, none is declared, so that all are in doubt."""
    root = object_at(schema)
    declared: dict[str, str] = {}
    holders = deque([("", _alternatives([root], root))])
    while holders:
        prefix, holder = holders.popleft()
        of_each = [object_at(alternative, "properties") for alternative in holder]
        if len(declared) + sum(map(len, of_each)) > _MAX_PROPERTIES:
            continue
        names = dict.fromkeys(name for properties in of_each for name in properties)
        if len(declared) + len(names) > MAX_DECLARED:
            continue
        for name in names:
            path = prefix + name
            if "." in name or not is_path(path):
                continue
            itself = _alternatives([properties[name] for properties in of_each if name in properties], root)
            items = _alternatives([one["items"] for one in itself if "items" in one], root)
            declared[path] = _types(itself, items)
            if path.count(".") + 1 < _MAX_DEPTH:
                holders.append((f"{path}.", itself + items))
    return declared


def _alternatives(schemas: Iterable[object], root: JsonObject) -> list[JsonObject]:
    """These schemas, and those that they refer to or combine."""
    found: dict[int, JsonObject] = {}
    waiting = deque(schemas)
    while waiting and len(found) < _MAX_ALTERNATIVES:
        schema = waiting.popleft()
        if not isinstance(schema, dict) or id(schema) in found:
            continue
        found[id(schema)] = schema
        waiting.append(_resolve(schema.get("$ref"), root))
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(schema.get(keyword), list):
                waiting.extend(schema[keyword][:_MAX_ALTERNATIVES])
    return list(found.values())


def _resolve(reference: object, root: JsonObject) -> object:
    """Follow a JSON Pointer (RFC 6901) within the schema. None if it leads nowhere."""
    if not isinstance(reference, str) or len(reference) > 10 * MAX_PATH or not f"{reference}/".startswith("#/"):
        return None
    found: object = root
    for step in reference.split("/")[1:]:
        if isinstance(found, list):
            found = {str(place): item for place, item in enumerate(found[:_MAX_ALTERNATIVES])}
        found = object_at(found).get(step.replace("~1", "/").replace("~0", "~"))
    return found


def _types(itself: list[JsonObject], items: list[JsonObject]) -> str:
    named = _named_types(itself)
    if named <= {"null"}:  # pydantic names no other type for `Any | None`.
        return _ANYTHING
    types = {_TYPES[name] for name in named if name in _TYPES}
    if "array" in named:
        of_items = {_TYPES[name] for name in _named_types(items) if name in _TYPES} or _ANY_TYPE
        types |= {f"{name}[]" for name in of_items}
    return " ".join(sorted(types))


def _named_types(schemas: list[JsonObject]) -> set[str]:
    named = [schema["type"] for schema in schemas if "type" in schema]
    return {str(name) for one in named for name in (one if isinstance(one, list) else [one])}


# What a call has


def values_at(arguments: object, path: str, declared: Declared) -> list[Any]:
    """Each is a string, a boolean, or a number as `jsontext` gives it. Raises DoubtError."""
    values = [arguments]
    prefix = ""
    for name in path.split("."):
        types = declared.get(prefix + name, _ANYTHING).split()
        found: list[Any] = []
        for holder in values:
            found += _of_type(_member(holder, name, prefix, path, declared), types)
            if len(found) > MAX_VALUES:
                raise DoubtError(f"has more than {MAX_VALUES:,} values")
        values = found
        prefix += f"{name}."
    total = 0
    for value in values:
        if isinstance(value, str):
            total += len(value)
            _check_text(value, total)
        elif isinstance(value, dict):
            raise DoubtError("is an object")
    return values


def _member(holder: object, name: str, prefix: str, path: str, declared: Declared) -> object:
    if not isinstance(holder, dict) or holder.get(name) is None:
        raise DoubtError("is missing")  # The server may fill in a default.
    if lookalikes(holder, name, prefix, declared) or (path != prefix + name and path.removeprefix(prefix) in holder):
        raise DoubtError("is beside a key that could be mistaken for it")
    return holder[name]


def lookalikes(holder: JsonObject, name: str, prefix: str, declared: Declared) -> list[str]:
    """The undeclared keys that some server would take for this one. Raises DoubtError if there are too many keys."""
    if len(holder) > _MAX_KEYS:
        raise DoubtError("is among too many others")
    undeclared = [key for key in holder if key != name and ("." in key or prefix + key not in declared)]
    return [key for key in undeclared if len(key) > 10 * MAX_PATH or fold(key) == fold(name)]


def type_of(value: object) -> str:
    if isinstance(value, str):
        return "string"
    if isinstance(value, bool):
        return "boolean"
    if isinstance(value, dict):
        return "object"
    return "other" if value is None or isinstance(value, list) else "number"


def _of_type(value: object, types: list[str]) -> list[Any]:
    if not isinstance(value, list):
        if type_of(value) not in types:
            raise DoubtError("is not of the type that the tool declares")
        return [value]
    if not value:
        raise DoubtError("is an empty list")
    if len(value) <= MAX_VALUES and not all(f"{type_of(item)}[]" in types for item in value):
        raise DoubtError("is not of the type that the tool declares")
    return value


def _check_text(value: str, total: int) -> None:
    if len(value) > MAX_TEXT or total > MAX_TOTAL_TEXT:
        raise DoubtError("is too long to be judged")
    if not value.isprintable():
        raise DoubtError("has a line break, or a character that cannot be seen")
    if not value.isascii() and _has_too_many_marks(value):
        raise DoubtError("has too many combining marks in a row")
    # The Python SDK turns such a string into a list, an object or None, after we have judged it.
    if value.lstrip().startswith(("[", "{", '"', "null")) and _is_json(value):
        raise DoubtError("is a string that holds JSON")


def _has_too_many_marks(value: str) -> bool:
    marks = {char for char in set(value) if unicodedata.combining(unicodedata.normalize("NFKD", char)[0])}
    return bool(marks) and b"\1" * (_MAX_MARKS + 1) in bytes(map(marks.__contains__, value))


def _is_json(value: str) -> bool:
    try:
        json.loads(value, parse_int=str)
    except RecursionError:
        return True
    except ValueError:
        return False
    return True


def may_be_read(arguments: object, path: str, declared: Declared) -> bool:
    """For an undeclared path: whether the server might find a value there all the same."""
    first = path.partition(".")[0]
    if first in declared:  # The schema may leave its members open, or be too large for all to be kept.
        return True
    given = object_at(arguments)
    try:
        return given.get(first) is not None or path in given or bool(lookalikes(given, first, "", declared))
    except DoubtError:
        return True


def without(arguments: Any, paths: Iterable[str]) -> Any:
    """A copy that lacks these arguments."""
    for path in paths:
        arguments = _without(arguments, path.split("."))
    return arguments


def _without(holder: Any, names: list[str]) -> Any:
    if isinstance(holder, list):
        return [_without(item, names) for item in holder]
    if not isinstance(holder, dict) or names[0] not in holder:
        return holder
    others = {key: value for key, value in holder.items() if key != names[0]}
    return others | {names[0]: _without(holder[names[0]], names[1:])} if names[1:] else others
