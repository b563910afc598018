"""The authorization endpoint, up to the question that the user is asked.

These are functions rather than Authlib's code grant, which holds a request within one call; ours is stored, and lives
across sign-in, a fetch and consent.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import secret
from authsrv.protocol.errors import Refusal, malformed
from authsrv.protocol.oauth import grant_types, pkce, scopes
from authsrv.protocol.oauth.params import Params
from authsrv.protocol.oauth.policy import Subject
from authsrv.server import resources
from authsrv.server.access import entitlement, facts
from authsrv.server.access.refusals import NeedsReview, NeedsSecondFactor
from authsrv.server.clients import documents, logos, lookup, reviews, rulebook
from authsrv.server.core.db.locks import hold_off_revocations
from authsrv.server.core.db.models import Client, PendingRequest, Provider, Resource, SignIn, User
from authsrv.server.core.instance import Instance
from authsrv.server.core.records import attempts
from authsrv.server.federation import providers
from authsrv.server.federation.own_login import logins
from authsrv.server.oauth import fetching
from authsrv.server.oauth.authorize import consent, consent_question, member_offers
from authsrv.server.oauth.authorize.callback import Callback, ReturnableRefusal
from authsrv.server.oauth.authorize.next_pages import AskForConsent, AwaitReview, NextPage, SendToClient
from authsrv.server.oauth.authorize.request import SECONDS, AuthorizationRequest
from authsrv.server.resources import portal

PENDING_LIFETIME = 1800
MAX_PENDING_PER_USER = 100


@dataclass(frozen=True)
class SignedInUser:
    """The signed-in user who brings a request."""

    user_id: str
    browser_digest: str
    sign_in: SignIn
    app_login: str | None = None
    """The digest of the login, if the user came from an app that has its own."""
    organizations: Sequence[dict[str, str]] = ()


def join_attempt(params: Params) -> str:
    """Put this request on its attempt's timeline. The challenge and state are new for each attempt, and so name it."""
    attempts.about(stage="request")
    names = ("request_uri",) if params.all("request_uri") else ("client_id", "code_challenge", "state")
    return attempts.identify(*(" ".join(params.all(name)) for name in names))


def note_request(params: Params) -> None:
    join_attempt(params)
    client_id = params.require("client_id")
    resource = next(iter(params.all("resource")), "")
    attempts.about(client_id=attempts.redact(client_id), resource=attempts.redact_url(resource))
    attempts.passed("request", " ".join(params.all("scope")))


def check_anonymous(db: Session, issuer: str, params: Params) -> str:
    """Check the client and redirect before sign-in, with no fetch and nothing stored. Returns the app's name to show.

    Other faults are refused after sign-in, since a client may try the URL itself and take any 400 to mean that it must
    register again.
    """
    client_id = params.require("client_id")
    if lookup.is_document_id(client_id):
        return lookup.check_document_id(db, issuer, client_id).host
    client = lookup.require(db, client_id)
    attempts.about(client_id=client.id)
    Callback.registered_for(issuer, client, params.get("redirect_uri"), None)
    return client.name if client.kind == "static" else "an app"


def check_pushed(db: Session, issuer: str, client: Client | None, params: Params) -> None:
    """Refuse at once a pushed request that cannot work. All of it is checked again when the user comes."""
    if client:
        Callback.registered_for(issuer, client, params.get("redirect_uri"), None)
        _check_form(client, params)
    else:
        pkce.require_s256(params)
    resource_or_none(db, params)


async def start(instance: Instance, signed_in: SignedInUser, request: AuthorizationRequest) -> NextPage:
    """Check a signed-in user's request. Then store it for consent, unless that is remembered or must wait."""
    client_id = request.client_id
    if lookup.is_document_id(client_id):
        if await instance.database.read(_needs_fetch, instance.settings.issuer, signed_in, request.params):
            instance.limits.fetches.take(signed_in.user_id)
            attempts.about(stage="document")
            await fetching.freshen_document(instance, client_id)
            attempts.passed("document", "fetched")
        await logos.freshen(instance, client_id)
    return await instance.database.write(_begin, instance, signed_in, request)


def _needs_fetch(db: Session, issuer: str, signed_in: SignedInUser, params: Params) -> bool:
    """Policy comes first: a denied client costs no lookup and no fetch."""
    client_id = params.require("client_id")
    lookup.check_document_id(db, issuer, client_id)
    client = lookup.find(db, client_id)
    resource = resource_if_known(db, params)
    book = rulebook.load(db)
    subject = Subject("document", client_id)
    decision = book.decide(subject, resource)
    if resource is None and decision.verdict == "deny" and decision.rule is None and not _is_sign_in_only(db, params):
        resource_or_none(db, params)  # Refuse for this instead: a rule may admit the client at the right resource.
    attempts.about(stage="policy")
    user_facts = facts.read_all(db, User, User.id == signed_in.user_id).get(signed_in.user_id)

    def check_policy(judged: Resource | None) -> None:
        resource_facts = facts.read_resource(db, judged.key) if judged else None
        entitlement.check_policy(book.decide(subject, judged), user_facts, resource_facts)

    portal.check_at_any_member(db, resource, check_policy)
    return client is None or (documents.is_stale(client) and not client.disabled)


def _is_sign_in_only(db: Session, params: Params) -> bool:
    return resources.is_sign_in_only(db, params.all("resource"), scopes.split(" ".join(params.all("scope"))))


def _resource(db: Session, params: Params) -> Resource:
    return resource_or_none(db, params) or resources.openid(db)


def resource_or_none(db: Session, params: Params) -> Resource | None:
    """Like `_resource`, but it writes nothing: a request that is only for sign-in gives None."""
    if _is_sign_in_only(db, params):
        return None
    return resources.require(db, resources.sent_or_implied(db, params.all("resource"), params.get("client_id") or ""))


def resource_if_known(db: Session, params: Params) -> Resource | None:
    try:
        return resource_or_none(db, params)
    except Refusal:
        return None


def app_for(db: Session, params: Params) -> Provider | None:
    """The app at which the requested resource's users sign in, if it has one."""
    resource = resource_if_known(db, params)
    return providers.require_app(db, resource.sign_in) if resource and resource.sign_in else None


def refuse_unknown_resource_early(db: Session, params: Params) -> None:
    """Our own users learn of an unknown resource once they have signed in. An app's users never could."""
    if db.scalar(select(Provider.id).where(Provider.login_url != "").limit(1)):
        resource_or_none(db, params)


def callback_if_stored(db: Session, issuer: str, params: Params) -> Callback | None:
    """The way back to the client, if that can be known with no fetch."""
    client = lookup.find(db, params.require("client_id"))
    return _callback(issuer, client, params) if client else None


def _begin(db: Session, instance: Instance, signed_in: SignedInUser, request: AuthorizationRequest) -> NextPage:
    params = request.params
    attempts.about(stage="request")
    user = db.get_one(User, signed_in.user_id, with_for_update={"key_share": True})  # One user's requests take turns.
    hold_off_revocations(db)
    if signed_in.app_login:
        logins.require_not_voided(db, signed_in.app_login)
    client = lookup.require(db, params.require("client_id"))
    # RFC 6749 §4.1.2.1: until the redirect is known good, errors stay on our page. A device has no redirect.
    callback = None if request.is_device else _callback(instance.settings.issuer, client, params)
    fingerprint = secret.digest(
        f"{signed_in.user_id} {signed_in.browser_digest} {signed_in.app_login or ''}{params.encode()}"
    )
    try:
        pending = _store_once(db, _check_request(db, signed_in, client, callback, request), signed_in, fingerprint)
        if pending.resource_id == resources.PORTAL:
            member_offers.require_some(db, pending)
        attempts.passed("policy", rulebook.load(db).decide(rulebook.subject(client), pending.resource).why)
        return _approve_or_ask(db, instance, pending, callback, request)
    except NeedsReview as refusal:
        resource = _resource(db, params)
        reviews.ask(db, user, client, resource, fingerprint)
        back = ReturnableRefusal(callback, refusal, redirect_at_once=False) if callback else None
        return AwaitReview(lookup.label(client), resource.url, resource.name, refusal, back)
    except NeedsSecondFactor as refusal:
        if callback is None or not request.is_silent:
            raise  # The page asks for the second factor, and then comes here again.
        raise _returnable(db, client, callback, params, _login_required()) from refusal
    except Refusal as refusal:
        if callback is None:
            raise
        raise _returnable(db, client, callback, params, refusal) from refusal


def _callback(issuer: str, client: Client, params: Params) -> Callback:
    state = next(iter(params.all("state")), None)  # A repeated state is refused later, when it can be sent back.
    return Callback.registered_for(issuer, client, params.get("redirect_uri"), state)


def _approve_or_ask(
    db: Session, instance: Instance, pending: PendingRequest, callback: Callback | None, request: AuthorizationRequest
) -> NextPage:
    withheld = consent_question.withheld(pending)
    if withheld:
        attempts.passed("withheld scopes", "; ".join(f"{scope.name}: {scope.why}" for scope in withheld))
    if callback is None:
        return AskForConsent(consent_question.question(db, pending))
    client_wants_a_page = not request.prompt.isdisjoint(("consent", "select_account"))
    # Without the page, the client would get too few scopes and ask again for ever, and the user would not learn why.
    must_explain = not request.is_silent and any(scope.name in pending.asked_scopes for scope in withheld)
    if not client_wants_a_page and not must_explain and (code := consent.approve_if_remembered(db, instance, pending)):
        return SendToClient(callback.url(code=code))
    if request.is_silent:
        raise Refusal(
            "consent_required",
            "The app asked to connect without showing you a page, but your approval is needed.",
            reason="silent request",
            remedy="The client must ask again without prompt=none.",
        )
    return AskForConsent(consent_question.question(db, pending))


def _returnable(db: Session, client: Client, callback: Callback, params: Params, refusal: Refusal) -> ReturnableRefusal:
    decision = rulebook.load(db).decide(rulebook.subject(client), resource_if_known(db, params))
    # A user who is turned away is told so here, whoever the client is.
    automatic = decision.verdict == "trust" and refusal.error != "access_denied" and not client.disabled
    return ReturnableRefusal(callback, refusal, automatic)


def _login_required() -> Refusal:
    description = "The app asked to connect without showing you a page, but you must sign in."
    return Refusal(
        "login_required", description, reason="silent request", remedy="The client must ask again without prompt=none."
    )


def refuse_silent(db: Session, issuer: str, params: Params) -> NoReturn:
    """Refuse a signed-out request with prompt=none, which allows no sign-in page. No document is fetched for it."""
    client = lookup.find(db, params.require("client_id"))
    if client is None:
        raise _login_required()
    raise _returnable(db, client, _callback(issuer, client, params), params, _login_required())


def _check_request(
    db: Session, signed_in: SignedInUser, client: Client, callback: Callback | None, request: AuthorizationRequest
) -> PendingRequest:
    params = request.params
    challenge = _check_form(client, params, pushed=bool(request.push_digest)) if callback else None
    resource = _resource(db, params)
    sent = scopes.split(params.get("scope"))
    gives_id_token = not resource.sign_in and resource.id != resources.PORTAL
    identity_scopes = scopes.identity(sent) if gives_id_token else []
    attempt_id = join_attempt(params)
    attempts.about(stage="policy", resource=resource.url)
    if unknown := [name for name in sent if name not in (*resource.scopes, *scopes.IDENTITY, scopes.OFFLINE_ACCESS)]:
        attempts.passed("scopes", f"dropped, since the resource does not have them: {' '.join(unknown)}")
    pending = PendingRequest(
        attempt_id=attempt_id,
        user_id=signed_in.user_id,
        client_id=client.id,
        resource_id=resource.id,
        redirect_uri=callback.redirect.uri if callback else "",
        jkt=params.get("dpop_jkt"),
        push_digest=request.push_digest,
        state=params.get("state"),
        challenge=challenge,
        nonce=params.get("nonce"),
        sign_in=signed_in.sign_in,
        app_login=signed_in.app_login,
        organizations=list(signed_in.organizations),
        asked_scopes=resources.known_or_default_scopes(sent, resource.scopes, resource.default_scopes)
        + identity_scopes,
    )
    # Several clients cannot ask for more scopes later, so the user is offered all of the resource's now.
    pending.offered_scopes = consent.allowed_scopes(db, pending, [*resource.scopes, *identity_scopes])
    return pending


def _check_form(client: Client, params: Params, *, pushed: bool = False) -> str | None:
    """Check the parameters of a request that has a redirect, and return its PKCE challenge."""

    def unsupported(error: str, description: str) -> Refusal:
        remedy = "Only the code flow, with plain parameters, is offered. Update the client."
        return Refusal(error, description, reason="unsupported request", remedy=remedy)

    if params.require("response_type") != "code":
        raise unsupported("unsupported_response_type", "The response_type must be code.")
    if params.get("response_mode") not in (None, "query"):
        raise malformed("The response_mode must be query.")
    if not SECONDS.fullmatch(params.get("max_age") or "0"):
        raise malformed("The max_age must be a whole number of seconds.")
    prompt = scopes.split(params.get("prompt"))
    if "none" in prompt and len(prompt) > 1:
        raise malformed("The prompt none cannot go with another.")
    if params.get("request"):
        raise unsupported("request_not_supported", "The request parameter is not supported.")
    if not pushed and params.get("request_uri"):
        raise unsupported("request_uri_not_supported", "The request_uri parameter is not supported.")
    if grant_types.CODE not in client.grant_types:
        raise unsupported("unauthorized_client", "This app may not use the authorization code flow.")
    waived = client.unsafe_without_pkce and params.get("code_challenge") is None
    return None if waived else pkce.require_s256(params)


def _store_once(db: Session, pending: PendingRequest, signed_in: SignedInUser, fingerprint: str) -> PendingRequest:
    """A request that is loaded twice is stored once, and so can give only one grant."""
    pending.browser_digest = signed_in.browser_digest
    pending.expires_at = clock.now() + PENDING_LIFETIME
    pending.fingerprint = fingerprint
    same = select(PendingRequest.id).where(
        PendingRequest.fingerprint == pending.fingerprint,
        PendingRequest.resource_id == pending.resource_id,
        PendingRequest.decision.is_(None),
    )
    pending.id = db.scalar(same.with_for_update()) or secret.new_id()
    pending = db.merge(pending)
    db.flush()
    theirs = select(PendingRequest.id).where(PendingRequest.user_id == signed_in.user_id)
    surplus = theirs.order_by(PendingRequest.expires_at.desc()).offset(MAX_PENDING_PER_USER)
    db.execute(delete(PendingRequest).where(PendingRequest.id.in_(surplus)))
    return pending
