"""Groups. One also comes into being when a user joins it."""

from typing import Annotated

from pydantic.dataclasses import dataclass
from sqlalchemy import delete, select

from authsrv.accounts import users
from authsrv.core.db.models import Group, Membership, User
from authsrv.manage.base import listing
from authsrv.manage.base.effects import Outcome
from authsrv.manage.base.inputs import STRICT, ByName, ask
from authsrv.manage.base.kind import Kind, Section
from authsrv.manage.base.listing import View
from authsrv.manage.base.operation import Operation
from authsrv.protocol import text
from authsrv.protocol.errors import InputError, NotFoundError


@dataclass(frozen=True, config=STRICT)
class NewGroup:
    name: Annotated[str, ask("Name")]
    description: Annotated[str, ask("Description")] = ""


class GroupView(View):
    name: str
    description: str


KIND = Kind(
    "groups",
    "Groups of users, which rules, resources and scopes can be limited to.",
    listing.of_table(
        GroupView, Group.name, Group.description, when_empty="No groups yet. Add one with `authsrv group add NAME`."
    ),
)


def _check_name(typed: str) -> str:
    names = users.check_groups([typed])
    if len(names) != 1:
        raise InputError("a group needs one name, with no comma")
    return names[0]


def put(op: Operation, wanted: NewGroup) -> Group:
    group = op.db.merge(Group(name=_check_name(wanted.name), description=text.clean(wanted.description)))
    op.audit("group.put", group.name)
    return group


@KIND.action("add", "Add a group", previewed=False)
def _add(op: Operation, given: NewGroup) -> Outcome:
    """Add a group, or replace its description."""
    return Outcome(f"Adding {given.name}", record=GroupView.record(put(op, given)))


@KIND.action_on(ByName, "remove", "Remove the group", "Removing {} takes every member out of it, and")
def remove(op: Operation, typed: str) -> None:
    """Remove a group. Rules and resources that name it keep doing so, and so admit nobody by it."""
    name = _check_name(typed)
    # Locked first, so that nobody joins between the two statements that follow.
    if op.db.get(Group, name, with_for_update=True) is None:
        raise NotFoundError(f"there is no group {name!r}")
    op.change.watch(User, User.id.in_(select(Membership.user_id).where(Membership.group_name == name).correlate(None)))
    op.db.execute(delete(Group).where(Group.name == name))
    op.audit("group.remove", name)


def _put_if_different(op: Operation, wanted: NewGroup, stored: Group | None) -> Group:
    return stored if stored and stored.description == text.clean(wanted.description) else put(op, wanted)


KIND.section = Section(
    table="group",
    input=NewGroup,
    stored=lambda db: {group.name: group for group in db.scalars(select(Group).order_by(Group.name))},
    key=lambda db, wanted, unmatched: _check_name(wanted.name),
    as_input=lambda group: NewGroup(group.name, group.description),
    label=lambda group: group.name,
    put=_put_if_different,
    remove=lambda op, group: remove(op, group.name),
)
