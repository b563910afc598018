"""Log output, as plain lines for a terminal or as JSON for a log collector."""

import json
import logging
import sys
from datetime import UTC, datetime

from authsrv.core.records import attempts


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        trail = attempts.current.get()  # The id and the timeline steps of the request being served, if any.
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "request_id": trail and trail.request_id,
            "exception": record.exc_info and self.formatException(record.exc_info),
        }
        present = {name: value for name, value in entry.items() if value}
        # A caller adds fields of its own with extra={"fields": ...}.
        return json.dumps(present | getattr(record, "fields", {}))


def configure(log_format: str) -> None:
    handler = logging.StreamHandler()
    as_json = log_format == "json" or (log_format == "auto" and not sys.stderr.isatty())
    handler.setFormatter(_JsonFormatter() if as_json else logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    # Libraries stay at WARNING, because they log URLs and tokens at lower levels.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("authsrv").setLevel(logging.INFO)
