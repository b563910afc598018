"""Moving a directory's group into the earlier group of that name, and saying what its members gain by it."""

from collections import Counter, defaultdict

from sqlalchemy import select

from authsrv.protocol import text
from authsrv.server.access import group_restrictions, group_uses
from authsrv.server.access.group_restrictions import Lifted
from authsrv.server.accounts import users
from authsrv.server.core.db.models import Group, Membership, Provider, ScimGroup, User
from authsrv.server.core.records import events
from authsrv.server.federation import given_access
from authsrv.server.federation.scim import groups as scim_groups
from authsrv.server.manage.base.operation import Operation


def move_members(op: Operation, row: ScimGroup, earlier: Group) -> None:
    """The operator must confirm it if any member escapes a restriction, becomes an admin, or is not the directory's."""
    db = op.db
    name = row.group_name
    provider = db.get_one(Provider, row.provider_id)
    member_ids = db.scalars(select(Membership.user_id).where(Membership.group_name == name)).all()
    earned_before = given_access.earned_if_provisioned(provider, [], [row])
    before = group_restrictions.with_inherited(db, users.groups_by_user(db, member_ids))
    later_before = group_restrictions.with_inherited(db, _later_members(provider, earned_before.groups))

    scim_groups.merge_into_earlier(op.change, provider, row, earlier)
    earned = given_access.earned_if_provisioned(provider, [], [row])
    if earned.admin and not earned_before.admin:
        op.require_confirmation(
            f"The members of {name} become admins, as {provider.label} gives {earlier.name} that role."
        )
    if mapped := sorted(set(earned.groups) - {earlier.name, *earned_before.groups}):
        op.notes.append(f"By the map of {provider.label}, its members also join {', '.join(mapped)}.")
    _move_other_members(op, name, earlier.name)

    # The other members are still in the merged group, which the caller removes next.
    remaining = {user_id: set(groups) - {name} for user_id, groups in users.groups_by_user(db, member_ids).items()}
    after = group_restrictions.with_inherited(db, remaining)
    later_after = group_restrictions.with_inherited(db, _later_members(provider, earned.groups))
    for_members = group_restrictions.lifted(db, before, after)
    _confirm_lifted(op, name, for_members, group_restrictions.lifted(db, later_before, later_after))


def _later_members(provider: Provider, groups: list[str]) -> dict[str, list[str]]:
    """Stand-ins for whoever joins or signs in later: one with only these groups, and one for each entry of the map."""
    by_claim = {f"claiming {claim}": [*groups, *given] for claim, given in provider.group_map.items()}
    return {"plain": groups} | by_claim


def _move_other_members(op: Operation, name: str, earlier: str) -> None:
    """Call this when the directory's members have moved. The others would otherwise be in neither group."""
    others = op.db.scalars(select(User).where(User.memberships.any(group_name=name)).order_by(User.id)).all()
    for user in others:
        given_access.lock(op.db, user)
        given_access.give_here(op.db, op.actor, user, [earlier])
    if others:
        names = text.clean(", ".join(sorted(user.name for user in others)), 600)
        op.require_confirmation(f"Members whom the directory did not add will join {earlier} too: {names}.")


def _confirm_lifted(op: Operation, name: str, for_members: Counter[Lifted], for_later: Counter[Lifted]) -> None:
    places: defaultdict[str, list[Lifted]] = defaultdict(list)  # A rule for all resources is lifted at each.
    for lifted in for_members | for_later:
        places[lifted.description].append(lifted)
        if lifted.resource and lifted.tool_rule:
            group_uses.audit_lifted_tool_rule(
                op.db, op.actor, name, lifted.resource, lifted.tool_rule, cause="was merged"
            )
    for description, at_each_place in places.items():
        number = max(for_members[lifted] for lifted in at_each_place)
        whom = f"{text.count(number, 'member')} of {name}" if number else f"Members of {name} who join or sign in later"
        consequence = f"{whom} will no longer be held to {description}."
        op.require_confirmation(consequence)
        events.audit(op.db, op.actor, "group.widen", name, why=consequence)
