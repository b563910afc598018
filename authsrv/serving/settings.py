"""What the server's settings and the proxy's have in common."""

import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator

from authsrv.protocol import text
from authsrv.protocol.errors import InputError

PREFIX = "AUTHSRV_"
KEEP_ALIVE = 130
"""The default for idle connections. Caddy reuses one for 2 minutes, and gives 502 if we close it at that moment."""


def _duration(value: object) -> object:
    if isinstance(value, bool):
        raise InputError("write seconds, or a number with s, m, h, d or w, as in 15m")
    return text.parse_duration(value) if isinstance(value, str) else value


Duration = Annotated[int, BeforeValidator(_duration)]
LogFormat = Annotated[Literal["auto", "text", "json"], BeforeValidator(lambda value: str(value).strip().lower())]


def config_file(named_by_flag: Path | None) -> Path:
    """The server's file of settings, which need not exist."""
    return named_by_flag or Path(os.environ.get(f"{PREFIX}CONFIG") or "authsrv.toml")
