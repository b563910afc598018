"""Signing in by password or passkey, and signing out."""

from collections.abc import Awaitable
from urllib.parse import urlencode

from fastapi import APIRouter
from sqlalchemy import select
from sqlalchemy.orm import Session
from starlette.responses import Response

from authsrv.accounts import passkeys, sessions
from authsrv.core.db.models import User
from authsrv.core.records import attempts, events
from authsrv.federation import providers
from authsrv.oauth import openid
from authsrv.oauth.authorize import authorization
from authsrv.protocol import text
from authsrv.protocol.errors import Refusal
from authsrv.protocol.params import Params
from authsrv.web import failures, requests
from authsrv.web.pages import render
from authsrv.web.pages.visitor import AnyVisitor, Visitor

router = APIRouter()


async def ask_to_sign_in(
    visitor: Visitor,
    then: str,
    app: str | None = None,
    *,
    again: bool = False,
    username: str = "",
    refusal: Refusal | None = None,
) -> Response:
    """Never a redirect to an identity provider: the user must press its button, on a page that names the app."""
    if visitor.halfway and not again and not refusal:
        return visitor.go_to("/second-factor", then)
    instance = visitor.instance
    offered = await instance.database.read(providers.every)
    return visitor.page(
        "sign_in.html",
        refusal.status if refusal else 200,
        failures.headers(refusal, events.report(refusal)) if refusal else None,
        then=visitor.seal(then),
        app=app,
        again=again,
        username=text.clean(username),
        problem=refusal and refusal.description,
        providers=offered,
        is_new=not offered and not await instance.database.read(lambda db: db.scalar(select(User.id).limit(1))),
        passkey=passkeys.can_be_used(instance.settings) and passkeys.request_options(instance, visitor.browser),
    )


def resume_attempt(then: str, stage: str = "sign-in") -> bool:
    """True if this sign-in is a step of a client's attempt."""
    path, _, query = then.partition("?")
    if path == "/authorize":
        authorization.join_attempt(Params.parse(query.encode()))
    attempts.about(stage=stage)
    return path == "/authorize"


async def finish(visitor: Visitor, then: str, way: str, cookie: Awaitable[str], username: str = "") -> Response:
    connecting = resume_attempt(then)
    try:
        response = visitor.enter(await cookie, then)
    except Refusal as refusal:
        return await ask_to_sign_in(visitor, then, again=bool(visitor.any_session), username=username, refusal=refusal)
    if connecting:
        attempts.passed("sign-in", f"by {way}, from {visitor.device.source.address}")
    return response


@router.get("/")
@router.get("/sign-in")
async def home(visitor: AnyVisitor) -> Response:
    return render.go_to(visitor.request, "/account") if visitor.user else await ask_to_sign_in(visitor, "/account")


@router.post("/sign-in")
async def sign_in(visitor: AnyVisitor) -> Response:
    form = await visitor.form(signed_in=False)
    name, password, then = form.get("username") or "", form.get("password") or "", visitor.unseal(form.get("then"))
    return await finish(
        visitor, then, "password", sessions.sign_in(visitor.instance, name, password, visitor.device), name
    )


@router.post("/sign-in/passkey")
async def sign_in_by_passkey(visitor: AnyVisitor) -> Response:
    form = await visitor.form(signed_in=False)

    def start(db: Session) -> str:
        user, how = passkeys.verify(db, visitor.instance, visitor.browser, form.get("credential") or "")
        return sessions.start(db, user, visitor.device, how)

    return await finish(visitor, visitor.unseal(form.get("then")), "passkey", visitor.instance.database.write(start))


async def _end_session(visitor: Visitor) -> None:
    if visitor.device.session_cookie:
        await visitor.instance.database.write(sessions.end, visitor.device.session_cookie)


@router.post("/sign-out")
async def sign_out(visitor: AnyVisitor) -> Response:
    form = await visitor.form(signed_in=False)
    await _end_session(visitor)
    return visitor.enter("", visitor.unseal(form.get("then")))


@router.get("/logout")
async def log_out(visitor: AnyVisitor) -> Response:
    """At a client's wish. Unless it proves that this is its own sign-in, the user is asked."""
    params, instance, session = requests.query(visitor.request), visitor.instance, visitor.any_session
    attempts.about(stage="logout")
    logout = await instance.database.read(openid.check_logout, instance, params, session)
    if session and not logout.proven:
        kept = {
            name: value
            for name in ("client_id", "id_token_hint", "post_logout_redirect_uri", "state")
            if (value := params.get(name))
        }
        return visitor.page(
            "logout.html", name=session.user.name, then=visitor.seal(f"/logout?{urlencode(kept)}"), logout=logout
        )
    await _end_session(visitor)
    # Anyone can register a logout URI, so a stranger's link must not bounce a browser there.
    if logout.url and (logout.proven or logout.trusted):
        return render.redirect(logout.url)
    return visitor.page("logout.html", name=None, then=None, logout=logout)


@router.post("/logout")
async def log_out_by_post(visitor: AnyVisitor) -> Response:
    """A post from the client's site carries no cookies, so it continues as a GET, which does."""
    return render.go_to(visitor.request, f"/logout?{(await requests.form(visitor.request)).encode()}")
