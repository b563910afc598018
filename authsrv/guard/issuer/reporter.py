"""Telling authsrv's attempt timeline what happened here. It needs the resource's secret, and never delays a request."""

from typing import Any

from cachetools import TTLCache

from authsrv import clock
from authsrv.guard.issuer.client import Issuer
from authsrv.guard.issuer.uploads import UploadLoop
from authsrv.guard.refusals import SignedTokenRefusal
from authsrv.guard.shares import SharedCap
from authsrv.protocol import text
from authsrv.protocol.errors import Refusal
from authsrv.protocol.reasons import Reason

GATHER_FOR = 0.5
"""The seconds for which events are collected before they are sent together."""
_MAX_QUEUED = 50
_REPORTED_REASONS: tuple[Reason, ...] = (
    "wrong audience",
    "missing scope",
    "unlisted operation",
    "foreign origin",
    "share used up",
)


class Reporter:
    def __init__(self, issuer: Issuer) -> None:
        self.sending = UploadLoop("timeline", self._has_unsent, self._send, lambda: GATHER_FOR)
        self._issuer = issuer
        self._queue: list[dict[str, Any]] = []
        self._recently_queued: TTLCache[tuple[object, ...], bool] = TTLCache(maxsize=2000, ttl=300, timer=clock.ticks)
        self._room = SharedCap(_MAX_QUEUED)
        self._has_to_announce = False

    def report_startup(self) -> None:
        """Send an empty report, so that authsrv hears from this resource, or a wrong secret is logged."""
        if self._issuer.secret:
            self._has_to_announce = True
            self.sending.start()

    def report_tool_call(self, grant_id: object, tool: str) -> None:
        if self._issuer.secret:
            self._enqueue({"gid": grant_id, "detail": text.clean(tool)}, duplicate_key=(grant_id,))

    def report_refusal(self, refusal: Refusal) -> None:
        if refusal.reason not in _REPORTED_REASONS:
            return
        grant_id = refusal.claims.get("gid") if isinstance(refusal, SignedTokenRefusal) else None
        event = {
            "gid": grant_id,
            "reason": refusal.reason,
            "description": text.clean(refusal.description),
            "remedy": text.clean(refusal.remedy),
            "sent": text.clean(refusal.sent),
            "expected": text.clean(refusal.expected),
        }
        self._enqueue(event, duplicate_key=(grant_id, refusal.reason, event["expected"]))

    def report_upstream_failure(self, grant_id: object, failure: Refusal) -> None:
        """For the proxy."""
        event = {
            "gid": grant_id,
            "reason": failure.reason,
            "description": text.clean(failure.description),
            "remedy": text.clean(failure.remedy, 1000),
            "detail": text.clean(failure.detail, 1000),
        }
        self._enqueue(event, duplicate_key=(grant_id, failure.reason, failure.remedy))

    def _enqueue(self, event: dict[str, Any], duplicate_key: tuple[object, ...]) -> None:
        if not self._issuer.secret or duplicate_key in self._recently_queued:
            return
        if not self._room.take(str(event["gid"])):  # All who have no grant count as one.
            return
        self._recently_queued[duplicate_key] = True
        self._queue.append(event)
        self.sending.start()

    def _has_unsent(self) -> bool:
        return self._has_to_announce or bool(self._queue)

    async def _send(self) -> None:
        """Events that cannot be sent are dropped: the timeline only helps to explain failures."""
        events = self._queue
        self._queue = []
        self._room = SharedCap(_MAX_QUEUED)
        self._has_to_announce = False
        await self._issuer.request("POST", "/activity", json={"events": events, "knows_tool_rules": True})
