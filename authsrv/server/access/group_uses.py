"""Where a group's name gives or limits access."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.protocol.mcp.tool_rules import ToolRule
from authsrv.server.access.change import Change
from authsrv.server.clients import rulebook
from authsrv.server.core.db.models import Group, Membership, Provider, Resource, ToolRuleRow, User
from authsrv.server.core.records import events
from authsrv.server.tools import rulebooks

_OWN_LIST = "its own list of the only MCP servers that its members may use"


def of(db: Session, name: str) -> list[str]:
    """The settings that name this group."""
    uses = [_OWN_LIST] if is_for_guests(db, name) else []
    uses += _admitting_settings(db, name)
    uses += [f"tool rules of {resource.label}" for resource in _with_tool_rules_for(db, name)]
    if name in rulebook.load(db).options.second_factor_groups:
        uses.append("the requirement of a second factor")
    for provider in db.scalars(select(Provider).order_by(Provider.name)):
        if any(name in groups for groups in provider.group_map.values()):
            uses.append(f"the identity provider {provider.label}, which makes it anew when a member signs in")
        elif name in provider.group_map or name in provider.admin_groups:
            uses.append(f"the identity provider {provider.label}")
    return uses


def gains(db: Session, user: User, name: str) -> list[str]:
    """The settings by which this user could gain something on joining this group."""
    is_guest = any(is_for_guests(db, group) for group in user.groups)
    found = [_OWN_LIST] if is_guest and is_for_guests(db, name) else []
    found += _admitting_settings(db, name)
    for resource in _with_tool_rules_for(db, name):
        rules = rulebooks.enforced_rules(db, resource)
        permitting = [rule for rule in rules if _permits(rule, name, resource.tool_default)]
        found += [f"the tool rule “{rule}” of {resource.label}" for rule in permitting]
    return found


def _admitting_settings(db: Session, name: str) -> list[str]:
    """The settings that keep a resource, a scope, an approval or a client for this group."""
    uses = []
    for resource in db.scalars(select(Resource).order_by(Resource.key)):
        if name in resource.groups:
            uses.append(f"the resource {resource.label}")
        needing = [scope for scope, groups in resource.scope_groups.items() if name in groups]
        uses += [f"the scope {scope} of {resource.label}" for scope in needing]
    asking = select(ToolRuleRow).where(ToolRuleRow.verdict == "ask")
    approving = {row.resource.label for row in db.scalars(asking) if name in row.approver_groups}
    uses += [f"the approvers of calls to {label}" for label in sorted(approving)]
    uses += [f"the rule {rule}" for rule in rulebook.load(db).all() if name in rule.groups]
    return uses


def _with_tool_rules_for(db: Session, name: str) -> list[Resource]:
    return [
        resource for resource in db.scalars(select(Resource).order_by(Resource.key)) if name in resource.tool_groups
    ]


def lets_callers_in(rule: ToolRule, default: str) -> bool:
    return rule.verdict == "allow" or (rule.verdict == "ask" and default == "deny")


def _permits(rule: ToolRule, group: str, default: str) -> bool:
    if group in rule.except_groups:
        return rule.is_restriction
    return group in rule.groups and lets_callers_in(rule, default)


def restricts(db: Session, name: str) -> bool:
    """Whether a user could gain something by leaving this group."""
    needs_second_factor = name in rulebook.load(db).options.second_factor_groups
    return needs_second_factor or is_for_guests(db, name) or bool(restricting_tool_rules(db, name))


def is_for_guests(db: Session, name: str) -> bool:
    return db.scalar(select(Group.only_resources).where(Group.name == name)) is not None


def limit_members(change: Change, group: Group, only_resources: list[str] | None) -> None:
    """Set the only resources that the group's members may use, so that their other grants end."""
    if only_resources == group.only_resources:
        return
    change.db.flush()
    change.db.refresh(group, with_for_update=True)  # So that nobody joins while its members are being read.
    members = select(Membership.user_id).where(Membership.group_name == group.name).correlate(None)
    change.watch(User, User.id.in_(members))
    group.only_resources = only_resources


def restricting_tool_rules(db: Session, name: str) -> list[tuple[Resource, ToolRule]]:
    """The tool rules that hold this group's members back. Whoever leaves the group may call more than before."""
    found = []
    for resource in _with_tool_rules_for(db, name):
        found += [(resource, rule) for rule in rulebooks.enforced_rules(db, resource) if _restricts(rule, name)]
    return found


def _restricts(rule: ToolRule, group: str) -> bool:
    if group in rule.except_groups:
        return rule.verdict in ("allow", "ask")  # Where the default is deny, a rule that asks also lets callers in.
    return group in rule.groups and rule.is_restriction


def audit_widening(db: Session, actor: str, name: str) -> None:
    """Call this when a group is removed."""
    if is_for_guests(db, name):
        events.audit(db, actor, "group.widen", name, why="it was removed, so its members are no longer guests")
    for resource, rule in restricting_tool_rules(db, name):
        audit_lifted_tool_rule(db, actor, name, resource, rule, cause="was removed")


def audit_lifted_tool_rule(
    db: Session, actor: str, name: str, resource: Resource, rule: ToolRule, *, cause: str
) -> None:
    """`cause` says what happened to the group."""
    why = f"the group {name} {cause}, so the rule no longer holds its members back"
    events.audit(db, actor, "tool-rule.widen", resource.url, rule=str(rule), id=rule.id, why=why)
    summary = f"At {resource.label}, {why}: {rule}."
    events.notify(db, "tool-rule.widened", summary, resource=resource.url, rule=rule.id, group=name)
