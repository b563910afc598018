"""Signing in by password or passkey, and signing out."""

import json
from collections.abc import Awaitable
from dataclasses import asdict, dataclass
from urllib.parse import urlencode

from fastapi import APIRouter
from sqlalchemy import select
from sqlalchemy.orm import Session
from starlette.responses import Response

from authsrv.protocol import text
from authsrv.protocol.errors import Refusal
from authsrv.protocol.oauth.params import Params
from authsrv.server.accounts import passkeys, sessions
from authsrv.server.core.db.models import Provider, User
from authsrv.server.core.records import attempts, events
from authsrv.server.federation import joining, providers
from authsrv.server.oauth import openid
from authsrv.server.oauth.authorize import authorization
from authsrv.server.web import failures, requests
from authsrv.server.web.pages import render
from authsrv.server.web.pages.visitor import APP_COOKIE, AnyVisitor, Visitor

router = APIRouter()
_LINKING = "linking"


@dataclass(frozen=True)
class Linking:
    """Why a person who has come from a provider must first sign in another way. The form carries it through retries."""

    provider_name: str
    provider_label: str
    explanation: str
    start_again: str
    """The path that they were on the way to."""
    may_be_namesake: bool


async def ask_to_sign_in(
    visitor: Visitor,
    then: str,
    app: str | None = None,
    *,
    reauthenticate: bool = False,
    username: str = "",
    refusal: Refusal | None = None,
    linking: Linking | None = None,
) -> Response:
    """Show the sign-in page, which leads to the path `then`. `app` is the name of the client that is asking.

    With `reauthenticate`, the page tells a user who is already signed in to sign in again. This never redirects to an
    identity provider by itself: the user must press the provider's button, on a page that names the app.
    """
    if visitor.partial_session and not reauthenticate and not refusal:
        return visitor.go_to_second_factor(then)
    instance = visitor.instance
    offered = await instance.database.read(providers.list_all)
    needs_setup = not offered and not await instance.database.read(_has_users)
    return visitor.page(
        "sign_in.html",
        refusal.status if refusal else 200,
        failures.headers(refusal, events.report(refusal)) if refusal else None,
        then=visitor.seal(then),
        app=app,
        again=reauthenticate,
        username=text.clean(username),
        problem=refusal.description if refusal and not isinstance(refusal, joining.MayHaveAccount) else None,
        providers=[provider for provider in offered if linking is None or provider.name != linking.provider_name],
        linking=linking,
        sealed_linking=visitor.seal(json.dumps(asdict(linking)), _LINKING) if linking else None,
        as_namesake=visitor.seal(linking.start_again) if linking and linking.may_be_namesake else None,
        is_new=needs_setup,
        passkey=passkeys.can_be_used(instance.settings) and passkeys.request_options(instance, visitor.browser),
    )


def _has_users(db: Session) -> bool:
    return db.scalar(select(User.id).limit(1)) is not None


def resume_attempt(then: str, stage: str = "sign-in") -> bool:
    """If `then` is an authorization request, record this request in that attempt's timeline and return True."""
    path, _, query = then.partition("?")
    in_attempt = path == "/authorize"
    if in_attempt:
        authorization.join_attempt(Params.parse(query.encode()))
    attempts.about(stage=stage)
    return in_attempt


async def _finish_sign_in(visitor: Visitor, form: Params, method: str, starting_session: Awaitable[str]) -> Response:
    """Await the new session's cookie, and go where the form says. If the sign-in is refused, show the form again."""
    then = visitor.unseal(form.get("then"))
    in_attempt = resume_attempt(then)
    try:
        cookie = await starting_session
    except Refusal as refusal:
        linking = visitor.unseal(form.get("linking"), _LINKING, otherwise="")
        return await ask_to_sign_in(
            visitor,
            then,
            reauthenticate=visitor.any_session is not None,
            username=form.get("username") or "",
            refusal=refusal,
            linking=Linking(**json.loads(linking)) if linking else None,
        )
    if in_attempt:
        attempts.passed("sign-in", f"by {method}, from {visitor.device.source.address}")
    return visitor.redirect_with_session(cookie, then)


async def _app_of_last_session(visitor: Visitor) -> Provider | None:
    name = visitor.cookie(APP_COOKIE)
    if not name or visitor.any_session:
        return None
    its_own_login = select(Provider).where(Provider.name == text.clean(name), Provider.login_url != "")
    return await visitor.instance.database.read(lambda db: db.scalar(its_own_login))


async def ask_to_sign_in_as_before(visitor: Visitor, then: str) -> Response:
    """For the pages that an app's users have too. They cannot use our form, and go to the app's login."""
    app = await _app_of_last_session(visitor)
    if app is None:
        return await ask_to_sign_in(visitor, then)
    # Someone who has just signed out is most likely still signed in at the app, which would send them straight back.
    if visitor.chooses_account or then == "/":
        return visitor.page("sign_in_at_app.html", app=app)
    return render.go_to(visitor.request, f"/providers/{app.name}/account")


def _go_to_start_page(visitor: Visitor, user: User) -> Response:
    return render.go_to(visitor.request, "/admin" if user.role == "admin" else "/servers")


@router.get("/")
async def home(visitor: AnyVisitor) -> Response:
    return _go_to_start_page(visitor, visitor.user) if visitor.user else await ask_to_sign_in_as_before(visitor, "/")


@router.get("/sign-in")
async def sign_in_form(visitor: AnyVisitor) -> Response:
    return _go_to_start_page(visitor, visitor.user) if visitor.user else await ask_to_sign_in(visitor, "/")


@router.post("/sign-in")
async def sign_in(visitor: AnyVisitor) -> Response:
    form = await visitor.form(signed_in=False)
    name = form.get("username") or ""
    password = form.get("password") or ""
    starting_session = sessions.sign_in(visitor.instance, name, password, visitor.device)
    return await _finish_sign_in(visitor, form, "password", starting_session)


@router.post("/sign-in/passkey")
async def sign_in_by_passkey(visitor: AnyVisitor) -> Response:
    form = await visitor.form(signed_in=False)

    def start_session(db: Session) -> str:
        user, how = passkeys.verify(db, visitor.instance, visitor.browser, form.get("credential") or "")
        return sessions.start(db, user, visitor.device, how)

    return await _finish_sign_in(visitor, form, "passkey", visitor.instance.database.write(start_session))


async def _end_session(visitor: Visitor) -> None:
    if visitor.device.session_cookie:
        await visitor.instance.database.write(sessions.end, visitor.device.session_cookie)


@router.post("/sign-out")
async def sign_out(visitor: AnyVisitor) -> Response:
    form = await visitor.form(signed_in=False, once=False)  # Even from an old page, it must end the present session.
    await _end_session(visitor)
    return visitor.redirect_with_session("", visitor.unseal(form.get("then")))


@router.get("/logout")
async def log_out(visitor: AnyVisitor) -> Response:
    """Sign out at a client's request (OpenID Connect RP-Initiated Logout).

    The user is asked first, unless the client sends an ID token from the current sign-in.
    """
    instance = visitor.instance
    session = visitor.any_session
    params = requests.query(visitor.request)
    attempts.about(stage="logout")
    if for_other_account := visitor.unseal(params.get("then"), otherwise=""):  # From our own Switch account.
        if session is None:
            return render.go_to(visitor.request, for_other_account)
        return visitor.page("switch_account.html", name=session.user.name, then=params.get("then"))
    logout = await instance.database.read(openid.check_logout, instance, params, session)
    if session and not logout.proven:
        kept = {
            name: value
            for name in ("client_id", "id_token_hint", "post_logout_redirect_uri", "state")
            if (value := params.get(name))
        }
        then = visitor.seal(f"/logout?{urlencode(kept)}")
        return visitor.page("logout.html", name=session.user.name, then=then, logout=logout)
    await _end_session(visitor)
    # Anyone can register a logout URI, so redirecting there unconditionally would be an open redirect.
    if logout.url and (logout.proven or logout.trusted):
        return visitor.choosing_account_next(render.redirect(logout.url))
    return visitor.choosing_account_next(visitor.page("logout.html", name=None, then=None, logout=logout))


@router.post("/logout")
async def log_out_by_post(visitor: AnyVisitor) -> Response:
    """Redirect to the same request as a GET, because a cross-site POST carries none of our SameSite cookies."""
    params = await requests.form(visitor.request)
    return render.go_to(visitor.request, f"/logout?{params.encode()}")
