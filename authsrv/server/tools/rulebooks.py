"""A resource's rulebook as it is stored, and letting its guards know when it changes."""

import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from cachetools import LRUCache, cached
from sqlalchemy import Row, exists, or_, select
from sqlalchemy.orm import Session

from authsrv.protocol import secret, short_names
from authsrv.protocol.mcp.judge import Judge
from authsrv.protocol.mcp.tool_rules import Rulebook, ToolRule
from authsrv.protocol.mcp.tools import KnownTool
from authsrv.server.core.db import state
from authsrv.server.core.db.models import Resource, Tool, ToolRuleRow, User
from authsrv.server.core.db.statements import among
from authsrv.server.tools import inherited_rules

LAST_CHANGE = "tools_last_change"
"""In the state table. It is replaced whenever any resource's summary changes, so that the feed need read only this."""
_HAS_RULES = or_(
    Resource.tool_default != "allow",
    Resource.tool_changes == "review",
    exists().where(ToolRuleRow.resource_id == Resource.id),
    exists().where(ToolRuleRow.resource_id == short_names.ALL),
)
_KNOWN_TOOL_COLUMNS = [getattr(Tool, name) for name in KnownTool.__struct_fields__]


@dataclass(frozen=True)
class RulebookSummary:
    """What the public feed says of a resource's rulebook, and of who may use it."""

    version: str = ""
    has_rules: bool = False
    pause_reason: str | None = None
    """None unless the resource is paused."""
    is_open_to_all: bool = False
    limited_scopes: Sequence[str] = ()
    """Those that only some groups may have."""


def as_rule(db: Session, row: ToolRuleRow) -> ToolRule:
    return as_rules(db, [row])[0]


def as_rules(db: Session, rows: Sequence[ToolRuleRow]) -> list[ToolRule]:
    names = user_names(db, {user_id for row in rows for user_id in row.users})
    return [_as_rule(row, names) for row in rows]


def user_names(db: Session, user_ids: Collection[str]) -> dict[str, str]:
    """By id. For a user who has been removed, the id stands in."""
    if not user_ids:
        return {}
    names = dict(db.execute(select(User.id, User.name).where(among(db, User.id, user_ids))).all())
    return {user_id: names.get(user_id, user_id) for user_id in user_ids}


def _as_rule(row: ToolRuleRow, names_by_id: Mapping[str, str]) -> ToolRule:
    return ToolRule(
        id=row.id,
        pattern=row.pattern,
        verdict=row.verdict,
        groups=tuple(row.groups),
        except_groups=tuple(row.except_groups),
        clients=tuple(row.clients),
        per_minute=row.per_minute,
        approver_groups=tuple(row.approver_groups),
        passkey=row.passkey,
        users=tuple(row.users),
        user_names=tuple(sorted(names_by_id[user_id] for user_id in row.users)),
        when=tuple(row.when),
        unless=tuple(row.unless),
        record=tuple(row.record),
        remember=row.remember,
        vary=tuple(row.vary),
        per_day=row.per_day,
    )


def as_known(tool: Tool | Row[Any]) -> KnownTool:
    return msgspec.convert(tool, KnownTool, from_attributes=True)


def store_known(tool: Tool, known: KnownTool) -> None:
    for name, value in msgspec.to_builtins(known).items():
        setattr(tool, name, list(value) if isinstance(value, tuple) else value)


def describe_rule(db: Session, rule_id: str | None) -> str | None:
    """A rule in words, or its id if it has been removed."""
    row = db.get(ToolRuleRow, rule_id) if rule_id else None
    return str(as_rule(db, row)) if row else rule_id


def rules_of(db: Session, resource: Resource) -> tuple[ToolRule, ...]:
    """Its own, and those for all resources."""
    query = select(ToolRuleRow).where(ToolRuleRow.resource_id.in_((resource.id, short_names.ALL)))
    return tuple(as_rules(db, db.scalars(query.order_by(ToolRuleRow.pattern, ToolRuleRow.id)).all()))


def enforced_rules(db: Session, resource: Resource) -> tuple[ToolRule, ...]:
    """The stored rules, and those that a directory's groups have inherited."""
    return inherited_rules.with_inherited(db, rules_of(db, resource), resource.tool_default)


def load(db: Session, resource: Resource) -> Rulebook:
    known = select(Tool.name, *_KNOWN_TOOL_COLUMNS).where(Tool.resource_id == resource.id)
    return Rulebook(
        version=resource.tools_version,
        default=resource.tool_default,
        reviews_changes=resource.tool_changes == "review",
        awaits_first_list=resource.first_listed_at is None,
        rules=enforced_rules(db, resource),
        tools={row.name: as_known(row) for row in db.execute(known)},
    )


@cached(LRUCache(16), key=lambda db, resource: (resource.id, resource.tools_version), lock=threading.Lock())
def judge(db: Session, resource: Resource) -> Judge:
    """Do not call this after changing the rulebook in the same transaction."""
    return Judge(load(db, resource))


def has_rules(db: Session, resource: Resource) -> bool:
    """A default other than `allow` counts as a rule, and so does the review of changes."""
    return db.scalar(select(Resource.id).where(Resource.id == resource.id, _HAS_RULES)) is not None


def with_rules(db: Session) -> Sequence[Resource]:
    return db.scalars(select(Resource).where(Resource.tools_version != "", _HAS_RULES).order_by(Resource.key)).all()


def lock(db: Session, resource: Resource) -> None:
    """Call this before changing a resource's tools or rules, since its guards report changes too."""
    db.flush()
    db.refresh(resource, with_for_update={"key_share": True})


def mark_changed(db: Session, resource: Resource) -> None:
    """Make the resource's guards fetch its rulebook again."""
    resource.tools_version = secret.new_id()
    state.put(db, LAST_CHANGE, resource.tools_version)


def publish(db: Session, resource: Resource, rulebook: Rulebook) -> None:
    """Call this with the resource's new rulebook, when its rules may name other groups than before."""
    resource.tool_groups = sorted({name for rule in rulebook.rules for name in (*rule.groups, *rule.except_groups)})
    mark_changed(db, resource)


def mark_summaries_changed(db: Session) -> None:
    """Call this when a resource is added, or who may use one has changed."""
    state.put(db, LAST_CHANGE, secret.new_id())


def summaries(db: Session) -> dict[str, RulebookSummary]:
    """By the resource's key. The built-in rows are left out."""
    who = (Resource.admins_only, Resource.groups, Resource.second_factor, Resource.scopes, Resource.scope_groups)
    rules = (Resource.tools_version, _HAS_RULES.label("has_rules"), Resource.paused_at, Resource.pause_reason)
    found = {}
    for row in db.execute(select(Resource.key, *who, *rules).where(Resource.short_name.is_not(None))):
        pause_reason = None if row.paused_at is None else row.pause_reason
        found[row.key] = RulebookSummary(
            row.tools_version, bool(row.has_rules), pause_reason, is_open_to_all(row), _limited_scopes(row)
        )
    return found


def is_open_to_all(resource: Resource | Row[*tuple[Any, ...]]) -> bool:
    """Only such a resource has public tools."""
    has_only_limited_scopes = bool(resource.scopes) and _limited_scopes(resource) == list(resource.scopes)
    return not (resource.admins_only or resource.groups or resource.second_factor or has_only_limited_scopes)


def _limited_scopes(resource: Resource | Row[*tuple[Any, ...]]) -> list[str]:
    return [name for name in resource.scopes if resource.scope_groups.get(name)]


def public_tools(resource: Resource) -> list[str]:
    """Those that anyone may call, as far as its guard has said, and as far as no tool rule restricts them."""
    return resource.public_tools if is_open_to_all(resource) else []
