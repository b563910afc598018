"""One-time links by which a user sets their own password."""

from sqlalchemy import ColumnElement, and_, delete, select, update
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import secret
from authsrv.protocol.errors import Refusal
from authsrv.server.accounts import users
from authsrv.server.core import single_use
from authsrv.server.core.db.models import Invitation, User

LIFETIME = 3 * 86400
TIME_TO_FINISH = 15 * 60


def create(db: Session, issuer: str, user: User) -> str:
    """Return the URL of a new invitation. The user's earlier invitation stops working."""
    token = secret.new()
    store(db, user, token)
    return f"{issuer}/invitation?token={token}"


def store(db: Session, user: User, token: str) -> None:
    users.require_ours(user, "be given a link")
    withdraw(db, user)
    db.add(Invitation(digest=secret.digest(token), user_id=user.id, expires_at=clock.now() + LIFETIME))


def exists(db: Session, unverified_token: str) -> bool:
    return db.scalar(select(Invitation.user_id).where(_is_valid(unverified_token))) is not None


def withdraw(db: Session, user: User) -> None:
    db.execute(delete(Invitation).where(Invitation.user_id == user.id))


def require(db: Session, unverified_token: str) -> User:
    """Return the invited user, and leave the invitation usable. Refuse if it is not valid."""
    user_id = db.scalar(select(Invitation.user_id).where(_is_valid(unverified_token)))
    return _require_enabled_user(db, user_id)


def require_locked(db: Session, unverified_token: str) -> User:
    """Like `require`, but lock the user first. Of concurrent callers, the later sees what the earlier has withdrawn."""
    user = require(db, unverified_token)
    db.refresh(user, with_for_update={"key_share": True})
    return require(db, unverified_token)


def note_use(db: Session, token: str) -> None:
    single_use.use(db, "invitation", secret.digest(token), until=clock.now() + LIFETIME)


def end_soon(db: Session, user: User) -> None:
    ends_at = clock.now() + TIME_TO_FINISH
    longer = update(Invitation).where(Invitation.user_id == user.id, Invitation.expires_at > ends_at)
    db.execute(longer.values(expires_at=ends_at))


def was_used(db: Session, token: str) -> bool:
    """Whoever opens the link is told this, since it may be the only sign that someone else has had it."""
    return single_use.was_used(db, "invitation", secret.digest(token))


def withdraw_if_used(db: Session, user: User) -> None:
    """Call this when the user has signed in another way. A link that they have yet to open stays."""
    digest = db.scalar(select(Invitation.digest).where(Invitation.user_id == user.id))
    if digest and single_use.was_used(db, "invitation", digest):
        withdraw(db, user)


def _is_valid(unverified_token: str) -> ColumnElement[bool]:
    return and_(Invitation.digest == secret.digest(unverified_token), Invitation.expires_at > clock.now())


def _require_enabled_user(db: Session, user_id: str | None) -> User:
    user = db.get(User, user_id) if user_id else None
    if user is None or user.disabled:
        raise Refusal(
            "access_denied",
            "This link is incomplete, has expired or has been used. Ask your admin for a new one.",
            reason="invitation not valid",
            remedy="Reset the user's password, which makes a new link.",
            status=403,
        )
    return user
