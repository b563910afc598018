"""Changes to a user that admins, identity providers and users themselves all make. Each writes the audit log."""

from collections.abc import Sequence

from sqlalchemy.orm import Session

from authsrv.accounts import invitations, sessions, users
from authsrv.core.db import state
from authsrv.core.db.models import User
from authsrv.core.records import events

SETUP_CLOSED = "setup_closed"
"""In the state table, once there has been an admin."""


def add(
    db: Session,
    actor: str,
    name: str,
    password_hash: str | None,
    *,
    role: str = "user",
    email: str | None = None,
    groups: Sequence[str] = (),
) -> User:
    user = users.create(db, name, password_hash, role=role, email=email)
    users.set_groups(db, user, groups)
    _close_setup_if_admin(db, user)
    events.audit(db, actor, "user.add", user.name, role=role, groups=user.groups)
    return user


def set_role(db: Session, actor: str, user: User, role: str) -> None:
    """Call it within `access.change.changing`, since a role may require a second factor."""
    user.role = role
    _close_setup_if_admin(db, user)
    events.audit(db, actor, "user.change", user.name, role=role, email=user.email)


def set_groups(db: Session, actor: str, user: User, groups: Sequence[str]) -> None:
    """Call it within `access.change.changing`, since grants depend on groups."""
    before = user.groups
    users.set_groups(db, user, groups)
    events.audit(db, actor, "user.groups", user.name, before=before, after=user.groups)


def set_password(db: Session, actor: str, user: User, password_hash: str) -> None:
    """It also ends the user's browser sessions and one-time links."""
    user.password_hash = password_hash
    invitations.withdraw(db, user)
    sessions.end_all(db, user)
    events.audit(db, actor, "user.password", user.name)


def _close_setup_if_admin(db: Session, user: User) -> None:
    if user.role == "admin":
        state.put(db, SETUP_CLOSED, "yes")
