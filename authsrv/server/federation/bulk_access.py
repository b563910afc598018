"""Applying an identity provider's rules to many users at once, when the rules or a directory's group have changed."""

from collections import defaultdict
from collections.abc import Collection

from sqlalchemy import ColumnElement, select, update
from sqlalchemy.orm import Session

from authsrv.server.access.change import Change
from authsrv.server.accounts import editing, users
from authsrv.server.core.db.models import Identity, Provider, ScimGroup, ScimMember, ScimUser, User
from authsrv.server.core.db.statements import among
from authsrv.server.federation import given_access, profile
from authsrv.server.federation.given_access import Gift, Holdings


def apply_changed_rules(change: Change, before: Provider, provider: Provider) -> None:
    """Bring the provider's users in line with its new rules, touching only those for whom something differs."""
    db = change.db
    db.flush()
    if provider.max_age != before.max_age:
        change.watch(User, given_access.linked_to(provider))
        given_access.move_confirmation_deadlines(db, given_access.linked_to(provider))
    its_own = Identity.provider_id == provider.id
    claims = select(Identity.id, Identity.domains, Identity.upstream_groups)
    for identity_id, domains, groups in db.execute(claims.where(its_own)).all():
        if profile.evaluate_access(before, domains, groups) == profile.evaluate_access(provider, domains, groups):
            continue
        identity = db.get_one(Identity, identity_id)
        given_access.lock(db, identity.user)
        db.refresh(identity)
        if identity.confirmed_at:
            given_access.apply_rules(change, identity)
    for group in db.scalars(select(ScimGroup).where(ScimGroup.provider_id == provider.id)).all():
        names = given_access.names_in_rules(provider, group)
        was, now = (profile.evaluate_access(rules, [], names) for rules in (before, provider))
        if (was.groups, was.admin) != (now.groups, now.admin):
            apply_rules_to_provisioned(change, provider, members_of(group))


def members_of(group: ScimGroup) -> ColumnElement[bool]:
    return ScimUser.id.in_(select(ScimMember.user_id).where(ScimMember.group_id == group.id))


def apply_rules_to_provisioned(
    change: Change, provider: Provider, which: ColumnElement[bool], forget: Collection[str] = ()
) -> None:
    """Like `given_access.apply_rules`, for any number of ScimUsers. On SQLite, token requests wait while it runs.

    `forget` names groups on which the directory has now spoken, so that earlier sign-ins' claims no longer count.
    """
    db = change.db
    db.flush()
    user_ids = db.scalars(select(Identity.user_id).join(ScimUser).where(which)).all()
    if not user_ids:
        return
    change.watch(User, among(db, User.id, user_ids))
    holdings = _holdings(db, user_ids)
    gifts = _gifts(db, user_ids)
    chosen = db.execute(
        select(Identity.id, Identity.user_id, Identity.upstream_groups).join(ScimUser).where(which)
    ).all()
    in_directory = given_access.directory_groups(db, [identity.id for identity in chosen])

    identity_updates = []
    group_changes = []
    for identity_id, user_id, claimed_before in chosen:
        claimed = [name for name in claimed_before if name not in forget]
        access = given_access.earned_if_provisioned(provider, claimed, in_directory[identity_id])
        before = holdings[user_id]
        gift, after = given_access.settle(before, gifts[user_id], identity_id, access)
        identity_updates.append(
            {"id": identity_id, "upstream_groups": claimed, "gave_groups": gift.groups, "gave_admin": gift.admin}
        )
        if after.groups != before.groups:
            group_changes.append(editing.GroupChange(user_id, before.name, before.groups, after.groups))
        if after.role != before.role:
            editing.set_role(db, change.actor, db.get_one(User, user_id), after.role)

    db.execute(update(Identity), identity_updates)
    editing.set_groups_of_many(db, change.actor, group_changes)
    given_access.move_confirmation_deadlines(db, among(db, User.id, user_ids))


def _holdings(db: Session, user_ids: Collection[str]) -> dict[str, Holdings]:
    groups = users.groups_by_user(db, user_ids)
    rows = db.execute(select(User.id, User.name, User.role).where(among(db, User.id, user_ids)))
    return {user_id: Holdings(name, groups[user_id], role) for user_id, name, role in rows}


def _gifts(db: Session, user_ids: Collection[str]) -> dict[str, dict[str, Gift]]:
    """By the user's id, and then by the identity's."""
    given = select(Identity.user_id, Identity.id, Identity.gave_groups, Identity.gave_admin)
    found: dict[str, dict[str, Gift]] = defaultdict(dict)
    for user_id, identity_id, groups, admin in db.execute(given.where(among(db, Identity.user_id, user_ids))):
        found[user_id][identity_id] = Gift(groups, admin)
    return found
