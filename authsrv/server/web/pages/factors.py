"""The pages where a user gives a second factor, or sets one up."""

from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlencode

import segno
from fastapi import APIRouter
from markupsafe import Markup
from sqlalchemy.orm import Session
from starlette.responses import Response

from authsrv import clock
from authsrv.protocol import secret
from authsrv.protocol.errors import InputError, Refusal
from authsrv.server.accounts import authenticators, passkeys, sessions, sign_in_methods
from authsrv.server.accounts.sign_in_methods import signed_out
from authsrv.server.core.db.models import BrowserSession, User
from authsrv.server.core.records import attempts, events
from authsrv.server.federation import providers
from authsrv.server.web import failures, requests
from authsrv.server.web.pages import render
from authsrv.server.web.pages.sign_in import ask_to_sign_in, resume_attempt
from authsrv.server.web.pages.visitor import SESSION_COOKIE, AnyVisitor, Visitor

router = APIRouter()
_SETUP_COOKIE = "authsrv_authenticator"
_SETUP_LIFETIME = 3600


@dataclass(eq=False)
class StepUpError(Exception):
    """The visitor must first sign in again or give a second factor. `response` takes them there."""

    response: Response


async def _load_methods(visitor: Visitor, user: User) -> sign_in_methods.SignInMethods:
    return await visitor.instance.database.read(sign_in_methods.of, user, passwords=visitor.instance.settings.passwords)


async def require_fresh_sign_in(visitor: Visitor, then: str, *, any_age: bool = False) -> BrowserSession:
    """Return the session if its sign-in is recent, and used a second factor if the user has one.

    Otherwise raise StepUpError, which brings the user back to `then`. Every change of a credential calls this first.
    It accepts a partial session, so that a user who must have a second factor can set one up.
    A form that is interrupted so is not carried out, and the page at `then` says that.
    """
    session = visitor.any_session
    if session is None:
        raise signed_out()
    methods = await _load_methods(visitor, session.user)
    if visitor.request.method == "POST":
        then = with_interruption(then)
    if not any_age and methods.is_too_old(session.sign_in):
        raise StepUpError(await ask_to_sign_in(visitor, then, reauthenticate=True, username=session.user.name))
    if methods.needs_second_factor(session.sign_in):
        raise StepUpError(visitor.go_to_second_factor(then))
    return session


def with_interruption(path: str) -> str:
    """Return the path, marked so that its page tells the user that their form was not carried out."""
    separator = "&" if "?" in path else "?"
    return f"{path}{separator}{render.INTERRUPTED}=yes"


def retry_path(visitor: Visitor, sealed_then: str | None) -> str:
    """Return the page that has the form for adding a sign-in method: the enrolment page if it has a `then`."""
    then = visitor.unseal(sealed_then, otherwise="")
    return f"/second-factor?{urlencode({'then': visitor.seal(then)})}" if then else "/account"


def _qr_code(content: str) -> Markup:
    svg = segno.make(content, micro=False).svg_inline(omitsize=True, light="#fff", svgclass="qr", title="QR code")
    return Markup(svg)  # noqa: S704  The SVG holds only drawn lines, and none of the content as text.


def _return_path(visitor: Visitor) -> str:
    return visitor.unseal(requests.query(visitor.request).get("then"), otherwise="/account")


def _upgrade_session(db: Session, visitor: Visitor, session: BrowserSession, method: str) -> str:
    """Replace the session with one that also records this second factor, and return the new cookie."""
    methods = dict.fromkeys([*session.methods.split(), method, "mfa"])
    sign_in = replace(session.sign_in, methods=" ".join(methods))
    return sessions.start(db, db.get_one(User, session.user_id), visitor.device, sign_in)


async def _second_factor_page(visitor: Visitor, then: str, refusal: Refusal | None = None) -> Response:
    """Ask for the user's second factor, or ask them to set one up if they have none."""
    session = visitor.any_session
    if session is None or session.sign_in.is_strong:
        return render.go_to(visitor.request, then)
    methods = await _load_methods(visitor, session.user)
    if not methods.has_factor:
        return await _enrolment_page(visitor, methods, then)
    passkey_options = None
    if passkeys.can_be_used(visitor.instance.settings) and methods.passkeys:
        passkey_options = passkeys.request_options(visitor.instance, visitor.browser)
    return visitor.page(
        "second_factor.html",
        refusal.status if refusal else 200,
        failures.headers(refusal, events.report(refusal)) if refusal else None,
        problem=refusal.description if refusal else None,
        passkey=passkey_options,
        then=visitor.seal(then),
        methods=methods,
        name=session.user.name,
    )


async def _enrolment_page(visitor: Visitor, methods: sign_in_methods.SignInMethods, then: str) -> Response:
    instance = visitor.instance
    session = await require_fresh_sign_in(visitor, then)
    passkey_options = await instance.database.read(passkeys.creation_options, instance, visitor.browser, session.user)
    # A user who has no sign-in method yet may instead link a provider whose second factor we trust.
    all_providers = await instance.database.read(providers.list_all)
    linkable = [provider for provider in all_providers if provider.trust_mfa and methods.count == 0]
    return visitor.page(
        "enrol.html",
        passkey=passkeys.can_be_used(instance.settings) and passkey_options,
        providers=linkable,
        then=visitor.seal(then),
        methods=methods,
        name=session.user.name,
    )


@router.get("/second-factor")
async def second_factor_form(visitor: AnyVisitor) -> Response:
    return await _second_factor_page(visitor, _return_path(visitor))


@router.post("/second-factor")
async def verify_code(visitor: AnyVisitor) -> Response:
    form = await visitor.form()
    session = visitor.any_session
    if session is None:
        raise signed_out()
    then = visitor.unseal(form.get("then"))
    in_attempt = resume_attempt(then, "second factor")
    attempts.about(user=session.user.name)

    def verify(db: Session) -> str:
        user = sign_in_methods.recheck(db, session, verifying_second_factor=True)
        authenticators.verify(db, visitor.instance.keys, user, form.get("code") or "")
        return _upgrade_session(db, visitor, session, "otp")

    try:
        cookie = await visitor.instance.database.write(verify)
    except Refusal as refusal:
        return await _second_factor_page(visitor, then, refusal)
    if in_attempt:
        attempts.passed("second factor")
    return visitor.redirect_with_session(cookie, then)


def _setup_of(visitor: Visitor, session: BrowserSession) -> str:
    """The authenticator set-up that this browser has begun, as its end time and a random value. Empty if there is none.

    It is kept in a cookie, so that the key which the user has scanned outlasts a reload and a fresh sign-in.
    """
    setup = visitor.unseal(visitor.cookie(_SETUP_COOKIE), _setup_purpose(visitor, session), otherwise="")
    return setup if setup and int(setup.partition(".")[0]) > clock.now() else ""


def _setup_purpose(visitor: Visitor, session: BrowserSession) -> str:
    """A new password ends the set-up, since whoever had the old one may have seen the key."""
    return f"authenticator set-up {session.user_id} {visitor.browser} {session.user.password_hash}"


def _totp_key(visitor: Visitor, setup: str) -> str:
    """It is derived, so nothing is stored before it works."""
    return authenticators.key_from(visitor.instance.keys.mac("authenticator", setup))


def _authenticator_page(visitor: Visitor, session: BrowserSession, then: str, problem: str | None = None) -> Response:
    settings = visitor.instance.settings
    begun = _setup_of(visitor, session)
    setup = begun or f"{int(clock.now()) + _SETUP_LIFETIME}.{secret.new_id()}"
    key = _totp_key(visitor, setup)
    uri = authenticators.provisioning_uri(key, session.user, settings.brand_name or settings.issuer_url.host)
    values = {"key": key, "uri": uri, "qr": _qr_code(uri), "then": visitor.seal(then), "is_new_key": not begun}
    page = visitor.page("authenticator.html", 400 if problem else 200, None, problem=problem, **values)
    return visitor.with_cookie(page, _SETUP_COOKIE, visitor.seal(setup, _setup_purpose(visitor, session)))


@router.get("/account/authenticator")
async def authenticator_form(visitor: AnyVisitor) -> Response:
    then = _return_path(visitor)
    if visitor.any_session is None:
        return await ask_to_sign_in(visitor, then)
    session = await require_fresh_sign_in(visitor, then)
    return _authenticator_page(visitor, session, then)


@router.post("/account/authenticator")
async def add_authenticator(visitor: AnyVisitor) -> Response:
    form = await visitor.form()
    then = visitor.unseal(form.get("then"), otherwise="/account")
    form_path = f"/account/authenticator?{urlencode({'then': visitor.seal(then)})}"
    session = await require_fresh_sign_in(visitor, form_path)

    def enrol(db: Session) -> tuple[list[str], str]:
        user = sign_in_methods.recheck(db, session)
        setup = _setup_of(visitor, session)
        if not setup:
            raise InputError("the key that you were shown has expired")
        key = _totp_key(visitor, setup)
        recovery_codes = authenticators.enrol(db, visitor.instance.keys, user, key, form.get("code") or "")
        return recovery_codes, _upgrade_session(db, visitor, session, "otp")

    try:
        recovery_codes, cookie = await visitor.instance.database.write(enrol)
    except InputError as error:
        return _authenticator_page(visitor, session, then, failures.sentence(error))
    response = visitor.page("recovery_codes.html", codes=recovery_codes, next=then)
    visitor.with_cookie(response, _SETUP_COOKIE, "")
    return visitor.with_cookie(response, SESSION_COOKIE, cookie)


@router.post("/account/recovery-codes")
async def renew_recovery_codes(visitor: AnyVisitor) -> Response:
    await visitor.form()  # The form has no fields to read, but this checks its origin and CSRF token.
    session = await require_fresh_sign_in(visitor, "/account")

    def renew(db: Session) -> list[str]:
        user = sign_in_methods.recheck(db, session)
        return authenticators.renew_recovery_codes(db, visitor.instance.keys, user)

    recovery_codes = await visitor.instance.database.write(renew)
    return visitor.page("recovery_codes.html", codes=recovery_codes, next="/account")


@router.post("/account/passkeys/another")
async def offer_another_passkey(visitor: AnyVisitor) -> Response:
    instance = visitor.instance
    form = await visitor.form()
    session = await require_fresh_sign_in(visitor, "/account")
    render.offer_on_error(visitor.request, "Back to your account", "/account")

    def confirm(db: Session) -> dict[str, Any]:
        user = sign_in_methods.recheck(db, session)
        passkeys.verify_for_change(db, instance, visitor.browser, "add", user, form.get("credential") or "")
        return passkeys.creation_options(db, instance, visitor.browser, user)

    return visitor.page("another_passkey.html", passkey=await instance.database.write(confirm))


@router.post("/account/passkeys")
async def add_passkey(visitor: AnyVisitor) -> Response:
    form = await visitor.form()
    then = visitor.unseal(form.get("then"), otherwise="/account?done=passkey")
    session = await require_fresh_sign_in(visitor, retry_path(visitor, form.get("then")))

    def register(db: Session) -> str:
        name = form.get("name") or ""
        credential = form.get("credential") or ""
        user = sign_in_methods.recheck(db, session)
        method = passkeys.register(db, visitor.instance, visitor.browser, user, name, credential)
        return _upgrade_session(db, visitor, session, method)

    cookie = await visitor.instance.database.write(register)
    return visitor.redirect_with_session(cookie, then)
