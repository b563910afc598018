"""The headers in which an upstream is sent a credential."""

import re

from authsrv.protocol.errors import InputError

LOOP = "x-loop-token"
"""It goes with each request to a stored upstream, so that authsrv knows one that comes back to it."""
LOOP_DETECTED = 508
_RESERVED = re.compile(
    f"x-authsrv-.*|mcp-.*|content-.*|accept.*|host|connection|transfer-encoding|last-event-id|proxy-.*|{LOOP}"
)


def is_one_ascii_line(value: object) -> bool:
    return isinstance(value, str) and value.isascii() and value.isprintable()


def parse_name(option: str, given: object) -> str:
    header = str(given).strip().lower()
    # CGI and WSGI servers do not tell an underscore from a dash.
    if not re.fullmatch(r"[a-z0-9_-]+", header) or _RESERVED.fullmatch(header.replace("_", "-")):
        raise InputError(f"{option}: {header!r} is not the name of a header that can carry a credential")
    return header


def value_for(header: str, credential: str, prefix: str | None = None) -> str:
    """Without a prefix, a credential in Authorization gets "Bearer", unless it starts with a scheme of its own."""
    if prefix is None:
        prefix = "Bearer" if header == "authorization" and " " not in credential else ""
    return f"{prefix} {credential}".strip()
