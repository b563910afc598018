"""Groups that a directory deletes and pushes again. Their members must not escape what restricted them.

One with the same `externalId` is the same group. One with only the same name may be anyone's, so it inherits the
earlier group's restrictions, and what that group may do waits for an admin.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from sqlalchemy import Select, or_, select
from sqlalchemy.orm import Session

from authsrv.protocol import text
from authsrv.server.access import group_restrictions, group_uses
from authsrv.server.access.change import Change
from authsrv.server.clients import rulebook
from authsrv.server.core.db.models import Group, Provider, Resource, ScimGroup
from authsrv.server.core.records import events
from authsrv.server.federation import profile
from authsrv.server.tools import rulebooks


def remember(db: Session, row: ScimGroup) -> Group:
    group = db.get_one(Group, row.group_name)
    group.former_name_key = row.name_key
    group.former_external_id = row.external_id
    group.former_inherits_from = [row.may_replace, *row.inherits_from] if row.may_replace else []
    return group


def matters(db: Session, provider: Provider, group: Group) -> bool:
    """Whether any setting applied to the members of this deleted group."""
    return _is_in_settings(db, provider, group) or bool(group.former_inherits_from)


def _is_in_settings(db: Session, provider: Provider, group: Group) -> bool:
    return bool(group_uses.of(db, group.name) or mapped_by_former_id(provider, group))


def mapped_by_former_id(provider: Provider, group: Group) -> Sequence[str]:
    return provider.group_map.get(profile.group_name(provider.preset, group.former_external_id or ""), ())


def _unprovisioned(provider: Provider) -> Select[Group]:
    has_its_prefix = Group.name.startswith(f"{provider.name}/", autoescape=True)
    return select(Group).where(has_its_prefix, Group.name.not_in(select(ScimGroup.group_name))).order_by(Group.name)


def take_back(db: Session, provider: Provider, row: ScimGroup) -> str | None:
    """The name of our group that stood for this one before. A name is enough where there is no access to gain."""
    group = None
    if row.external_id:
        group = db.scalar(_unprovisioned(provider).where(Group.former_external_id == row.external_id).limit(1))
    if group is None:
        namesakes = db.scalars(_unprovisioned(provider).where(Group.former_name_key == row.name_key)).all()
        group = next((namesake for namesake in namesakes if not _is_in_settings(db, provider, namesake)), None)
    if group is None:
        return None
    resume(group, row)
    return group.name


def resume(group: Group, row: ScimGroup) -> None:
    """The group stands for a directory's group again, and inherits what it did before. Republish the rules next."""
    if group.former_inherits_from:
        row.may_replace, *row.inherits_from = group.former_inherits_from
    group.former_name_key = None
    group.former_external_id = None
    group.former_inherits_from = []
    group.description = text.clean(row.display_name)


def inherit(change: Change, provider: Provider, row: ScimGroup, usual_name: str) -> None:
    """Call this when a group has got its names. `usual_name` is the name here that its display name would give."""
    db = change.db
    alike = [Group.name == usual_name, Group.former_name_key == row.name_key]
    if row.external_id:
        alike.append(Group.former_external_id == row.external_id)
    found = db.scalars(_unprovisioned(provider).where(or_(*alike))).all()
    earlier = [group for group in found if matters(db, provider, group)]
    if not earlier:
        return
    row.may_replace = earlier[0].name
    row.inherits_from = sorted({*row.inherits_from, *(name for group in earlier for name in _led_to(provider, group))})
    republish_rules(db, row.inherits_from)
    _inherit_second_factor(change, row)
    _inherit_guest_lists(change, row)
    change.audit("group.inherit", row.group_name, restrictions_of=row.inherits_from)
    summary = (
        f"{provider.label} has pushed {row.group_name}, which has the name of {row.may_replace}. It has that group's "
        f"restrictions, and none of its access. If they are the same, run `authsrv group merge {row.group_name}`."
    )
    events.notify(db, "group.pushed-again", summary, group=row.group_name, earlier=row.may_replace)


def _led_to(provider: Provider, group: Group) -> list[str]:
    """Its own name, the local groups that the provider's map gave its members, and what it had inherited."""
    mapped = [*provider.group_map.get(group.name, ()), *mapped_by_former_id(provider, group)]
    return [group.name, *mapped, *group.former_inherits_from]


def _inherit_second_factor(change: Change, row: ScimGroup) -> None:
    if set(row.inherits_from).isdisjoint(rulebook.load(change.db).options.second_factor_groups):
        return
    options = change.watch_rules().options
    groups = sorted({*options.second_factor_groups, row.group_name})
    rulebook.mark_changed(change.db, replace(options, second_factor_groups=groups))
    change.audit("policy.set", "policy", second_factor_groups=groups)


def _inherit_guest_lists(change: Change, row: ScimGroup) -> None:
    group = change.db.get_one(Group, row.group_name)
    if group.only_resources is None:
        group_uses.limit_members(change, group, group_restrictions.only_resources(change.db, row.inherits_from))


def republish_rules(db: Session, group_names: Collection[str]) -> None:
    """Call this when a group has begun or ceased to inherit from these."""
    if not group_names:
        return
    for resource in db.scalars(select(Resource).order_by(Resource.id)).all():
        if not set(resource.tool_groups).isdisjoint(group_names):
            rulebooks.lock(db, resource)
            rulebooks.publish(db, resource, rulebooks.load(db, resource))


def stop_inheriting(db: Session, row: ScimGroup) -> None:
    inherited_from = row.inherits_from
    row.may_replace = None
    row.inherits_from = []
    republish_rules(db, inherited_from)
