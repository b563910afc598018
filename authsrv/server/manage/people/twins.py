"""Twins: second accounts that an identity provider made for people who had one."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic.dataclasses import dataclass
from sqlalchemy import ColumnElement, and_, exists, func, or_, select, union
from sqlalchemy.orm import Session, aliased

from authsrv.protocol import text
from authsrv.protocol.errors import InputError
from authsrv.server.access import group_uses
from authsrv.server.accounts import invitations, sign_in_methods, users
from authsrv.server.core.db.models import Identity, Provider, User
from authsrv.server.core.records import differences
from authsrv.server.federation import given_access, identities
from authsrv.server.manage.base import listing
from authsrv.server.manage.base.effects import Outcome
from authsrv.server.manage.base.inputs import STRICT, ask, target
from authsrv.server.manage.base.kind import Kind
from authsrv.server.manage.base.listing import Listing, Page, Search, View
from authsrv.server.manage.base.operation import Operation
from authsrv.server.manage.people.users import disable
from authsrv.server.manage.servers import tool_rules

_MAX_LISTED = 600


@dataclass(frozen=True, config=STRICT)
class Merge:
    name: Annotated[str, target("The twin")]
    into: Annotated[str, ask("The first account", "Its user name. This one stays.")]


class TwinView(View):
    name: str
    first_account: str
    email: str | None
    provider: str
    disabled: bool
    first_account_disabled: bool


def _pairs() -> Any:
    """Each account that a provider made, with another that has its address, or that has its name and no address."""
    first = aliased(User)
    shared = select(User.email_key).where(User.email_key.is_not(None)).group_by(User.email_key).having(func.count() > 1)
    same_address = and_(
        User.email_key.in_(shared.correlate(None)), first.email_key == User.email_key, first.id != User.id
    )
    suffix = " (" + Provider.name + ")"  # As `joining` names an account whose name is taken.
    without_suffix = func.substr(User.name_key, 1, func.length(User.name_key) - func.length(suffix))
    same_name = and_(User.name_key.endswith(suffix), first.name_key == without_suffix, first.email_key.is_(None))
    return union(*(_made_by_provider(first, alike) for alike in (same_address, same_name))).subquery()


def _made_by_provider(first: type[User], alike: ColumnElement[bool]) -> Any:
    its_identity = aliased(Identity)
    cannot_take_it = exists().where(
        its_identity.user_id == first.id,
        or_(
            its_identity.provider_id == Identity.provider_id,
            its_identity.provisioned,
            and_(its_identity.joined, first.created_at > User.created_at),  # Then the pair is the other way round.
        ),
    )
    return (
        select(
            User.name,
            first.name.label("first_account"),
            User.email,
            Provider.name.label("provider"),
            User.disabled,
            first.disabled.label("first_account_disabled"),
        )
        .select_from(User)
        .join(Identity, Identity.user_id == User.id)
        .join(Provider)
        .join(first, alike)
        .where(Identity.anchors, or_(Identity.joined, Identity.provisioned), ~cannot_take_it)
    )


def search_twins(db: Session, search: Search) -> Page[TwinView]:
    pairs = _pairs()
    in_order = select(pairs).order_by(func.lower(pairs.c.name), pairs.c.first_account)
    return listing.page_in_memory(TwinView, db.execute(in_order).all(), search)


def count(db: Session) -> int:
    return db.scalar(select(func.count()).select_from(_pairs())) or 0


KIND = Kind(
    "twins",
    "Second accounts that an identity provider made for people who had one.",
    Listing(TwinView, search_twins, "No twins: everyone who came by an identity provider has one account."),
    key="name",
)


@KIND.action("merge", "Merge the twin", arguments=("name", "into"), may_need_confirming=True)
def _merge(op: Operation, given: Merge) -> Outcome:
    """Merge any two accounts of one person: move the first one's identity providers to the other, and disable it."""
    db = op.db
    twin = users.require(db, given.name)
    first = users.require(db, given.into)
    for user in sorted((twin, first), key=lambda user: user.id):
        given_access.lock(db, user)
    moving = _identities_to_move(db, twin, first)
    if twin.disabled and not first.disabled:
        raise InputError(f"{twin.name} is disabled, and merging would let them back in; disable {first.name} too")
    disable(op, twin.name, name_others=False)
    _pass_on_restricting_groups(op, twin, first)
    for identity in moving:
        role_before = first.role
        _move(op, identity, first)
        _audit_move(op, identity, twin, first)
        _tell_what_moved(op, identity, role_before)
    tool_rules.pass_on_restrictions(op, twin, first)
    op.notes.append(
        f"Tools know {twin.name} by its own subject, {twin.id}, and {first.name} by {first.id}. Whatever they keep for "
        "the twin stays with the twin, as do its password, passkeys, connections and the other groups that you gave it."
    )
    return Outcome(f"Merging {twin.name} into {first.name} disables the twin, and", id=first.name)


def _tell_what_moved(op: Operation, identity: Identity, role_before: str) -> None:
    first = identity.user
    label = identity.provider.label
    # If the provider has signed them out, the groups and the role come only with their next sign-in.
    earned = given_access.earned(op.db, identity)
    if earned.groups:
        groups = text.clean(", ".join(earned.groups), _MAX_LISTED)
        op.notes.append(f"The groups that {label} gives now go to {first.name}: {groups}.")
    # Of a provisioned user who is signed out, or has never signed in, we know only what the directory says.
    lacks_claims = identity.provisioned and not identity.confirmed_at
    if lacks_claims and identity.provider.group_map:
        op.notes.append(f"{first.name} may get more groups when {identity.label} next signs in to {label}.")
    if role_before != "admin" and earned.admin:
        consequence = f"{first.name} becomes an admin, since {label} gives {identity.label} that role."
        op.require_confirmation(consequence, is_gravest=True)
    elif role_before != "admin" and lacks_claims and identity.provider.admin_groups:
        consequence = f"{first.name} may become an admin when {identity.label} next signs in to {label}."
        op.require_confirmation(consequence, is_gravest=True)
    elif first.role != "user":
        op.notes.append(f"Whoever signs in to {label} as {identity.label} gets the role {first.role}. Be sure of them.")


def _pass_on_restricting_groups(op: Operation, twin: User, first: User) -> None:
    """Those that an admin gave. A provider's groups follow its identity."""
    lacking = set(given_access.groups_given_here(op.db, twin)) - set(given_access.groups_given_here(op.db, first))
    restricting = [name for name in sorted(lacking) if group_uses.restricts(op.db, name)]
    if not restricting:
        return
    op.notes.append(f"{first.name} joins {', '.join(restricting)}, since rules hold those groups back.")
    for name in restricting:
        for gain in group_uses.gains(op.db, first, name):
            op.require_confirmation(f"The group {name} also gives {first.name} access, by {gain}.")
    given_access.give_here(op.db, op.actor, first, restricting)


def _identities_to_move(db: Session, twin: User, first: User) -> Sequence[Identity]:
    if twin is first:
        raise InputError("name two different accounts")
    for user in (twin, first):
        users.require_ours(user, "be merged")
    moving = sign_in_methods.of(db, twin).identities
    staying = sign_in_methods.of(db, first).identities
    if moving and (manager := identities.owner(staying)):
        raise InputError(f"{manager.label} manages the account {first.name}, so merge that one into {twin.name}")
    for identity in moving:
        if identities.of_user_at(db, first, identity.provider):
            raise InputError(f"each has its own {identity.provider.label} account, and an account can link only one")
    return moving


def _audit_move(op: Operation, identity: Identity, twin: User, first: User) -> None:
    label = identity.provider.label
    for user, before, after in ((twin, [label], []), (first, [], [label])):
        moved = differences.between("user", user.name, {"identity_providers": before}, {"identity_providers": after})
        op.changed("identity.move", user.name, moved, provider=identity.provider.name, account=identity.label)


def _move(op: Operation, identity: Identity, first: User) -> None:
    """The provider's groups and role leave the twin, and go to the first account."""
    twin = identity.user
    given_access.take_back(op.change, identity)
    identity.anchors = sign_in_methods.of(op.db, first).count == 0
    identity.joined = False
    identity.user = first
    twin.confirmed_until = None
    first.claimable = False
    invitations.withdraw(op.db, first)
    if identity.confirmed_at or identity.provisioned:
        given_access.apply_rules(op.change, identity)
