"""Signing in, and the server-side sessions that follow."""

from collections.abc import Callable
from dataclasses import dataclass

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.accounts import passwords, throttle, users
from authsrv.core import attempts, events
from authsrv.core.instance import Instance
from authsrv.core.models import BrowserSession, User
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
        BrowserSession.digest == secret.digest(cookie), BrowserSession.expires_at > clock.now()
    )
    session = db.scalar(live)
    return session if session and not session.user.disabled else None


def start(db: Session, user: User, device: Device) -> str:
    """Always a new id, so that one planted in the browser beforehand is worth nothing."""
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
            expires_at=clock.now() + LIFETIME,
        )
    )
    events.audit(db, events.actor(user), "user.sign_in", user.name, address=device.source.address)
    return cookie


def end(db: Session, cookie: str) -> None:
    db.execute(delete(BrowserSession).where(BrowserSession.digest == secret.digest(cookie)))


def end_all(db: Session, user: User) -> None:
    db.execute(delete(BrowserSession).where(BrowserSession.user_id == user.id))


async def sign_in(instance: Instance, name: str, password: str, device: Device) -> str:
    """Check a password and start a session; returns its cookie."""
    return await with_password(instance, name, password, device, lambda db, user: start(db, user, device))


async def with_password(
    instance: Instance, name: str, password: str, device: Device, then: Callable[[Session, User], str]
) -> str:
    """The one place where a password is checked. `then` runs in the transaction that accepts it."""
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
        if user.disabled:
            raise Refusal(
                "access_denied",
                "This account is disabled. Ask your admin.",
                reason="user disabled",
                remedy="Enable the user if they should have access.",
                detail=user.name,
                status=403,
            )
        throttle.forgive(db, counters)
        attempts.about(user=user.name)
        return then(db, user)

    password_hash = await instance.database.write(count_and_find)
    if not await passwords.in_thread(passwords.matches, password_hash, password):
        raise _wrong_password()
    return await instance.database.write(admit, password_hash)


def _wrong_password() -> Refusal:
    return Refusal(
        "access_denied",
        "That user name and password do not match.",
        reason="wrong password",
        remedy="If the user forgot it, set a new one with `authsrv user passwd`.",
    )
