"""A user's own page: connected apps, browser sessions and sign-in methods."""

import re
from collections.abc import Mapping
from functools import partial

from fastapi import APIRouter
from sqlalchemy.orm import Session
from starlette.responses import Response

from authsrv.protocol.errors import InputError, Refusal
from authsrv.server.accounts import passkeys, sessions, sign_in_methods
from authsrv.server.connections import vault
from authsrv.server.core.db.models import User
from authsrv.server.core.records import events
from authsrv.server.federation import identities, providers
from authsrv.server.selfservice import account, approvals, connections, credentials, own_calls, personal_tokens
from authsrv.server.web import failures, requests
from authsrv.server.web.pages import render
from authsrv.server.web.pages.factors import require_fresh_sign_in
from authsrv.server.web.pages.sign_in import ask_to_sign_in_as_before
from authsrv.server.web.pages.visitor import AnyVisitor, Visitor

router = APIRouter(prefix="/account")
_CALLS_ON_ACCOUNT_PAGE = 5
_CALLS_ON_A_PAGE = 50

# The message to show after a change, by the value of the `done` query parameter.
_DONE_MESSAGES = {
    "revoked": "Access is revoked. To use it again, connect from the app.",
    "servers": "The app's MCP servers are changed. If it does not show that, have it list its tools again.",
    "ended": "That browser is signed out.",
    "approval": "That yes is ended. The next such call asks again.",
    "password": "Your password is changed, and your other browsers are signed out.",
    "passkey": "Your passkey is added.",
    "renamed": "Your passkey is renamed.",
    "linked": "The account is linked, and you can sign in with it.",
    "removed": "It is removed.",
    "disconnected": "The connection is removed, and revoked at the service.",
    "forgotten": "The connection is removed here. Its access may live on at the service, so remove it there too.",
}
# Patterns to look for in a User-Agent. Order matters: Edge's also names Chrome, and Chrome's also names Safari.
_BROWSERS = {"Edg": "Edge", "Firefox": "Firefox", "Chrome": "Chrome", "Safari": "Safari"}
_SYSTEMS = {"iPhone|iPad": "iOS", "Android": "Android", "Windows": "Windows", "Mac OS": "macOS", "Linux": "Linux"}


def _describe_device(user_agent: str) -> str:
    """Return a short description such as "Firefox on Linux"."""
    browser = _first_match(_BROWSERS, user_agent) or "A browser"
    system = _first_match(_SYSTEMS, user_agent)
    return f"{browser} on {system}" if system else browser


def _first_match(names_by_pattern: dict[str, str], user_agent: str) -> str | None:
    for pattern, name in names_by_pattern.items():
        if re.search(pattern, user_agent):
            return name
    return None


def _template_values(db: Session, visitor: Visitor, user: User) -> dict[str, object]:
    instance = visitor.instance
    methods = sign_in_methods.of(db, user, passwords=instance.settings.passwords)
    sign_in = visitor.session.sign_in if visitor.session else sessions.signed_in_now("")
    linked_providers = [identity.provider for identity in methods.identities]
    offered = [] if identities.owner(methods.identities) else providers.list_all(db)
    passkeys_work = passkeys.can_be_used(instance.settings)
    return {
        "approvals": approvals.waiting_for(db, instance, visitor.session) if visitor.session else [],
        "to_decide": approvals.count_to_decide(db, user),
        "remembered": approvals.remembered_for(db, user),
        "tokens": personal_tokens.of(db, user),
        "token_offers": personal_tokens.offers(db, visitor.session) if visitor.session else [],
        "connections": [
            (connection, [resource.label for resource in connections.users_of(db, connection)])
            for connection in vault.of(db, user)
        ],
        "connection_offers": connections.offers(db, user),
        "methods": methods,
        "unlocked": not methods.is_too_old(sign_in) and not methods.needs_second_factor(sign_in),
        "linkable": [provider for provider in offered if provider not in linked_providers],
        "passkey": passkeys_work
        and not methods.passkeys
        and passkeys.creation_options(db, instance, visitor.browser, user),
        "passkey_to_confirm": partial(passkeys.change_options, instance, visitor.browser),
        "calls": own_calls.of(db, user, limit=_CALLS_ON_ACCOUNT_PAGE)[0],
        "apps": account.connected_apps(db, user),
        "sessions": [(session, _describe_device(session.user_agent)) for session in account.browser_sessions(db, user)],
    }


async def _account_page(
    visitor: Visitor, problem: str | None = None, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    values = await visitor.instance.database.read(_template_values, visitor, visitor.signed_in)
    done = _DONE_MESSAGES.get(visitor.request.query_params.get("done", ""))
    return visitor.page("account.html", status, headers, session=visitor.session, done=done, problem=problem, **values)


@router.get("")
async def show(visitor: AnyVisitor) -> Response:
    if visitor.user is None:
        return await ask_to_sign_in_as_before(visitor, "/account")
    return await _account_page(visitor)


@router.get("/calls")
async def show_calls(visitor: AnyVisitor) -> Response:
    if visitor.user is None:
        return await ask_to_sign_in_as_before(visitor, "/account/calls")
    cursor = (requests.query(visitor.request).get("cursor") or "")[:200]
    read = visitor.instance.database.read
    calls, next_cursor = await read(own_calls.of, visitor.user, limit=_CALLS_ON_A_PAGE, cursor=cursor)
    to_decide = await read(approvals.count_to_decide, visitor.user)
    return visitor.page("calls.html", calls=calls, next_cursor=next_cursor, to_decide=to_decide)


@router.get("/unlock")
async def unlock(visitor: AnyVisitor) -> Response:
    """Have the user sign in again if needed, so that the account page lets them change their sign-in methods."""
    if visitor.user:
        await require_fresh_sign_in(visitor, "/account")
    return render.go_to(visitor.request, "/account")


@router.post("/remove")
async def remove_sign_in_method(visitor: AnyVisitor) -> Response:
    instance = visitor.instance
    form = await visitor.form()
    visitor.require_signed_in()
    session = await require_fresh_sign_in(visitor, "/account")
    kind = form.require("kind")
    which = form.get("id") or ""
    try:
        if kind == "passkey":
            credential = form.get("credential") or ""
            await instance.database.write(
                credentials.remove_passkey, instance, session, which, visitor.browser, credential
            )
        else:
            await instance.database.write(credentials.remove, instance, session, kind, which)
    except InputError as error:
        return await _account_page(visitor, failures.sentence(error), 400)
    return render.go_to(visitor.request, "/account?done=removed")


@router.post("/rename-passkey")
async def rename_passkey(visitor: AnyVisitor) -> Response:
    form = await visitor.form()
    user = visitor.signed_in
    await visitor.instance.database.write(credentials.rename_passkey, user, form.require("id"), form.get("name") or "")
    return render.go_to(visitor.request, "/account?done=renamed")


@router.post("/revoke")
async def revoke(visitor: AnyVisitor) -> Response:
    """Revoke one app's access to one resource, or the access of all the user's apps."""
    form = await visitor.form()
    app = (
        None if form.get("all") else (form.require("client"), form.require("resource"), form.get("organization") or "")
    )
    await visitor.instance.database.write(account.disconnect, visitor.signed_in, app)
    return render.go_to(visitor.request, "/account?done=revoked")


@router.post("/end-approval")
async def end_approval(visitor: AnyVisitor) -> Response:
    form = await visitor.form()
    approval_id = None if form.get("all") else form.require("id")
    await visitor.instance.database.write(approvals.end_remembered, visitor.signed_in, approval_id)
    return render.go_to(visitor.request, "/account?done=approval")


@router.post("/end-session")
async def end_session(visitor: AnyVisitor) -> Response:
    form = await visitor.form()
    await visitor.instance.database.write(account.end_session, visitor.signed_in, form.require("session"))
    return render.go_to(visitor.request, "/account?done=ended")


@router.post("/password")
async def change_password(visitor: AnyVisitor) -> Response:
    form = await visitor.form()
    user = visitor.signed_in
    current = form.get("current_password") or ""
    new = form.get("new_password") or ""
    # Typing the current password is itself a fresh sign-in.
    session = await require_fresh_sign_in(visitor, "/account", any_age=user.has_password)
    try:
        cookie = await account.change_password(visitor.instance, session, current, new, visitor.device)
    except InputError as error:
        return await _account_page(visitor, failures.sentence(error), 400)
    except Refusal as refusal:
        problem = "That is not your current password." if refusal.status == 400 else refusal.description
        return await _account_page(visitor, problem, refusal.status, failures.headers(refusal, events.report(refusal)))
    return visitor.redirect_with_session(cookie, "/account?done=password")
