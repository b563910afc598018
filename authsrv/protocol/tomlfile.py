"""Parsing a TOML file, whichever encoding and line endings the editor saved it with."""

import re
import tomllib
from contextlib import suppress
from typing import Any

from authsrv.protocol import text
from authsrv.protocol.errors import InputError

MAX_KEY_PARTS = 20
# tomllib's time and memory grow with the square of a dotted key's length.
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_TOO_LONG_KEY = re.compile(
    rf"(?:^|[\[{{,])(?:[ \t\xa0]*+{_KEY_PART}[ \t\xa0]*+\.){{{MAX_KEY_PARTS}}}",
    re.MULTILINE,
)


def loads(raw: bytes, name: str) -> dict[str, Any]:
    try:
        source = text.decode_file(raw).replace("\r\n", "\n").replace("\r", "\n")
        if too_long := _TOO_LONG_KEY.search(source):
            line = source.count("\n", 0, too_long.start()) + 1
            raise InputError(f"line {line} has a key of more than {MAX_KEY_PARTS} dotted parts")
        with suppress(tomllib.TOMLDecodeError):
            return tomllib.loads(source)
        return tomllib.loads(source.replace("\xa0", " "))  # Text copied from a web page has no-break spaces.
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid TOML: {error}") from None
