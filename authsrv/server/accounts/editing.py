"""Changes to a user that admins, identity providers and users themselves all make. Each writes the audit log."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import delete, insert
from sqlalchemy.orm import Session

from authsrv.server.accounts import invitations, sessions, users
from authsrv.server.core.db import state
from authsrv.server.core.db.models import Group, Membership, User
from authsrv.server.core.db.statements import among, insert_new
from authsrv.server.core.records import differences, events
from authsrv.server.core.records.differences import Difference

SETUP_CLOSED = "setup_closed"
"""In the state table, once there has been an admin."""


@dataclass(frozen=True)
class GroupChange:
    """One user's groups, before and after."""

    id: str
    name: str
    before: list[str]
    after: list[str]


def settings(user: User) -> dict[str, object]:
    return {"display_name": user.display_name, "email": user.email or "", "role": user.role, "groups": user.groups}


def difference(user: User, settings_before: dict[str, object] | None) -> Difference:
    return differences.between("user", user.name, settings_before, settings(user))


def add(
    db: Session,
    actor: str,
    name: str,
    password_hash: str | None,
    *,
    role: str = "user",
    email: str | None = None,
    groups: Sequence[str] = (),
    display_name: str = "",
) -> User:
    user = users.create(db, name, password_hash, role=role, email=email, display_name=display_name)
    users.set_groups(db, user, groups)
    _close_setup_if_admin(db, user)
    events.audit_change(db, actor, "user.add", user.name, difference(user, None), role=role, groups=user.groups)
    return user


def set_role(db: Session, actor: str, user: User, role: str) -> None:
    """Call it within `access.change.changing`, since a role may require a second factor."""
    set_details(db, actor, user, role=role, email=user.email, display_name=user.display_name)


def set_details(db: Session, actor: str, user: User, *, role: str, email: str | None, display_name: str) -> None:
    if role != "user":
        users.require_ours(user, f"have the role {role}")
    before = settings(user)
    user.role = role
    user.display_name = users.check_display_name(display_name)
    users.set_email(user, email)
    _close_setup_if_admin(db, user)
    events.audit_change(db, actor, "user.change", user.name, difference(user, before), role=role, email=email)


def set_groups(db: Session, actor: str, user: User, groups: Sequence[str]) -> None:
    """Call it within `access.change.changing`, since grants depend on groups."""
    before = settings(user)
    users.set_groups(db, user, groups)
    changed = difference(user, before)
    events.audit_change(db, actor, "user.groups", user.name, changed, before=before["groups"], after=user.groups)


def set_groups_of_many(db: Session, actor: str, changes: Sequence[GroupChange]) -> None:
    """Like `set_groups`, in a few statements. First `watch` the users, since the ORM does not see these."""
    joining = defaultdict(list)
    leaving = defaultdict(list)
    entries = []
    for user in changes:
        for group in set(user.after) - set(user.before):
            joining[group].append(user.id)
        for group in set(user.before) - set(user.after):
            leaving[group].append(user.id)
        changed = differences.between("user", user.name, {"groups": user.before}, {"groups": user.after})
        entries.append((user.name, {"before": user.before, "after": user.after, "changes": changed.for_audit()}))

    db.flush()
    for group, user_ids in joining.items():
        insert_new(db, Group, name=group)
        db.execute(insert(Membership), [{"user_id": user_id, "group_name": group} for user_id in user_ids])
    for group, user_ids in leaving.items():
        db.execute(delete(Membership).where(Membership.group_name == group, among(db, Membership.user_id, user_ids)))
    events.audit_many(db, actor, "user.groups", entries)
    db.expire_all()


def set_password(db: Session, actor: str, user: User, password_hash: str) -> None:
    """It also ends the user's browser sessions and one-time links."""
    users.require_ours(user, "have a password")
    replaced = differences.of_secret("user", user.name, "password", "replaced" if user.has_password else "set")
    user.password_hash = password_hash
    user.claimable = False
    invitations.withdraw(db, user)
    sessions.end_all(db, user)
    events.audit_change(db, actor, "user.password", user.name, replaced)


def set_disabled(db: Session, actor: str, user: User, disabled: bool) -> Difference:
    """Call it within `access.change.changing`. Disabling also ends the user's browser sessions and one-time links."""
    changed = differences.between("user", user.name, {"disabled": user.disabled}, {"disabled": disabled})
    events.audit_change(db, actor, "user.disable" if disabled else "user.enable", user.name, changed)
    user.disabled = disabled
    user.disabled_by_provider = False
    if disabled:
        invitations.withdraw(db, user)
        sessions.end_all(db, user)
    return changed


def _close_setup_if_admin(db: Session, user: User) -> None:
    if user.role == "admin":
        state.put(db, SETUP_CLOSED, "yes")
