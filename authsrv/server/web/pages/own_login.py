"""Sending a browser to an app's own login, and taking it back."""

from fastapi import APIRouter
from sqlalchemy.orm import Session
from starlette.responses import Response

from authsrv import clock
from authsrv.protocol.errors import Refusal
from authsrv.protocol.oauth.params import Params
from authsrv.server.accounts import sessions
from authsrv.server.core.db.models import Provider, SignIn
from authsrv.server.core.records import attempts
from authsrv.server.federation import providers
from authsrv.server.federation.own_login import logins
from authsrv.server.oauth.authorize import authorization, pushed_requests
from authsrv.server.oauth.authorize.callback import ReturnableRefusal
from authsrv.server.web import requests
from authsrv.server.web.pages import render
from authsrv.server.web.pages.sign_in import ask_to_sign_in, resume_attempt
from authsrv.server.web.pages.visitor import BROWSER_COOKIE, AnyVisitor, Visitor

router = APIRouter()
TICKET = "authsrv_login"
"""Our own query parameter, which brings a finished login to the consent page."""
SESSION_LIFETIME = 3600
"""It is short, since we do not hear when the user signs out of the app."""
_ASKING_FOR_CONSENT = ("/authorize?", "/device/consent?")


def _browser(visitor: Visitor) -> logins.Browser:
    return logins.Browser(visitor.browser, visitor.device.source.network, visitor.request.headers.get("host", ""))


async def send_to_app(visitor: Visitor, provider: Provider, then: str) -> Response:
    """`then` is the path at which the browser goes on once the app has signed the user in."""
    url = await visitor.instance.database.write(logins.begin, provider, _browser(visitor), then)
    return visitor.with_cookie(render.redirect(url), BROWSER_COOKIE, visitor.browser)


async def ask_to_sign_in_at(visitor: Visitor, app_name: str | None, then: str) -> Response:
    """Have the visitor sign in at this app, or with no app on our own page."""
    if app_name is None:
        return await ask_to_sign_in(visitor, then)
    return await send_to_app(visitor, await visitor.instance.database.read(providers.require_app, app_name), then)


@router.get("/providers/{name}/account")
async def open_account(visitor: AnyVisitor, name: str) -> Response:
    """For the app to link to. Its users have no other way to their account page."""
    return await ask_to_sign_in_at(visitor, name, "/account")


@router.get("/providers/{name}/continue")
async def come_back(visitor: AnyVisitor, name: str) -> Response:
    instance = visitor.instance
    query = requests.query(visitor.request)
    attempts.about(stage="identity provider")

    def redeem(db: Session) -> tuple[Provider, logins.Redeemed, str | None]:
        provider = providers.require_app(db, name)
        issuer_host = instance.settings.issuer_url.authority
        login_id = query.get("login") or ""
        redeemed = logins.redeem(db, provider, login_id, query.get("code") or "", _browser(visitor), issuer_host)
        return provider, redeemed, _start_session(db, visitor, provider, redeemed)

    try:
        provider, redeemed, cookie = await instance.database.write(redeem)
    except logins.LoginRefusal as refusal:
        if refusal.begin_again:
            resume_attempt(refusal.begin_again, "identity provider")
            render.offer_on_error(visitor.request, "Begin again", refusal.begin_again)
        else:
            render.offer_nothing_on_error(visitor.request)
        raise
    in_attempt = resume_attempt(redeemed.then, "identity provider")
    if redeemed.user is None:
        render.offer_on_error(visitor.request, "Try again", redeemed.then)
        raise await instance.database.write(_declined, instance.settings.issuer, provider, redeemed)
    if in_attempt:
        attempts.about(user=redeemed.user.name)
        attempts.passed("sign-in", f"by {provider.label}, from {visitor.device.source.address}")
    then = redeemed.then
    if then.startswith(_ASKING_FOR_CONSENT):
        then += f"&{TICKET}={redeemed.ticket}"
    return (
        visitor.redirect_with_session(cookie, then, app=provider.name)
        if cookie
        else render.go_to(visitor.request, then)
    )


def _start_session(db: Session, visitor: Visitor, provider: Provider, redeemed: logins.Redeemed) -> str | None:
    """Consent needs no session, so one of our own users who connects as an app's user stays signed in."""
    session = visitor.any_session
    keeps_session = session and session.user.app is None and redeemed.then.startswith(_ASKING_FOR_CONSENT)
    if redeemed.user is None or keeps_session:
        return None
    how = SignIn(clock.now(), "fed", provider.id)
    return sessions.start(db, redeemed.user, visitor.device, how, lifetime=SESSION_LIFETIME)


def _declined(db: Session, issuer: str, provider: Provider, redeemed: logins.Redeemed) -> Exception:
    refusal = Refusal(
        "access_denied",
        f"{provider.label} did not let you in. {redeemed.declined_because}".strip(),
        reason="app declined",
        remedy="The app decided this, in its login view.",
        status=403,
    )
    path, _, query = redeemed.then.partition("?")
    if path != "/authorize":
        return refusal
    params = Params.parse(query.encode())
    if params.all("request_uri"):
        _, params = pushed_requests.open_pushed(db, params)
    callback = authorization.callback_if_stored(db, issuer, params)
    return ReturnableRefusal(callback, refusal, redirect_at_once=False) if callback else refusal
