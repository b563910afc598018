"""What holds back the members of some groups, so that it can be compared before and after a change."""

from collections.abc import Collection
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.protocol.mcp.tool_rules import ToolRule
from authsrv.server import resources
from authsrv.server.access import group_uses
from authsrv.server.clients import rulebook
from authsrv.server.core.db.models import Group, Resource, ScimGroup
from authsrv.server.tools import rulebooks


@dataclass(frozen=True)
class Restriction:
    description: str
    resource: Resource | None = None
    tool_rule: ToolRule | None = None
    """The rule that restricts them at that resource, if it is a tool rule that does."""


@dataclass(frozen=True)
class Restrictions:
    tool_rules: list[Restriction]
    """Each restricting rule that names their groups, and each permitting rule that excepts them."""
    only_resources: list[str] | None
    needs_second_factor: bool


def of(db: Session, group_names: Collection[str]) -> Restrictions:
    """The restrictions of someone who is in all these groups."""
    needs_second_factor = not set(group_names).isdisjoint(rulebook.load(db).options.second_factor_groups)
    return Restrictions(_tool_rules(db, set(group_names)), only_resources(db, group_names), needs_second_factor)


def _tool_rules(db: Session, own_groups: set[str]) -> list[Restriction]:
    inherited = db.scalars(select(ScimGroup.inherits_from).where(ScimGroup.group_name.in_(own_groups)))
    restricted_as = own_groups.union(*inherited)
    found = []
    for resource in db.scalars(select(Resource).where(resources.REGISTERED).order_by(Resource.key)).all():
        if restricted_as.isdisjoint(resource.tool_groups):
            continue
        for rule in rulebooks.rules_of(db, resource):
            is_for_them = not restricted_as.isdisjoint(rule.groups) and own_groups.isdisjoint(rule.except_groups)
            if is_for_them and rule.is_restriction:
                found.append(Restriction(f"the tool rule “{rule}” of {resource.label}", resource, rule))
            permits = group_uses.lets_callers_in(rule, resource.tool_default)
            if permits and not restricted_as.isdisjoint(rule.except_groups):
                description = f"the exception in the tool rule “{rule}” of {resource.label}"
                found.append(Restriction(description, resource, rule))
    return found


def only_resources(db: Session, group_names: Collection[str]) -> list[str] | None:
    """What a member of all these groups is limited to, if anything."""
    limited = select(Group.only_resources).where(Group.name.in_(group_names), Group.only_resources.is_not(None))
    lists = db.scalars(limited).all()
    return sorted({key for keys in lists for key in keys or ()}) if lists else None


def lifted(before: Restrictions, after: Restrictions) -> list[Restriction]:
    """The restrictions that hold before, and do not hold after. Tool rules, which may be many, come last."""
    found = []
    if before.only_resources is not None and (
        after.only_resources is None or not set(after.only_resources) <= set(before.only_resources)
    ):
        found.append(Restriction("their list of MCP servers"))
    if before.needs_second_factor and not after.needs_second_factor:
        found.append(Restriction("the requirement of a second factor"))
    remaining = set(after.tool_rules)
    return found + [rule for rule in before.tool_rules if rule not in remaining]
