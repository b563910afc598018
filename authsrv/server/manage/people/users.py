"""Users."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic.dataclasses import dataclass
from sqlalchemy import delete, select
from sqlalchemy.orm import Session, undefer

from authsrv.protocol import text
from authsrv.protocol.errors import InputError
from authsrv.server.access import grant_kinds, group_uses, revocation
from authsrv.server.accounts import editing, invitations, sessions, sign_in_methods, users
from authsrv.server.core.db import text_search
from authsrv.server.core.db.locks import hold_off_new_grants
from authsrv.server.core.db.models import (
    Authenticator,
    Grant,
    Identity,
    Membership,
    Passkey,
    PendingRequest,
    ScimToken,
    ScimUser,
    User,
)
from authsrv.server.core.protections import Protects
from authsrv.server.core.records import differences, events
from authsrv.server.core.records.differences import SecretChange
from authsrv.server.federation import given_access, identities, joining, profile, providers
from authsrv.server.federation.profile import Access
from authsrv.server.federation.scim import former_users
from authsrv.server.manage.base import listing
from authsrv.server.manage.base.effects import Outcome
from authsrv.server.manage.base.inputs import GROUPS, STRICT, ByName, Flag, Form, ask, target
from authsrv.server.manage.base.kind import Kind
from authsrv.server.manage.base.listing import Listing, Moment, Page, Search, View
from authsrv.server.manage.base.operation import Operation
from authsrv.server.manage.people import folders
from authsrv.server.manage.people.groups import note_unknown
from authsrv.server.manage.system import api_keys
from authsrv.server.tools import approvals


def _is_held_back(db: Session, stored: "Person") -> bool:
    return any(group_uses.restricts(db, name) for name in stored.groups)


@dataclass(frozen=True, config=STRICT)
class Person:
    name: Annotated[str, ask("User name")]
    email: Annotated[str, ask("Email")] = ""
    role: Annotated[Literal["user", "viewer", "admin"], ask("Role", "A viewer can read the console.")] = "user"
    groups: Annotated[Sequence[str], ask("Groups"), Flag("--group"), GROUPS, Protects(when=_is_held_back)] = ()
    display_name: Annotated[str, ask("Display name")] = ""


@dataclass(frozen=True, config=STRICT)
class Recovery(ByName):
    remove_factors: Annotated[bool, ask("Remove their passkeys and authenticator app", "Be sure of who is asking.")] = (
        False
    )
    unlink: Annotated[bool, ask("Unlink their identity providers", "That ends the grants made through those.")] = False
    revoke: Annotated[
        bool, ask("Revoke their apps, personal access tokens and API keys", "Do this if the account was stolen.")
    ] = False


@dataclass(frozen=True, config=STRICT)
class Memberships(ByName):
    groups: Annotated[Sequence[str], ask("Groups")]


@dataclass(frozen=True, config=STRICT)
class NewMembers:
    group: Annotated[str, target("Group")]
    names: Annotated[Sequence[str], ask("Users", "By their user names."), Form(picks="users")]


class UserView(View):
    name: str
    id: str
    display_name: str
    email: str | None
    role: Literal["user", "viewer", "admin"]
    groups: list[str]
    disabled: bool
    has_password: bool
    is_invited: bool = Field(description="They have no way to sign in yet.")
    created_at: Moment
    app: str | None = Field(description="The app at which they sign in, if it has its own login.")
    external_id: str | None


class UserSearch(Search):
    group: str = ""


def search_users(db: Session, search: UserSearch) -> Page[UserView]:
    query = select(User)
    if search.words:
        [in_details] = listing.containing(search, User.email, User.display_name, User.external_id)
        query = query.where(text_search.contains(User.name_key, users.name_key(search.words)) | in_details)
    query = query.options(undefer(User.has_identity_or_passkey))
    if search.group:
        query = query.where(User.memberships.any(Membership.group_name == search.group.strip().lower()))
    return listing.page(db, UserView, query, search, User.name_key)


KIND = Kind(
    "users",
    "People who can sign in.",
    Listing(UserView, search_users, "No users yet. Add one with `authsrv user add NAME`.", UserSearch),
    key="name",
    has_page=True,
)
_MAX_NEW_MEMBERS = 250
_LINK_ADVICE = "It works for 3 days, or until they set a password or sign in another way."
_COMES_BACK = "{} sets {}, which comes back at their next sign-in there. Change it at the identity provider."


def add(
    op: Operation,
    name: str,
    password_hash: str | None,
    *,
    role: str = "user",
    email: str | None = None,
    groups: Sequence[str] = (),
    display_name: str = "",
) -> User:
    _note_new_groups(op, groups)
    user = editing.add(
        op.db, op.actor, name, password_hash, role=role, email=email, groups=groups, display_name=display_name
    )
    op.show(editing.difference(user, None))
    if others := _with_same_email(op.db, user):
        op.notes.append(f"{user.email} is also the address of {others}. One person should have one account.")
    return user


def _with_same_email(db: Session, user: User) -> str:
    """The names of the other enabled accounts that have this user's address."""
    if user.app:
        return ""
    others = [other.name for other in users.with_email(db, user.email) if other is not user and not other.disabled]
    return text.clean(", ".join(others), 300)


def _note_new_groups(op: Operation, typed: Sequence[str]) -> None:
    note_unknown(op, users.check_memberships(typed), outcome=" yet, so this makes it")


def set_password(op: Operation, name: str, password_hash: str) -> User:
    user = users.require(op.db, name)
    editing.set_password(op.db, op.actor, user, password_hash)
    return user


@KIND.action("add", "Invite a user", command="invite", previewed=False)
def _invite(op: Operation, given: Person) -> Outcome:
    """Add a user with no password, and make a link that signs them in."""
    user = add(
        op, given.name, None, role=given.role, email=given.email, groups=given.groups, display_name=given.display_name
    )
    user.claimable = True
    op.audit("user.invite", user.name)
    op.secrets["link"] = invitations.create(op.db, op.instance.settings.issuer, user)
    outcome = Outcome(f"Inviting {user.name}", id=user.name, record={"name": user.name}, advice=_LINK_ADVICE)
    with_address = users.with_email(op.db, user.email)
    claiming = [
        one.label for one in providers.list_all(op.db) if joining.claimable_invitation(op.db, one, with_address)
    ]
    if claiming:
        outcome.next_step = f"They can do without the link, by signing in with {' or '.join(claiming)} as {user.email}."
    return outcome


def _current(db: Session, name: str) -> Person:
    user: Any = users.require(db, name)
    return Person(user.name, user.email or "", user.role, user.groups, display_name=user.display_name)


@KIND.action("change", "Change the user", current=_current)
def _change(op: Operation, given: Person) -> Outcome:
    user = users.require(op.db, given.name)
    if given.role != "admin":
        _keep_an_admin(op.db, user)
    before = editing.settings(user)
    if user.role == "admin" and given.role != "admin":
        if op.actor == events.actor(user):
            op.notes.append("This is your own account. You will not be able to undo this yourself.")
        making_admin = [label for label, access in access_from_providers(op.db, user).items() if access.admin]
        op.notes += [_COMES_BACK.format(label, "the admin role") for label in making_admin]
    email = users.check_email(given.email)
    editing.set_details(op.db, op.actor, user, role=given.role, email=email, display_name=given.display_name)
    _set_groups(op, user, given.groups)
    op.show(editing.difference(user, before))
    return Outcome(f"Changing {given.name}", id=given.name)


def _set_groups(op: Operation, user: User, groups: Sequence[str]) -> None:
    _note_new_groups(op, groups)
    had = user.groups
    editing.set_groups(op.db, op.actor, user, groups)
    for group, label in groups_from_providers(op.db, user).items():
        if group in had and group not in user.groups:
            op.notes.append(_COMES_BACK.format(label, f"the group {group}"))


def access_from_providers(db: Session, user: User) -> dict[str, Access]:
    """What each of the user's identity providers gives them, by its label."""
    return {
        identity.provider.label: given_access.earned(db, identity)
        for identity in sign_in_methods.of(db, user).identities
    }


def groups_from_providers(db: Session, user: User) -> dict[str, str]:
    """Each group that an identity provider gives the user, with that provider's label."""
    return {group: label for label, access in access_from_providers(db, user).items() for group in access.groups}


def join(op: Operation, name: str, groups: Sequence[str]) -> None:
    user = _require_locked(op, name)
    before = editing.settings(user)
    _set_groups(op, user, [*user.groups, *groups])
    for group in sorted(set(users.check_groups(groups)) - set(given_access.groups_given_here(op.db, user))):
        op.notes.append(f"{user.name} has {group} from an identity provider already, which can still take it back.")
    op.show(editing.difference(user, before))


def leave(op: Operation, name: str, groups: Sequence[str]) -> None:
    user = _require_locked(op, name)
    leaving = users.check_groups(groups)
    not_held = [group for group in leaving if group not in user.groups]
    if not_held:
        raise InputError(f"{name} is not in the group {not_held[0]!r}.{text.did_you_mean(not_held[0], user.groups)}")
    before = editing.settings(user)
    _set_groups(op, user, [group for group in user.groups if group not in leaving])
    op.show(editing.difference(user, before))


@KIND.action("join", "Put a user in groups", arguments=("name", "groups"), command_line_only=True)
def _join(op: Operation, given: Memberships) -> Outcome:
    join(op, given.name, given.groups)
    return Outcome(
        "Joining", advice="Their tokens name the new groups from the next refresh, or at once for a tool rule."
    )


@KIND.action("add-to-group", "Add members", has_command=False)
def _add_to_group(op: Operation, given: NewMembers) -> Outcome:
    if not 0 < len(given.names) <= _MAX_NEW_MEMBERS:
        raise InputError(f"choose 1 to {_MAX_NEW_MEMBERS} users")
    for name in given.names:
        join(op, name, [given.group])
    return Outcome(f"Putting {text.count(len(given.names), 'user')} in {given.group}")


@KIND.action("leave", "Take a user out of groups", arguments=("name", "groups"), command_line_only=True)
def _leave(op: Operation, given: Memberships) -> Outcome:
    """Take a user out of groups, and end what rested on them."""
    leave(op, given.name, given.groups)
    return Outcome("Leaving")


def reset(op: Operation, name: str) -> str:
    """Void the password, and return a one-time link that signs in. A second factor is still asked for after it."""
    user = _require_locked(op, name)
    _require_enabled(user)
    voided: dict[str, SecretChange] = {"password": "removed"} if user.has_password else {}
    user.password_hash = None
    sessions.end_all(op.db, user)
    # An answer to a consent page may be on its way, from a session that was read before this.
    hold_off_new_grants(op.db)
    op.db.execute(delete(PendingRequest).where(PendingRequest.user_id == user.id, PendingRequest.decision.is_(None)))
    op.changed("user.reset", user.name, differences.between("user", user.name, {}, {}, voided | {"link": "set"}))
    return invitations.create(op.db, op.instance.settings.issuer, user)


@KIND.action("reset", "Reset the password")
def _reset(op: Operation, given: ByName) -> Outcome:
    """Void a user's password, and make a link that signs them in."""
    op.secrets["link"] = reset(op, given.name)
    _note_live_credentials(op, users.require(op.db, given.name))
    doing = f"Resetting voids the password of {given.name}, signs them out, makes a one-time link, and"
    return Outcome(doing, id=given.name, advice=_LINK_ADVICE)


@KIND.action("recover", "Recover the account")
def _recover(op: Operation, given: Recovery) -> Outcome:
    """For a user who is locked out, or whose account was stolen: void the password, and make a link that signs in."""
    user = _require_locked(op, given.name)
    _require_enabled(user)
    methods_before = _other_methods(op.db, user)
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
    op.changed(
        "user.recover", user.name, differences.between("user", user.name, methods_before, _other_methods(op.db, user))
    )
    op.secrets["link"] = reset(op, user.name)
    if given.revoke:
        op.change.revoke("the account was recovered", Grant.user_id == user.id)
        _revoke_api_keys(op, user)
        if voided := approvals.void_those_allowed_by(op.db, [user.id], even_if_they_may_decide=True):
            op.notes.append(f"This voids {text.count(voided, 'approval')} that they gave.")
    else:
        _note_live_credentials(op, user)
    doing = f"Recovering voids the password of {given.name} and what you chose, makes a one-time link, and"
    return Outcome(doing, id=given.name, advice=_LINK_ADVICE)


def _revoke_api_keys(op: Operation, user: User) -> None:
    names = api_keys.made_by(op.db, user)
    for name in names:
        api_keys.remove(op, name)
    if names:
        op.notes.append(f"This removes the API keys that they made: {text.clean(', '.join(names), 600)}.")
    if names or user.role == "admin":
        op.notes.append(f"See what else was done in their name: `authsrv audit list --actor {events.actor(user)}`.")


def _note_api_keys(op: Operation, user: User) -> None:
    if names := api_keys.made_by(op.db, user):
        listed = text.clean(", ".join(names), 600)
        op.notes.append(f"The API keys that they made keep working: {listed}. Replace or remove those.")


def _require_enabled(user: User) -> None:
    if user.disabled:
        raise InputError(f"{user.name} is disabled, so no link would let them in; enable them first")


def _other_methods(db: Session, user: User) -> dict[str, object]:
    methods = sign_in_methods.of(db, user)
    return {
        "passkeys": [passkey.name for passkey in methods.passkeys],
        "authenticator_app": methods.authenticator is not None,
        "identity_providers": [identity.provider.label for identity in methods.identities],
    }


def _note_live_credentials(op: Operation, user: User) -> None:
    kinds = op.db.scalars(select(Grant.kind).where(revocation.live(), Grant.user_id == user.id)).all()
    tokens = kinds.count(grant_kinds.PERSONAL_TOKEN.name)
    if kinds:
        op.notes.append(
            f"Their apps and tokens keep working: {text.count(len(kinds) - tokens, 'grant')} to apps, and "
            f"{text.count(tokens, 'personal access token')}. If the account was stolen, recover it, with --revoke."
        )
    _note_api_keys(op, user)


@KIND.action_on(ByName, "disable", "Disable the user", "Disabling {} signs them out, and")
def disable(op: Operation, name: str, *, name_others: bool = True) -> None:
    """Stop a user from signing in, and end their sessions and grants."""
    user = users.require(op.db, name)
    if op.actor != events.CLI:  # Whoever has the command line can always undo this.
        _keep_an_admin(op.db, user)
    op.show(editing.set_disabled(op.db, op.actor, user, True))
    if name_others:
        _note_remaining_access(op, user)


def _note_remaining_access(op: Operation, user: User) -> None:
    if others := _with_same_email(op.db, user):
        op.notes.append(f"{user.email} is also the address of {others}, whose access goes on. Disable that too.")
    _note_api_keys(op, user)


@KIND.action_on(ByName, "enable", "Enable the user", "Enabling {}", previewed=False)
def enable(op: Operation, name: str) -> None:
    """Let a disabled user sign in again. Their old grants stay ended."""
    user = users.require(op.db, name)
    for row in op.db.scalars(select(ScimUser).join(Identity).where(Identity.user_id == user.id, ~ScimUser.active)):
        if op.db.get(ScimToken, row.provider_id):
            raise InputError(f"{row.identity.provider.label} has deactivated {user.name}; activate them there")
        # Otherwise a later deactivation would seem to change nothing, and be skipped.
        row.active = True
        row.attributes = row.attributes | {"active": True}
        row.identity.scim_confirms = False
    op.show(editing.set_disabled(op.db, op.actor, user, False))


def remove(op: Operation, name: str) -> None:
    user = _require_locked(op, name)
    _keep_an_admin(op.db, user)
    _note_remaining_access(op, user)
    folders.note_left_behind(op, user)
    for identity in sign_in_methods.of(op.db, user).identities:
        former_users.add(op.db, identity, keep_out=False)
    removal = differences.between("user", user.name, editing.settings(user), None)
    op.delete(user, "the user was removed", user.name, removal, id=user.id)


@KIND.action("remove", "Remove the user")
def _remove(op: Operation, given: ByName) -> Outcome:
    """Delete a user, and end their grants."""
    outcome = Outcome(f"Removing {given.name} for good")
    if labels := _would_readmit(op.db, users.require(op.db, given.name)):
        op.notes.append(
            f"{' and '.join(labels)} may still admit them, and they would then come back with a new account. "
            "To keep them out, disable them instead."
        )
        outcome.alternative = "users/disable"
    remove(op, given.name)
    return outcome


def _would_readmit(db: Session, user: User) -> list[str]:
    """The labels of the providers that would make this user a new account, as far as we know."""
    if user.app:
        return [user.app]
    labels = {label for label, access in access_from_providers(db, user).items() if access.may_join}
    domain = profile.domain_of(user.email or "")
    labels |= {provider.label for provider in providers.list_all(db) if domain in provider.join_domains}
    return sorted(labels)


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
