"""What a grant type hands to the token endpoint."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sqlalchemy.orm import Session

from authsrv.access import revocation
from authsrv.core.db.models import Client, Grant, Resource
from authsrv.core.records import events
from authsrv.oauth.call import Call
from authsrv.protocol import scopes
from authsrv.protocol.errors import Refusal
from authsrv.protocol.reasons import Reason


@dataclass(frozen=True)
class Redemption:
    """A credential that is genuine and is this client's. Finding it changed nothing."""

    grant: Grant
    scopes: list[str]
    spend: Callable[[], None] = lambda: None
    """Use the credential up. Called last, so a request that is wrong in any other way is never taken for a replay."""
    save: Callable[[], None] = lambda: None
    """Store the grant, if the session will not."""
    nonce: str | None = None
    until: float | None = None
    """When the access token must expire at the latest."""
    jkt: str | None = None
    """The DPoP key that the credential is bound to."""
    binds: bool = True
    """A public client's proof binds the grant to its key from now on."""
    denied_as: str = "invalid_grant"
    """The error when policy refuses. This one makes a client start a new sign-in, where a page can explain it."""


Finder = Callable[[Session, Call, Client], Redemption]


def invalid_grant(description: str, *, reason: Reason, remedy: str, sent: str = "", expected: str = "") -> Refusal:
    return Refusal("invalid_grant", description, reason=reason, remedy=remedy, sent=sent, expected=expected)


def bad_assertion(cause: object, remedy: str = "", sent: object = "", expected: str = "") -> Refusal:
    remedy = remedy or "Check how the assertion is requested from its issuer."
    description = f"The assertion was refused: {cause}."
    return invalid_grant(description, reason="bad assertion", remedy=remedy, sent=str(sent or ""), expected=expected)


def no_scope(asked: list[str], held: list[str]) -> Refusal:
    return Refusal(
        "invalid_scope",
        "None of the scopes that are asked for may be given.",
        reason="no scope allowed",
        remedy="Add the scopes to those that it may have.",
        sent=" ".join(asked),
        expected=" ".join(held),
    )


def narrow(resource: Resource, held: Sequence[str], scope: str | None) -> list[str]:
    """With no user to ask: what is asked for of what is held, or else all of that. Unknown scopes are dropped."""
    asked = [name for name in scopes.split(scope) if name in resource.scopes]
    wanted = [name for name in held if name in resource.scopes and (name in asked or not asked)]
    if resource.scopes and not wanted:
        raise no_scope(asked, list(held))
    return wanted


def replayed(db: Session, grant: Grant, what: str, *, reason: Reason, remedy: str) -> Refusal:
    """Two parties hold the credential and we cannot tell which is the thief, so both lose it."""
    revocation.end(db, events.SERVER, f"its {what} was used twice", [grant])
    facts = {"user": grant.user_name, "client_id": grant.client_id, "resource": grant.resource.url, "grant": grant.id}
    events.notify(
        db, "token.reused", f"A {what} of {grant.user_name} was used twice; its grant is revoked.", None, **facts
    )
    description = f"The {what} was used before, so the grant is revoked. Sign in again."
    return Refusal("invalid_grant", description, reason=reason, remedy=remedy, commit=True)
