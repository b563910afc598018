"""Which of a user's arguments the call log keeps, so that they can be told."""

from sqlalchemy import Text, cast, select
from sqlalchemy.orm import Session

from authsrv.protocol import short_names
from authsrv.protocol.mcp.tool_rules import Asker
from authsrv.server.core.db.models import ToolRuleRow, User
from authsrv.server.tools import inherited_rules, rulebooks


def for_user(db: Session, user: User, resource_ids: list[str]) -> dict[str, list[str]]:
    """For each resource's id, the paths that a rule may record of this user's calls, with any client."""
    recording = select(ToolRuleRow).where(
        ToolRuleRow.resource_id.in_([*resource_ids, short_names.ALL]), cast(ToolRuleRow.record, Text) != "[]"
    )
    rows = db.scalars(recording).all()
    resource_of = {row.id: row.resource_id for row in rows}
    paths: dict[str, set[str]] = {resource_id: set() for resource_id in (*resource_ids, short_names.ALL)}
    for rule in inherited_rules.with_inherited(db, rulebooks.as_rules(db, rows), "allow") if rows else ():
        if rule.applies_to(Asker(frozenset(user.groups), next(iter(rule.clients), ""), subject=user.id)):
            paths[resource_of[rule.id]].update(rule.record)
    return {resource_id: sorted(paths[resource_id] | paths[short_names.ALL]) for resource_id in resource_ids}
