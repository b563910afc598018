"""What follows from the user's answer at consent, or from an answer that is remembered."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import secret
from authsrv.protocol.errors import InputError, Refusal
from authsrv.protocol.oauth import redirects
from authsrv.protocol.oauth.scopes import of_resource
from authsrv.server import resources
from authsrv.server.access import entitlement, facts, grant_kinds, portal_members, revocation
from authsrv.server.access.facts import GrantFacts
from authsrv.server.access.grant_kinds import GrantKind
from authsrv.server.access.refusals import denied
from authsrv.server.core.db.locks import hold_off_revocations
from authsrv.server.core.db.models import Code, Grant, Organization, PendingRequest, PushedRequest
from authsrv.server.core.instance import Instance
from authsrv.server.core.records import attempts, events
from authsrv.server.federation import identities
from authsrv.server.federation.own_login import logins
from authsrv.server.oauth.authorize import connecting, member_offers
from authsrv.server.oauth.authorize.callback import Callback, ReturnableRefusal
from authsrv.server.oauth.authorize.consent_question import (
    ConsentQuestion,
    earlier_grants,
    policy_decision,
    question,
    scopes_without_a_box,
)
from authsrv.server.oauth.authorize.member_offers import Ticks

CODE_LIFETIME = 300


@dataclass(frozen=True)
class ConsentAnswer:
    allow: bool
    ticked: Sequence[str]
    read_only: bool
    """It holds even if it is no longer offered, since the user must never get more than they chose."""
    organization_id: str | None = None
    servers: Sequence[str] = ()
    """This and the next are as in `Ticks`."""
    server_scopes: Sequence[str] = ()

    @property
    def member_ticks(self) -> Ticks:
        return Ticks(self.servers, self.server_scopes)


@dataclass(eq=False)
class UnusableAnswerError(InputError):
    """The question is to be shown again, with `problem`."""

    question: ConsentQuestion
    problem: str


def _may_remember(db: Session, pending: PendingRequest) -> bool:
    # Any local program can use a client's loopback or app redirect, so those always ask.
    is_web = bool(pending.redirect_uri) and redirects.parse(pending.redirect_uri).kind == "web"
    # The portal always asks, since it may have gained members.
    return is_web and pending.resource_id != resources.PORTAL and policy_decision(db, pending).verdict == "trust"


def _lacks_access(pending: PendingRequest, chosen: Sequence[str]) -> bool:
    """Scopes of the resource were on offer, and none of them was chosen."""
    return bool(of_resource(pending.offered_scopes)) and not of_resource(chosen)


def approve_if_remembered(db: Session, instance: Instance, pending: PendingRequest) -> str | None:
    """Make a grant and return its code, if the user has already allowed all that is asked for."""
    if len(pending.organizations) > 1:
        return None  # Only the user can say which this connection is for.
    if connecting.needed(db, pending):
        return None
    organization = _chosen_organization(db, pending, None)
    asked = [name for name in pending.asked_scopes if name in pending.offered_scopes]
    same = select(Grant).where(
        *earlier_grants(pending),
        Grant.remembered,
        Grant.redirect_uri == pending.redirect_uri,
        Grant.organization_id == organization["id"],
    )
    covering = [grant for grant in db.scalars(same) if set(asked) <= set(grant.scopes)]
    if not covering or _lacks_access(pending, asked) or not _may_remember(db, pending):
        return None
    if pending.resource.tick_all:  # The client may never ask for the other scopes that the user left ticked.
        asked = [name for name in pending.offered_scopes if name in asked or name in of_resource(covering[0].scopes)]
    pending.decision = "allow"
    _close_what_led_here(db, pending)
    read_only = any(grant.read_only for grant in covering)
    _make_grant(db, instance, pending, asked, organization, read_only=read_only, was_asked=False)
    return _code(instance, pending)


def _chosen_organization(db: Session, pending: PendingRequest, sent_id: str | None) -> dict[str, str]:
    """One of those on offer. The only one needs no choosing. With none on offer, its id is empty."""
    offered = pending.organizations or [{"id": "", "name": "", "claims": pending.passed_claims}]
    if not sent_id and len(offered) == 1:
        return offered[0]
    for organization in offered:
        if organization["id"] == sent_id:
            return organization
    raise UnusableAnswerError(question(db, pending), "Choose one of your organizations.")


def _chosen_scopes(db: Session, pending: PendingRequest, answer: ConsentAnswer) -> list[str]:
    given = scopes_without_a_box(pending).union(answer.ticked)
    chosen = [name for name in pending.offered_scopes if name in given]
    if _lacks_access(pending, chosen):
        raise UnusableAnswerError(question(db, pending), "Tick at least one permission, or choose Deny.")
    return chosen


def _chosen_members(db: Session, pending: PendingRequest, answer: ConsentAnswer) -> portal_members.Choices:
    """Empty unless the request is for the portal."""
    if pending.resource_id != resources.PORTAL:
        return {}
    try:
        choices = member_offers.chosen(member_offers.on_offer(db, pending), answer.member_ticks)
    except InputError as error:
        raise UnusableAnswerError(question(db, pending), str(error)) from None
    if not choices:
        raise UnusableAnswerError(question(db, pending), "Tick at least one MCP server, or choose Deny.")
    return choices


def check_allow(db: Session, pending: PendingRequest, answer: ConsentAnswer) -> Organization:
    """Refuse an Allow that could not make a grant now. Return the organization that it is for."""
    organization = _chosen_organization(db, pending, answer.organization_id)
    allowed_scopes(db, pending, _chosen_scopes(db, pending, answer))
    return Organization(organization["id"], organization["name"])


def require_pending(db: Session, request_id: str, user_id: str, browser_digest: str) -> PendingRequest:
    """Find and lock the request that a consent form answers. It must be this user's, from this browser.

    After a login at an app there need be no session. The request's id was then shown only to whoever had its code.
    """
    hold_off_revocations(db)
    pending = db.get(PendingRequest, request_id, with_for_update=True)
    if pending is None or pending.browser_digest != browser_digest:
        raise _expired()
    if pending.user_id != user_id and not pending.app_login:
        raise _expired()
    attempts.about(
        attempt_id=pending.attempt_id,
        user=pending.user.name,
        client_id=pending.client_id,
        resource=pending.resource.url,
    )
    if pending.expires_at <= clock.now():
        raise _expired()
    return pending


def _close_what_led_here(db: Session, pending: PendingRequest) -> None:
    """A login at an app takes one answer. So does a pushed request, though several people may have opened it."""
    if pending.app_login:
        logins.close(db, pending.app_login)
    if not pending.push_digest:
        return
    now = clock.now()
    unanswered = update(PushedRequest).where(
        PushedRequest.digest == pending.push_digest, PushedRequest.decision.is_(None), PushedRequest.expires_at > now
    )
    closing = unanswered.values(decision=pending.decision, expires_at=now + CODE_LIFETIME)
    if db.scalar(closing.returning(PushedRequest.digest)) is None:
        raise _expired()


def _expired() -> Refusal:
    return Refusal(
        "invalid_request",
        "This request has expired, or was started in another browser or account. Connect again from the app.",
        reason="consent expired",
        remedy="The user must connect again, and answer within 30 minutes in the same browser.",
    )


def decide(db: Session, instance: Instance, pending: PendingRequest, answer: ConsentAnswer) -> str | None:
    """Act on the user's answer, and return where the browser goes next.

    That is None for a device, and when the client has already redeemed the code. The first answer stands: a browser
    drops the reply to the first of two quick clicks, so the second must get the same reply.
    """
    callback = None
    if pending.redirect_uri:
        # Matched again, since the client may have withdrawn the redirect while the page was open.
        callback = Callback.registered_for(
            instance.settings.issuer, pending.client, pending.redirect_uri, pending.state
        )
    if pending.decision is None:
        _record_answer(db, instance, pending, answer)
    if pending.decision == "deny":
        db.commit()
        refusal = denied(
            "The user denied the request.", reason="consent denied", remedy="None, unless the user chose by mistake."
        )
        if callback:
            raise ReturnableRefusal(callback, refusal, redirect_at_once=True)
        events.report(refusal)
    code = _code(instance, pending)
    issued = db.get(Code, secret.digest(code))
    return callback.url(code=code) if callback and issued and issued.used_at is None else None


def _record_answer(db: Session, instance: Instance, pending: PendingRequest, answer: ConsentAnswer) -> None:
    pending.decision = "allow" if answer.allow else "deny"
    _close_what_led_here(db, pending)
    forgetting = update(Grant).where(*earlier_grants(pending), Grant.remembered).values(remembered=False)
    if not answer.allow:
        db.execute(forgetting)
        events.audit(db, events.actor(pending.user), "consent.deny", pending.client_id)
        return
    organization = _chosen_organization(db, pending, answer.organization_id)
    db.execute(forgetting.where(Grant.organization_id == organization["id"]))
    chosen = _chosen_scopes(db, pending, answer)
    members = _chosen_members(db, pending, answer)
    grant = _make_grant(db, instance, pending, chosen, organization, read_only=answer.read_only, was_asked=True)
    grant.remembered = _may_remember(db, pending)
    if members:
        portal_members.choose(db, grant, members, touched=members)
    if answer.read_only:
        _limit_earlier_grants(db, pending, members)


def _limit_earlier_grants(db: Session, pending: PendingRequest, member_ids: Collection[str]) -> None:
    """The app would otherwise go on writing with a token that it already has."""
    writing = db.scalars(select(Grant.id).where(*earlier_grants(pending, member_ids), ~Grant.read_only)).all()
    if writing:
        actor = events.actor(pending.user)
        events.audit(
            db, actor, "grant.read_only", pending.client_id, resource=pending.resource.url, grants=len(writing)
        )
        revocation.make_read_only(db, actor, writing)


def _code(instance: Instance, pending: PendingRequest) -> str:
    """The code is derived from the request, so that a second click gets the same one."""
    return instance.keys.mac("code", pending.id)


def _kind(pending: PendingRequest) -> GrantKind:
    return grant_kinds.CONSENT if pending.redirect_uri else grant_kinds.DEVICE


def allowed_scopes(db: Session, pending: PendingRequest, wanted: Sequence[str]) -> list[str]:
    """Those of the wanted scopes that the user may give this client now. Refuses if they may give nothing."""
    proposed = GrantFacts(_kind(pending).name, wanted, pending.redirect_uri, pending.sign_in)
    return entitlement.judge(facts.read(db, proposed, pending.user_id, pending.client_id, pending.resource_id)).scopes


def _make_grant(
    db: Session,
    instance: Instance,
    pending: PendingRequest,
    scopes: list[str],
    organization: dict[str, str],
    *,
    read_only: bool,
    was_asked: bool,
) -> Grant:
    expires_at = clock.now() + CODE_LIFETIME  # The first token extends it.
    sign_in = identities.sign_in_for_grant(db, pending.user, pending.sign_in)
    grant = Grant(
        kind=_kind(pending).name,
        jkt=pending.jkt,
        attempt_id=pending.attempt_id,
        user_id=pending.user_id,
        client_id=pending.client_id,
        resource_id=pending.resource_id,
        redirect_uri=pending.redirect_uri,
        scopes=allowed_scopes(db, pending, scopes),
        sign_in=replace(sign_in, passed_claims=organization["claims"]),
        organization=Organization(organization["id"], organization["name"]),
        asked_scopes=pending.asked_scopes,
        read_only=read_only,
        expires_at=expires_at,
    )
    pending.client.expires_at = None  # A client that has had a grant never expires.
    db.add(grant)
    db.flush()
    events.audit(
        db,
        events.actor(pending.user),
        "consent.allow" if was_asked else "consent.remembered",
        pending.client_id,
        grant=grant.id,
        resource=pending.resource.url,
        scopes=grant.scopes,
        **{name: value for name, value in (("read_only", read_only), ("organization", grant.organization_id)) if value},
    )
    attempts.passed("consent", f"{'allowed' if was_asked else 'remembered'} {' '.join(grant.scopes)}")
    if pending.redirect_uri:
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
    else:
        db.execute(update(PushedRequest).where(PushedRequest.digest == pending.push_digest).values(grant_id=grant.id))
        attempts.passed("code", "ready for the device")
    return grant
