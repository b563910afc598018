"""The device grant (RFC 8628 §3.4)."""

from functools import partial

from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.core.db.models import Client, Grant, PushedRequest
from authsrv.core.records import attempts
from authsrv.oauth.call import Call
from authsrv.oauth.grant_types.redemption import Redemption, invalid_grant
from authsrv.protocol import secret
from authsrv.protocol.errors import Refusal


def require_approved(db: Session, call: Call) -> PushedRequest:
    """Comes before the client authenticates, since its document is not fetched until a user signs in."""
    push, now = (
        db.get(PushedRequest, secret.digest(call.params.require("device_code")), with_for_update=True),
        clock.now(),
    )
    if (
        push is None
        or push.user_code_mac is None
        or push.client_id != call.credentials.unverified_client_id
        or push.used_at
    ):
        remedy = "The client must start again."
        raise invalid_grant(
            "The device code is unknown or used, or is another client's.", reason="unknown code", remedy=remedy
        )
    if push.decision == "deny":
        raise Refusal("access_denied", "The user denied the request.", reason="", remedy="")
    if push.expires_at <= now:
        raise Refusal("expired_token", "The device code has expired. Start again.", reason="", remedy="")
    if push.decision is None:
        early, push.polled_at = now < push.polled_at + push.interval - 1, now
        push.interval += 5 * early
        error, description = (
            ("slow_down", "Poll less often.") if early else ("authorization_pending", "The user has not answered.")
        )
        raise Refusal(error, description, reason="", remedy="", commit=True)
    return push


def find(db: Session, call: Call, client: Client) -> Redemption:
    push = require_approved(db, call)
    grant = db.get(Grant, push.grant_id, with_for_update=True)
    if grant is None:
        raise invalid_grant(
            "The grant has ended. Start again.", reason="grant revoked", remedy="The user must connect again."
        )
    attempts.about_grant(grant)
    return Redemption(grant, grant.scopes, partial(_spend, push))


def _spend(push: PushedRequest) -> None:
    push.used_at = clock.now()
    attempts.passed("token")
