"""Signing in, and the server-side sessions that follow."""

from collections.abc import Callable
from dataclasses import dataclass

from sqlalchemy import delete, or_, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import secret, text
from authsrv.protocol.addresses import Source
from authsrv.protocol.errors import Refusal
from authsrv.server.accounts import invitations, passwords, throttle, users
from authsrv.server.core.db.models import BrowserSession, Identity, SignIn, User
from authsrv.server.core.instance import Instance
from authsrv.server.core.records import attempts, events

LIFETIME = 7 * 86400
MAX_PER_USER = 50
_SECOND_FACTORS = {"otp", "mfa"}
"""A session with no other method has come from a one-time link."""


@dataclass(frozen=True)
class Device:
    """Where a request comes from, and the session cookie that it carries."""

    source: Source
    user_agent: str
    session_cookie: str | None


def find(db: Session, cookie: str) -> BrowserSession | None:
    """Return the cookie's session, unless it has expired or its user may no longer sign in."""
    unexpired = select(BrowserSession).where(
        BrowserSession.digest == secret.digest(cookie),
        BrowserSession.expires_at > clock.now(),
        or_(BrowserSession.ends_at.is_(None), BrowserSession.ends_at > clock.now()),
    )
    session = db.scalar(unexpired)
    if session is None or session.user.disabled or session.user.is_unconfirmed:
        return None
    return session


def signed_in_now(methods: str) -> SignIn:
    """Describe a sign-in at this moment. `methods` holds `amr` values, separated by spaces."""
    return SignIn(clock.now(), methods)


def start(db: Session, user: User, device: Device, how: SignIn, lifetime: float = LIFETIME) -> str:
    """Start a session and return its cookie. Every sign-in method ends by calling this.

    The cookie is always new, and the device's previous session ends, which prevents session fixation.
    """
    attempts.about(user=user.name)
    _require_may_sign_in(db, user)
    user.claimable = False
    if not _SECOND_FACTORS.issuperset(how.methods.split()):
        invitations.withdraw_if_used(db, user)
    now = clock.now()
    if device.session_cookie:
        end(db, device.session_cookie)
    _make_room_for_session(db, user)
    if how.ends_at:
        # Grants end when the sign-in does. The session gets half of that time, so that a grant made in the session's
        # last minute still has the other half to live.
        lifetime = min(lifetime, (how.ends_at - now) / 2)
    cookie = secret.new()
    db.add(
        BrowserSession(
            digest=secret.digest(cookie),
            user_id=user.id,
            address=device.source.address,
            user_agent=text.clean(device.user_agent),
            sign_in=how,
            expires_at=now + lifetime,
        )
    )
    events.audit(db, events.actor(user), "user.sign_in", user.name, address=device.source.address, methods=how.methods)
    return cookie


def _make_room_for_session(db: Session, user: User) -> None:
    """Delete the user's oldest sessions, so that one more does not exceed MAX_PER_USER."""
    session_ids = select(BrowserSession.id).where(BrowserSession.user_id == user.id)
    oldest = session_ids.order_by(BrowserSession.created_at.desc()).offset(MAX_PER_USER - 1)
    db.execute(delete(BrowserSession).where(BrowserSession.id.in_(oldest)))


def _require_may_sign_in(db: Session, user: User) -> None:
    """Refuse a user who is disabled, or who is overdue to sign in at an identity provider."""
    if user.disabled:
        raise Refusal(
            "access_denied",
            "This account is disabled. Ask your admin.",
            reason="user disabled",
            remedy="Enable the user if they should have access.",
            detail=user.name,
            status=403,
        )
    if user.is_unconfirmed:
        identities = db.scalars(select(Identity).where(Identity.user_id == user.id))
        overdue = [identity.provider.label for identity in identities if _is_overdue(identity)]
        raise Refusal(
            "access_denied",
            f"Your access comes from {' and '.join(overdue)}, and must be confirmed there. Sign in that way.",
            reason="sign-in too old",
            remedy="The user must sign in there. If the provider is gone: `authsrv user recover NAME --unlink`.",
            status=403,
        )


def _is_overdue(identity: Identity) -> bool:
    deadline = confirmation_deadline(identity)
    if not deadline:
        return False
    return deadline <= clock.now()


def confirmation_deadline(identity: Identity) -> float | None:
    """Return the time by which the user must sign in at this identity's provider again to keep their access.

    Return None if the identity is only an extra sign-in method: it was not the user's first, is not provisioned, and
    gave no group or role. `federation.given_access` has the same rule in SQL.
    """
    access_depends_on_it = identity.anchors or identity.provisioned or identity.gave_groups or identity.gave_admin
    if not access_depends_on_it:
        return None
    confirmed_at = identity.confirmed_at
    # SCIM would tell us if the user left. It would not tell us if they lost a group that only a sign-in has claimed.
    if identity.scim_confirms and not identity.upstream_groups:
        confirmed_at = max(confirmed_at, identity.provider.scim_confirmed_at)
    return confirmed_at + identity.provider.max_age


def end(db: Session, cookie: str) -> None:
    db.execute(delete(BrowserSession).where(BrowserSession.digest == secret.digest(cookie)))


def end_all(db: Session, user: User) -> None:
    db.execute(delete(BrowserSession).where(BrowserSession.user_id == user.id))


async def sign_in(instance: Instance, name: str, password: str, device: Device) -> str:
    """Check a password, start a session and return its cookie."""

    def start_session(db: Session, user: User) -> str:
        return start(db, user, device, signed_in_now("pwd"))

    return await with_password(instance, name, password, device, start_session)


async def with_password(
    instance: Instance, name: str, password: str, device: Device, then: Callable[[Session, User], str]
) -> str:
    """Check a password, then call `then` in the transaction that accepts it and return the result.

    This is the only place where a password is checked, so every check is throttled.
    """
    require_passwords_on(instance)
    counters = throttle.password_counters(instance.keys, users.name_key(name), device.source.network)

    def count_try_and_read_hash(db: Session) -> str | None:
        throttle.count_password_try(db, counters)
        user = users.find(db, name)
        return user.password_hash if user else None

    def accept(db: Session, checked_hash: str | None) -> str:
        # Lock the user and compare again. If the password was reset during the hashing, the old one must not work.
        user = db.scalar(select(User).where(User.name_key == users.name_key(name)).with_for_update(key_share=True))
        if user is None or user.password_hash != checked_hash:
            raise _wrong_password()
        throttle.record_right_password(db, counters)
        return then(db, user)

    # A try counts as wrong until it proves right. So a crowd waits before it is counted, or it would use up the limit.
    async with instance.password_queue.turn(counters.account_and_network.key):
        password_hash = await instance.database.write(count_try_and_read_hash)
        if not await passwords.in_thread(passwords.matches, password_hash, password):
            raise _wrong_password()
        return await instance.database.write(accept, password_hash)


def require_passwords_on(instance: Instance) -> None:
    if not instance.settings.passwords:
        raise Refusal(
            "access_denied",
            "Passwords are turned off here.",
            reason="passwords off",
            remedy="Turn AUTHSRV_PASSWORDS on, or have the user sign in another way.",
            status=403,
        )


def _wrong_password() -> Refusal:
    return Refusal(
        "access_denied",
        "That user name and password do not match.",
        reason="wrong password",
        remedy="If the user forgot it, reset it: `authsrv user reset NAME`.",
    )
