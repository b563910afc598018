"""Signing in, and the server-side sessions that follow."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from sqlalchemy import delete, or_, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.accounts import passwords, throttle, users
from authsrv.core.db.models import BrowserSession, Identity, SignIn, User
from authsrv.core.instance import Instance
from authsrv.core.records import attempts, events
from authsrv.protocol import secret, text
from authsrv.protocol.addresses import Source
from authsrv.protocol.errors import Refusal

LIFETIME = 7 * 86400
MAX_PER_USER = 50


@dataclass(frozen=True)
class Device:
    source: Source
    user_agent: str
    session_cookie: str | None


def find(db: Session, cookie: str) -> BrowserSession | None:
    live = select(BrowserSession).where(
        BrowserSession.digest == secret.digest(cookie),
        BrowserSession.expires_at > clock.now(),
        or_(BrowserSession.ends_at.is_(None), BrowserSession.ends_at > clock.now()),
    )
    session = db.scalar(live)
    return session if session and not session.user.disabled and not session.user.is_unconfirmed else None


def just_now(methods: str) -> SignIn:
    return SignIn(clock.now(), methods)


def start(db: Session, user: User, device: Device, how: SignIn) -> str:
    """Every way of signing in ends here. Always a new id, so that one planted beforehand is worth nothing."""
    attempts.about(user=user.name)
    _require_in_good_standing(db, user)
    now = clock.now()
    if device.session_cookie:
        end(db, device.session_cookie)
    theirs = select(BrowserSession.id).where(BrowserSession.user_id == user.id)
    oldest = theirs.order_by(BrowserSession.created_at.desc()).offset(MAX_PER_USER - 1)
    db.execute(delete(BrowserSession).where(BrowserSession.id.in_(oldest)))
    cookie = secret.new()
    db.add(
        BrowserSession(
            digest=secret.digest(cookie),
            user_id=user.id,
            address=device.source.address,
            user_agent=text.clean(device.user_agent),
            sign_in=how,
            # Half, so that a grant made in its last minute still has the other half to live.
            expires_at=now + (min(LIFETIME, (how.ends_at - now) / 2) if how.ends_at else LIFETIME),
        )
    )
    events.audit(db, events.actor(user), "user.sign_in", user.name, address=device.source.address, methods=how.methods)
    return cookie


def _require_in_good_standing(db: Session, user: User) -> None:
    if user.disabled:
        description, remedy = "This account is disabled. Ask your admin.", "Enable the user if they should have access."
        raise Refusal("access_denied", description, reason="user disabled", remedy=remedy, detail=user.name, status=403)
    if user.is_unconfirmed:
        linked = db.scalars(select(Identity).where(Identity.user_id == user.id))
        due = [one.provider.label for one in linked if (confirms_until(one) or math.inf) <= clock.now()]
        raise Refusal(
            "access_denied",
            f"Your access comes from {' and '.join(due)}, and must be confirmed there. Sign in that way.",
            reason="sign-in too old",
            remedy="The user must sign in there. If the provider is gone: `authsrv user recover NAME --unlink`.",
            status=403,
        )


def confirms_until(identity: Identity) -> float | None:
    """Nothing if the user owes the provider nothing but a way to sign in."""
    binds = identity.anchors or identity.gave_groups or identity.gave_admin
    return identity.confirmed_at + identity.provider.max_age if binds else None


def end(db: Session, cookie: str) -> None:
    db.execute(delete(BrowserSession).where(BrowserSession.digest == secret.digest(cookie)))


def end_all(db: Session, user: User) -> None:
    db.execute(delete(BrowserSession).where(BrowserSession.user_id == user.id))


async def sign_in(instance: Instance, name: str, password: str, device: Device) -> str:
    """Check a password and start a session; returns its cookie."""
    return await with_password(
        instance, name, password, device, lambda db, user: start(db, user, device, just_now("pwd"))
    )


async def with_password(
    instance: Instance, name: str, password: str, device: Device, then: Callable[[Session, User], str]
) -> str:
    """The one place where a password is checked. `then` runs in the transaction that accepts it."""
    require_passwords_on(instance)
    counters = throttle.counters(instance.keys, users.name_key(name), device.source.network)

    def count_and_find(db: Session) -> str | None:
        throttle.count_try(db, counters)
        user = users.find(db, name)
        return user.password_hash if user else None

    def admit(db: Session, checked_hash: str | None) -> str:
        # Locked and compared again: a reset during the hashing must not leave a session from the old password.
        user = db.scalar(select(User).where(User.name_key == users.name_key(name)).with_for_update(key_share=True))
        if user is None or user.password_hash != checked_hash:
            raise _wrong_password()
        throttle.forgive(db, counters)
        return then(db, user)

    password_hash = await instance.database.write(count_and_find)
    if not await passwords.in_thread(passwords.matches, password_hash, password):
        raise _wrong_password()
    return await instance.database.write(admit, password_hash)


def require_passwords_on(instance: Instance) -> None:
    if not instance.settings.passwords:
        description, remedy = (
            "Passwords are turned off here.",
            "Turn AUTHSRV_PASSWORDS on, or have the user sign in another way.",
        )
        raise Refusal("access_denied", description, reason="passwords off", remedy=remedy, status=403)


def _wrong_password() -> Refusal:
    return Refusal(
        "access_denied",
        "That user name and password do not match.",
        reason="wrong password",
        remedy="If the user forgot it, set a new one with `authsrv user passwd`.",
    )
