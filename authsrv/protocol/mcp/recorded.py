"""The arguments that a rule keeps with a call: a JSON object from each one's path to its value."""

import json
from collections.abc import Iterable
from decimal import Decimal, InvalidOperation
from typing import Any

import msgspec

from authsrv.protocol import jsontext, text
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp.arguments import Declared, DoubtError, lookalikes

MAX_PER_RULE = 10
MAX_VALUE = 500
"""In characters. A longer value is kept as text that ends in CUT."""
MAX_TOTAL = 2000
"""In bytes, for one call."""
CUT = "…"


def encode(arguments: object, paths: Iterable[str], declared: Declared) -> str:
    """A declared argument that the call lacks is null. Empty if there is nothing to keep."""
    kept: dict[str, object] = {}
    for path in paths:
        value = _value_at(arguments, path.split("."), "", declared)
        if value is None and path not in declared:
            continue
        for shortened in (_shortened(value), CUT):
            if len(jsontext.encode_message(kept | {path: shortened})) <= MAX_TOTAL:
                kept[path] = shortened
                break
    return jsontext.encode_message(kept).decode() if kept else ""


def _value_at(holder: object, names: list[str], prefix: str, declared: Declared) -> object:
    """Where keys could be mistaken for the one that is named, it is an object with all of them."""
    if not names:
        return holder
    if isinstance(holder, list):  # A list of this many items is cut anyway.
        items = holder[:MAX_VALUE]
        return [_value_at(item, names, prefix, declared) if isinstance(item, dict) else CUT for item in items]
    if not isinstance(holder, dict):
        return None if holder is None else CUT  # The server may find the argument in a string of JSON.
    name, *inner = names
    try:
        others = lookalikes(holder, name, prefix, declared)
    except DoubtError:
        return CUT
    found = {key: _value_at(holder.get(key), inner, f"{prefix}{name}.", declared) for key in (name, *others)}
    return found if others else found[name]


def _shortened(value: object) -> object:
    if isinstance(value, str):
        return value if len(value) <= MAX_VALUE else value[:MAX_VALUE] + CUT
    encoded = jsontext.encode_message(value)
    return msgspec.Raw(encoded) if len(encoded) <= MAX_VALUE else encoded[:MAX_VALUE].decode(errors="ignore") + CUT


def is_usable(unverified: str) -> bool:
    try:
        return len(unverified) <= MAX_TOTAL and isinstance(jsontext.loads(unverified.encode(), 100, exact=True), dict)
    except InputError:
        return False


def for_showing(encoded: str) -> dict[str, Any]:
    """Characters that cannot be seen are spelt out, and a number that a float cannot hold is given as text."""
    return dict(_revealed(json.loads(encoded, parse_float=_float_or_text)))


def _float_or_text(digits: str) -> float | str:
    try:
        return float(digits) if Decimal(repr(float(digits))) == Decimal(digits) else digits
    except InvalidOperation:
        return digits


def _revealed(value: Any) -> Any:
    if isinstance(value, dict):
        return {text.reveal(key): _revealed(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(_revealed, value))
    return text.reveal(value) if isinstance(value, str) else value


def as_arguments(encoded: str, needed: Iterable[str], declared: Declared) -> dict[str, Any] | None:
    """A call's arguments, as far as conditions need them. None if one of those was not kept whole."""
    kept = jsontext.loads(encoded.encode(), 100, exact=True) if encoded else {}
    arguments: dict[str, Any] = {}
    for path in needed:
        *outer, name = path.split(".")
        is_in_a_list = any(declared.get(".".join(outer[: end + 1])) != "object" for end in range(len(outer)))
        if path not in kept or is_in_a_list or (isinstance(kept[path], str) and kept[path].endswith(CUT)):
            return None
        holder = arguments
        for step in outer:
            holder = holder.setdefault(step, {})
            if not isinstance(holder, dict):
                return None
        holder[name] = kept[path]
    return arguments
