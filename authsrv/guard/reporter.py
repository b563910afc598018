"""Telling authsrv's attempt timeline what happened here. It needs the resource's secret, and never delays a request."""

import asyncio
from typing import Any

from cachetools import TTLCache

from authsrv import clock
from authsrv.guard.issuer import Issuer, Shared, UnreachableError, log
from authsrv.protocol import text
from authsrv.protocol.errors import Refusal

GATHER_FOR = 0.5
_QUEUED = 50
_WORTH_TELLING = ("wrong audience", "missing scope", "unlisted operation", "foreign origin")


class Reporter:
    def __init__(self, issuer: Issuer) -> None:
        self.sending = Shared(self._send)
        self._issuer = issuer
        self._queue: list[dict[str, Any]] = []
        self._told: TTLCache[tuple[object, ...], bool] = TTLCache(2000, 300, clock.ticks)
        self._failing = False

    def tool_called(self, gid: object, tool: str) -> None:
        self._add((gid,), {"gid": gid, "detail": text.clean(tool)})

    def refused(self, refusal: Refusal) -> None:
        gid = (getattr(refusal, "claims", None) or {}).get("gid")
        # Strangers may fill only part of the queue.
        if refusal.reason in _WORTH_TELLING and (gid or len(self._queue) < _QUEUED // 5):
            facts = {name: text.clean(getattr(refusal, name)) for name in ("description", "remedy", "sent", "expected")}
            self._add((gid, refusal.reason, facts["expected"]), {"gid": gid, "reason": refusal.reason, **facts})

    def _add(self, key: tuple[object, ...], event: dict[str, Any]) -> None:
        if self._issuer.secret and key not in self._told and len(self._queue) < _QUEUED:
            self._told[key] = True
            self._queue.append(event)
            self.sending.start()

    def say_hello(self) -> None:
        if self._issuer.secret:
            self.sending.start()

    async def _send(self) -> None:
        while True:
            await asyncio.sleep(GATHER_FOR)
            events, self._queue = self._queue, []
            try:
                await self._issuer.ask("POST", "/activity", json={"events": events})
                self._failing = False
            except UnreachableError as error:
                if not self._failing:
                    log.warning("Cannot report to authsrv's timeline. Is secret= this resource's? %s", error)
                self._failing = True
            if not self._queue:
                return
