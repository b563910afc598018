"""The question that the user is asked, and what follows from the answer."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement, select, update
from sqlalchemy.orm import Session

from authsrv import clock, resources
from authsrv.access import entitlement, revocation
from authsrv.clients import logos, lookup, rulebook
from authsrv.core.db.locks import hold_off_revocations
from authsrv.core.db.models import Code, Grant, PendingRequest, PushedRequest
from authsrv.core.instance import Instance
from authsrv.core.records import attempts, events
from authsrv.oauth.authorize import warnings
from authsrv.oauth.authorize.callback import Callback, ReturnableRefusal
from authsrv.protocol import redirects, secret
from authsrv.protocol.errors import InputError, Refusal
from authsrv.protocol.grant_types import Kind
from authsrv.protocol.policy import Decision
from authsrv.protocol.scopes import OPENID, PERSONAL, of_resource

CODE_LIFETIME = 300


@dataclass(frozen=True)
class Offer:
    name: str
    text: str
    ticked: bool
    new: bool


@dataclass(frozen=True)
class Question:
    request_id: str
    kind: str
    label: str
    name: str
    logo_id: str | None
    standing: str
    cautions: list[str]
    redirect: redirects.Redirect | None
    """Absent for a device."""
    resource: str | None
    """Absent when the client only wants to know who the user is."""
    offers: list[Offer]
    identifies: bool
    onward: list[str]
    """The servers that the resource may call for the user."""
    limited: bool
    """The resource has scopes."""


@dataclass(eq=False)
class NothingTickedError(InputError):
    question: Question


def _decision(db: Session, pending: PendingRequest) -> Decision:
    return rulebook.load(db).decide(rulebook.subject(pending.client), pending.resource)


def _earlier(pending: PendingRequest) -> list[ColumnElement[bool]]:
    """This user's live grants to this client for this resource."""
    parties = (Grant.user_id == pending.user_id, Grant.client_id == pending.client_id)
    return [revocation.live(), Grant.resource_id == pending.resource_id, *parties]


def question(db: Session, pending: PendingRequest) -> Question:
    client, resource = pending.client, pending.resource
    redirect = redirects.parse(pending.redirect_uri) if pending.redirect_uri else None
    standing = warnings.standing(_decision(db, pending))
    return Question(
        request_id=pending.id,
        kind=client.kind,
        label=lookup.label(client),
        name=client.name,
        logo_id=logos.id_for(db, client),
        standing=standing,
        cautions=warnings.cautions(db, client, resource, redirect, trusted=standing != "unknown"),
        redirect=redirect,
        resource=None if resource.id == resources.OPENID else resource.url,
        offers=_offers(db, pending),
        identifies=OPENID in pending.offered_scopes,
        onward=list(resource.exchanges),
        limited=bool(resource.scopes),
    )


def _offers(db: Session, pending: PendingRequest) -> list[Offer]:
    held = {name for scopes in db.scalars(select(Grant.scopes).where(*_earlier(pending))) for name in scopes}
    new = set(pending.asked_scopes) - held if held else set()
    # One client steps up by asking for the new scope alone, so what it holds is ticked for it.
    ticked = set(pending.asked_scopes) | (held if new else set())
    described = pending.resource.scopes | PERSONAL
    return [
        Offer(name, described[name], name in ticked, name in new)
        for name in pending.offered_scopes
        if name in described
    ]


def _may_remember(db: Session, pending: PendingRequest) -> bool:
    # Any local program can use a client's loopback or app redirect, so those always ask.
    is_web = bool(pending.redirect_uri) and redirects.parse(pending.redirect_uri).kind == "web"
    return is_web and _decision(db, pending).verdict == "trust"


def _lacks_access(pending: PendingRequest, chosen: Sequence[str]) -> bool:
    return bool(of_resource(pending.offered_scopes)) and not of_resource(chosen)


def approve_if_remembered(db: Session, instance: Instance, pending: PendingRequest) -> str | None:
    """A code, if the user has already allowed all of this."""
    asked = [name for name in pending.asked_scopes if name in pending.offered_scopes]
    same = select(Grant.scopes).where(*_earlier(pending), Grant.remembered, Grant.redirect_uri == pending.redirect_uri)
    covered = any(set(asked) <= set(scopes) for scopes in db.scalars(same))
    if not covered or _lacks_access(pending, asked) or not _may_remember(db, pending):
        return None
    pending.decision = "allow"
    _close_push(db, pending)
    _grant(db, instance, pending, asked, "consent.remembered")
    return _code(instance, pending)


def require_pending(db: Session, request_id: str, user_id: str, browser_digest: str) -> PendingRequest:
    hold_off_revocations(db)
    pending = db.get(PendingRequest, request_id, with_for_update=True)
    theirs = pending and (pending.user_id, pending.browser_digest) == (user_id, browser_digest)
    if pending and theirs:
        about = {"user": pending.user.name, "client_id": pending.client_id, "resource": pending.resource.url}
        attempts.about(attempt_id=pending.attempt_id, **about)
        if pending.expires_at > clock.now():
            return pending
    raise _expired()


def _close_push(db: Session, pending: PendingRequest) -> None:
    """A pushed request takes one answer, though several people may have opened it."""
    if pending.push_digest:
        unanswered = (
            PushedRequest.digest == pending.push_digest,
            PushedRequest.decision.is_(None),
            PushedRequest.expires_at > clock.now(),
        )
        closed = (
            update(PushedRequest)
            .where(*unanswered)
            .values(decision=pending.decision, expires_at=clock.now() + CODE_LIFETIME)
        )
        if db.scalar(closed.returning(PushedRequest.digest)) is None:
            raise _expired()


def _expired() -> Refusal:
    return Refusal(
        "invalid_request",
        "This request has expired, or was started in another browser or account. Connect again from the app.",
        reason="consent expired",
        remedy="The user must connect again, and answer within 30 minutes in the same browser.",
    )


def decide(db: Session, instance: Instance, pending: PendingRequest, allow: bool, ticked: Sequence[str]) -> str | None:
    """Where the browser goes next; nowhere for a device, or if the client has already collected this approval.

    The first answer stands. A browser drops the reply to the first of two quick clicks, so the second gets the same.
    """
    # Matched again, since the client may have withdrawn the redirect while the page was open.
    issuer, sent = instance.settings.issuer, pending.redirect_uri
    callback = Callback.registered_for(issuer, pending.client, sent, pending.state) if sent else None
    if pending.decision is None:
        pending.decision = "allow" if allow else "deny"
        _close_push(db, pending)
        db.execute(update(Grant).where(*_earlier(pending), Grant.remembered).values(remembered=False))
        if allow:
            chosen = [name for name in pending.offered_scopes if name in ticked or name == OPENID]
            if _lacks_access(pending, chosen):
                raise NothingTickedError(question(db, pending))
            _grant(db, instance, pending, chosen, "consent.allow").remembered = _may_remember(db, pending)
        else:
            events.audit(db, events.actor(pending.user), "consent.deny", pending.client_id)
    if pending.decision == "deny":
        db.commit()
        refusal = entitlement.denied(
            "The user denied the request.", reason="consent denied", remedy="None, unless the user chose by mistake."
        )
        if callback:
            raise ReturnableRefusal(callback, refusal, automatic=True)
        events.report(refusal)
    code = _code(instance, pending)
    issued = db.get(Code, secret.digest(code))
    return callback.url(code=code) if callback and issued and issued.used_at is None else None


def _code(instance: Instance, pending: PendingRequest) -> str:
    return instance.keys.mac("code", pending.id)


def _grant(db: Session, instance: Instance, pending: PendingRequest, scopes: list[str], action: str) -> Grant:
    expires_at, kind = clock.now() + CODE_LIFETIME, Kind.CONSENT if pending.redirect_uri else Kind.DEVICE
    grant = Grant(
        kind=kind,
        jkt=pending.jkt,
        attempt_id=pending.attempt_id,
        user_id=pending.user_id,
        client_id=pending.client_id,
        resource_id=pending.resource_id,
        redirect_uri=pending.redirect_uri,
        scopes=entitlement.check(
            db, pending.user, pending.client, pending.resource, pending.redirect_uri, scopes, pending.sign_in, kind
        ),
        sign_in=pending.sign_in,
        asked_scopes=pending.asked_scopes,
        expires_at=expires_at,
    )
    pending.client.expires_at = None
    db.add(grant)
    db.flush()
    facts = {"grant": grant.id, "resource": pending.resource.url, "scopes": grant.scopes}
    events.audit(db, events.actor(pending.user), action, pending.client_id, **facts)
    attempts.passed("consent", f"{'allowed' if action == 'consent.allow' else 'remembered'} {' '.join(grant.scopes)}")
    if kind == Kind.DEVICE:
        db.execute(update(PushedRequest).where(PushedRequest.digest == pending.push_digest).values(grant_id=grant.id))
        attempts.passed("code", "ready for the device")
    else:
        digest = secret.digest(_code(instance, pending))
        db.add(
            Code(
                digest=digest,
                grant_id=grant.id,
                challenge=pending.challenge,
                nonce=pending.nonce,
                expires_at=expires_at,
            )
        )
        attempts.passed("code", f"sent to {redirects.parse(pending.redirect_uri).place}")
    return grant
