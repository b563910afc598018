"""Which restrictions users escape when their groups change."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.protocol import short_names
from authsrv.protocol.mcp.tool_patterns import NameSpelling, is_glob
from authsrv.protocol.mcp.tool_rules import ToolRule
from authsrv.server import resources
from authsrv.server.access import group_uses
from authsrv.server.clients import rulebook
from authsrv.server.core.db.models import Group, Resource, ToolRuleRow
from authsrv.server.tools import inherited_rules, rulebooks


@dataclass(frozen=True)
class UserGroups:
    own: frozenset[str]
    restricted_as: frozenset[str]
    """Their own, and the earlier groups whose restrictions those have inherited."""

    def among(self, names: set[str]) -> "UserGroups":
        return UserGroups(self.own & names, self.restricted_as & names)


Move = tuple[UserGroups, UserGroups]
"""A user's groups before a change, and after it."""


@dataclass(frozen=True)
class Lifted:
    description: str
    resource: Resource | None = None
    tool_rule: ToolRule | None = None
    """If what is lifted is a tool rule at that resource."""


def with_inherited(db: Session, groups_by_user: Mapping[str, Collection[str]]) -> dict[str, UserGroups]:
    inherited = inherited_rules.heirs(db)
    return {
        user_id: UserGroups(frozenset(own), frozenset(own).union(*(inherited.get(name, ()) for name in own)))
        for user_id, own in groups_by_user.items()
    }


def only_resources(db: Session, group_names: Collection[str]) -> list[str] | None:
    """What a member of all these groups is limited to, if anything."""
    return _allowed_by(_lists_of_guests(db), group_names)


def _lists_of_guests(db: Session) -> dict[str, list[str]]:
    limited = select(Group).where(Group.only_resources.is_not(None))
    return {group.name: group.only_resources or [] for group in db.scalars(limited)}


def _allowed_by(lists: Mapping[str, list[str]], group_names: Collection[str]) -> list[str] | None:
    theirs = [lists[name] for name in group_names if name in lists]
    return sorted({key for keys in theirs for key in keys}) if theirs else None


def lifted(db: Session, old: Mapping[str, UserGroups], new: Mapping[str, UserGroups]) -> Counter[Lifted]:
    """Each restriction that any of these users escapes, with the number who do. Both mappings are by the user's id."""
    moves = {user_id: (old[user_id], new[user_id]) for user_id in old}
    found: Counter[Lifted] = Counter()
    lists = _lists_of_guests(db)
    second_factor_groups = rulebook.load(db).options.second_factor_groups
    for before, after in moves.values():
        allowed_before = _allowed_by(lists, before.own)
        allowed_after = _allowed_by(lists, after.own)
        if allowed_before is not None and (allowed_after is None or not set(allowed_after) <= set(allowed_before)):
            found[Lifted("their list of MCP servers")] += 1
        if not before.own.isdisjoint(second_factor_groups) and after.own.isdisjoint(second_factor_groups):
            found[Lifted("the requirement of a second factor")] += 1
    return found + _lifted_tool_rules(db, moves)


def _lifted_tool_rules(db: Session, moves: Mapping[str, Move]) -> Counter[Lifted]:
    changed: set[str] = set()
    for before, after in moves.values():
        changed.update(before.own ^ after.own, before.restricted_as ^ after.restricted_as)
    rules_at = {
        resource: rulebooks.rules_of(db, resource)
        for resource in db.scalars(select(Resource).where(resources.REGISTERED).order_by(Resource.key)).all()
        if not changed.isdisjoint(resource.tool_groups)
    }
    affected = [(resource, rule) for resource, rules in rules_at.items() for rule in rules if changed & _named_by(rule)]
    # Users who differ only in groups that none of these rules names are judged together.
    named = {name for _, rule in affected for name in _named_by(rule)}
    of_everyone = Counter((before.among(named), after.among(named)) for before, after in moves.values())
    for_all = set(db.scalars(select(ToolRuleRow.id).where(ToolRuleRow.resource_id == short_names.ALL)))

    found: Counter[Lifted] = Counter()
    for resource, rule in affected:
        described = f"the tool rule “{rule}” of {'all MCP servers' if rule.id in for_all else resource.label}"
        default = resource.tool_default
        its_moves = Counter(moves[user_id] for user_id in rule.users if user_id in moves) if rule.users else of_everyone
        for (before, after), number in its_moves.items():
            if _restricts(rule, before) and not _restricts(rule, after):
                if not _was_the_only_way_in(rule, rules_at[resource], default, after):
                    found[Lifted(described, resource, rule)] += number
            elif _excepts(rule, before) and not _excepts(rule, after) and group_uses.lets_callers_in(rule, default):
                found[Lifted(f"the exception in {described}", resource, rule)] += number
    return found


def _named_by(rule: ToolRule) -> set[str]:
    return {*rule.groups, *rule.except_groups}


def _restricts(rule: ToolRule, groups: UserGroups) -> bool:
    if rule.verdict == "allow" and not rule.groups and _excepts(rule, groups):
        return False  # An inherited exception takes them out of the rule's limits too.
    names_them = not rule.groups or not groups.restricted_as.isdisjoint(rule.groups)
    return rule.is_restriction and names_them and groups.own.isdisjoint(rule.except_groups)


def _excepts(rule: ToolRule, groups: UserGroups) -> bool:
    return not groups.restricted_as.isdisjoint(rule.except_groups)


def _was_the_only_way_in(rule: ToolRule, rules: Collection[ToolRule], default: str, after: UserGroups) -> bool:
    """Whether it is a rule for everyone that excepts them now, and so leaves them with a default of deny."""
    if rule.groups or default != "deny" or not group_uses.lets_callers_in(rule, default):
        return False
    permitting = [other for other in rules if group_uses.lets_callers_in(other, default) and _may_overlap(rule, other)]
    return all(not after.own.isdisjoint(other.except_groups) for other in permitting)


def _may_overlap(rule: ToolRule, other: ToolRule) -> bool:
    """Whether one call could match both. That is ruled out only where the first names a single tool."""
    if is_glob(rule.pattern) or ":" in rule.pattern or ":" in other.pattern:
        return True
    return NameSpelling(rule.pattern, is_known=False).resembles_pattern(other.pattern)
