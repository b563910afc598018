"""The log: lines for a person at a terminal, or JSON for a collector."""

import json
import logging
import sys
from datetime import UTC, datetime

from authsrv.core.records import attempts


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        trail = attempts.current.get()
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "request_id": trail and trail.request_id,
            "exception": record.exc_info and self.formatException(record.exc_info),
        }
        return json.dumps({name: value for name, value in entry.items() if value} | getattr(record, "fields", {}))


def configure(form: str) -> None:
    handler = logging.StreamHandler()
    as_json = form == "json" or (form == "auto" and not sys.stderr.isatty())
    handler.setFormatter(_Json() if as_json else logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    # Only our own loggers go below WARNING: there, libraries log URLs and tokens.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("authsrv").setLevel(logging.INFO)
