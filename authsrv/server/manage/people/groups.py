"""Groups. One also comes into being when a user joins it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated

from pydantic import Field
from pydantic.dataclasses import dataclass
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from authsrv.protocol import short_names, text
from authsrv.protocol.errors import InputError, NotFoundError
from authsrv.server import resources
from authsrv.server.access import group_uses
from authsrv.server.accounts import users
from authsrv.server.core.db.models import Group, Membership, Provider, Resource, ScimGroup, User
from authsrv.server.core.protections import PROTECTS
from authsrv.server.core.records import differences
from authsrv.server.federation.scim import former_groups
from authsrv.server.manage.base import inputs, listing
from authsrv.server.manage.base.effects import Outcome
from authsrv.server.manage.base.inputs import RESOURCES, STRICT, ByName, Flag, ask
from authsrv.server.manage.base.kind import Kind, Section
from authsrv.server.manage.base.listing import Listing, Page, Search, View, read_from
from authsrv.server.manage.base.operation import Operation
from authsrv.server.manage.people import group_merging
from authsrv.server.manage.servers import tool_effects

_MAX_COMPARED = 2000


@dataclass(frozen=True, config=STRICT)
class NewGroup:
    name: Annotated[str, ask("Name")]
    description: Annotated[str, ask("Description")] = ""
    only: Annotated[
        Sequence[str],
        ask(
            "Its members may use only these MCP servers",
            "For guests. It gives no access. With none, there is no limit.",
        ),
        Flag(
            "--only",
            "Its members may use no resource but these. `none` is an empty list.",
            "RESOURCE",
            never_empty=True,
        ),
        RESOURCES,
        PROTECTS,
    ] = ()


class GroupView(View):
    name: str
    description: str
    only: list[str] | None = read_from("only_resources")
    may_replace: str | None = Field(None, description="The earlier group whose name it has. Merge it, or detach it.")


def _search(db: Session, search: Search) -> Page[GroupView]:
    query = select(Group).where(*listing.containing(search, Group.name, Group.description))
    page = listing.page(db, GroupView, query, search, Group.name)
    earlier_groups = undecided(db)
    for group in page.items:
        group.may_replace = earlier_groups.get(group.name)
    return page


KIND = Kind(
    "groups",
    "Groups of users, which rules, resources and scopes can be limited to.",
    Listing(GroupView, _search, "No groups yet. Add one with `authsrv group add NAME`."),
    key="name",
)


def _check_name(typed: str) -> str:
    names = users.check_groups([typed])
    if len(names) != 1:
        raise InputError("a group needs one name, with no comma")
    return names[0]


def note_unknown(op: Operation, named: Iterable[str], *, outcome: str = "") -> None:
    """Warn of groups that do not exist. One may be added later, but more often it is a typing mistake."""
    wanted = set(named)
    unknown = wanted - set(op.db.scalars(select(Group.name).where(Group.name.in_(wanted))))
    if unknown:
        known = op.db.scalars(select(Group.name).limit(_MAX_COMPARED)).all()
        op.notes += [f"There is no group {name}{outcome}.{text.did_you_mean(name, known)}" for name in sorted(unknown)]


def _as_input(group: Group) -> NewGroup:
    only = [short_names.NONE] if group.only_resources == [] else group.only_resources or ()
    return NewGroup(group.name, group.description, only)


def require(db: Session, typed: str, *, locked: bool = False) -> Group:
    name = _check_name(typed)
    group = db.get(Group, name, with_for_update=locked)
    if group is None:
        known = db.scalars(select(Group.name).limit(_MAX_COMPARED))
        raise NotFoundError(f"there is no group {name!r}.{text.did_you_mean(name, known)}")
    return group


def put(op: Operation, wanted: NewGroup) -> Group:
    name = _check_name(wanted.name)
    stored = op.db.get(Group, name)
    before = _as_input(stored) if stored else None
    group = op.db.merge(Group(name=name, description=text.clean(wanted.description)))
    _set_only(op, group, wanted.only)
    op.changed("group.put", name, differences.between("group", name, before, _as_input(group)))
    return group


def _set_only(op: Operation, group: Group, typed: Sequence[str]) -> None:
    keys = inputs.resource_keys(url for url in typed if url != short_names.NONE)
    for key in set(keys).difference(group.only_resources or ()):
        op.last_steps["listed resource", key] = partial(_require_resource, op.db, key)
    group_uses.limit_members(op.change, group, keys if typed else None)


def _require_resource(db: Session, key: str) -> None:
    """This comes last, since a file adds its resources after its groups."""
    resources.require_typed(db, key)


def forget_resource(op: Operation, resource: Resource) -> None:
    """Call this when it is removed, so that guests do not get whatever is next given its URL."""
    for group in op.db.scalars(select(Group).where(Group.only_resources.is_not(None))).all():
        if resource.key in (group.only_resources or ()):
            before = _as_input(group)
            group.only_resources = [key for key in group.only_resources or () if key != resource.key]
            op.changed("group.put", group.name, differences.between("group", group.name, before, _as_input(group)))
            if not group.only_resources:
                op.notes.append(
                    f"The members of {group.name} could use only {resource.label}, and now can use nothing."
                )


@KIND.action("add", "Add a group", previewed=False)
def _add(op: Operation, given: NewGroup) -> Outcome:
    """Add a group. One that exists keeps the settings that you do not give."""
    stored = op.db.get(Group, _check_name(given.name))
    if stored and given.description.strip():
        op.notes.append(f"The group {stored.name} existed already. Its description was “{stored.description}”.")
    elif stored:
        op.notes.append(f"The group {stored.name} existed already{'' if given.only else ', and is unchanged'}.")
        given = replace(given, description=stored.description)
    if stored and not given.only:
        given = replace(given, only=_as_input(stored).only)
    return Outcome(f"Adding {given.name}", record=GroupView.record(put(op, given)))


@KIND.action("change", "Change the group", current=lambda db, name: _as_input(require(db, name)))
def _change(op: Operation, given: NewGroup) -> Outcome:
    require(op.db, given.name)
    return Outcome(f"Changing {put(op, given).name}")


@KIND.action_on(ByName, "remove", "Remove the group", "Removing {} takes every member out of it, and")
def remove(op: Operation, typed: str) -> None:
    """Remove a group. Rules and resources that name it keep doing so, and so match nobody by it."""
    group = require(op.db, typed, locked=True)  # So that nobody joins while its members are being read.
    name = group.name
    if label := op.db.scalar(select(Provider.label).join(ScimGroup).where(ScimGroup.group_name == name)):
        raise InputError(f"{label} provisions the group {name}; remove it there, or stop it from being provisioned")
    note_widening(op, name)
    _delete(op, group)


def _delete(op: Operation, group: Group) -> None:
    name = group.name
    op.changed("group.remove", name, differences.between("group", name, _as_input(group), None))
    op.change.watch(User, User.id.in_(select(Membership.user_id).where(Membership.group_name == name).correlate(None)))
    op.db.execute(delete(Group).where(Group.name == name))
    if uses := group_uses.of(op.db, name):
        op.notes.append(f"The group {name} is still named by {text.clean(', '.join(uses), 600)}.")


def undecided(db: Session) -> dict[str, str]:
    """Each group that a directory may have pushed again, with the earlier group whose name it has."""
    query = select(ScimGroup.group_name, ScimGroup.may_replace).where(ScimGroup.may_replace.is_not(None))
    return {name: earlier or "" for name, earlier in db.execute(query.order_by(ScimGroup.group_name))}


def _require_undecided(db: Session, typed: str) -> ScimGroup:
    name = require(db, typed).name
    row = db.scalar(select(ScimGroup).where(ScimGroup.group_name == name, ScimGroup.may_replace.is_not(None)))
    if row is None:
        raise InputError(f"{name} is not a group that a directory has pushed under an earlier one's name")
    return row


@KIND.action_on(ByName, "merge", "Treat it as the earlier group", "Merging {}", may_need_confirming=True)
def _merge(op: Operation, typed: str) -> str:
    """Treat a group that a directory pushed again as the earlier one of that name, with all that one may do."""
    row = _require_undecided(op.db, typed)
    name = row.group_name
    earlier = require(op.db, row.may_replace or "")
    if op.db.scalar(select(ScimGroup.id).where(ScimGroup.group_name == earlier.name)):
        raise InputError(f"{earlier.name} has come back meanwhile; run `authsrv group detach {name}`")
    _require_no_map_gives(op.db, name, earlier.name)

    group_merging.move_members(op, row, earlier)
    op.changed("group.merge", earlier.name, differences.between("group", name, {"name": name}, {"name": earlier.name}))
    op.notes.append(f"Its members come under {text.clean(', '.join(group_uses.of(op.db, earlier.name)), 600)}.")
    _delete(op, require(op.db, name, locked=True))
    return f"{name} into {earlier.name}"


def _require_no_map_gives(db: Session, name: str, earlier: str) -> None:
    """Otherwise the provider would make the group anew, and could not take the earlier one back from its members."""
    for provider in db.scalars(select(Provider).order_by(Provider.name)):
        if any(name in given for given in provider.group_map.values()):
            raise InputError(f"the map of {provider.label} gives {name}; first have it give {earlier} instead")


@KIND.action_on(ByName, "detach", "Treat it as another group", "Detaching {}")
def _detach(op: Operation, typed: str) -> None:
    """Free a group that a directory pushed under an earlier one's name from that one's tool rules."""
    row = _require_undecided(op.db, typed)
    before = {"restricted_as": row.inherits_from}
    former_groups.stop_inheriting(op.db, row)
    op.changed(
        "group.detach", row.group_name, differences.between("group", row.group_name, before, {"restricted_as": []})
    )


def note_widening(op: Operation, name: str) -> None:
    if group_uses.is_for_guests(op.db, name):
        op.notes.append(f"This widens access. The members of {name} will no longer be held to its list of MCP servers.")
    restricting = group_uses.restricting_tool_rules(op.db, name)
    for resource in dict.fromkeys(resource for resource, _ in restricting):
        rules = text.clean("; ".join(str(rule) for owner, rule in restricting if owner is resource), 600)
        op.notes.append(f"This widens access to {resource.label}. Its members will no longer be held to: {rules}.")
        tool_effects.preview_without_group(op, resource, name)
    group_uses.audit_widening(op.db, op.actor, name)


def _for_file(db: Session) -> dict[str, Group]:
    """A configuration file has no group that comes by SCIM, or came, unless it is for guests."""
    is_ours = Group.name.not_in(select(ScimGroup.group_name)) & Group.former_name_key.is_(None)
    query = select(Group).where(is_ours | Group.only_resources.is_not(None)).order_by(Group.name)
    return {group.name: group for group in db.scalars(query)}


KIND.section = Section(
    table="group",
    input=NewGroup,
    stored=_for_file,
    key=lambda db, wanted, unmatched: _check_name(wanted.name),
    as_input=_as_input,
    label=lambda group: group.name,
    put=lambda op, wanted, stored: put(op, wanted),
    remove=lambda op, group: remove(op, group.name),
    protects=lambda db, group: group_uses.restricts(db, group.name),
)
