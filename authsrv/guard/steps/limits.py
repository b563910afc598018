"""Counting calls against the rules that allow only so many a minute, or a day."""

import math
from collections import Counter
from collections.abc import Awaitable

import msgspec

from authsrv import clock
from authsrv.guard.call import refusing
from authsrv.guard.call.request import Request
from authsrv.guard.issuer.client import WRITE_TIMEOUT, UnreachableError
from authsrv.guard.issuer.link import IssuerLink
from authsrv.guard.log import log
from authsrv.guard.steps.base import Step
from authsrv.protocol import text
from authsrv.protocol.mcp.limits import DailyAnswer, DailyQuestion

_RULES_CHANGED = "Its daily limit has just been changed. Try again."
_UNREACHABLE = "It has a daily limit, and the authorization server, which counts it, cannot be used just now."


class LimitsStep(Step):
    """Refuses a call that is past a limit, before anyone is asked to approve it."""

    needs_secret = True

    def on_request(self, request: Request) -> Awaitable[None] | None:
        limiter = self.link.tool_rules.minute_counts.limiter
        for call in request.calls:
            if not call.limits:
                continue
            if reached := limiter.take(request.counted_as, call.limits, call.entry.at):
                rule, seconds = reached
                call.entry.rule = rule.id
                wait = math.ceil(seconds)
                why = f"You have reached the limit of {rule.per_minute:,} a minute. Try again in {wait} s."
                raise refusing.refusal_of(request, {call.message: call.refuse("limited", "rule", why)})
            call.counted_at = call.entry.at
        is_first_step = request.asked_call and request.asked_call.message.params.get("requestState") is None
        if is_first_step and _has_daily_limit(request):
            return _require_room_today(self.link, request, only_asks=True)
        return None

    def on_end(self, request: Request) -> None:
        """A call that was not sent does not count, or waiting for a yes would use up the limit that it needs later."""
        if request.has_reached_backend:
            return
        for call in request.calls:
            if call.counted_at is not None:
                self.link.tool_rules.minute_counts.limiter.give_back(request.counted_as, call.limits, call.counted_at)


class CountingStep(Step):
    """Counts a call for all processes, once nothing else can keep it from running."""

    needs_secret = True

    def on_request(self, request: Request) -> Awaitable[None] | None:
        if _has_daily_limit(request) and not request.is_later_step:
            return self._count_for_the_day(request)
        self._count_for_the_minute(request)
        return None

    async def _count_for_the_day(self, request: Request) -> None:
        await _require_room_today(self.link, request, only_asks=False)
        self._count_for_the_minute(request)

    def _count_for_the_minute(self, request: Request) -> None:
        counts = self.link.tool_rules.minute_counts
        for call in request.calls:
            if call.counted_at is None or not call.limits[0].per_minute:
                continue
            now = clock.ticks()
            if now - call.counted_at > 1:  # It was held, and its minute begins only now.
                counts.limiter.move(request.counted_as, call.limits, call.counted_at, now)
            counts.share(request.counted_as, call.limits)


def _has_daily_limit(request: Request) -> bool:
    for call in request.calls:
        for rule in call.limits:
            if rule.per_day:
                return True
    return False


async def _require_room_today(link: IssuerLink, request: Request, *, only_asks: bool) -> None:
    limits_by_call = {call: {rule.id: rule for rule in call.limits if rule.per_day} for call in request.calls}
    wanted = Counter(rule_id for limits in limits_by_call.values() for rule_id in limits)
    try:
        question = msgspec.to_builtins(DailyQuestion(request.counted_as, dict(wanted), only_asks))
        answered = await link.client.post_for(
            request.caller.subject, "/calls/daily-counts", WRITE_TIMEOUT, json=question
        )
        answer = msgspec.convert(answered, DailyAnswer)
    except (UnreachableError, msgspec.ValidationError) as error:
        log.error("Cannot count a call against its daily limit: %s", error)
        call = next(call for call, limits in limits_by_call.items() if limits)
        why = call.refuse("refused", "issuer unreachable", _UNREACHABLE)
        raise refusing.refusal_of(request, {call.message: why}) from None
    for call, limits in limits_by_call.items():
        if limits and answer.are_rules_outdated:
            link.tokens.revocations.mark_outdated()
            raise refusing.refusal_of(request, {call.message: call.refuse("refused", "rule", _RULES_CHANGED)})
        if rule := limits.get(answer.reached):
            call.entry.rule = rule.id
            wait = text.describe_duration(answer.seconds_left)
            why = f"You have reached the limit of {rule.per_day:,} a day. It starts afresh in {wait}, at 00:00 UTC."
            raise refusing.refusal_of(request, {call.message: call.refuse("limited", "rule", why)})
