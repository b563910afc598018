"""Twins: second accounts that an identity provider made for people who had one, as release 0.1.0 did."""

from typing import Annotated, Any

from pydantic.dataclasses import dataclass
from sqlalchemy import and_, exists, func, or_, select
from sqlalchemy.orm import Session, aliased

from authsrv.accounts import invitations, sign_in_methods, users
from authsrv.core.db.models import Identity, Provider, User
from authsrv.core.records import differences
from authsrv.federation import given_access
from authsrv.manage.base import listing
from authsrv.manage.base.effects import Outcome
from authsrv.manage.base.inputs import STRICT, target
from authsrv.manage.base.kind import Kind
from authsrv.manage.base.listing import Listing, Page, Search, View
from authsrv.manage.base.operation import Operation
from authsrv.manage.users import disable
from authsrv.protocol.errors import InputError


@dataclass(frozen=True, config=STRICT)
class Merge:
    name: Annotated[str, target("The twin")]
    into: Annotated[str, target("The first account")]


class TwinView(View):
    name: str
    first_account: str
    email: str
    provider: str
    disabled: bool
    first_account_disabled: bool


def _pairs() -> tuple[Any, type[User]]:
    """Each account that a provider made, with another of the same address. Returns the query and that other's alias."""
    first = aliased(User)
    its_identity = aliased(Identity)
    shared = select(User.email_key).where(User.email_key.is_not(None)).group_by(User.email_key).having(func.count() > 1)
    cannot_take_it = exists().where(
        its_identity.user_id == first.id,
        or_(
            its_identity.provider_id == Identity.provider_id,
            its_identity.provisioned,
            and_(its_identity.joined, first.created_at > User.created_at),  # Then the pair is the other way round.
        ),
    )
    query = (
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
        .join(first, and_(first.email_key == User.email_key, first.id != User.id))
        .where(User.email_key.in_(shared.correlate(None)), Identity.anchors)
        .where(or_(Identity.joined, Identity.provisioned), ~cannot_take_it)
    )
    return query, first


def search_twins(db: Session, search: Search) -> Page[TwinView]:
    query, first = _pairs()
    return listing.page_in_memory(TwinView, db.execute(query.order_by(User.name_key, first.name_key)).all(), search)


def count(db: Session) -> int:
    query, _ = _pairs()
    return db.scalar(select(func.count()).select_from(query.subquery())) or 0


KIND = Kind(
    "twins",
    "Second accounts that an identity provider made for people who had one.",
    Listing(TwinView, search_twins, "No twins: everyone who came by an identity provider has one account."),
    key="name",
)


@KIND.action("merge", "Merge the twin", arguments=("name", "into"))
def _merge(op: Operation, given: Merge) -> Outcome:
    """Move a twin's identity to the first account, and disable the twin."""
    db = op.db
    twin = users.require(db, given.name)
    first = users.require(db, given.into)
    for user in sorted((twin, first), key=lambda user: user.id):
        given_access.lock(db, user)
    identity = _identity_to_move(db, twin, first)
    label = identity.provider.label
    if twin.disabled and not first.disabled:
        raise InputError(f"{twin.name} is disabled, and merging would let them back in; disable {first.name} too")
    disable(op, twin.name, name_others=False)
    _move(op, identity, first)

    for user, before, after in ((twin, [label], []), (first, [], [label])):
        moved = differences.between("user", user.name, {"identity_providers": before}, {"identity_providers": after})
        op.changed("identity.move", user.name, moved, provider=identity.provider.name, account=identity.label)
    op.notes.append(
        f"Tools know {twin.name} by its own subject, {twin.id}, and {first.name} by {first.id}. Whatever they keep for "
        "the twin stays with the twin, as do its connections and the groups that you gave it."
    )
    if first.role != "user":
        op.notes.append(f"Whoever signs in to {label} as {identity.label} gets the role {first.role}. Be sure of them.")
    return Outcome(f"Merging {twin.name} into {first.name} disables the twin, and", id=first.name)


def _identity_to_move(db: Session, twin: User, first: User) -> Identity:
    query, other = _pairs()
    pair = db.execute(query.where(User.id == twin.id, other.id == first.id)).first()
    if pair is None:
        raise InputError(f"{twin.name} is not a twin of {first.name}; `authsrv twin list` shows them")
    return next(one for one in sign_in_methods.of(db, twin).identities if one.provider.name == pair.provider)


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
