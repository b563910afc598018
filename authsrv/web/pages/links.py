"""The one-time links: to make the first admin, and to enter an account that is new or is being recovered."""

from fastapi import APIRouter
from sqlalchemy.orm import Session
from starlette.responses import Response

from authsrv.accounts import editing, first_admin, invitations, passwords, sessions
from authsrv.core.records import events
from authsrv.federation import providers
from authsrv.protocol.errors import InputError
from authsrv.protocol.params import Params
from authsrv.web import failures, requests
from authsrv.web.pages.visitor import AnyVisitor, Visitor

router = APIRouter()


async def _new_hash(visitor: Visitor, form: Params) -> str | None:
    if form.get("without_password") or not visitor.instance.settings.passwords:
        return None
    return await passwords.in_thread(passwords.make_hash, form.get("password") or "")


@router.get("/setup")
async def setup_form(visitor: AnyVisitor) -> Response:
    token = requests.query(visitor.request).get("token") or ""
    await visitor.instance.database.read(first_admin.require_setup_token, visitor.instance, token)
    return visitor.page("setup.html", token=token, username="", problem=None)


@router.post("/setup")
async def set_up(visitor: AnyVisitor) -> Response:
    form, instance = await visitor.form(signed_in=False), visitor.instance
    token, name = form.get("token") or "", form.get("username") or ""
    await instance.database.read(first_admin.require_setup_token, instance, token)

    def create(db: Session, password_hash: str | None) -> str:
        user = first_admin.set_up(db, instance, token, name, password_hash)
        return sessions.start(db, user, visitor.device, sessions.just_now("pwd" if password_hash else ""))

    try:
        cookie = await instance.database.write(create, password_hash := await _new_hash(visitor, form))
    except InputError as error:
        return visitor.page("setup.html", 400, token=token, username=name, problem=failures.sentence(error))
    return visitor.enter(cookie, "/admin" if password_hash else "/account")


async def _invitation_page(visitor: Visitor, token: str, problem: str | None = None) -> Response:
    invited = await visitor.instance.database.read(invitations.require, token)
    labels = [one.label for one in await visitor.instance.database.read(providers.every)]
    values = {"token": token, "username": invited.name, "problem": problem, "labels": labels}
    return visitor.page("invitation.html", 400 if problem else 200, **values)


@router.get("/invitation")
async def invitation_form(visitor: AnyVisitor) -> Response:
    return await _invitation_page(visitor, requests.query(visitor.request).get("token") or "")


@router.post("/invitation")
async def accept_invitation(visitor: AnyVisitor) -> Response:
    """The link is one factor, so the session that it starts still owes any second one."""
    form, database = await visitor.form(signed_in=False), visitor.instance.database
    token = form.get("token") or ""
    await database.read(invitations.require, token)

    def accept(db: Session, password_hash: str | None) -> str:
        user = invitations.require(db, token, spend=True)
        if password_hash:
            editing.set_password(db, events.actor(user), user, password_hash)
        return sessions.start(db, user, visitor.device, sessions.just_now("pwd" if password_hash else ""))

    try:
        return visitor.enter(await database.write(accept, await _new_hash(visitor, form)), "/account")
    except InputError as error:
        return await _invitation_page(visitor, token, failures.sentence(error))
