"""Log output, as plain lines for a terminal or as JSON for a log collector."""

import json
import logging
import sys
from collections.abc import Callable
from datetime import UTC, datetime


class _JsonFormatter(logging.Formatter):
    def __init__(self, request_id: Callable[[], str | None]) -> None:
        super().__init__()
        self._request_id = request_id

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "request_id": self._request_id(),
            "exception": record.exc_info and self.formatException(record.exc_info),
        }
        present = {name: value for name, value in entry.items() if value}
        # A caller adds fields of its own with extra={"fields": ...}.
        return json.dumps(present | getattr(record, "fields", {}))


def configure(log_format: str, request_id: Callable[[], str | None]) -> None:
    """`request_id` gives the id of the request that is being served, if any."""
    handler = logging.StreamHandler()
    as_json = log_format == "json" or (log_format == "auto" and not sys.stderr.isatty())
    as_text = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(_JsonFormatter(request_id) if as_json else as_text)
    # Libraries stay at WARNING, because they log URLs and tokens at lower levels.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("authsrv").setLevel(logging.INFO)
