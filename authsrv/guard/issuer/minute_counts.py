"""This minute's limited calls, in this process and in every other that guards the resource.

Each process reports its own to authsrv soon after it has let them through, and reads the others' at each poll.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

import msgspec

from authsrv import clock
from authsrv.guard.issuer.client import Issuer, UnreachableError
from authsrv.guard.issuer.uploads import UploadLoop
from authsrv.protocol import secret
from authsrv.protocol.mcp.limits import MAX_COUNTS, Limiter, MinuteReport, OthersCounts, OthersQuestion
from authsrv.protocol.mcp.tool_rules import MAX_PER_MINUTE, ToolRule
from authsrv.protocol.mcp.tools import MAX_SUBJECT

GATHER_FOR = 0.4
"""With the second between two polls, this stays within the 2 seconds that a change takes."""


class MinuteCounts:
    def __init__(self, issuer: Issuer) -> None:
        self.limiter = Limiter()
        self.sending = UploadLoop("counts of calls", self._has_unsent, self._send, lambda: GATHER_FOR)
        self._issuer = issuer
        self._sender = ""
        self._unsent: Counter[tuple[str, str]] = Counter()
        self._last_call_at = 0.0
        self._unconfirmed: tuple[MinuteReport, float] | None = None
        """With the time of its last call."""
        self._position = 0

    def share(self, subject: str, limits: Sequence[ToolRule]) -> None:
        """For a call that `limiter` has counted, and that now runs."""
        if not self._unsent:
            self.sending.start()
        self._last_call_at = clock.ticks()
        for rule in limits:
            if rule.per_minute and len(subject) <= MAX_SUBJECT:
                self._unsent[subject, rule.id] += 1

    def discard(self) -> None:
        self._unsent.clear()
        self._unconfirmed = None

    async def catch_up(self) -> None:
        """While authsrv is down, each process counts by itself."""
        question = msgspec.json.encode(OthersQuestion(self._sender_id(), self._position))
        with suppress(UnreachableError, msgspec.DecodeError):
            others = msgspec.json.decode(
                await self._issuer.upload("/calls/counts-of-others", question), type=OthersCounts
            )
            now = clock.ticks()
            for age, counts in others.reports:
                for subject, rule_id, count in counts:
                    self.limiter.add(subject, rule_id, count, now - age)
            self._position = others.position

    def _sender_id(self) -> str:
        self._sender = self._sender or secret.new_id()  # Not made earlier, since workers may be forked from one guard.
        return self._sender

    def _has_unsent(self) -> bool:
        return bool(self._unsent or self._unconfirmed)

    async def _send(self) -> None:
        if self._unconfirmed is None:
            keys = list(islice(self._unsent, MAX_COUNTS))
            counts = [(*key, min(self._unsent.pop(key), MAX_PER_MINUTE)) for key in keys]
            self._unconfirmed = MinuteReport(secret.new_id(), self._sender_id(), counts), self._last_call_at
        report, last_call_at = self._unconfirmed
        report.age = clock.ticks() - last_call_at
        if report.age < 60:
            try:
                await self._issuer.upload("/calls/minute-counts", msgspec.json.encode(report))
            except UnreachableError:
                self._unsent.clear()  # Sent late and all at once, they would count for too long.
                raise
        self._unconfirmed = None
