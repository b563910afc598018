"""Parsing a TOML file."""

import re
import tomllib
from typing import Any

from authsrv.protocol import text
from authsrv.protocol.errors import InputError

MAX_KEY_PARTS = 20
# tomllib's time and memory grow with the square of a dotted key's length.
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_TOO_LONG_KEY = re.compile(
    rf"(?:^|[\[{{,])(?:[ \t]*+{_KEY_PART}[ \t]*+\.){{{MAX_KEY_PARTS}}}",
    re.MULTILINE,
)


def loads(raw: bytes, name: str) -> dict[str, Any]:
    try:
        source = text.decode_file(raw)
        if too_long := _TOO_LONG_KEY.search(source):
            line = source.count("\n", 0, too_long.start()) + 1
            raise InputError(f"line {line} has a key of more than {MAX_KEY_PARTS} dotted parts")
        return tomllib.loads(source)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid TOML: {error}") from None
