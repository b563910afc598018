"""What guards report of tools: the definitions that are new or changed, and which rulebook they enforce."""

import logging

from msgspec.structs import replace
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import text
from authsrv.protocol.mcp import tools
from authsrv.protocol.mcp.judge import Judge
from authsrv.protocol.mcp.tools import KnownTool, Sighting, ToolReport
from authsrv.server.core.db.models import AuditEntry, Resource, Tool, ToolRuleRow
from authsrv.server.core.records import events
from authsrv.server.tools import approvals, definitions, rulebooks
from authsrv.server.tools.argument_notes import ArgumentNotes

log = logging.getLogger(__name__)

MAX_AUDITED_AN_HOUR = 10
"""For one tool. A definition that differs by user changes at every list, and would bury the audit log."""
MAX_AUDITED_A_DAY = 2000
"""For one resource."""
_MAX_NOTED_A_DAY = 20
_MAX_NOTES = 10


def receive(db: Session, resource: Resource, report: ToolReport) -> None:
    rulebooks.lock(db, resource)
    now = clock.now()
    resource.heard_at = now
    resource.confirmed_at = now
    if not report.judges_every_request:
        resource.tools_only_guard_heard_at = now
    if resource.confirmed_version != resource.tools_version:  # A guard that is behind does not undo another's word.
        resource.confirmed_version = report.enforces
    _note_public_tools(db, resource, sorted(set(filter(tools.is_usable_name, report.public_tools))))

    sightings = {sighting.name: sighting for sighting in report.sightings if tools.is_usable_name(sighting.name)}
    if not sightings:
        return
    if resource.first_listed_at is None:
        resource.first_listed_at = now
    named = select(Tool).where(Tool.resource_id == resource.id, Tool.name.in_(sightings))
    stored = {tool.name: tool for tool in db.scalars(named)}
    unknown = [sighting for name, sighting in sightings.items() if name not in stored]
    learned = {name: _after_sighting(resource, tool, sightings[name]) for name, tool in stored.items()}
    differing = [tool for name, tool in stored.items() if learned[name] != rulebooks.as_known(tool)]
    changed = [tool for tool in differing if tool.digest != learned[tool.name].digest]
    notes_before = _notes_on_arguments(db, resource) if unknown or differing else set()
    for tool in differing:
        if tool not in changed:
            rulebooks.store_known(tool, learned[tool.name])
    _add(db, resource, unknown, first_list_is_open=now - resource.first_listed_at <= tools.FIRST_LIST_WITHIN)
    may_audit = bool(changed) and _audited_today(db, resource, "tool.changed") < MAX_AUDITED_A_DAY
    audited = [tool.name for tool in changed if _change(db, resource, tool, sightings[tool.name], may_audit=may_audit)]
    _notify(db, resource, "tool.changed", "has changed", audited)
    if unknown or differing:
        rulebooks.mark_changed(db, resource)
        approvals.void_outdated(db, resource, report.sightings)
        _report_new_notes(db, resource, sorted(_notes_on_arguments(db, resource) - notes_before))


def _note_public_tools(db: Session, resource: Resource, names: list[str]) -> None:
    if names == resource.public_tools:
        return
    resource.public_tools = names
    if _audited_today(db, resource, "tool.public") < _MAX_NOTED_A_DAY:  # Two guards may disagree, and take turns.
        events.audit(db, events.GUARD, "tool.public", resource.url, tools=names)


def _notes_on_arguments(db: Session, resource: Resource) -> set[tuple[str, str]]:
    """Each with its rule's id. A rule for all servers is expected to name arguments that some of them lack."""
    rules = db.scalars(select(ToolRuleRow).where(ToolRuleRow.resource_id == resource.id))
    checked = {row.id for row in rules if row.when or row.unless or row.record or row.vary}
    if not checked:
        return set()
    notes = ArgumentNotes(Judge(rulebooks.load(db, resource))).about_every_rule()
    return {(rule.id, note) for rule, note in notes if rule.id in checked}


def _report_new_notes(db: Session, resource: Resource, notes: list[tuple[str, str]]) -> None:
    if not notes or _audited_today(db, resource, "tool-rule.outdated") >= _MAX_NOTED_A_DAY:
        return
    shown = [f"{rule_id}: {note}" for rule_id, note in notes[:_MAX_NOTES]]
    events.audit(db, events.GUARD, "tool-rule.outdated", resource.url, notes=shown)
    summary = f"The tools of {resource.label} no longer fit {text.count(len(dict(notes)), 'rule')} on arguments."
    events.notify(db, "tool.changed", summary, resource=resource.url, tools=[], held=False, rules=list(dict(notes)))


def _after_sighting(resource: Resource, tool: Tool | None, sighting: Sighting) -> KnownTool:
    known = rulebooks.as_known(tool) if tool else None
    return tools.after_sighting(known, sighting, reviews_changes=resource.tool_changes == "review")


def _add(db: Session, resource: Resource, sightings: list[Sighting], *, first_list_is_open: bool) -> None:
    known = db.scalar(select(func.count()).where(Tool.resource_id == resource.id)) or 0
    room = max(tools.MAX_TOOLS - known, 0)
    if len(sightings) > room:
        log.warning("%s has over %d tools. The others count as never seen.", resource.url, tools.MAX_TOOLS)
    first = {}
    later = []
    for sighting in sightings[:room]:
        in_first_list = sighting.in_first_list and first_list_is_open
        as_judged = replace(sighting, in_first_list=in_first_list)
        learned = _after_sighting(resource, None, as_judged)
        tool = Tool(resource_id=resource.id, name=sighting.name, confirmed=in_first_list)
        _set(tool, learned, sighting)
        db.add(tool)
        if in_first_list:
            first[tool.name] = tool.tool_class
        else:
            later.append(tool.name)
            events.audit(db, events.GUARD, "tool.new", resource.url, tool=tool.name, hints=tool.hinted, held=tool.held)
    if first:
        events.audit(db, events.GUARD, "tool.learn", resource.url, tools=first)
    _notify(db, resource, "tool.new", "has added", later)


def _audited_today(db: Session, resource: Resource, action: str) -> int:
    entries = (
        AuditEntry.action == action,
        AuditEntry.target == resource.url,
        AuditEntry.at > clock.now() - 86400,
    )
    return db.scalar(select(func.count()).where(*entries)) or 0


def _change(db: Session, resource: Resource, tool: Tool, sighting: Sighting, *, may_audit: bool) -> bool:
    """Returns True if the change was audited. One that holds the tool, or changes its class, always is."""
    before = rulebooks.as_known(tool)
    members = definitions.changed_members(tool.definition, sighting.definition)
    if not tool.held:  # A reviewer compares with what was last in force, however often it has changed since.
        tool.earlier_definition = tool.definition
    _set(tool, _after_sighting(resource, tool, sighting), sighting)

    lately = [moment for moment in tool.audited_changes if moment > tool.changed_at - 3600]
    is_graver = tool.tool_class != before.tool_class or tool.held != before.held
    if not is_graver and (len(lately) >= MAX_AUDITED_AN_HOUR or not may_audit):
        return False
    tool.audited_changes = [*lately, tool.changed_at]
    details: dict[str, object] = {"tool": tool.name, "changed": members, "class": tool.tool_class, "held": tool.held}
    if len(tool.audited_changes) == MAX_AUDITED_AN_HOUR:
        details["note"] = f"It changes often. At most {MAX_AUDITED_AN_HOUR} of its changes an hour are recorded."
    events.audit(db, events.GUARD, "tool.changed", resource.url, **details)
    return True


def _set(tool: Tool, learned: KnownTool, sighting: Sighting) -> None:
    rulebooks.store_known(tool, learned)
    tool.seen_by = sighting.viewer
    tool.definition = sighting.definition
    tool.changed_at = clock.now()


def _notify(db: Session, resource: Resource, kind: str, verb: str, names: list[str]) -> None:
    """One message for all the tools of a report. It has no definition, since a model may read the chat."""
    if not names:
        return
    is_held = resource.tool_changes == "review"
    summary = f"{resource.label} {verb} {text.count(len(names), 'tool')}: {text.clean(', '.join(names), 300)}."
    if is_held:
        summary += " What is new or changed is held until an admin accepts it."
    events.notify(db, kind, summary, resource=resource.url, tools=names, held=is_held)
