"""The groups, role and time that an identity provider gives its users, and taking those back."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from sqlalchemy import ColumnElement, Text, and_, case, cast, delete, func, or_, select, update
from sqlalchemy.orm import Session, selectinload

from authsrv import clock
from authsrv.access.change import Change
from authsrv.accounts import editing, sessions, users
from authsrv.core.db.locks import hold_off_new_grants
from authsrv.core.db.models import (
    BrowserSession,
    Grant,
    Group,
    Identity,
    PendingRequest,
    Provider,
    ScimGroup,
    ScimMember,
    ScimUser,
    User,
)
from authsrv.core.db.statements import among
from authsrv.federation import profile
from authsrv.federation.profile import Access
from authsrv.protocol.errors import InputError, NotFoundError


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
    in_directory = directory_groups(db, [identity.id])[identity.id] if identity.provisioned else []
    return _earned(identity, in_directory)


def _earned(identity: Identity, in_directory: Sequence[ScimGroup]) -> Access:
    provider = identity.provider
    their_groups = set(identity.upstream_groups).union(*(names_in_rules(provider, group) for group in in_directory))
    by_rules = profile.evaluate_access(provider, identity.domains, their_groups)
    our_groups = {*by_rules.groups, *(group.group_name for group in in_directory)}
    return Access(may_join=by_rules.may_join or identity.provisioned, groups=sorted(our_groups), admin=by_rules.admin)


def apply_rules(change: Change, identity: Identity) -> None:
    """Give the user what they have earned, and take back the rest. The user must be locked."""
    access = earned(change.db, identity)
    if identity.joined and not access.may_join:
        withdraw(change, identity, "the user may no longer join by their identity provider")
    else:
        _give(change, identity, _identities_of(change.db, identity.user_id), access)


def apply_rules_to_provisioned(change: Change, *which: ColumnElement[bool], forget: Collection[str] = ()) -> None:
    """Like `apply_rules`, for any number of ScimUsers, in a few statements.

    `forget` names groups on which the directory has now spoken, so that earlier sign-ins' claims no longer count.
    """
    db = change.db
    db.flush()
    chosen = dict(db.execute(select(Identity.id, Identity.user_id).join(ScimUser).where(*which)).all())
    change.watch(User, among(db, User.id, chosen.values()))
    of_their_users = select(Identity).where(among(db, Identity.user_id, chosen.values()))
    by_user = defaultdict(list)
    loading = of_their_users.options(selectinload(Identity.user)).execution_options(populate_existing=True)
    for identity in db.scalars(loading):
        by_user[identity.user_id].append(identity)
    in_directory = directory_groups(db, chosen)
    kept_in_session: dict[str, Group | None] = {}  # So that `users.set_groups` need not look each up again.
    with db.no_autoflush:
        for identity_id, user_id in chosen.items():
            identity = db.get_one(Identity, identity_id)
            identity.upstream_groups = [name for name in identity.upstream_groups if name not in forget]
            access = _earned(identity, in_directory[identity_id])
            kept_in_session |= {name: db.get(Group, name) for name in access.groups}
            _give(change, identity, by_user[user_id], access)


def apply_changed_rules(change: Change, before: Provider, provider: Provider) -> None:
    """Bring the provider's users in line with its new rules, touching only those for whom something differs."""
    db = change.db
    db.flush()
    if provider.max_age != before.max_age:
        change.watch(User, linked_to(provider))
        move_confirmation_deadlines(db, provider)
    its_own = Identity.provider_id == provider.id
    claims = select(Identity.id, Identity.domains, Identity.upstream_groups)
    for identity_id, domains, groups in db.execute(claims.where(its_own)).all():
        if profile.evaluate_access(before, domains, groups) == profile.evaluate_access(provider, domains, groups):
            continue
        identity = db.get_one(Identity, identity_id)
        lock(db, identity.user)
        db.refresh(identity)
        if identity.confirmed_at:
            apply_rules(change, identity)
    for group in db.scalars(select(ScimGroup).where(ScimGroup.provider_id == provider.id)).all():
        names = names_in_rules(provider, group)
        was, now = (profile.evaluate_access(rules, [], names) for rules in (before, provider))
        if (was.groups, was.admin) != (now.groups, now.admin):
            apply_rules_to_provisioned(change, members_of(group))


def members_of(group: ScimGroup) -> ColumnElement[bool]:
    return ScimUser.id.in_(select(ScimMember.user_id).where(ScimMember.group_id == group.id))


def move_confirmation_deadlines(db: Session, provider: Provider) -> None:
    """`sessions.confirmation_deadline` as one statement, for all of the provider's users. They must be locked."""
    binds = or_(Identity.anchors, Identity.provisioned, Identity.gave_admin, cast(Identity.gave_groups, Text) != "[]")
    scim_is_newer = and_(
        Identity.scim_confirms,
        cast(Identity.upstream_groups, Text) == "[]",
        Provider.scim_confirmed_at > Identity.confirmed_at,
    )
    confirmed_at = case((scim_is_newer, Provider.scim_confirmed_at), else_=Identity.confirmed_at)
    deadline = select(func.min(confirmed_at + Provider.max_age)).join_from(Identity, Provider)
    deadline = deadline.where(Identity.user_id == User.id, binds)
    db.execute(update(User).where(linked_to(provider)).values(confirmed_until=deadline.scalar_subquery()))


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
    _give(change, identity, _identities_of(change.db, identity.user_id), nothing)


def _identities_of(db: Session, user_id: str) -> Sequence[Identity]:
    return db.scalars(select(Identity).where(Identity.user_id == user_id)).all()


def _give(change: Change, identity: Identity, all_of_user: Sequence[Identity], access: Access) -> None:
    """A provider takes back only what providers gave. A group or role that an admin gave here stays."""
    user = identity.user
    given_before = {name for linked in all_of_user for name in linked.gave_groups}
    given_here = set(user.groups) - given_before
    identity.gave_groups = [name for name in access.groups if name not in given_here]
    wanted = given_here | {name for linked in all_of_user for name in linked.gave_groups}
    if len(wanted) > users.MAX_GROUPS:
        raise InputError(f"that would put {user.name} in more than {users.MAX_GROUPS} groups")
    if wanted != set(user.groups):
        editing.set_groups(change.db, change.actor, user, sorted(wanted))

    was_given_admin = any(linked.gave_admin for linked in all_of_user)
    identity.gave_admin = access.admin and (was_given_admin or user.role != "admin")
    role = user.role
    if access.admin:
        role = "admin"
    elif was_given_admin and not any(linked.gave_admin for linked in all_of_user):
        role = "user"
    if role != user.role:
        editing.set_role(change.db, change.actor, user, role)

    deadlines = [sessions.confirmation_deadline(linked) for linked in all_of_user]
    user.confirmed_until = min((deadline for deadline in deadlines if deadline), default=None)
