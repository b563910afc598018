"""The authorization endpoint, up to the consent page."""

from dataclasses import replace

from fastapi import APIRouter
from starlette.responses import Response

from authsrv import clock
from authsrv.protocol import secret
from authsrv.protocol.oauth import jwt
from authsrv.protocol.oauth.params import Params
from authsrv.server.access.refusals import NeedsSecondFactor
from authsrv.server.core.db.models import BrowserSession, Provider, PushedRequest
from authsrv.server.core.records import attempts, events
from authsrv.server.federation.own_login import logins
from authsrv.server.oauth.authorize import authorization, pushed_requests
from authsrv.server.web import requests
from authsrv.server.web.pages import own_login, render
from authsrv.server.web.pages.consent import consent_page
from authsrv.server.web.pages.sign_in import ask_to_sign_in
from authsrv.server.web.pages.visitor import AnyVisitor, Visitor

router = APIRouter()
# Our own query parameter. It holds the signed time at which this request made the user sign in again.
_ASKED_AT = "authsrv_asked_at"


def _asked_at_purpose(visitor: Visitor, params: Params) -> str:
    """Return the MAC purpose that binds the time to one browser and one request, so that it is useless in any other."""
    other_params = Params(params.values | {_ASKED_AT: []})
    return f"asked {visitor.browser} {other_params.encode()}"


def _satisfies_max_age(visitor: Visitor, session: BrowserSession | None, params: Params) -> bool:
    """Return True if the user signed in as recently as the request demands."""
    max_age = authorization.max_age(params)
    if max_age is None:
        return True
    if session is None:
        return False
    asked_at = float(visitor.unseal(params.get(_ASKED_AT), _asked_at_purpose(visitor, params), otherwise="inf"))
    if session.signed_in_at + max_age > clock.now():
        return True
    # A sign-in made because of this request is recent enough, however long the user then takes.
    clock_skew = 2 * jwt.LEEWAY if session.provider_id else 0  # An identity provider reports the time by its own clock.
    return session.signed_in_at + clock_skew >= asked_at


@router.get("/authorize")
async def authorize(visitor: AnyVisitor) -> Response:
    instance = visitor.instance
    sent = Params(requests.query(visitor.request).values | {own_login.TICKET: []})
    params = sent
    push = None
    # RFC 9126 §4: the URL may only refer to parameters that the client pushed earlier.
    if any(uri.startswith(pushed_requests.URI_PREFIX) for uri in sent.all("request_uri")):
        authorization.join_attempt(sent)
        push, params = await instance.database.write(pushed_requests.open_pushed, sent)
        params = Params(params.values | {_ASKED_AT: sent.all(_ASKED_AT)})
    here = f"/authorize?{sent.encode()}"
    own_app = await instance.database.read(authorization.app_for, params)
    session = None if own_app else visitor.our_users_session
    if session and _satisfies_max_age(visitor, session, params):
        return await ask_consent(visitor, session, params, here, push)

    # The user must sign in first.
    app = await instance.database.read(authorization.check_anonymous, instance.settings.issuer, params)
    authorization.note_request(params)
    if "none" in params.all("prompt"):
        await instance.database.read(authorization.refuse_silent, instance.settings.issuer, params)
    if own_app:
        return await ask_by_own_login(visitor, own_app, params, here, push)
    await instance.database.read(authorization.refuse_unknown_resource_early, params)
    reauthenticate = not _satisfies_max_age(visitor, visitor.any_session, params)
    if reauthenticate:
        asked_at = visitor.seal(str(clock.now()), _asked_at_purpose(visitor, params))
        here = f"/authorize?{Params(sent.values | {_ASKED_AT: [asked_at]}).encode()}"
    login_hints = params.all("login_hint")
    username = login_hints[0] if login_hints else ""
    return await ask_to_sign_in(visitor, here, app, reauthenticate=reauthenticate, username=username)


async def ask_consent(
    visitor: Visitor, session: BrowserSession, params: Params, here: str, push: PushedRequest | None
) -> Response:
    """Take a signed-in user to the next step: the second factor, the client, the wait for review, or consent.

    `here` is the path that resumes this request, and `push` is its stored form if it was pushed or came from a device.
    """
    attempts.about(user=session.user.name)
    asker = authorization.Asker(session.user_id, secret.digest(visitor.browser), session.sign_in)
    try:
        return await _next_step(visitor, asker, params, here, push)
    except NeedsSecondFactor as refusal:
        events.report(refusal)
        return visitor.go_to_second_factor(here)


async def ask_by_own_login(
    visitor: Visitor, app: Provider, params: Params, here: str, push: PushedRequest | None
) -> Response:
    """Like `ask_consent`, for a resource whose users sign in at an app. Every request is sent there."""
    ticket = requests.query(visitor.request).get(own_login.TICKET) or ""
    signed_in = await visitor.instance.database.read(logins.find_signed_in, app, ticket, visitor.browser, here)
    if signed_in is None:
        authorization.note_request(params)
        attempts.passed("identity provider", f"sent to {app.name}")
        return await own_login.send_to_app(visitor, app, here)
    attempts.about(user=signed_in.user.name)
    asker = authorization.Asker(
        signed_in.user.id,
        secret.digest(visitor.browser),
        signed_in.sign_in,
        app_login=signed_in.login_digest,
        organizations=signed_in.organizations,
    )
    return await _next_step(visitor, asker, params, f"{here}&{own_login.TICKET}={ticket}", push)


async def _next_step(
    visitor: Visitor, asker: authorization.Asker, params: Params, here: str, push: PushedRequest | None
) -> Response:
    authorization.note_request(params)
    if push:
        asker = replace(asker, push_digest=push.digest, device=bool(push.user_code_mac))
    step = await authorization.start(visitor.instance, asker, params)
    if isinstance(step, authorization.Approved):
        return render.redirect(step.url)
    if isinstance(step, authorization.Waiting):
        events.report(step.refusal)
        return visitor.page("review.html", 200, {"refresh": "5"}, waiting=step, here=here)
    return consent_page(visitor, step, visitor.seal(here))


@router.post("/authorize")
async def authorize_by_post(visitor: AnyVisitor) -> Response:
    """Redirect to the same request as a GET, because a cross-site POST carries none of our SameSite cookies."""
    params = await requests.form(visitor.request)
    return render.go_to(visitor.request, f"/authorize?{params.encode()}")
