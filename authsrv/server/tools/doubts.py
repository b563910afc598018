"""Tool rules that cannot be doing what they were meant to."""

from collections.abc import Iterator
from itertools import islice

from sqlalchemy import exists, select
from sqlalchemy.orm import Session

from authsrv.protocol import short_names
from authsrv.protocol.mcp.judge import Judge
from authsrv.protocol.mcp.tool_rules import Rulebook
from authsrv.server.core.db.models import Group, Membership, Resource, ToolRuleRow
from authsrv.server.core.db.statements import among
from authsrv.server.tools import rulebooks
from authsrv.server.tools.argument_notes import ArgumentNotes

MAX_DOUBTS = 10


def about(db: Session, resource: Resource) -> list[str]:
    return list(islice(_each(db, rulebooks.load(db, resource)), MAX_DOUBTS))


def _each(db: Session, rulebook: Rulebook) -> Iterator[str]:
    named = {name for rule in rulebook.rules for name in (*rule.groups, *rule.approver_groups)}
    has_members = exists().where(Membership.group_name == Group.name)
    inhabited = set(db.scalars(select(Group.name).where(among(db, Group.name, named), has_members)))
    for rule in rulebook.rules:
        label = f"The rule “{rule}” ({rule.id})"
        if rule.approver_groups and inhabited.isdisjoint(rule.approver_groups):
            yield f"{label} lets nobody approve: nobody is in {' or '.join(rule.approver_groups)}."
        if rule.groups and inhabited.isdisjoint(rule.groups):
            yield f"{label} holds for nobody: nobody is in {' or '.join(rule.groups)}."
    for_all = set(db.scalars(select(ToolRuleRow.id).where(ToolRuleRow.resource_id == short_names.ALL)))
    judge = Judge(rulebook)
    for rule in filter(judge.misses_every_tool, (rule for rule in rulebook.rules if rule.id not in for_all)):
        yield f"The rule “{rule}” ({rule.id}) matches no known tool."
    for rule, note in ArgumentNotes(judge).about_every_rule():
        if rule.id not in for_all:
            yield f"The rule “{rule}” ({rule.id}): {note}"
