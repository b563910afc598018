"""One-time links by which a user sets their own password."""

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.core.db.models import Invitation, User
from authsrv.protocol import secret
from authsrv.protocol.errors import Refusal

LIFETIME = 3 * 86400


def create(db: Session, issuer: str, user: User) -> str:
    withdraw(db, user)
    token = secret.new()
    db.add(Invitation(digest=secret.digest(token), user_id=user.id, expires_at=clock.now() + LIFETIME))
    return f"{issuer}/invitation?token={token}"


def withdraw(db: Session, user: User) -> None:
    db.execute(delete(Invitation).where(Invitation.user_id == user.id))


def require(db: Session, unverified_token: str, *, spend: bool = False) -> User:
    live = (Invitation.digest == secret.digest(unverified_token), Invitation.expires_at > clock.now())
    statement = delete(Invitation).returning(Invitation.user_id) if spend else select(Invitation.user_id)
    user_id = db.scalar(statement.where(*live))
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
