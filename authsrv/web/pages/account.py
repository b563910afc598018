"""A user's own page: connected apps, browser sessions and ways of signing in."""

import re
from collections.abc import Mapping

from fastapi import APIRouter
from sqlalchemy.orm import Session
from starlette.responses import Response

from authsrv.accounts import passkeys, sessions, sign_in_methods
from authsrv.connections import vault
from authsrv.core.records import events
from authsrv.federation import providers
from authsrv.protocol.errors import InputError, Refusal
from authsrv.selfservice import account, connections, credentials, personal_tokens
from authsrv.web import failures
from authsrv.web.pages import render
from authsrv.web.pages.factors import may_change_credentials
from authsrv.web.pages.sign_in import ask_to_sign_in
from authsrv.web.pages.visitor import AnyVisitor, Visitor

router = APIRouter(prefix="/account")

_DONE = {
    "revoked": "Access is revoked. To use it again, connect from the app.",
    "ended": "That browser is signed out.",
    "password": "Your password is changed, and your other browsers are signed out.",
    "passkey": "Your passkey is added.",
    "renamed": "Your passkey is renamed.",
    "linked": "The account is linked, and you can sign in with it.",
    "removed": "It is removed.",
    "disconnected": "The connection is removed, and revoked at the service.",
    "forgotten": "The connection is removed here. The service has not revoked it, so remove it there too.",
}
_BROWSERS = {"Edg": "Edge", "Firefox": "Firefox", "Chrome": "Chrome", "Safari": "Safari"}
_SYSTEMS = {"iPhone|iPad": "iOS", "Android": "Android", "Windows": "Windows", "Mac OS": "macOS", "Linux": "Linux"}


def _device(user_agent: str) -> str:
    def first(names: dict[str, str]) -> str | None:
        return next((name for pattern, name in names.items() if re.search(pattern, user_agent)), None)

    return " on ".join(filter(None, (first(_BROWSERS) or "A browser", first(_SYSTEMS))))


async def _show(
    visitor: Visitor, problem: str | None = None, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    instance, user = visitor.instance, visitor.signed_in

    def gather(db: Session) -> dict[str, object]:
        had = sign_in_methods.of(db, user, passwords=instance.settings.passwords)
        how = visitor.session.sign_in if visitor.session else sessions.just_now("")
        return {
            "tokens": personal_tokens.of(db, user),
            "token_offers": personal_tokens.offers(db, visitor.session) if visitor.session else [],
            "connections": [(one, connections.users_of(db, one)) for one in vault.of(db, user)],
            "connection_offers": connections.offers(db, user),
            "ways": had,
            "unlocked": not had.is_too_old(how) and not had.outrank(how),
            "linkable": [
                one for one in providers.every(db) if one not in [linked.provider for linked in had.identities]
            ],
            "passkey": passkeys.can_be_used(instance.settings)
            and passkeys.creation_options(db, instance, visitor.browser, user),
            "apps": account.connected_apps(db, visitor.signed_in),
            "sessions": [(one, _device(one.user_agent)) for one in account.browser_sessions(db, visitor.signed_in)],
        }

    values = await visitor.instance.database.read(gather)
    done = _DONE.get(visitor.request.query_params.get("done", ""))
    return visitor.page("account.html", status, headers, session=visitor.session, done=done, problem=problem, **values)


@router.get("")
async def show(visitor: AnyVisitor) -> Response:
    return await _show(visitor) if visitor.user else await ask_to_sign_in(visitor, "/account")


@router.get("/unlock")
async def unlock(visitor: AnyVisitor) -> Response:
    if visitor.user:
        await may_change_credentials(visitor, "/account")
    return render.go_to(visitor.request, "/account")


@router.post("/remove")
async def remove_way(visitor: AnyVisitor) -> Response:
    form, _, instance = await visitor.form(), visitor.signed_in, visitor.instance
    session = await may_change_credentials(visitor, "/account")
    try:
        await instance.database.write(credentials.remove, instance, session, form.require("kind"), form.get("id") or "")
    except InputError as error:
        return await _show(visitor, failures.sentence(error), 400)
    return render.go_to(visitor.request, "/account?done=removed")


@router.post("/rename-passkey")
async def rename_passkey(visitor: AnyVisitor) -> Response:
    form, user = await visitor.form(), visitor.signed_in
    await visitor.instance.database.write(credentials.rename_passkey, user, form.require("id"), form.get("name") or "")
    return render.go_to(visitor.request, "/account?done=renamed")


@router.post("/revoke")
async def revoke(visitor: AnyVisitor) -> Response:
    form = await visitor.form()
    app = None if form.get("all") else (form.require("client"), form.require("resource"))
    await visitor.instance.database.write(account.disconnect, visitor.signed_in, app)
    return render.go_to(visitor.request, "/account?done=revoked")


@router.post("/end-session")
async def end_session(visitor: AnyVisitor) -> Response:
    form = await visitor.form()
    await visitor.instance.database.write(account.end_session, visitor.signed_in, form.require("session"))
    return render.go_to(visitor.request, "/account?done=ended")


@router.post("/password")
async def change_password(visitor: AnyVisitor) -> Response:
    form, user = await visitor.form(), visitor.signed_in
    current, new = form.get("current_password") or "", form.get("new_password") or ""
    # Typing the current password is itself a fresh sign-in.
    session = await may_change_credentials(visitor, "/account", any_age=user.has_password)
    try:
        cookie = await account.change_password(visitor.instance, session, current, new, visitor.device)
    except InputError as error:
        return await _show(visitor, failures.sentence(error), 400)
    except Refusal as refusal:
        problem = "That is not your current password." if refusal.status == 400 else refusal.description
        return await _show(visitor, problem, refusal.status, failures.headers(refusal, events.report(refusal)))
    return visitor.enter(cookie, "/account?done=password")
