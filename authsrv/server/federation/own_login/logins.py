"""One login at an app: the browser begins it, the app completes it, and the same browser redeems its code."""

import json
import re
import unicodedata
from dataclasses import dataclass

from sqlalchemy import delete, or_, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import secret, text
from authsrv.protocol.errors import Refusal
from authsrv.protocol.oauth import redirects
from authsrv.server.accounts import editing, users
from authsrv.server.core.db import state
from authsrv.server.core.db.locks import lock_name
from authsrv.server.core.db.models import AppLogin, AppRevocation, Provider, SignIn, User
from authsrv.server.core.db.statements import enforce_quotas
from authsrv.server.federation import given_access
from authsrv.server.federation.own_login.messages import Completion, RevocationRequest

LIFETIME = 1800
MAX_PER_NETWORK = 1000
MAX_TOTAL = 20_000
_REVOCATION_POSITION = "app_revocation_position"
_LOOPBACK_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d{1,5})?")


@dataclass(frozen=True)
class Browser:
    cookie: str
    network: str
    host: str
    """Its Host header."""


@dataclass(eq=False, kw_only=True)
class LoginRefusal(Refusal):
    begin_again: str | None = None
    """The path at which this browser can start over."""


@dataclass(frozen=True)
class Redeemed:
    then: str
    ticket: str
    user: User | None
    """None if the app declined."""
    declined_because: str


@dataclass(frozen=True)
class SignedIn:
    """What a ticket stands for."""

    login_digest: str
    user: User
    sign_in: SignIn
    organizations: list[dict[str, str]]
    """As `PendingRequest.organizations` has them."""


def begin(db: Session, provider: Provider, browser: Browser, then: str) -> str:
    """Return the URL of the app's login view."""
    enforce_quotas(db, AppLogin, browser.network, MAX_PER_NETWORK, MAX_TOTAL)
    login_id = secret.new()
    db.add(
        AppLogin(
            digest=secret.digest(login_id),
            provider_id=provider.id,
            browser_digest=secret.digest(browser.cookie),
            network=browser.network,
            host=text.clean(browser.host),
            then=then,
            last_revocation=int(state.get(db, _REVOCATION_POSITION) or 0),
            expires_at=clock.now() + LIFETIME,
        )
    )
    return redirects.with_params(provider.login_url, {"login": login_id})


def _find_locked(db: Session, provider: Provider, unverified_id: str) -> AppLogin | None:
    """Another provider's login is as unknown as one that never was."""
    login = db.get(AppLogin, secret.digest(unverified_id), with_for_update=True)
    return login if login and login.provider_id == provider.id else None


def complete(db: Session, provider: Provider, completion: Completion) -> str:
    """Store the app's answer, and return the one-time code for the browser."""
    login = _find_locked(db, provider, completion.login)
    if login is None or login.expires_at <= clock.now():
        raise _expired(begin_again=None)
    if login.answer is not None:
        raise _used(begin_again=None)
    code = secret.new()
    login.answer = json.dumps(completion.model_dump(exclude_none=True) | {"login": ""})
    login.subject = completion.subject
    login.code_digest = secret.digest(code)
    login.signed_in_at = clock.now()
    return code


def answer_of(login: AppLogin) -> Completion:
    return Completion.model_validate(json.loads(login.answer or "{}"))


def redeem(db: Session, provider: Provider, login_id: str, code: str, browser: Browser, issuer_host: str) -> Redeemed:
    if not login_id:
        raise LoginRefusal(
            "invalid_request",
            "No login was given. Begin in your MCP app, which opens this sign-in for you.",
            reason="malformed request",
            remedy="The app's login view was opened directly, or its sign-in page lost the `login` parameter.",
        )
    login = _find_locked(db, provider, login_id)
    if login is None:
        raise _expired(begin_again=None)
    is_same_browser = login.browser_digest == secret.digest(browser.cookie)
    begin_again = login.then if is_same_browser else None
    if login.expires_at <= clock.now() or _is_voided(db, login):
        raise _expired(begin_again)
    if login.code_digest != secret.digest(code):
        raise _used(begin_again)
    login.code_digest = None
    if not is_same_browser:
        # Someone may have sent their own login link to this person. The code is spent, so it is no use to either.
        raise _in_another_browser(login, browser, issuer_host)

    answer = answer_of(login)
    if answer.subject is None:
        return Redeemed(login.then, "", None, answer.decline or "")
    ticket = secret.new()
    login.ticket_digest = secret.digest(ticket)
    login.expires_at = clock.now() + LIFETIME
    return Redeemed(login.then, ticket, _admit(db, provider, answer.subject, answer), "")


def find_signed_in(db: Session, provider: Provider, ticket: str, browser_cookie: str, then: str) -> SignedIn | None:
    """A ticket is for one browser and one authorization request, until that is answered."""
    login = db.scalar(select(AppLogin).where(AppLogin.ticket_digest == secret.digest(ticket)))
    if login is None or login.provider_id != provider.id or login.expires_at <= clock.now():
        return None
    if login.browser_digest != secret.digest(browser_cookie) or login.then != then or _is_voided(db, login):
        return None
    user = find_user(db, provider, login.subject or "")
    if user is None:
        return None
    answer = answer_of(login)
    ends_at = login.signed_in_at + provider.max_age if provider.max_age else None
    sign_in = SignIn(login.signed_in_at, "fed", provider.id, ends_at, answer.claims_for_tools(None))
    organizations = [
        {"id": one.id, "name": one.name or one.id, "claims": answer.claims_for_tools(one)}
        for one in answer.organizations or ()
    ]
    return SignedIn(login.digest, user, sign_in, organizations)


def require_not_voided(db: Session, login_digest: str) -> None:
    """Call this under the grant lock. The app may have revoked the user since the ticket was read."""
    login = db.get(AppLogin, login_digest)
    if login is None or _is_voided(db, login):
        raise _expired(begin_again=None)


def void_earlier(db: Session, provider: Provider, which: RevocationRequest) -> None:
    """Void the logins that have begun by now, completed or not: a view may already have read what is being revoked."""
    db.add(
        AppRevocation(
            position=state.advance(db, _REVOCATION_POSITION),
            provider_id=provider.id,
            subject=which.subject,
            organization=which.organization,
            expires_at=clock.now() + 2 * LIFETIME,  # A login's time begins anew when its code is redeemed.
        )
    )


def _is_voided(db: Session, login: AppLogin) -> bool:
    if login.subject is None:
        return False
    on_offer = [organization.id for organization in answer_of(login).organizations or ()]
    voiding = select(AppRevocation.position).where(
        AppRevocation.position > login.last_revocation,
        AppRevocation.provider_id == login.provider_id,
        or_(AppRevocation.subject.is_(None), AppRevocation.subject == login.subject),
        or_(AppRevocation.organization.is_(None), AppRevocation.organization.in_(on_offer)),
    )
    return db.scalar(voiding.limit(1)) is not None


def close(db: Session, login_digest: str) -> None:
    """Its request has been answered, so the next must go to the app again."""
    db.execute(delete(AppLogin).where(AppLogin.digest == login_digest))


def find_user(db: Session, provider: Provider, subject: str) -> User | None:
    return db.scalar(select(User).where(User.app == provider.name, User.external_id == subject))


def _admit(db: Session, provider: Provider, subject: str, answer: Completion) -> User:
    """Find the user by the app's subject alone, or make them. Their name and address follow the app's."""
    lock_name(db, "app user", provider.id, subject)
    display_name = answer.username or ""
    user = find_user(db, provider, subject)
    if user is None:
        name = _free_name(db, provider, display_name or subject)
        user = editing.add(db, given_access.actor(provider), name, None, display_name=display_name)
        user.app = provider.name
        user.external_id = subject
    elif display_name and display_name != user.display_name:
        user.display_name = display_name
    users.set_email(user, answer.email)
    return user


def _free_name(db: Session, provider: Provider, wanted: str) -> str:
    """The app's name comes first, so that its users can neither take nor pass for the name of one of ours."""
    name = users.check_name(f"{provider.name}/{text.clean(unicodedata.normalize('NFC', wanted), 55)}")
    return f"{name} ({secret.new_id()[:8]})" if users.find(db, name) else name


def _expired(begin_again: str | None) -> LoginRefusal:
    what_next = "Begin again." if begin_again else "Connect again from your MCP app."
    return LoginRefusal(
        "invalid_request",
        f"This sign-in has expired or is no longer known. {what_next}",
        reason="login expired",
        remedy="A login lasts 30 minutes. If none ever works, the app must post the `login` parameter unchanged.",
        begin_again=begin_again,
    )


def _used(begin_again: str | None) -> LoginRefusal:
    what_next = "Begin again." if begin_again else "Connect again from your MCP app."
    return LoginRefusal(
        "invalid_request",
        f"This sign-in has been used already. {what_next}",
        reason="login used",
        remedy="A login is completed once, and its redirect_to is opened once. The user may have gone back.",
        begin_again=begin_again,
    )


def _in_another_browser(login: AppLogin, browser: Browser, issuer_host: str) -> LoginRefusal:
    # Whoever began the login chose its Host header, so the page shows no other name than these.
    if login.host != text.clean(browser.host) and _LOOPBACK_HOST.fullmatch(login.host):
        return LoginRefusal(
            "access_denied",
            f"This sign-in began at {login.host} and has come back to {issuer_host}. A browser keeps their cookies "
            "apart, so it cannot be finished. If you began it yourself, begin again.",
            reason="login in another browser",
            remedy=f"Have the MCP client and the guard's issuer= name this server as {issuer_host}.",
            sent=login.host,
            expected=issuer_host,
            status=403,
            commit=True,
            begin_again=login.then,
        )
    return LoginRefusal(
        "access_denied",
        "This sign-in began in another browser, or this one blocks cookies. Connect again from your MCP app, and stay "
        "in one browser. If someone sent you the link, they have gained nothing.",
        reason="login in another browser",
        remedy="The user must finish where they began. A link in an email often opens in another browser or profile.",
        detail=f"it began at {login.host}",
        status=403,
        commit=True,
    )
