"""Signing in and out, and the one-time links that make an account's first password."""

from fastapi import APIRouter
from sqlalchemy.orm import Session
from starlette.responses import Response

from authsrv.accounts import invitations, passwords, sessions
from authsrv.core import attempts, events
from authsrv.manage import users
from authsrv.oauth import authorize
from authsrv.protocol.errors import InputError, Refusal
from authsrv.protocol.params import Params
from authsrv.web import failures, requests
from authsrv.web.pages import render
from authsrv.web.pages.visitor import SESSION, AnyVisitor, Visitor

router = APIRouter()


def ask_to_sign_in(visitor: Visitor, then: str, app: str | None = None) -> Response:
    return visitor.page("sign_in.html", then=visitor.seal(then), app=app, username="", problem=None)


@router.get("/")
@router.get("/sign-in")
async def home(visitor: AnyVisitor) -> Response:
    return render.go_to(visitor.request, "/account") if visitor.user else ask_to_sign_in(visitor, "/account")


@router.post("/sign-in")
async def sign_in(visitor: AnyVisitor) -> Response:
    form = await visitor.form(signed_in=False)
    name, then = form.get("username") or "", visitor.unseal(form.get("then"))
    path, _, query = then.partition("?")
    if path == "/authorize":
        authorize.join_attempt(Params.parse(query.encode()))
    attempts.about(stage="sign-in")
    try:
        cookie = await sessions.sign_in(visitor.instance, name, form.get("password") or "", visitor.device)
    except Refusal as refusal:
        headers = failures.headers(refusal, events.report(refusal))
        again = {"then": visitor.seal(then), "app": None, "username": name, "problem": refusal.description}
        return visitor.page("sign_in.html", refusal.status, headers, **again)
    if path == "/authorize":
        attempts.passed("sign-in", f"from {visitor.device.source.address}")
    return visitor.with_cookie(render.go_to(visitor.request, then), SESSION, cookie)


@router.post("/sign-out")
async def sign_out(visitor: AnyVisitor) -> Response:
    form = await visitor.form(signed_in=False)
    if visitor.device.session_cookie:
        await visitor.instance.database.write(sessions.end, visitor.device.session_cookie)
    return visitor.with_cookie(render.go_to(visitor.request, visitor.unseal(form.get("then"))), SESSION, "")


@router.get("/setup")
async def setup_form(visitor: AnyVisitor) -> Response:
    token = requests.query(visitor.request).get("token") or ""
    await visitor.instance.database.read(users.require_setup_token, visitor.instance, token)
    return visitor.page("setup.html", token=token, username="", problem=None)


@router.post("/setup")
async def set_up(visitor: AnyVisitor) -> Response:
    form, instance = await visitor.form(signed_in=False), visitor.instance
    token, name = form.get("token") or "", form.get("username") or ""
    await instance.database.read(users.require_setup_token, instance, token)

    def create(db: Session, password_hash: str) -> str:
        return sessions.start(db, users.set_up(db, instance, token, name, password_hash), visitor.device)

    try:
        password_hash = await passwords.in_thread(passwords.make_hash, form.get("password") or "")
        cookie = await instance.database.write(create, password_hash)
    except InputError as error:
        return visitor.page("setup.html", 400, token=token, username=name, problem=failures.sentence(error))
    return visitor.with_cookie(render.go_to(visitor.request, "/admin"), SESSION, cookie)


@router.get("/invitation")
async def invitation_form(visitor: AnyVisitor) -> Response:
    token = requests.query(visitor.request).get("token") or ""
    invited = await visitor.instance.database.read(invitations.require, token)
    return visitor.page("invitation.html", token=token, username=invited.name, problem=None)


@router.post("/invitation")
async def accept_invitation(visitor: AnyVisitor) -> Response:
    form, database = await visitor.form(signed_in=False), visitor.instance.database
    token = form.get("token") or ""
    invited = await database.read(invitations.require, token)

    def accept(db: Session, password_hash: str) -> str:
        user = invitations.require(db, token, spend=True)
        return sessions.start(db, users.set_password(db, events.actor(user), user.name, password_hash), visitor.device)

    try:
        cookie = await database.write(
            accept, await passwords.in_thread(passwords.make_hash, form.get("password") or "")
        )
    except InputError as error:
        return visitor.page(
            "invitation.html", 400, token=token, username=invited.name, problem=failures.sentence(error)
        )
    return visitor.with_cookie(render.go_to(visitor.request, "/account"), SESSION, cookie)
