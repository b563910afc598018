"""The requests that are open at a guard. Each is ended when its token is revoked or runs out."""

import asyncio
from typing import Any

import msgspec

from authsrv import clock
from authsrv.guard.issuer.tokens import TokenChecker, VerifiedToken
from authsrv.guard.log import log
from authsrv.protocol import text
from authsrv.protocol.oauth import jwt


class OpenRequest(msgspec.Struct, eq=False):
    """A request whose task is cancelled when it may no longer go on."""

    task: asyncio.Task[Any]
    token: VerifiedToken
    may_finish: bool = False
    """It is a call that has reached the backend, so it outlasts a token that merely expires or is renewed."""
    token_ended_at: float | None = None
    ended_because: str | None = None
    """Set just before the task is cancelled."""


class OpenRequests(set[OpenRequest]):
    def end(self, request: OpenRequest, because: str) -> None:
        if request.may_finish:
            log.warning("A call by %s was ended because %s.", text.clean(request.token.caller.display_name), because)
        request.ended_because = because
        self.discard(request)
        request.task.cancel()

    def end_all(self, because: str, *, calls_too: bool = True) -> None:
        for request in list(self):
            if calls_too or not request.may_finish:
                self.end(request, because)

    def end_those_without_access(self, tokens: TokenChecker, *, admits_anonymous: bool) -> None:
        for request in list(self):
            if request.token.is_anonymous:
                if not admits_anonymous:
                    self.end(request, "this server now needs a sign-in")
            elif tokens.why_invalid(request.token) and (cause := _why_to_end(request, tokens)):
                self.end(request, cause)


def _why_to_end(request: OpenRequest, tokens: TokenChecker) -> str | None:
    """Why a request whose token is no longer valid must end now. None if it may go on all the same."""
    token = request.token
    if token.kid not in tokens.keys.by_id or any(map(tokens.revocations.is_withdrawn, token.revocation_ids)):
        return "its access was revoked or narrowed"
    if not request.may_finish:
        return "its token has ended"
    if request.token_ended_at is None:
        request.token_ended_at = min(clock.now(), token.valid_until)
    if clock.now() >= request.token_ended_at + jwt.OVERTIME:
        return f"it outlasted its token by {text.describe_duration(jwt.OVERTIME)}"
    return None
