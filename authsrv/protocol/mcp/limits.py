"""Limits on the number of calls: counting a minute's, and what guards and authsrv tell each other about the counts."""

from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import repeat
from typing import Annotated

import msgspec

from authsrv.protocol.mcp.tool_rules import MAX_PER_MINUTE, MAX_RULES, ToolRule
from authsrv.protocol.mcp.tools import MAX_SUBJECT

MAX_COUNTS = 5000
"""In one report."""
DAY = 86400

_Id = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{24}\Z")]
_Subject = Annotated[str, msgspec.Meta(max_length=MAX_SUBJECT, pattern=r"^[^\x00]*\Z")]
_Count = Annotated[int, msgspec.Meta(ge=1, le=MAX_PER_MINUTE)]
Counts = Annotated[list[tuple[_Subject, _Id, _Count]], msgspec.Meta(max_length=MAX_COUNTS)]
"""Each is a user or machine, a rule's id, and a number of calls."""


class MinuteReport(msgspec.Struct):
    """What a guard sends to /calls/minute-counts: the calls that it has let through since its last report."""

    id: _Id
    """So that a report which is sent again counts once."""
    sender: _Id
    counts: Counts
    age: Annotated[float, msgspec.Meta(ge=0, le=60)] = 0
    """The seconds since the last of those calls."""


class OthersQuestion(msgspec.Struct):
    """What a guard sends to /calls/counts-of-others."""

    sender: _Id
    after: Annotated[int, msgspec.Meta(ge=0, le=2**60)]


class OthersCounts(msgspec.Struct):
    reports: list[tuple[float, Counts]] = []
    """Each with its age in seconds."""
    position: int = 0
    """For the next question's `after`."""


class DailyQuestion(msgspec.Struct):
    """What a guard sends to /calls/daily-counts: may these calls run today?"""

    subject: _Subject
    calls: Annotated[dict[_Id, _Count], msgspec.Meta(max_length=2 * MAX_RULES)]
    """How many, by the id of each rule that limits them."""
    only_asks: bool = False
    """Otherwise they are counted, unless a limit is reached."""


class DailyAnswer(msgspec.Struct):
    reached: str
    """The id of a rule whose limit is reached. Empty if none is."""
    seconds_left: float = 0
    """Of the day."""
    are_rules_outdated: bool = False
    """One of the guard's rules is gone. Nothing was counted, since another may have taken its place."""


class Limiter:
    """Counts each user's calls under each limiting rule, over the last 60 seconds."""

    def __init__(self) -> None:
        # Not a TTLCache, which would cost more than all the rest of the decision. This holds two minutes' calls.
        self._call_times: defaultdict[tuple[str, str], deque[float]] = defaultdict(deque)
        self._pruned_at = 0.0

    def take(self, subject: str, limits: Sequence[ToolRule], now: float) -> tuple[ToolRule, float] | None:
        """Count one call. Or else count nothing, and return the limit that is reached and the seconds to wait."""
        minute_ago = now - 60
        if self._pruned_at <= minute_ago:
            self._forget_idle_users(now)
        windows = []
        for rule in limits:
            if not rule.per_minute:
                continue
            times = self._call_times[subject, rule.id]
            while times and times[0] <= minute_ago:
                times.popleft()
            if len(times) >= rule.per_minute:
                return rule, times[-rule.per_minute] - minute_ago
            windows.append(times)
        for times in windows:
            times.append(now)
        return None

    def add(self, subject: str, rule_id: str, count: int, at: float) -> None:
        """Count calls that another process has let through. To stay in order, they may count for a moment longer."""
        if self._pruned_at <= at - 60:
            self._forget_idle_users(at)
        times = self._call_times[subject, rule_id]
        times.extend(repeat(max(at, times[-1]) if times else at, count))

    def give_back(self, subject: str, limits: Sequence[ToolRule], taken_at: float) -> None:
        """Do not count a call after all."""
        for rule in limits:
            with suppress(ValueError):
                self._call_times[subject, rule.id].remove(taken_at)

    def move(self, subject: str, limits: Sequence[ToolRule], taken_at: float, now: float) -> None:
        """Count a call as made now, and not when it was taken."""
        self.give_back(subject, limits, taken_at)
        for rule in limits:
            if rule.per_minute:
                self.add(subject, rule.id, 1, now)

    def _forget_idle_users(self, now: float) -> None:
        self._pruned_at = now
        for key, times in list(self._call_times.items()):
            while times and times[0] <= now - 60:
                times.popleft()
            if not times:
                del self._call_times[key]
