"""Each identity provider's SCIM token, and the record of its use."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import secret, text
from authsrv.protocol.errors import Refusal
from authsrv.server.core.db.models import Provider, ScimToken, User
from authsrv.server.federation import given_access

PREFIX = "authsrv_scim_"
CONFIRMATIONS_PER_MAX_AGE = 100
"""Confirming writes to every user of the provider, so it is not done at each request."""


def base_url(issuer: str) -> str:
    return f"{issuer}/scim/v2"


def replace(db: Session, provider: Provider) -> str:
    """Give the provider a new token, which is not stored. Any earlier one stops working."""
    token = secret.new(PREFIX)
    db.merge(ScimToken(provider_id=provider.id, digest=secret.digest(token), created_at=clock.now()))
    return token


def require(db: Session, unverified: str) -> ScimToken:
    token = db.scalar(select(ScimToken).where(ScimToken.digest == secret.digest(unverified)))
    if token is None:
        raise Refusal(
            "invalid_token",
            "Send the identity provider's current SCIM token, as a bearer token.",
            reason="bad SCIM token",
            remedy="Give the provider the latest token. To make one: `authsrv provider scim-token NAME`.",
            status=401,
        )
    return token


def note_success(db: Session, token: ScimToken, request: str) -> None:
    """A provider that uses SCIM would tell us of leavers, so this confirms all the users that it has provisioned."""
    now = clock.now()
    token.used_at = now
    token.last_request = request
    provider = token.provider
    if provider.scim_confirmed_at + provider.max_age / CONFIRMATIONS_PER_MAX_AGE < now:
        provider.scim_confirmed_at = now
        its_users = select(User.id).where(given_access.linked_to(provider)).order_by(User.id)
        db.execute(its_users.with_for_update(key_share=True))
        given_access.move_confirmation_deadlines(db, given_access.linked_to(provider))


def note_failure(db: Session, unverified: str, request: str, refusal: Refusal) -> None:
    token = require(db, unverified)
    token.used_at = clock.now()
    token.last_request = request
    note_problem(token, refusal.description, refusal.remedy)


def note_problem(token: ScimToken, cause: str, remedy: str) -> None:
    """Show something that went wrong in the token's last request on the provider's page."""
    token.failed_at = token.used_at
    token.last_failure = {"request": token.last_request, "cause": text.clean(cause, 600), "remedy": remedy}
