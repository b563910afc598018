"""A pause: while it lasts, every request is refused with the admin's reason. `issuer/link.py` ends the open ones."""

from authsrv.guard import refusals
from authsrv.guard.call.refusing import CallRefusal
from authsrv.guard.call.request import Request
from authsrv.guard.steps.base import Step


class PauseStep(Step):
    def on_request(self, request: Request) -> None:
        reason = self.link.tokens.revocations.pause_reason
        if reason is None:
            return
        refusal = refusals.paused(reason)
        if not request.awaiting_reply:
            raise refusal
        # In JSON-RPC, since clients show that to the user, and the body of a 503 to nobody.
        replies = [message.failure_reply(refusal.description) for message in request.awaiting_reply]
        raise CallRefusal(**vars(refusal), replies=replies)
