"""The pages behind one-time links: setup, which makes the first admin, and invitations to new or recovered accounts."""

from fastapi import APIRouter
from sqlalchemy.orm import Session
from starlette.responses import Response

from authsrv.protocol.errors import InputError
from authsrv.protocol.oauth.params import Params
from authsrv.server.accounts import editing, first_admin, invitations, passwords, sessions, sign_in_methods
from authsrv.server.core.records import events
from authsrv.server.federation import providers
from authsrv.server.web import failures, requests
from authsrv.server.web.pages.visitor import AnyVisitor, Visitor

router = APIRouter()


async def _hash_new_password(visitor: Visitor, form: Params) -> str | None:
    """Return the hash of the password in the form, or None if the account is to have no password."""
    if form.get("without_password") or not visitor.instance.settings.passwords:
        return None
    return await passwords.in_thread(passwords.make_hash, form.get("password") or "")


@router.get("/setup")
async def setup_form(visitor: AnyVisitor) -> Response:
    token = requests.query(visitor.request).get("token") or ""
    if await visitor.instance.database.read(invitations.exists, token):
        return await _invitation_page(visitor, token)
    await visitor.instance.database.read(first_admin.require_setup_token, visitor.instance, token)
    return visitor.page("setup.html", token=token, username="", email="", problem=None)


@router.post("/setup")
async def set_up(visitor: AnyVisitor) -> Response:
    instance = visitor.instance
    form = await visitor.form(signed_in=False)
    token = form.get("token") or ""
    name = form.get("username") or ""
    email = form.get("email") or ""
    # Check the token before hashing, so that a stranger cannot make us hash.
    await instance.database.read(first_admin.require_setup_token, instance, token)

    def create(db: Session, password_hash: str | None) -> str:
        user = first_admin.set_up(db, instance, token, name, email, password_hash)
        return sessions.start(db, user, visitor.device, sessions.signed_in_now("pwd" if password_hash else ""))

    try:
        password_hash = await _hash_new_password(visitor, form)
        cookie = await instance.database.write(create, password_hash)
    except InputError as error:
        return visitor.page(
            "setup.html", 400, token=token, username=name, email=email, problem=failures.sentence(error)
        )
    return visitor.redirect_with_session(cookie, "/admin" if password_hash else "/account")


async def _invitation_page(visitor: Visitor, token: str, problem: str | None = None) -> Response:
    invited = await visitor.instance.database.read(invitations.require, token)
    labels = [provider.label for provider in await visitor.instance.database.read(providers.list_all)]
    status = 400 if problem else 200
    used = await visitor.instance.database.read(invitations.was_used, token)
    return visitor.page(
        "invitation.html", status, token=token, username=invited.name, problem=problem, labels=labels, used=used
    )


@router.get("/invitation")
async def invitation_form(visitor: AnyVisitor) -> Response:
    return await _invitation_page(visitor, requests.query(visitor.request).get("token") or "")


@router.post("/invitation")
async def accept_invitation(visitor: AnyVisitor) -> Response:
    """Sign the invited user in. The link counts as one factor, so a user who has a second must still give it."""
    database = visitor.instance.database
    form = await visitor.form(signed_in=False)
    token = form.get("token") or ""
    # Check the token before hashing, so that a stranger cannot make us hash.
    await database.read(invitations.require, token)

    def accept(db: Session, password_hash: str | None) -> str:
        user = invitations.require_locked(db, token)
        if password_hash:
            editing.set_password(db, events.actor(user), user, password_hash)
        else:
            # Any other way in that they have may be lost, so the link lasts until they add one or use one.
            # Only its latest use has a session.
            sessions.end_all(db, user)
            invitations.note_use(db, token)
            if sign_in_methods.of(db, user).count:  # Nothing makes them add one, so the link must not stay open.
                invitations.end_soon(db, user)
        return sessions.start(db, user, visitor.device, sessions.signed_in_now("pwd" if password_hash else ""))

    try:
        password_hash = await _hash_new_password(visitor, form)
        cookie = await database.write(accept, password_hash)
    except InputError as error:
        return await _invitation_page(visitor, token, failures.sentence(error))
    return visitor.redirect_with_session(cookie, "/" if password_hash else "/account")
