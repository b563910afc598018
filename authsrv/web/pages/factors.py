"""The second factor: giving one, and setting one up."""

from dataclasses import dataclass, replace

import segno
from fastapi import APIRouter
from markupsafe import Markup
from sqlalchemy.orm import Session
from starlette.responses import Response

from authsrv.accounts import authenticators, passkeys, sessions, sign_in_methods
from authsrv.accounts.sign_in_methods import signed_out
from authsrv.core.db.models import BrowserSession, User
from authsrv.core.records import attempts, events
from authsrv.federation import providers
from authsrv.protocol.errors import InputError, Refusal
from authsrv.web import failures, requests
from authsrv.web.pages import render
from authsrv.web.pages.sign_in import ask_to_sign_in, resume_attempt
from authsrv.web.pages.visitor import SESSION, AnyVisitor, Visitor

router = APIRouter()


@dataclass(eq=False)
class DetourError(Exception):
    """The visitor must see another page first."""

    response: Response


async def ways_of(visitor: Visitor, user: User) -> sign_in_methods.SignInMethods:
    return await visitor.instance.database.read(sign_in_methods.of, user, passwords=visitor.instance.settings.passwords)


async def may_change_credentials(visitor: Visitor, then: str, *, any_age: bool = False) -> BrowserSession:
    """Every change of a way to sign in passes here: the sign-in must be recent, and as strong as the account allows."""
    session = visitor.any_session
    if session is None:
        raise signed_out()
    had = await ways_of(visitor, session.user)
    if not any_age and had.is_too_old(session.sign_in):
        raise DetourError(await ask_to_sign_in(visitor, then, again=True, username=session.user.name))
    if had.outrank(session.sign_in):
        raise DetourError(visitor.go_to("/second-factor", then))
    return session


def qr_code(content: str) -> Markup:
    drawing = segno.make(content, micro=False).svg_inline(omitsize=True, light="#fff", svgclass="qr", title="QR code")
    return Markup(drawing)  # noqa: S704  It holds only the code's own lines.


def _then(visitor: Visitor) -> str:
    return visitor.unseal(requests.query(visitor.request).get("then"), otherwise="/account")


def _strengthen(db: Session, visitor: Visitor, session: BrowserSession, method: str) -> str:
    methods = " ".join(dict.fromkeys([*session.methods.split(), method, "mfa"]))
    return sessions.start(
        db, db.get_one(User, session.user_id), visitor.device, replace(session.sign_in, methods=methods)
    )


async def _ask(visitor: Visitor, then: str, refusal: Refusal | None = None) -> Response:
    session, instance = visitor.any_session, visitor.instance
    if session is None or session.sign_in.is_strong:
        return render.go_to(visitor.request, then)
    had, usable = await ways_of(visitor, session.user), passkeys.can_be_used(instance.settings)
    values = {"then": visitor.seal(then), "ways": had, "name": session.user.name}
    if not had.has_factor:
        await may_change_credentials(visitor, then)
        options = await instance.database.read(passkeys.creation_options, instance, visitor.browser, session.user)
        trusted = [one for one in await instance.database.read(providers.every) if one.trust_mfa and not had.count]
        return visitor.page("enrol.html", passkey=usable and options, providers=trusted, **values)
    return visitor.page(
        "second_factor.html",
        refusal.status if refusal else 200,
        failures.headers(refusal, events.report(refusal)) if refusal else None,
        problem=refusal and refusal.description,
        passkey=usable and had.passkeys and passkeys.request_options(instance, visitor.browser),
        **values,
    )


@router.get("/second-factor")
async def ask(visitor: AnyVisitor) -> Response:
    return await _ask(visitor, _then(visitor))


@router.post("/second-factor")
async def answer(visitor: AnyVisitor) -> Response:
    form, session = await visitor.form(), visitor.any_session
    if session is None:
        raise signed_out()
    then = visitor.unseal(form.get("then"))
    connecting = resume_attempt(then, "second factor")
    attempts.about(user=session.user.name)

    def verify(db: Session) -> str:
        authenticators.verify(
            db, visitor.instance.keys, sign_in_methods.recheck(db, session, proving=True), form.get("code") or ""
        )
        return _strengthen(db, visitor, session, "otp")

    try:
        cookie = await visitor.instance.database.write(verify)
    except Refusal as refusal:
        return await _ask(visitor, then, refusal)
    if connecting:
        attempts.passed("second factor")
    return visitor.enter(cookie, then)


def _key(visitor: Visitor, session: BrowserSession) -> str:
    """Derived from the session, so that a reload shows the same code and nothing is stored until it is proven."""
    return authenticators.key_from(visitor.instance.keys.mac("authenticator", session.digest))


def _authenticator_page(visitor: Visitor, session: BrowserSession, then: str, problem: str | None = None) -> Response:
    settings, key = visitor.instance.settings, _key(visitor, session)
    uri = authenticators.uri(key, session.user, settings.brand_name or settings.issuer_url.host)
    values = {"key": key, "uri": uri, "qr": qr_code(uri), "then": visitor.seal(then), "problem": problem}
    return visitor.page("authenticator.html", 400 if problem else 200, **values)


@router.get("/account/authenticator")
async def offer_authenticator(visitor: AnyVisitor) -> Response:
    then = _then(visitor)
    if visitor.any_session is None:
        return await ask_to_sign_in(visitor, then)
    return _authenticator_page(visitor, await may_change_credentials(visitor, then), then)


@router.post("/account/authenticator")
async def add_authenticator(visitor: AnyVisitor) -> Response:
    form = await visitor.form()
    then = visitor.unseal(form.get("then"), otherwise="/account")
    session = await may_change_credentials(visitor, then)

    def enrol(db: Session) -> tuple[list[str], str]:
        codes = authenticators.enrol(
            db,
            visitor.instance.keys,
            sign_in_methods.recheck(db, session),
            _key(visitor, session),
            form.get("code") or "",
        )
        return codes, _strengthen(db, visitor, session, "otp")

    try:
        codes, cookie = await visitor.instance.database.write(enrol)
    except InputError as error:
        return _authenticator_page(visitor, session, then, failures.sentence(error))
    return visitor.with_cookie(visitor.page("recovery_codes.html", codes=codes, next=then), SESSION, cookie)


@router.post("/account/recovery-codes")
async def renew_recovery_codes(visitor: AnyVisitor) -> Response:
    await visitor.form()
    session, instance = await may_change_credentials(visitor, "/account"), visitor.instance
    codes = await instance.database.write(
        lambda db: authenticators.renew_recovery_codes(db, instance.keys, sign_in_methods.recheck(db, session))
    )
    return visitor.page("recovery_codes.html", codes=codes, next="/account")


@router.post("/account/passkeys")
async def add_passkey(visitor: AnyVisitor) -> Response:
    form = await visitor.form()
    then = visitor.unseal(form.get("then"), otherwise="/account?done=passkey")
    session = await may_change_credentials(visitor, then)

    def register(db: Session) -> str:
        name, credential = form.get("name") or "", form.get("credential") or ""
        method = passkeys.register(
            db, visitor.instance, visitor.browser, sign_in_methods.recheck(db, session), name, credential
        )
        return _strengthen(db, visitor, session, method)

    return visitor.enter(await visitor.instance.database.write(register), then)
