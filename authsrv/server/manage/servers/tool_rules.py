"""Tool rules: who may call which tools of a resource, and how often."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Annotated, Any, cast

from msgspec.structs import replace
from pydantic import BeforeValidator, ConfigDict, Field
from pydantic.dataclasses import dataclass
from sqlalchemy import Text, func, select
from sqlalchemy import cast as sql_cast
from sqlalchemy.orm import Session, joinedload, object_session

from authsrv.protocol import short_names, text
from authsrv.protocol.errors import InputError, NotFoundError
from authsrv.protocol.mcp import tool_rules
from authsrv.protocol.mcp.judge import Judge
from authsrv.protocol.mcp.tool_rules import ToolRule
from authsrv.server import resources
from authsrv.server.accounts import passkeys
from authsrv.server.clients import lookup
from authsrv.server.core.db.models import Resource, ToolRuleRow, User
from authsrv.server.core.records import differences
from authsrv.server.manage.base import inputs, listing
from authsrv.server.manage.base.effects import Outcome
from authsrv.server.manage.base.inputs import STRICT, ById, Flag, target
from authsrv.server.manage.base.kind import Kind, Section
from authsrv.server.manage.base.listing import Listing, Page, Search, View, read_from
from authsrv.server.manage.base.operation import Operation
from authsrv.server.manage.people import groups
from authsrv.server.manage.servers import tool_effects
from authsrv.server.manage.servers.tool_rule_settings import NewToolRule, as_duration, check
from authsrv.server.tools import doubts, rulebooks
from authsrv.server.tools.argument_notes import ArgumentNotes


@dataclass(frozen=True, config=STRICT)
class ToolRuleChange(NewToolRule):
    url: Annotated[str, target("MCP server"), Flag(omitted=True)]
    id: Annotated[str, target("Id")] = dataclasses.field(kw_only=True)


class ToolRuleView(View):
    model_config = ConfigDict(serialize_by_alias=True)

    id: str
    pattern: str
    verdict: str | None
    groups: list[str]
    users: list[str]
    except_groups: list[str]
    clients: list[str]
    per_minute: int | None
    approver_groups: list[str]
    passkey: bool
    when: list[str]
    unless: list[str]
    record_: list[str] = Field(validation_alias="record", serialization_alias="record")
    remember: Annotated[str, BeforeValidator(as_duration)]
    vary: list[str]
    per_day: int | None
    resource: str = read_from("resource", "url")


class ToolRuleSearch(Search):
    url: str = Field("", max_length=600, description="Only the rules of this resource.")


def _search(db: Session, search: ToolRuleSearch) -> Page[ToolRuleView]:
    matching = listing.containing(search, ToolRuleRow.pattern, ToolRuleRow.id)
    query = select(ToolRuleRow).options(joinedload(ToolRuleRow.resource)).where(*matching)
    if search.url:
        query = query.where(ToolRuleRow.resource_id.in_((_resource_id(db, search.url), resources.ALL)))
    page = listing.page(db, ToolRuleView, query, search, ToolRuleRow.resource_id, ToolRuleRow.pattern, ToolRuleRow.id)
    for item in page.items:
        item.users = _user_names(db, item.users)
    return page


def _user_names(db: Session, user_ids: Sequence[str]) -> list[str]:
    return sorted(rulebooks.user_names(db, user_ids).values())


def _record(db: Session, row: ToolRuleRow) -> dict[str, Any]:
    return ToolRuleView.record(row) | {"users": _user_names(db, row.users)}


def _is_all(typed: str) -> bool:
    return short_names.as_typed(typed) == resources.ALL


def _resource_id(db: Session, typed: str) -> str:
    return resources.ALL if _is_all(typed) else resources.require_typed(db, typed).id


KIND = Kind(
    "tool-rules",
    "Who may call which tools, and how often.",
    Listing(ToolRuleView, _search, "No tool rules yet. Add one with `authsrv tool rule add`.", ToolRuleSearch),
    key="id",
)


def _content(row: ToolRuleRow) -> ToolRule:
    return replace(rulebooks.as_rule(cast(Session, object_session(row)), row), id="")


def _columns(rule: ToolRule) -> dict[str, Any]:
    return {
        "pattern": rule.pattern,
        "verdict": rule.verdict,
        "groups": list(rule.groups),
        "users": list(rule.users),
        "except_groups": list(rule.except_groups),
        "clients": list(rule.clients),
        "per_minute": rule.per_minute,
        "approver_groups": list(rule.approver_groups),
        "passkey": rule.passkey,
        "when": list(rule.when),
        "unless": list(rule.unless),
        "record": list(rule.record),
        "remember": rule.remember,
        "vary": list(rule.vary),
        "per_day": rule.per_day,
    }


def _as_input(row: ToolRuleRow) -> NewToolRule:
    rule = _content(row)
    settings = _columns(rule)
    settings["users"] = list(rule.user_names)
    settings["remember"] = as_duration(rule.remember)
    return NewToolRule(row.resource.url, **settings)


def _require(db: Session, typed: str) -> ToolRuleRow:
    row = db.get(ToolRuleRow, typed.strip().lower())
    if row is None:
        raise NotFoundError(
            f"there is no tool rule {text.clean(typed, 60)!r}; `authsrv tool rule list` shows their ids"
        )
    return row


def _same_rule(db: Session, resource: Resource, rule: ToolRule) -> ToolRuleRow | None:
    alike = select(ToolRuleRow).where(ToolRuleRow.resource_id == resource.id, ToolRuleRow.pattern == rule.pattern)
    return next((row for row in db.scalars(alike) if _content(row) == rule), None)


def add(op: Operation, wanted: NewToolRule) -> ToolRuleRow:
    """A rule that exists is not added again. No rule ever replaces another."""
    resource = resources.row_for_all(op.db) if _is_all(wanted.url) else resources.require_typed(op.db, wanted.url)
    rule = check(op.db, wanted)
    if existing := _same_rule(op.db, resource, rule):
        op.notes.append("That rule exists already.")
        return existing
    tool_effects.watch(op, resource)
    op.last_steps["number of tool rules", resource.id] = lambda: _check_number_of_rules(op.db, resource)
    row = ToolRuleRow(resource=resource, **_columns(rule))
    op.db.add(row)
    op.db.flush()
    op.changed(
        "tool-rule.add", resource.url, differences.between("tool rule", str(rule), None, _as_input(row)), id=row.id
    )
    return row


def _check_number_of_rules(db: Session, resource: Resource) -> None:
    """This comes last, since a file adds its new rules before the old ones are pruned."""
    if (db.scalar(select(func.count()).where(ToolRuleRow.resource_id == resource.id)) or 0) > tool_rules.MAX_RULES:
        raise InputError(f"a resource may have at most {tool_rules.MAX_RULES:,} tool rules; use globs or classes")


def _note_unknown_names(op: Operation, rule: ToolRule) -> None:
    groups.note_unknown(op, [*rule.groups, *rule.except_groups, *rule.approver_groups])
    op.notes += filter(None, (lookup.why_unknown(op.db, client_id) for client_id in rule.clients))


def _note_surprises(op: Operation, row: ToolRuleRow) -> None:
    rule = _content(row)
    _note_unknown_names(op, rule)
    rulebook = rulebooks.load(op.db, row.resource)
    as_stored = rulebooks.as_rule(op.db, row)
    judge = Judge(rulebook)
    is_for_all = row.resource_id == resources.ALL
    if is_for_all:
        op.notes.append("It holds on every MCP server, and on those that are added later.")
        short_name, _, own_name = rule.pattern.partition("_")
        if own_name and resources.by_short_name(op.db, short_name):
            op.notes.append(
                f"Rules know a tool by its own name. The portal's {rule.pattern} is {own_name} at {short_name}."
            )
    elif rule.is_for_tools and not rulebook.tools:
        op.notes.append("No tools are known yet. Until they are listed, each counts as destructive.")
    elif judge.misses_every_tool(as_stored):
        hint = text.did_you_mean(rule.pattern, [*rulebook.tools, *tool_rules.CLASS_PATTERNS])
        op.notes.append(f"No known tool matches {rule.pattern}.{hint}")
    if rule.names_arguments:
        op.notes += ArgumentNotes(judge).for_its_author(as_stored)
    if rule.verdict == "allow" and rulebook.default == "allow" and not is_for_all:
        op.notes.append(
            "The default is allow, so allowing these tools changes nothing until the default is deny or ask. "
            "A rule that asks or denies always wins over one that allows."
        )
    elif stricter := _stricter_rule(judge, as_stored):
        op.notes.append(f"The rule “{stricter}” is stricter, and wins wherever both apply.")
    if rule.verdict == "ask" and not rule.approver_groups:
        op.notes.append("Each caller approves their own calls. For someone else's yes, name an approver group.")
    if rule.passkey and not passkeys.can_be_used(op.instance.settings):
        op.notes.append("Passkeys do not work while the issuer's host is an IP address, so nobody could say yes.")
    if rule.clients and rule.verdict != "allow":
        op.notes.append("An app can register again under a new id. To keep apps out, make the default deny.")


def _stricter_rule(judge: Judge, rule: ToolRule) -> ToolRule | None:
    """One that matches some of the same tools."""
    overruling = {"allow": ("ask", "deny"), "ask": ("deny",)}.get(rule.verdict or "", ())
    its_tools = set(judge.tools_matched_by(rule))
    candidates = (other for other in judge.rulebook.rules if other.verdict in overruling)
    return next((other for other in candidates if not its_tools.isdisjoint(judge.tools_matched_by(other))), None)


@KIND.action("add", "Add a tool rule", arguments=("url", "pattern"), may_need_confirming=True)
def _add(op: Operation, given: NewToolRule) -> Outcome:
    """Allow, ask about, deny or limit calls to some of a resource's tools. The strictest rule that matches wins."""
    row = add(op, given)
    _note_surprises(op, row)
    return Outcome(
        f"Adding the rule “{_content(row)}”", id=row.id, record=_record(op.db, row), advice=f"Its id is {row.id}."
    )


def _current(db: Session, rule_id: str) -> ToolRuleChange:
    row = _require(db, rule_id)
    return ToolRuleChange(**vars(_as_input(row)), id=row.id)


@KIND.action("change", "Change the tool rule", current=_current, arguments=("id",), may_need_confirming=True)
def _change(op: Operation, given: ToolRuleChange) -> Outcome:
    row = _require(op.db, given.id)
    if _resource_id(op.db, given.url) != row.resource_id:
        raise InputError("a tool rule stays with its resource; add another one there")
    rule = check(op.db, given)
    if _same_rule(op.db, row.resource, rule) not in (None, row):
        raise InputError("another rule says that already; remove this one")
    tool_effects.watch(op, row.resource)
    before = _as_input(row)
    op.set_fields(row, _columns(rule))
    difference = differences.between("tool rule", str(rule), before, _as_input(row))
    op.changed("tool-rule.change", row.resource.url, difference, id=row.id)
    _note_surprises(op, row)
    return Outcome("Changing the tool rule", id=row.id, record=_record(op.db, row))


@KIND.action_on(ById, "remove", "Remove the tool rule", "Removing the rule “{}”")
def remove(op: Operation, rule_id: str) -> str:
    row = _require(op.db, rule_id)
    tool_effects.watch(op, row.resource)
    label = str(_content(row))
    op.changed(
        "tool-rule.remove", row.resource.url, differences.between("tool rule", label, _as_input(row), None), id=row.id
    )
    op.db.delete(row)
    return label


def pass_on_restrictions(op: Operation, twin: User, first: User) -> None:
    """Call this when two accounts are merged."""
    for row in op.db.scalars(select(ToolRuleRow).where(sql_cast(ToolRuleRow.users, Text).contains(twin.id))).all():
        if not _content(row).is_restriction or first.id in row.users:
            continue
        if row.verdict == "allow":  # Its limits and its record pass on, and its permission does not.
            passed_on = add(op, dataclasses.replace(_as_input(row), verdict=None, users=[first.name]))
        else:
            passed_on = _add_user(op, row, first)
        if row.verdict == "ask" and _default_is_deny(op.db, row.resource):
            op.require_confirmation(f"The default is deny, so “{_content(passed_on)}” also gives {first.name} access.")
        op.notes.append(
            f"{first.name} comes under the tool rule “{_content(passed_on)}”. If you keep rules in a file, export it "
            "again."
        )


def _default_is_deny(db: Session, resource: Resource) -> bool:
    """For the rules of all resources: whether it is at any of them."""
    if resource.id != resources.ALL:
        return resource.tool_default == "deny"
    return "deny" in db.scalars(select(Resource.tool_default).where(resources.REGISTERED)).all()


def _add_user(op: Operation, row: ToolRuleRow, user: User) -> ToolRuleRow:
    tool_effects.watch(op, row.resource)
    before = _as_input(row)
    row.users = sorted([*row.users, user.id])
    difference = differences.between("tool rule", str(_content(row)), before, _as_input(row))
    op.changed("tool-rule.change", row.resource.url, difference, id=row.id)
    return row


def _stored(db: Session) -> dict[Hashable, ToolRuleRow]:
    rows = db.scalars(select(ToolRuleRow).options(joinedload(ToolRuleRow.resource))).all()
    in_order = sorted(rows, key=lambda row: (row.resource.key, row.pattern, str(_content(row))))
    return {(row.resource.key, _content(row)): row for row in in_order}


def _key(db: Session, wanted: NewToolRule, unmatched: Mapping[Any, Any]) -> Hashable:
    return resources.ALL if _is_all(wanted.url) else inputs.resource_keys([wanted.url])[0], check(db, wanted)


def _put(op: Operation, wanted: NewToolRule, stored: ToolRuleRow | None) -> ToolRuleRow:
    if stored:
        return stored
    _note_unknown_names(op, check(op.db, wanted))
    row = add(op, wanted)
    if _content(row).names_arguments:
        op.last_steps["arguments of tool rules", row.resource_id] = partial(_note_problems, op, row.resource)
    return row


def _note_problems(op: Operation, resource: Resource) -> None:
    notes = ArgumentNotes(Judge(rulebooks.load(op.db, resource))).about_every_rule()
    op.notes += [f"The rule “{rule}”: {note}" for rule, note in islice(notes, doubts.MAX_DOUBTS)]


KIND.section = Section(
    table="tool_rule",
    input=NewToolRule,
    stored=_stored,
    key=_key,
    as_input=_as_input,
    label=lambda row: str(_content(row)),
    put=_put,
    remove=lambda op, row: remove(op, row.id),
    protects=lambda db, row: _content(row).is_restriction,
    part_of=lambda row: ("resource", row.resource.key),
    family=lambda key: (key[0], key[1].pattern, key[1].verdict),
)
