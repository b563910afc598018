"""TOML as people save it."""

import tomllib
from typing import Any

from authsrv.protocol import text
from authsrv.protocol.errors import InputError


def loads(raw: bytes, name: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text.decode_file(raw).replace("\r\n", "\n").replace("\r", "\n"))
    except (tomllib.TOMLDecodeError, InputError, RecursionError) as error:
        raise InputError(f"{name} is not valid TOML: {error}") from None
