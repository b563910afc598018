"""The groups, role and time that an identity provider gives its users, and taking those back."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Text, and_, case, cast, delete, func, or_, select, update
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol.errors import NotFoundError
from authsrv.server.access.change import Change
from authsrv.server.accounts import editing, sessions
from authsrv.server.core.db.locks import hold_off_new_grants
from authsrv.server.core.db.models import (
    BrowserSession,
    Grant,
    Identity,
    PendingRequest,
    Provider,
    ScimGroup,
    ScimMember,
    ScimUser,
    User,
)
from authsrv.server.core.db.statements import among
from authsrv.server.federation import profile
from authsrv.server.federation.profile import Access


@dataclass(frozen=True)
class Holdings:
    """A user's groups and role, whoever gave them."""

    name: str
    groups: list[str]
    role: str


@dataclass(frozen=True)
class Gift:
    """The groups and role that a user holds because of one identity."""

    groups: list[str]
    admin: bool


def actor(provider: Provider) -> str:
    return f"provider:{provider.name}"


def lock(db: Session, user: User) -> None:
    """Changes to one user take turns. This lock comes before any lock on grants."""
    db.flush()
    if db.get(User, user.id, with_for_update={"key_share": True}, populate_existing=True) is None:
        raise NotFoundError("that account has just been removed")


def linked_to(provider: Provider) -> ColumnElement[bool]:
    """The users who have an identity at this provider."""
    return User.id.in_(select(Identity.user_id).where(Identity.provider_id == provider.id).correlate(None))


def names_in_rules(provider: Provider, group: ScimGroup) -> set[str]:
    """The names by which the provider's rules may refer to one of its directory's groups."""
    names = {group.group_name}
    if group.external_id:
        names.add(profile.group_name(provider.preset, group.external_id))
    display_name = profile.group_name(provider.preset, group.display_name)
    # A group's owner may be able to rename it. It must not then pass for another group's id, or our name for that.
    if not profile.is_uuid(display_name) and not display_name.startswith(f"{provider.name}/"):
        names.add(display_name)
    return names


def directory_groups(db: Session, identity_ids: Collection[str]) -> dict[str, list[ScimGroup]]:
    """The groups that SCIM has put each of these identities in."""
    memberships = select(ScimUser.identity_id, ScimGroup).select_from(ScimUser).join(ScimMember).join(ScimGroup)
    found = defaultdict(list)
    for identity_id, group in db.execute(memberships.where(among(db, ScimUser.identity_id, identity_ids))):
        found[identity_id].append(group)
    return found


def earned(db: Session, identity: Identity) -> Access:
    """What the provider's present rules give for all that it has said of the user."""
    if not identity.provisioned:
        return profile.evaluate_access(identity.provider, identity.domains, identity.upstream_groups)
    in_directory = directory_groups(db, [identity.id])[identity.id]
    return earned_if_provisioned(identity.provider, identity.upstream_groups, in_directory)


def earned_if_provisioned(provider: Provider, claimed: Collection[str], in_directory: Sequence[ScimGroup]) -> Access:
    their_groups = set(claimed).union(*(names_in_rules(provider, group) for group in in_directory))
    by_rules = profile.evaluate_access(provider, [], their_groups)
    our_groups = {*by_rules.groups, *(group.group_name for group in in_directory)}
    return Access(may_join=True, groups=sorted(our_groups), admin=by_rules.admin)


def apply_rules(change: Change, identity: Identity) -> None:
    """Give the user what they have earned, and take back the rest. The user must be locked."""
    access = earned(change.db, identity)
    if identity.joined and not access.may_join:
        withdraw(change, identity, "the user may no longer join by their identity provider")
    else:
        _give(change.db, change.actor, identity, access)


def move_confirmation_deadlines(db: Session, which: ColumnElement[bool]) -> None:
    """`sessions.confirmation_deadline` as one statement, for these users. They must be locked."""
    binds = or_(Identity.anchors, Identity.provisioned, Identity.gave_admin, cast(Identity.gave_groups, Text) != "[]")
    scim_is_newer = and_(
        Identity.scim_confirms,
        cast(Identity.upstream_groups, Text) == "[]",
        Provider.scim_confirmed_at > Identity.confirmed_at,
    )
    confirmed_at = case((scim_is_newer, Provider.scim_confirmed_at), else_=Identity.confirmed_at)
    deadline = select(func.min(confirmed_at + Provider.max_age)).join_from(Identity, Provider)
    deadline = deadline.where(Identity.user_id == User.id, binds)
    db.execute(update(User).where(which).values(confirmed_until=deadline.scalar_subquery()))


def stop_confirming_by_scim(db: Session, *which: ColumnElement[bool]) -> None:
    """For identities whose deactivation we may have missed. Until we hear of each again, only sign-ins confirm it."""
    db.execute(update(Identity).where(Identity.scim_confirms, *which).values(scim_confirms=False))


def withdraw(change: Change, identity: Identity, why: str) -> None:
    """End every session, grant, group and role that came from signing in with this identity, until the next sign-in."""
    db = change.db
    lock(db, identity.user)
    hold_off_new_grants(db)
    identity.confirmed_at = 0
    identity.withdrawn_at = clock.now()
    for model in (BrowserSession, PendingRequest):
        db.execute(delete(model).where(model.user_id == identity.user_id, model.provider_id == identity.provider_id))
    change.revoke(why, Grant.user_id == identity.user_id, Grant.provider_id == identity.provider_id)
    if identity.provisioned:  # What the directory gives does not rest on a sign-in.
        identity.upstream_groups = []
        apply_rules(change, identity)
    else:
        take_back(change, identity)


def take_back(change: Change, identity: Identity) -> None:
    """Take from the user every group and role that this identity gave. The user must be locked."""
    nothing = Access(may_join=False, groups=[], admin=False)
    _give(change.db, change.actor, identity, nothing)


def groups_given_here(db: Session, user: User) -> list[str]:
    """The user's groups that no provider can take back."""
    by_providers = {name for identity in _identities(db, user) for name in identity.gave_groups}
    return [name for name in user.groups if name not in by_providers]


def give_here(db: Session, actor: str, user: User, groups: Collection[str]) -> None:
    """Put the user in these groups, so that no provider can take them back. The user must be locked."""
    for identity in _identities(db, user):
        identity.gave_groups = [name for name in identity.gave_groups if name not in groups]
    if joining := set(groups).difference(user.groups):
        editing.set_groups(db, actor, user, [*user.groups, *sorted(joining)])


def _identities(db: Session, user: User) -> Sequence[Identity]:
    return db.scalars(select(Identity).where(Identity.user_id == user.id)).all()


def _give(db: Session, actor: str, identity: Identity, access: Access) -> None:
    user = identity.user
    all_of_user = _identities(db, user)
    gifts = {linked.id: Gift(linked.gave_groups, linked.gave_admin) for linked in all_of_user}
    gift, after = settle(Holdings(user.name, user.groups, user.role), gifts, identity.id, access)
    identity.gave_groups = gift.groups
    identity.gave_admin = gift.admin
    if after.groups != user.groups:
        editing.set_groups(db, actor, user, after.groups)
    if after.role != user.role:
        editing.set_role(db, actor, user, after.role)
    deadlines = [sessions.confirmation_deadline(linked) for linked in all_of_user]
    user.confirmed_until = min((deadline for deadline in deadlines if deadline), default=None)


def settle(user: Holdings, gifts: Mapping[str, Gift], identity_id: str, access: Access) -> tuple[Gift, Holdings]:
    """Work out what one identity gives now that it has earned `access`, and what the user then holds.

    `gifts` is what each of the user's identities has given so far, by its id.
    A provider takes back only what providers gave. A group or role that an admin gave here stays.
    """
    given_here = set(user.groups).difference(*(gift.groups for gift in gifts.values()))
    was_given_admin = any(gift.admin for gift in gifts.values())
    new_gift = Gift(
        groups=[name for name in access.groups if name not in given_here],
        admin=access.admin and (was_given_admin or user.role != "admin"),
    )
    new_gifts = {**gifts, identity_id: new_gift}.values()

    groups = given_here.union(*(gift.groups for gift in new_gifts))
    role = user.role
    if access.admin:
        role = "admin"
    elif was_given_admin and not any(gift.admin for gift in new_gifts):
        role = "user"
    return new_gift, Holdings(user.name, sorted(groups), role)
