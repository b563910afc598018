"""Counting calls against the rules that allow only so many a minute."""

import math

from authsrv.guard.call import refusing
from authsrv.guard.call.request import Request
from authsrv.guard.issuer.link import IssuerLink
from authsrv.guard.steps.base import Step
from authsrv.protocol.mcp.tool_rules import Limiter


class LimitsStep(Step):
    needs_secret = True

    def __init__(self, link: IssuerLink) -> None:
        super().__init__(link)
        self._limiter = Limiter()

    def on_request(self, request: Request) -> None:
        """In a batch that is refused here, the calls before the refused one count."""
        for call in request.calls:
            if call.limits and (reached := self._limiter.take(request.caller.subject, call.limits, call.entry.at)):
                rule, seconds = reached
                call.entry.rule = rule.id
                wait = math.ceil(seconds)
                why = f"You have reached the limit of {rule.per_minute:,} a minute. Try again in {wait} s."
                raise refusing.refusal_of(request, {call.message: call.refuse("limited", "rule", why)})

    def on_end(self, request: Request) -> None:
        """A call that was not approved does not count, or waiting would use up the limit that it needs later."""
        if request.asked_call and not request.is_approved:
            for call in request.calls:
                self._limiter.give_back(request.caller.subject, call.limits, call.entry.at)
