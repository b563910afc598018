"""Where a group's name gives or limits access."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.protocol.mcp.tool_rules import ToolRule
from authsrv.server.clients import rulebook
from authsrv.server.core.db.models import Provider, Resource, ToolRuleRow
from authsrv.server.core.records import events
from authsrv.server.tools import rulebooks


def of(db: Session, name: str) -> list[str]:
    """The settings that name this group."""
    uses = []
    for resource in db.scalars(select(Resource).order_by(Resource.key)):
        if name in resource.groups:
            uses.append(f"the resource {resource.label}")
        needing = [scope for scope, groups in resource.scope_groups.items() if name in groups]
        uses += [f"the scope {scope} of {resource.label}" for scope in needing]
        if name in resource.tool_groups:
            uses.append(f"tool rules of {resource.label}")
    asking = select(ToolRuleRow).where(ToolRuleRow.verdict == "ask")
    approving = {row.resource.label for row in db.scalars(asking) if name in row.approver_groups}
    uses += [f"the approvers of calls to {label}" for label in sorted(approving)]
    book = rulebook.load(db)
    uses += [f"the rule {rule}" for rule in book.all() if name in rule.groups]
    if name in book.options.second_factor_groups:
        uses.append("the requirement of a second factor")
    for provider in db.scalars(select(Provider).order_by(Provider.name)):
        if any(name in groups for groups in provider.group_map.values()):
            uses.append(f"the identity provider {provider.label}, which makes it anew when a member signs in")
        elif name in provider.group_map or name in provider.admin_groups:
            uses.append(f"the identity provider {provider.label}")
    return uses


def restricts(db: Session, name: str) -> bool:
    """Whether a user could gain something by leaving this group."""
    return name in rulebook.load(db).options.second_factor_groups or bool(restricting_tool_rules(db, name))


def restricting_tool_rules(db: Session, name: str) -> list[tuple[Resource, ToolRule]]:
    """The tool rules that hold this group's members back. Whoever leaves the group may call more than before."""
    found = []
    for resource in db.scalars(select(Resource).order_by(Resource.key)):
        if name in resource.tool_groups:
            found += [(resource, rule) for rule in rulebooks.rules_of(db, resource) if _restricts(rule, name)]
    return found


def _restricts(rule: ToolRule, group: str) -> bool:
    if group in rule.except_groups:
        return rule.verdict in ("allow", "ask")  # Where the default is deny, a rule that asks also lets callers in.
    return group in rule.groups and (rule.verdict != "allow" or rule.per_minute is not None)


def audit_widening(db: Session, actor: str, name: str) -> None:
    """Call this when a group is removed."""
    for resource, rule in restricting_tool_rules(db, name):
        why = f"the group {name} was removed, so the rule no longer holds its members back"
        events.audit(db, actor, "tool-rule.widen", resource.url, rule=str(rule), id=rule.id, why=why)
        summary = f"At {resource.label}, {why}: {rule}."
        events.notify(db, "tool-rule.widened", summary, resource=resource.url, rule=rule.id, group=name)
