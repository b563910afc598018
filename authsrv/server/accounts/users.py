"""Finding and creating users, and validating their names, email addresses and groups."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence

from sqlalchemy import or_, select
from sqlalchemy.orm import Session

from authsrv.protocol import text
from authsrv.protocol.errors import InputError, NotFoundError
from authsrv.server.core.db.models import Group, Membership, User
from authsrv.server.core.db.statements import among, insert_new

MAX_GROUPS = 50
"""In one setting, and in one token, which must stay small. A user may be in more."""
_GROUP = re.compile(r"[a-z0-9][a-z0-9 _.:/@-]{0,63}")
_EMAIL = re.compile(r"[^@\s]+@[^@\s]+")


def name_key(typed: str) -> str:
    """Return the key by which a user is looked up. It ignores case, spacing, joiners and Unicode form."""
    visible = "".join(char for char in text.clean(typed) if not text.is_invisible(char))
    return " ".join(unicodedata.normalize("NFKC", visible).casefold().split())


def check_name(typed: str) -> str:
    """Return the user name as it will be stored, or raise InputError."""
    name = unicodedata.normalize("NFC", " ".join(typed.split()))
    if not 0 < len(name) <= 100 or name != text.clean(name):
        raise InputError("a user name needs 1 to 100 characters, with no control or invisible ones")
    return name


def check_display_name(typed: str) -> str:
    return text.clean(typed, 100)


def check_email(typed: str | None) -> str | None:
    """Return the address without surrounding spaces, or None if it is blank. Raise InputError if it is malformed."""
    email = (typed or "").strip()
    if email and (not _EMAIL.fullmatch(email) or email != text.clean(email, 254)):
        raise InputError(f"{email!r} is not an email address")
    return email or None


def email_key(email: str) -> str:
    """Return the key by which addresses are compared. Only ASCII is folded, or the Kelvin sign would become k."""
    return email.encode().lower().decode()


def check_groups(typed: Iterable[str]) -> list[str]:
    """The groups that a setting names."""
    groups = check_memberships(typed)
    if len(groups) > MAX_GROUPS:
        raise InputError(f"that is more than {MAX_GROUPS} groups")
    return groups


def check_memberships(typed: Iterable[str]) -> list[str]:
    """Return the group names, normalized and sorted. Each item may hold several, separated by commas."""
    names = ",".join(typed).split(",")
    normalized = {" ".join(name.lower().split()) for name in names}
    groups = sorted(normalized - {""})
    for group in groups:
        if not _GROUP.fullmatch(group):
            raise InputError(f"{group!r} is not a group name: use up to 64 ASCII letters, digits, spaces and _.:/@-")
    return groups


def find(db: Session, typed: str) -> User | None:
    return db.scalar(select(User).where(User.name_key == name_key(typed)))


def with_email(db: Session, email: str | None) -> Sequence[User]:
    if not email:
        return []
    return db.scalars(select(User).where(User.email_key == email_key(email)).order_by(User.id)).all()


def groups_by_user(db: Session, user_ids: Collection[str]) -> dict[str, list[str]]:
    """The sorted groups of any number of users, in one query. Each id has an entry."""
    found: dict[str, list[str]] = {user_id: [] for user_id in user_ids}
    memberships = select(Membership.user_id, Membership.group_name).where(among(db, Membership.user_id, user_ids))
    for user_id, group in sorted(db.execute(memberships)):
        found[user_id].append(group)
    return found


def set_email(user: User, email: str | None) -> None:
    user.email = email
    # Nobody has verified an app's addresses. Without a key, one matches no invitation and no other account.
    user.email_key = email_key(email) if email and user.app is None else None


def require_ours(user: User, what: str) -> None:
    """Refuse something for a user who signs in only at their app."""
    if user.app:
        raise InputError(f"{user.name} is a user of the app {user.app} and signs in only there, so cannot {what}")


def require(db: Session, typed: str) -> User:
    user = find(db, typed)
    if user is None:
        raise NotFoundError(f"there is no user {typed.strip()!r}; {_where_to_look(db, typed)}")
    return user


def _where_to_look(db: Session, typed: str) -> str:
    """Provisioned users are often named by their address, and others are not, so an admin may type the wrong one."""
    key = name_key(typed)
    by_address = or_(User.email_key == key, User.name_key.startswith(f"{key}@", autoescape=True))
    names = db.scalars(select(User.name).where(by_address).limit(3)).all()
    return f"did you mean {' or '.join(names)}?" if names else "`authsrv user list` shows them"


def create(
    db: Session, typed: str, password_hash: str | None, *, role: str, email: str | None = None, display_name: str = ""
) -> User:
    name = check_name(typed)
    email = check_email(email)
    inserted = insert_new(
        db,
        User,
        name=name,
        name_key=name_key(name),
        display_name=check_display_name(display_name),
        email=email,
        email_key=email_key(email) if email else None,
        password_hash=password_hash,
        role=role,
    )
    if not inserted:
        raise InputError(f"there is already a user {name!r}")
    return require(db, name)


def set_groups(db: Session, user: User, typed: Iterable[str]) -> None:
    """Replace the user's groups, creating those that do not exist yet."""
    groups = check_memberships(typed)
    existing = {membership.group_name: membership for membership in user.memberships}
    for group in groups:
        if group not in existing and db.get(Group, group) is None:
            insert_new(db, Group, name=group)
    user.memberships = [existing.get(group) or Membership(group_name=group) for group in groups]
