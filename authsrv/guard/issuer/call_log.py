"""Sending calls to authsrv's call log, in batches from a bounded queue. It never delays a request."""

from collections import deque

import msgspec

from authsrv import clock
from authsrv.guard.issuer.client import Issuer, UnreachableError
from authsrv.guard.issuer.uploads import UploadLoop
from authsrv.guard.log import log
from authsrv.protocol import secret
from authsrv.protocol.mcp import calls
from authsrv.protocol.mcp.calls import Batch, Call
from authsrv.protocol.mcp.tool_rules import Limiter, ToolRule

MAX_QUEUED = 20_000
GATHER_FOR = 0.5
# No rule limits refused calls, so without this anyone could push the whole log out.
_LIMITS_ON_REFUSALS = (ToolRule("logged refusals", "*", per_minute=300),)


class CallLog:
    def __init__(self, issuer: Issuer) -> None:
        self.sending = UploadLoop("call log", self._has_unsent, self._send_batch, self._seconds_to_gather)
        self._issuer = issuer
        self._queue: deque[Call] = deque()
        self._dropped = 0
        self._refusals = Limiter()
        self._sender = ""
        self._next_number = 0
        self._unconfirmed: Batch | None = None
        """It is sent as it is until authsrv has confirmed it."""

    def add(self, call: Call) -> None:
        if not self._queue:
            self.sending.start()
        if call.cause and self._refusals.take(call.subject, _LIMITS_ON_REFUSALS, call.at):
            self._dropped += 1
        elif len(self._queue) >= MAX_QUEUED:
            if not self._dropped:
                log.warning("The call log's queue is full, so calls are dropped from it. authsrv will show how many.")
            self._dropped += 1
        else:
            self._queue.append(call)

    async def flush(self) -> None:
        await self.sending.flush()

    def discard(self) -> None:
        self._queue.clear()
        self._dropped = 0
        self._unconfirmed = None

    def _has_unsent(self) -> bool:
        return bool(self._unconfirmed or self._queue or self._dropped)

    def _seconds_to_gather(self) -> float:
        return GATHER_FOR if len(self._queue) < calls.MAX_BATCH else 0

    async def _send_batch(self) -> None:
        if self._unconfirmed is None:
            self._unconfirmed = self._next_batch()
        batch = self._unconfirmed
        batch.sent_at = clock.ticks()
        try:
            await self._issuer.upload("/calls", msgspec.json.encode(batch))
        except UnreachableError as error:
            if error.status in (400, 413):  # It would be refused for ever, and hold up all later calls.
                batch.dropped += len(batch.calls)
                batch.calls = []
            raise
        self._unconfirmed = None

    def _next_batch(self) -> Batch:
        self._sender = self._sender or secret.new_id()  # Not made earlier, since workers may be forked from one guard.
        taken = [self._queue.popleft() for _ in range(min(len(self._queue), calls.MAX_BATCH))]
        batch = Batch(self._sender, self._next_number, self._dropped, taken)
        self._next_number += self._dropped + len(taken)
        self._dropped = 0
        return batch
