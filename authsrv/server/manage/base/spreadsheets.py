"""A list as CSV, for the console's exports and the command line."""

import csv
import functools
import io
from collections.abc import Iterable

from authsrv.protocol import jsontext, text
from authsrv.server.manage.base.listing import View

MARK = "\ufeff"
"""At the start of a file, it makes Excel read UTF-8."""
_escaped = functools.lru_cache(512)(text.escape_csv_cell)  # Long lists of tools come up in row after row.


def heading(view: type[View]) -> str:
    return ",".join(view.model_fields) + "\r\n"


def rows(items: Iterable[View]) -> str:
    written = io.StringIO()
    writer = csv.writer(written, quoting=csv.QUOTE_ALL)
    writer.writerows(map(_cell, item.model_dump(mode="json").values()) for item in items)
    return written.getvalue()


def _cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, dict):
        value = jsontext.encode_message(value).decode()
    elif isinstance(value, list):
        value = ", ".join(value)
    return _escaped(str(value))
