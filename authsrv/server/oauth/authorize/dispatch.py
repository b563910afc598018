"""Which page comes next in an authorization. The pages come in this order, and each is skipped if it is not needed:

sign-in, second factor, an admin's review, consent, each service to connect, and then the client.
"""

import math
from dataclasses import dataclass, replace

from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import secret
from authsrv.protocol.oauth import jwt
from authsrv.server.access.refusals import NeedsSecondFactor
from authsrv.server.core.db.models import BrowserSession, PendingRequest, Provider
from authsrv.server.core.instance import Instance
from authsrv.server.core.records import attempts
from authsrv.server.federation.own_login import logins
from authsrv.server.oauth.authorize import authorization, connecting, consent
from authsrv.server.oauth.authorize.authorization import SignedInUser
from authsrv.server.oauth.authorize.consent import ConsentAnswer
from authsrv.server.oauth.authorize.next_pages import (
    AskForConsent,
    AskForSecondFactor,
    AskToSignIn,
    NextPage,
    SayItIsDone,
    SendToClient,
    SendToOwnLogin,
    SendToService,
)
from authsrv.server.oauth.authorize.request import AuthorizationRequest


@dataclass(frozen=True, repr=False)
class BrowserState:
    """What the browser brings, beside the request."""

    cookie: str
    """It names the browser, whether or not anyone is signed in."""
    session: BrowserSession | None
    partial_session: BrowserSession | None
    """Of a user who has yet to give their second factor."""
    own_login_ticket: str = ""
    asked_to_sign_in_at: float = math.inf
    """When this very request made the user sign in again."""


async def page_for_request(instance: Instance, request: AuthorizationRequest, browser: BrowserState) -> NextPage:
    """Raises Refusal, or ReturnableRefusal once the client's redirect is known to be good."""
    app = await instance.database.read(authorization.app_for, request.params)
    user = await _user_of_app(instance, request, browser, app) if app else _our_user(request, browser)
    if user is None:
        return await _sign_in_page(instance, request, browser, app)
    authorization.note_request(request.params)
    try:
        return await authorization.start(instance, user, request)
    except NeedsSecondFactor as refusal:
        if app:  # Its users have no second factor here.
            raise
        return AskForSecondFactor(refusal)


async def page_after_consent(
    instance: Instance, request_id: str, answer: ConsentAnswer, browser: BrowserState
) -> NextPage:
    """Called with the user's answer, and again each time that they come back from a service."""
    try:
        return await instance.database.write(_act_on_answer, instance, request_id, answer, browser)
    except consent.UnusableAnswerError as error:
        question = error.question
        if question.read_only is not None:
            question = replace(question, read_only=answer.read_only)
        return AskForConsent(question, error.problem, answer)


def _our_user(request: AuthorizationRequest, browser: BrowserState) -> SignedInUser | None:
    session = browser.session
    is_ours = session is not None and session.user.app is None  # An app's user has no access to other resources.
    if session is None or not is_ours or not _is_recent_enough(session, request, browser):
        return None
    attempts.about(user=session.user.name)
    return SignedInUser(session.user_id, secret.digest(browser.cookie), session.sign_in)


async def _user_of_app(
    instance: Instance, request: AuthorizationRequest, browser: BrowserState, app: Provider
) -> SignedInUser | None:
    """Every request is sent to the app's login, and comes back with a ticket."""
    login = await instance.database.read(
        logins.find_signed_in, app, browser.own_login_ticket, browser.cookie, request.resume_path
    )
    if login is None:
        return None
    attempts.about(user=login.user.name)
    browser_digest = secret.digest(browser.cookie)
    return SignedInUser(login.user.id, browser_digest, login.sign_in, login.login_digest, login.organizations)


def _is_recent_enough(session: BrowserSession | None, request: AuthorizationRequest, browser: BrowserState) -> bool:
    if request.max_age is None:
        return True
    if session is None:
        return False
    if session.signed_in_at + request.max_age > clock.now():
        return True
    # A sign-in made because of this request is recent enough, however long the user then takes.
    clock_skew = 2 * jwt.LEEWAY if session.provider_id else 0  # An identity provider reports the time by its own clock.
    return session.signed_in_at + clock_skew >= browser.asked_to_sign_in_at


async def _sign_in_page(
    instance: Instance, request: AuthorizationRequest, browser: BrowserState, app: Provider | None
) -> NextPage:
    read = instance.database.read
    app_name = "your device"
    if not request.is_device:  # A device's request was checked when it was made, and has no redirect.
        app_name = await read(authorization.check_anonymous, instance.settings.issuer, request.params)
    authorization.note_request(request.params)
    if request.is_silent and not request.is_device:
        await read(authorization.refuse_silent, instance.settings.issuer, request.params)
    if app:
        attempts.passed("identity provider", f"sent to {app.name}")
        return SendToOwnLogin(app)
    await read(authorization.refuse_unknown_resource_early, request.params)
    any_session = browser.session or browser.partial_session
    return AskToSignIn(app_name, must_be_fresh=not _is_recent_enough(any_session, request, browser))


def _act_on_answer(
    db: Session, instance: Instance, request_id: str, answer: ConsentAnswer, browser: BrowserState
) -> NextPage:
    pending = require_pending(db, request_id, browser)
    if pending.decision is None and answer.allow and connecting.needed(db, pending):
        organization = consent.check_allow(db, pending, answer)
        if found := connecting.next_service(db, pending, organization):
            service, scopes = found
            return SendToService(service, scopes, request_id, answer)
    if url := consent.decide(db, instance, pending, answer):
        return SendToClient(url)
    return SayItIsDone(is_device=not pending.redirect_uri, is_allowed=pending.decision == "allow")


def require_pending(db: Session, request_id: str, browser: BrowserState) -> PendingRequest:
    user_id = browser.session.user_id if browser.session else ""
    return consent.require_pending(db, request_id, user_id, secret.digest(browser.cookie))
