"""Telling authsrv's timeline of a token's first tool call, which shows that the sign-in has worked to its end."""

from authsrv.guard.call.request import Request
from authsrv.guard.steps.base import Step


class TimelineStep(Step):
    needs_secret = True

    def on_request(self, request: Request) -> None:
        if not request.token_state.tool_call_reported and request.methods[:1] == ["tools/call"]:
            request.token_state.tool_call_reported = True
            self.link.reporter.report_tool_call(request.caller.claims.get("gid"), request.messages[0].params["name"])
