"""A pause: while it lasts, every request is refused with the admin's reason. `issuer/link.py` ends the open ones."""

from authsrv.guard import refusals
from authsrv.guard.call.refusing import in_json_rpc
from authsrv.guard.call.request import Request
from authsrv.guard.steps.base import Step


class PauseStep(Step):
    def on_request(self, request: Request) -> None:
        reason = self.link.tokens.revocations.pause_reason
        if reason is not None and not request.repeats_earlier_list:
            raise in_json_rpc(request, refusals.paused(reason))
