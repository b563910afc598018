"""Users."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic.dataclasses import dataclass
from sqlalchemy import delete, select
from sqlalchemy.orm import Session, undefer

from authsrv.accounts import editing, invitations, sessions, sign_in_methods, users
from authsrv.core.db.models import Authenticator, Membership, Passkey, User
from authsrv.core.records import events
from authsrv.federation import identities
from authsrv.manage.base import listing
from authsrv.manage.base.effects import Outcome
from authsrv.manage.base.inputs import STRICT, ByName, Flag, ask
from authsrv.manage.base.kind import Kind
from authsrv.manage.base.listing import Listing, Moment, Page, Search, View
from authsrv.manage.base.operation import Operation
from authsrv.protocol import text
from authsrv.protocol.errors import InputError


@dataclass(frozen=True, config=STRICT)
class Person:
    name: Annotated[str, ask("User name")]
    email: Annotated[str, ask("Email")] = ""
    role: Annotated[Literal["user", "viewer", "admin"], ask("Role", "A viewer can read the console.")] = "user"
    groups: Annotated[Sequence[str], ask("Groups"), Flag("--group")] = ()


@dataclass(frozen=True, config=STRICT)
class Recovery(ByName):
    remove_factors: Annotated[bool, ask("Remove their passkeys and authenticator app", "Be sure of who is asking.")] = (
        False
    )
    unlink: Annotated[bool, ask("Unlink their identity providers", "That ends the grants made through those.")] = False


@dataclass(frozen=True, config=STRICT)
class Memberships(ByName):
    groups: Annotated[Sequence[str], ask("Groups")]


class UserView(View):
    name: str
    id: str
    email: str | None
    role: Literal["user", "viewer", "admin"]
    groups: list[str]
    disabled: bool
    has_password: bool
    is_invited: bool = Field(description="They have no way to sign in yet.")
    created_at: Moment


class UserSearch(Search):
    group: str = ""


def _search(db: Session, search: UserSearch) -> Page[UserView]:
    folded = search.model_copy(update={"q": users.name_key(search.q)})
    query = select(User).where(*listing.containing(folded, User.name_key, User.email))
    query = query.options(undefer(User.has_identity_or_passkey))
    if search.group:
        query = query.where(User.memberships.any(Membership.group_name == search.group.strip().lower()))
    return listing.page(db, UserView, query, search, User.name_key)


KIND = Kind(
    "users",
    "People who can sign in.",
    Listing(UserView, _search, "No users yet. Add one with `authsrv user add NAME`.", UserSearch),
    key="name",
    has_page=True,
)
_LINK_ADVICE = "It works once, within 3 days."


def add(
    op: Operation,
    name: str,
    password_hash: str | None,
    *,
    role: str = "user",
    email: str | None = None,
    groups: Sequence[str] = (),
) -> User:
    return editing.add(op.db, op.actor, name, password_hash, role=role, email=email, groups=groups)


def set_password(op: Operation, name: str, password_hash: str) -> User:
    user = users.require(op.db, name)
    editing.set_password(op.db, op.actor, user, password_hash)
    return user


@KIND.action("add", "Invite a user", command="invite", previewed=False)
def _invite(op: Operation, given: Person) -> Outcome:
    """Add a user with no password, and print a one-time link that signs them in."""
    user = add(op, given.name, None, role=given.role, email=given.email, groups=given.groups)
    op.secrets["link"] = reset(op, user.name)
    return Outcome(f"Inviting {user.name}", id=user.name, record={"name": user.name}, advice=_LINK_ADVICE)


def _current(db: Session, name: str) -> Person:
    user: Any = users.require(db, name)
    return Person(user.name, user.email or "", user.role, user.groups)


@KIND.action("change", "Change the user", current=_current)
def _change(op: Operation, given: Person) -> Outcome:
    user = users.require(op.db, given.name)
    if given.role != "admin":
        _keep_an_admin(op.db, user)
    user.email = users.check_email(given.email)
    editing.set_role(op.db, op.actor, user, given.role)
    editing.set_groups(op.db, op.actor, user, given.groups)
    return Outcome(f"Changing {given.name}", id=given.name)


def join(op: Operation, name: str, groups: Sequence[str]) -> None:
    user = _require_locked(op, name)
    editing.set_groups(op.db, op.actor, user, [*user.groups, *groups])


def leave(op: Operation, name: str, groups: Sequence[str]) -> None:
    user = _require_locked(op, name)
    leaving = users.check_groups(groups)
    not_held = [group for group in leaving if group not in user.groups]
    if not_held:
        raise InputError(f"{name} is not in the group {not_held[0]!r}.{text.did_you_mean(not_held[0], user.groups)}")
    editing.set_groups(op.db, op.actor, user, [group for group in user.groups if group not in leaving])


@KIND.action("join", "Put a user in groups", arguments=("name", "groups"), command_line_only=True)
def _join(op: Operation, given: Memberships) -> Outcome:
    join(op, given.name, given.groups)
    return Outcome("Joining", advice="Their tokens name the new groups from the next refresh.")


@KIND.action("leave", "Take a user out of groups", arguments=("name", "groups"), command_line_only=True)
def _leave(op: Operation, given: Memberships) -> Outcome:
    """Take a user out of groups, and end what rested on them."""
    leave(op, given.name, given.groups)
    return Outcome("Leaving")


def reset(op: Operation, name: str) -> str:
    """Void the password, and return a one-time link that signs in. A second factor is still asked for after it."""
    user = _require_locked(op, name)
    user.password_hash = None
    sessions.end_all(op.db, user)
    op.audit("user.invite", user.name)
    return invitations.create(op.db, op.instance.settings.issuer, user)


@KIND.action("reset", "Reset the password")
def _reset(op: Operation, given: ByName) -> Outcome:
    """Void a user's password, and print a one-time link that signs them in."""
    op.secrets["link"] = reset(op, given.name)
    doing = f"Resetting voids the password of {given.name}, signs them out, makes a one-time link, and"
    return Outcome(doing, id=given.name, advice=_LINK_ADVICE)


@KIND.action("recover", "Recover the account")
def _recover(op: Operation, given: Recovery) -> Outcome:
    """Like reset, and it can also remove their other sign-in methods."""
    user = _require_locked(op, given.name)
    if user.disabled:
        raise InputError(f"{user.name} is disabled; enable them first")
    if given.remove_factors:
        for model in (Passkey, Authenticator):
            op.db.execute(delete(model).where(model.user_id == user.id))
        op.audit("user.remove_factors", user.name)
    for identity in sign_in_methods.of(op.db, user).identities:
        if given.unlink:
            identities.unlink(op.change, identity)
        elif given.remove_factors:
            identity.strong = False
    if user.is_unconfirmed:
        raise InputError(f"{user.name} must sign in at their identity provider; to do without it, unlink it too")
    op.secrets["link"] = reset(op, user.name)
    doing = f"Recovering voids the password of {given.name} and what you chose, makes a one-time link, and"
    return Outcome(doing, id=given.name, advice=_LINK_ADVICE)


@KIND.action_on(ByName, "disable", "Disable the user", "Disabling {} signs them out, and")
def disable(op: Operation, name: str) -> None:
    """Stop a user from signing in, and end their sessions and grants."""
    user = users.require(op.db, name)
    if op.actor != events.CLI:  # Whoever has the command line can always undo this.
        _keep_an_admin(op.db, user)
    user.disabled = True
    invitations.withdraw(op.db, user)
    sessions.end_all(op.db, user)
    op.audit("user.disable", user.name)


@KIND.action_on(ByName, "enable", "Enable the user", "Enabling {}", previewed=False)
def enable(op: Operation, name: str) -> None:
    """Let a disabled user sign in again. Their old grants stay ended."""
    user = users.require(op.db, name)
    user.disabled = False
    op.audit("user.enable", user.name)


@KIND.action_on(ByName, "remove", "Remove the user", "Removing {} for good")
def remove(op: Operation, name: str) -> None:
    """Delete a user, and end their grants."""
    user = _require_locked(op, name)
    _keep_an_admin(op.db, user)
    op.change.delete(user, "the user was removed", "user.remove", user.name, id=user.id)


def _require_locked(op: Operation, name: str) -> User:
    user = users.require(op.db, name)
    op.db.flush()
    op.db.refresh(user, with_for_update={"key_share": True})
    return user


def _keep_an_admin(db: Session, leaving: User) -> None:
    if leaving.role == "admin" and not leaving.disabled:
        # Locked, so that two admins cannot remove each other at once.
        admins = db.scalars(select(User).where(User.role == "admin", ~User.disabled).with_for_update()).all()
        if not [admin for admin in admins if admin is not leaving and sign_in_methods.of(db, admin).count]:
            raise InputError(f"{leaving.name} is the last admin; first make another who can sign in")
