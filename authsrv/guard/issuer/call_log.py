"""Sending calls to authsrv's call log, in batches from a bounded queue. It never delays a request."""

import asyncio
from collections import deque
from contextlib import suppress

import msgspec

from authsrv import clock
from authsrv.guard.background import SharedTask
from authsrv.guard.issuer.client import Issuer, UnreachableError
from authsrv.guard.log import log
from authsrv.protocol import secret
from authsrv.protocol.mcp import calls
from authsrv.protocol.mcp.calls import Batch, Call
from authsrv.protocol.mcp.tool_rules import Limiter, ToolRule

MAX_QUEUED = 20_000
GATHER_FOR = 0.5
RETRY_AFTER = 2
_LAST_TRY_WITHIN = 2
# No rule limits refused calls, so without this anyone could push the whole log out.
_LIMITS_ON_REFUSALS = (ToolRule("logged refusals", "*", per_minute=300),)


class CallLog:
    def __init__(self, issuer: Issuer) -> None:
        self._sending = SharedTask(self._send_until_empty)
        self._issuer = issuer
        self._queue: deque[Call] = deque()
        self._dropped = 0
        self._refusals = Limiter()
        self._sender = ""
        self._next_number = 0
        self._unconfirmed: Batch | None = None
        """It is sent as it is until authsrv has confirmed it."""
        self._failing = False

    def add(self, call: Call) -> None:
        if not self._queue:
            self._sending.start()
        if call.cause and self._refusals.take(call.subject, _LIMITS_ON_REFUSALS, call.at):
            self._dropped += 1
        elif len(self._queue) >= MAX_QUEUED:
            if not self._dropped:
                log.warning("The call log's queue is full, so calls are dropped from it. authsrv will show how many.")
            self._dropped += 1
        else:
            self._queue.append(call)

    def keep_sending(self) -> None:
        """Start sending again, if the event loop that was sending has gone."""
        if self._has_unsent():
            self._sending.start()

    async def flush(self) -> None:
        """Send what is queued now, without waiting for more. Call this before the process ends."""
        await self._sending.stop()
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_TRY_WITHIN):
                while self._has_unsent() and await self._send_batch():
                    pass

    def discard(self) -> None:
        self._queue.clear()
        self._dropped = 0
        self._unconfirmed = None

    def _has_unsent(self) -> bool:
        return bool(self._unconfirmed or self._queue or self._dropped)

    async def _send_until_empty(self) -> None:
        while self._has_unsent():
            if len(self._queue) < calls.MAX_BATCH:
                await asyncio.sleep(GATHER_FOR)
            if self._has_unsent() and not await self._send_batch():
                await asyncio.sleep(RETRY_AFTER)

    async def _send_batch(self) -> bool:
        """Return False if it must be sent again."""
        batch = self._unconfirmed = self._unconfirmed or self._next_batch()
        batch.sent_at = clock.ticks()
        try:
            await self._issuer.upload("/calls", msgspec.json.encode(batch))
        except UnreachableError as error:
            if not self._failing:
                cause = "It refused the secret: give the guard this resource's current one." if error.refused else error
                log.warning("Cannot send to authsrv's call log, and will try again. %s", cause)
            self._failing = True
            if error.status in (400, 413):  # It would be refused for ever, and hold up all later calls.
                batch.dropped += len(batch.calls)
                batch.calls = []
            return False
        self._failing = False
        self._unconfirmed = None
        return True

    def _next_batch(self) -> Batch:
        self._sender = self._sender or secret.new_id()  # Not made earlier, since workers may be forked from one guard.
        taken = [self._queue.popleft() for _ in range(min(len(self._queue), calls.MAX_BATCH))]
        batch = Batch(self._sender, self._next_number, self._dropped, taken)
        self._next_number += self._dropped + len(taken)
        self._dropped = 0
        return batch
