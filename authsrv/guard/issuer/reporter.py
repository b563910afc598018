"""Telling authsrv's attempt timeline what happened here. It needs the resource's secret, and never delays a request."""

import asyncio
from typing import Any

from cachetools import TTLCache

from authsrv import clock
from authsrv.guard.background import SharedTask
from authsrv.guard.issuer.client import Issuer, UnreachableError
from authsrv.guard.log import log
from authsrv.guard.refusals import SignedTokenRefusal
from authsrv.protocol import text
from authsrv.protocol.errors import Refusal
from authsrv.protocol.reasons import Reason

GATHER_FOR = 0.5
"""The seconds for which events are collected before they are sent together."""
_MAX_QUEUED = 50
_MAX_QUEUED_WITHOUT_GRANT = 10  # Anyone can cause these, so they may fill only part of the queue.
_REPORTED_REASONS: tuple[Reason, ...] = ("wrong audience", "missing scope", "unlisted operation", "foreign origin")


class Reporter:
    def __init__(self, issuer: Issuer) -> None:
        self.sending = SharedTask(self._send)
        self._issuer = issuer
        self._queue: list[dict[str, Any]] = []
        self._recently_queued: TTLCache[tuple[object, ...], bool] = TTLCache(maxsize=2000, ttl=300, timer=clock.ticks)
        self._failing = False

    def report_startup(self) -> None:
        """Send an empty report, so that authsrv hears from this resource, or a wrong secret is logged."""
        if self._issuer.secret:
            self.sending.start()

    def report_tool_call(self, grant_id: object, tool: str) -> None:
        if self._issuer.secret:
            self._enqueue({"gid": grant_id, "detail": text.clean(tool)}, duplicate_key=(grant_id,))

    def report_refusal(self, refusal: Refusal) -> None:
        if refusal.reason not in _REPORTED_REASONS:
            return
        grant_id = refusal.claims.get("gid") if isinstance(refusal, SignedTokenRefusal) else None
        if not grant_id and len(self._queue) >= _MAX_QUEUED_WITHOUT_GRANT:
            return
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
        if not self._issuer.secret or duplicate_key in self._recently_queued or len(self._queue) >= _MAX_QUEUED:
            return
        self._recently_queued[duplicate_key] = True
        self._queue.append(event)
        self.sending.start()

    async def _send(self) -> None:
        while True:
            await asyncio.sleep(GATHER_FOR)
            events = self._queue
            self._queue = []
            try:
                await self._issuer.request("POST", "/activity", json={"events": events, "knows_tool_rules": True})
                self._failing = False
            except UnreachableError as error:
                if not self._failing:
                    log.warning("Cannot report to authsrv's timeline. Is secret= this resource's? %s", error)
                self._failing = True
            if not self._queue:
                return
