"""Parsing a TOML file, whichever encoding and line endings the editor saved it with."""

import tomllib
from contextlib import suppress
from typing import Any

from authsrv.protocol import text
from authsrv.protocol.errors import InputError


def loads(raw: bytes, name: str) -> dict[str, Any]:
    try:
        source = text.decode_file(raw).replace("\r\n", "\n").replace("\r", "\n")
        with suppress(tomllib.TOMLDecodeError):
            return tomllib.loads(source)
        return tomllib.loads(source.replace("\xa0", " "))  # Text copied from a web page has no-break spaces.
    except (tomllib.TOMLDecodeError, InputError, RecursionError) as error:
        raise InputError(f"{name} is not valid TOML: {error}") from None
