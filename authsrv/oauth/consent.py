"""The question that the user is asked, and what follows from the answer."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.clients import logos, lookup
from authsrv.core import events
from authsrv.core.instance import Instance
from authsrv.core.models import Code, Grant, PendingRequest
from authsrv.oauth import issuing
from authsrv.oauth.callback import Callback, ReturnableRefusal
from authsrv.protocol import redirects, secret
from authsrv.protocol.errors import InputError, Refusal

CODE_LIFETIME = 300


@dataclass(frozen=True)
class Offer:
    name: str
    text: str
    ticked: bool


@dataclass(frozen=True)
class Question:
    request_id: str
    client_id: str
    kind: str
    label: str
    name: str
    logo_id: str | None
    redirect: redirects.Redirect
    resource: str
    offers: list[Offer]


@dataclass(eq=False)
class NothingTickedError(InputError):
    question: Question


def question(db: Session, pending: PendingRequest) -> Question:
    client, resource = pending.client, pending.resource
    offers = [
        Offer(name, resource.scopes[name], name in pending.asked_scopes)
        for name in pending.offered_scopes
        if name in resource.scopes
    ]
    return Question(
        request_id=pending.id,
        client_id=client.id,
        kind=client.kind,
        label=lookup.label(client),
        name=client.name,
        logo_id=logos.id_for(db, client),
        redirect=redirects.parse(pending.redirect_uri),
        resource=resource.url,
        offers=sorted(offers, key=lambda offer: not offer.ticked),
    )


def require_pending(db: Session, request_id: str, user_id: str, browser_digest: str) -> PendingRequest:
    pending = db.get(PendingRequest, request_id, with_for_update=True)
    if pending and (pending.user_id, pending.browser_digest) == (user_id, browser_digest):  # noqa: SIM102
        if pending.expires_at > clock.now():
            return pending
    raise Refusal(
        "invalid_request",
        "This request has expired, or was started in another browser or account. Connect again from the app.",
        reason="consent expired",
        remedy="The user must connect again, and answer within 30 minutes in the same browser.",
    )


def decide(db: Session, instance: Instance, pending: PendingRequest, allow: bool, ticked: Sequence[str]) -> str | None:
    """Where the browser goes next; nowhere if the client has already collected this approval.

    The first answer stands. A browser drops the reply to the first of two quick clicks, so the second gets the same.
    """
    # Matched again, since the client may have withdrawn the redirect while the page was open.
    callback = Callback.registered_for(instance.settings.issuer, pending.client, pending.redirect_uri, pending.state)
    code = instance.keys.mac("code", pending.id)
    if pending.decision is None:
        pending.decision = "allow" if allow else "deny"
        if allow:
            _approve(db, pending, code, ticked)
        else:
            events.audit(db, events.actor(pending.user), "consent.deny", pending.client_id)
    if pending.decision == "deny":
        db.commit()
        refusal = issuing.denied(
            "The user denied the request.", reason="consent denied", remedy="None, unless the user chose by mistake."
        )
        raise ReturnableRefusal(callback, refusal, automatic=True)
    issued = db.get(Code, secret.digest(code))
    return callback.url(code=code) if issued and issued.used_at is None else None


def _approve(db: Session, pending: PendingRequest, code: str, ticked: Sequence[str]) -> None:
    chosen = [name for name in pending.offered_scopes if name in ticked]
    if pending.offered_scopes and not chosen:
        raise NothingTickedError(question(db, pending))
    expires_at = clock.now() + CODE_LIFETIME
    grant = Grant(
        id=secret.new_id(),
        user_id=pending.user_id,
        client_id=pending.client_id,
        resource_id=pending.resource_id,
        scopes=issuing.check(db, pending.user, pending.client, pending.resource, chosen),
        asked_scopes=pending.asked_scopes,
        expires_at=expires_at,
    )
    pending.client.expires_at = None
    db.add(grant)
    db.flush()
    bound = {"grant_id": grant.id, "redirect_uri": pending.redirect_uri, "challenge": pending.challenge}
    db.add(Code(digest=secret.digest(code), expires_at=expires_at, **bound))
    facts = {"grant": grant.id, "resource": pending.resource.url, "scopes": grant.scopes}
    events.audit(db, events.actor(pending.user), "consent.allow", pending.client_id, **facts)
