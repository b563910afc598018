"""What holds back the members of some groups, so that it can be compared before and after a change."""

from collections.abc import Collection
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.server.access import group_uses
from authsrv.server.clients import rulebook
from authsrv.server.core.db.models import Group


@dataclass(frozen=True)
class Restrictions:
    tool_rules: dict[tuple[str, str, bool], str]
    """The description of each rule, by its resource's id, its own id, and whether it restricts by an exception."""
    only_resources: list[str] | None
    needs_second_factor: bool


def of(db: Session, group_names: Collection[str]) -> Restrictions:
    """The restrictions of someone who is in all these groups."""
    tool_rules = {
        (resource.id, rule.id, name in rule.except_groups): f"the tool rule “{rule}” of {resource.label}"
        for name in group_names
        for resource, rule in group_uses.restricting_tool_rules(db, name)
    }
    needs_second_factor = not set(group_names).isdisjoint(rulebook.load(db).options.second_factor_groups)
    return Restrictions(tool_rules, only_resources(db, group_names), needs_second_factor)


def only_resources(db: Session, group_names: Collection[str]) -> list[str] | None:
    """What a member of all these groups is limited to, if anything."""
    limited = select(Group.only_resources).where(Group.name.in_(group_names), Group.only_resources.is_not(None))
    lists = db.scalars(limited).all()
    return sorted({key for keys in lists for key in keys or ()}) if lists else None


def lifted(before: Restrictions, after: Restrictions) -> list[str]:
    """The restrictions that hold before, and do not hold after, in words."""
    found = [description for key, description in before.tool_rules.items() if key not in after.tool_rules]
    if before.only_resources is not None and (
        after.only_resources is None or not set(after.only_resources) <= set(before.only_resources)
    ):
        found.append("their list of MCP servers")
    if before.needs_second_factor and not after.needs_second_factor:
        found.append("the requirement of a second factor")
    return found
