"""Sending calls to authsrv's call log, in batches from a queue that users share."""

import asyncio
import itertools
from collections import Counter, deque
from contextlib import suppress

import msgspec

from authsrv import clock
from authsrv.guard.issuer.client import Issuer, UnreachableError
from authsrv.guard.issuer.uploads import UploadLoop
from authsrv.guard.log import log
from authsrv.guard.shares import SharedCap
from authsrv.protocol import secret, text
from authsrv.protocol.mcp import calls
from authsrv.protocol.mcp.calls import Batch, Call, Receipt
from authsrv.protocol.mcp.limits import Limiter
from authsrv.protocol.mcp.tool_rules import ToolRule

MAX_QUEUED = 60_000
BEHIND_AT = 10_000
"""Callers are slowed at this many, of which each one's own count twice. So whoever has the most waits first."""
MAX_DELAY = 3
GATHER_FOR = 0.5
_STORED_WITHIN = 20
"""Longer than authsrv waits for a busy database."""
_MAX_BYTES = 900_000
"""Of a batch's calls. nginx refuses a body of over 1 MiB unless it is told otherwise."""
# No rule limits refused calls, so without this a user could push their own earlier calls out of the log.
_LIMITS_ON_REFUSALS = (ToolRule("logged refusals", "*", per_minute=300),)


class CallLog:
    def __init__(self, issuer: Issuer) -> None:
        self.sending = UploadLoop("call log", self._has_unsent, self._send_batch, self._seconds_to_gather)
        self._issuer = issuer
        self._queue: deque[Call] = deque()
        self._room = SharedCap(MAX_QUEUED)
        self._running: dict[int, Call] = {}
        """Those that wait to be reported as running."""
        self._running_ids = itertools.count(1)
        self._dropped: Counter[str] = Counter()
        self._refusals = Limiter()
        self._sender = ""
        self._next_number = 0
        self._max_batch = Receipt().max_batch
        self._unconfirmed: deque[Batch] = deque()
        """Each is sent under the same numbers until authsrv has confirmed it. There are several only after a split."""
        self._sent_at = 0.0
        self._must_remind = False
        self._progress = asyncio.Event()

    def add(self, call: Call) -> None:
        """For a call that has ended."""
        if not self._queue:
            self.sending.start()
        if call.running_id:  # It must not be dropped, or the log would have it as running.
            if self._running.pop(call.running_id, None) is None:
                self._room.take_regardless(call.subject)
            self._queue.append(call)
        elif call.cause and self._refusals.take(call.subject, _LIMITS_ON_REFUSALS, call.at):
            self._dropped[call.user or call.subject] += 1
        elif self._room.take(call.subject):
            self._queue.append(call)
        else:
            name = call.user or call.subject
            if name not in self._dropped:
                log.warning("The call log's queue has no more room for %s, whose calls are dropped.", text.clean(name))
            self._dropped[name] += 1

    def note_running(self, call: Call) -> None:
        """Call this again and again for a call that takes long. The log then has it, even if we are killed."""
        if not call.running_id and self._room.take(call.subject):
            call.running_id = next(self._running_ids)
            self._running[call.running_id] = msgspec.structs.replace(call, outcome="unknown")
            self.sending.start()
        elif not self._must_remind and clock.ticks() - self._sent_at > calls.REMIND_EVERY:
            self._must_remind = True
            self.sending.start()

    def is_behind_for(self, subject: str) -> bool:
        """Whether this user's next call should wait. None does while authsrv takes no calls, as that would not help."""
        total = self._room.total
        return 2 * total > BEHIND_AT and total + self._room.held_by(subject) > BEHIND_AT and not self.sending.is_failing

    async def wait_for_room(self, subject: str) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(MAX_DELAY):
                while self.is_behind_for(subject):
                    await self._progress.wait()

    async def flush(self) -> None:
        await self.sending.flush()

    def discard(self) -> None:
        self._queue.clear()
        self._running.clear()
        self._room = SharedCap(MAX_QUEUED)
        self._dropped.clear()
        self._unconfirmed.clear()

    def _has_unsent(self) -> bool:
        return bool(self._unconfirmed or self._queue or self._running or self._dropped or self._must_remind)

    def _seconds_to_gather(self) -> float:
        is_due = self._unconfirmed or self._running or len(self._queue) >= Receipt().max_batch
        return 0 if is_due else GATHER_FOR

    async def _send_batch(self) -> None:
        if not self._unconfirmed:
            self._unconfirmed.append(self._next_batch())
        batch = self._unconfirmed[0]
        batch.sent_at = self._sent_at = clock.ticks()
        self._must_remind = False
        try:
            receipt = await self._issuer.upload("/calls", msgspec.json.encode(batch), seconds=_STORED_WITHIN)
        except UnreachableError as error:
            if error.status not in (400, 413) or not self._is_next(batch):
                raise
            # As it is, it would be refused for ever, and hold up all later calls.
            if len(batch.calls) + len(batch.running) > 1:
                self._unconfirmed.insert(1, _split_off_second_half(batch))
                return
            self._dropped.update(call.user or call.subject for call in batch.calls)
            batch.calls = []
            batch.running = []
            raise
        if self._is_next(batch):
            self._unconfirmed.popleft()
        with suppress(msgspec.DecodeError):
            self._max_batch = msgspec.json.decode(receipt, type=Receipt).max_batch

    def _is_next(self, batch: Batch) -> bool:
        """False if it was discarded while it was being sent."""
        return bool(self._unconfirmed) and self._unconfirmed[0] is batch

    def _next_batch(self) -> Batch:
        self._sender = self._sender or secret.new_id()  # Not made earlier, since workers may be forked from one guard.
        running = _as_many_as_fit(list(itertools.islice(self._running.values(), self._max_batch)), _MAX_BYTES // 3)
        ended = _as_many_as_fit(list(itertools.islice(self._queue, self._max_batch)), 2 * _MAX_BYTES // 3)
        for call in running:
            del self._running[call.running_id]
        for _ in ended:
            self._queue.popleft()
        for subject, count in Counter(call.subject for call in (*running, *ended)).items():
            self._room.give_back(subject, count)
        batch = Batch(self._sender, self._next_number, self._dropped.total(), ended, running=running)
        batch.dropped_by = dict(self._dropped.most_common(calls.MAX_NAMED_LOSSES))
        self._next_number += batch.dropped + len(ended) + len(running)
        self._dropped.clear()
        self._progress.set()
        self._progress = asyncio.Event()
        return batch


def _split_off_second_half(batch: Batch) -> Batch:
    """Every call keeps its number."""
    half = (len(batch.calls) + len(batch.running)) // 2
    running_kept = max(half - len(batch.calls), 0)
    first = batch.first + batch.dropped + half
    second = Batch(batch.sender, first, 0, batch.calls[half:], running=batch.running[running_kept:])
    del batch.calls[half:]
    del batch.running[running_kept:]
    return second


def _as_many_as_fit(wanted: list[Call], size: int) -> list[Call]:
    while len(wanted) > 100 and len(msgspec.json.encode(wanted)) > size:
        wanted = wanted[: len(wanted) // 2]
    return wanted
