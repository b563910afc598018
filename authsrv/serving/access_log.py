"""Giving each HTTP request an id, and recording its status and its duration."""

import itertools
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.types import Message, Send

from authsrv import clock
from authsrv.protocol import secret

log = logging.getLogger("authsrv.access")


class LoggedRequest:
    __slots__ = ("_send", "id", "started_at", "status")

    def __init__(self, request_id: str, send: Send) -> None:
        self.id = request_id
        self.status = 499  # As in nginx: the client left before there was a response.
        self.started_at = clock.ticks()
        self._send = send

    def send(self, message: Message) -> Awaitable[None]:
        """An ASGI `send` that notes the status, and tells the client the id."""
        if "status" in message:
            self.status = message["status"]
            message = {**message, "headers": [*message["headers"], (b"x-request-id", self.id.encode())]}
        return self._send(message)


class AccessLog:
    def __init__(self, label: str, histogram_for: Callable[[str, int], Any], *, prints_lines: bool) -> None:
        """`label` names what requests are grouped by. `histogram_for` takes such a group and a status."""
        self._label = label
        self._histogram_for = histogram_for
        self._prints_lines = prints_lines
        process_prefix = secret.new_id()[:8]
        self._ids = (f"{process_prefix}-{number}" for number in itertools.count())

    def begin(self, send: Send) -> LoggedRequest:
        return LoggedRequest(next(self._ids), send)

    def end(self, request: LoggedRequest, method: str, group: str) -> None:
        seconds = clock.ticks() - request.started_at
        self._histogram_for(group, request.status).observe(seconds)
        if self._prints_lines:
            fields = {"method": method, self._label: group, "status": request.status, "ms": round(seconds * 1000, 1)}
            log.info("%s %s %s", method, group or "other", request.status, extra={"fields": fields})
