"""Offering the groups, resources, scopes and arguments that exist, so that a form's user picks them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import islice

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp import tool_rules
from authsrv.protocol.mcp.judge import Judge
from authsrv.protocol.mcp.tool_rules import Rulebook, ToolRule
from authsrv.protocol.mcp.tools import MAX_TOOLS
from authsrv.server import resources
from authsrv.server.core.db.models import Group, Provider, Resource, Tool, User
from authsrv.server.core.db.statements import among
from authsrv.server.core.records import events
from authsrv.server.tools import rulebooks
from authsrv.server.web.admin import forms
from authsrv.server.web.admin.forms import Field, Option

MAX_OPTIONS = 250
"""Any others must be typed."""
# The policy's options are declared below `manage`, where there is no `Form` to annotate them with.
_PICKS_BY_NAME = {"second_factor_groups": "groups"}


def with_options(db: Session, fields: list[Field]) -> list[Field]:
    own_scopes = [forms.parse_pair(line)[0] for field in fields if field.widget == "pairs" for line in field.lines]
    values = {field.name: field.value.strip() for field in fields}
    arguments = cache(partial(_arguments, db, values.get("url", ""), values.get("pattern", "")))
    offered = []
    for field in fields:
        picks = field.layout.picks or _PICKS_BY_NAME.get(field.name, "")
        if picks == "conditions":  # Its options are for making a new one.
            offered.append(replace(field, options=arguments()))
            continue
        options = arguments() if picks == "arguments" else list(islice(_options(db, picks, own_scopes), MAX_OPTIONS))
        offered.append(replace(field, options=_ticked(field, options)) if options else field)
    return offered


def _options(db: Session, picks: str, own_scopes: Sequence[str]) -> Iterator[Option]:
    if picks == "groups":
        yield from (Option(group.name, group.name, group.description) for group in groups(db))
    elif picks == "users":
        people = db.execute(select(User.name, User.display_name).order_by(User.name_key).limit(MAX_OPTIONS))
        yield from (Option(name, name, display_name) for name, display_name in people)
    elif picks == "events":
        yield from (Option(name, name) for name in events.NOTIFIED)
    elif picks == "apps":
        apps = db.scalars(select(Provider).where(Provider.login_url != "").order_by(Provider.name))
        yield from (Option(app.name, app.label) for app in apps)
    elif picks == "resources":
        yield from (Option(one.key, one.label, one.url if one.name else "") for one in _resources(db))
    elif picks == "resources or all":
        yield Option(resources.ALL, "All MCP servers, later ones too")
        yield from _options(db, "resources", own_scopes)
    elif picks == "scopes":
        described = {name: words for resource in _resources(db) for name, words in resource.scopes.items()}
        yield from (Option(name, name, described[name]) for name in sorted(described))
    elif picks == "own scopes":
        yield from (Option(name, name) for name in own_scopes)
    elif picks == "scope groups":
        offered = groups(db)[: MAX_OPTIONS // max(len(own_scopes), 1)]
        for scope in own_scopes:
            yield from (Option(f"{scope} = {group.name}", group.name, heading=scope) for group in offered)
    elif picks == "resource scopes":
        for resource in _resources(db):
            for scope in resource.scopes or [""]:
                yield Option(f"{resource.key} = {scope}".strip(), scope or "All of it", heading=resource.label)


def _arguments(db: Session, url: str, pattern: str) -> list[Option]:
    """Of the tools that the rule matches. Until it says which those are, of all tools."""
    query = select(Tool.name, Tool.arguments).order_by(Tool.resource_id, Tool.name).limit(MAX_TOOLS)
    with suppress(InputError):
        resource = resources.require_typed(db, url)
        query = query.where(Tool.resource_id == resource.id)
        rule = ToolRule("", tool_rules.parse_pattern(pattern))
        judge = Judge(Rulebook(rules=(rule,), tools=rulebooks.load(db, resource).tools))
        query = query.where(among(db, Tool.name, judge.tools_matched_by(rule)))
    tools_by_path: dict[str, list[str]] = {}
    for name, declared in db.execute(query):
        for path in declared or ():
            tools_by_path.setdefault(path, []).append(name)
    return [
        Option(path, path, f"Of {', '.join(names[:3])}{f' and {len(names) - 3} more' if names[3:] else ''}")
        for path, names in sorted(tools_by_path.items())[:MAX_OPTIONS]
    ]


def groups(db: Session) -> Sequence[Group]:
    return db.scalars(select(Group).order_by(Group.name).limit(MAX_OPTIONS)).all()


def _resources(db: Session) -> Sequence[Resource]:
    return db.scalars(select(Resource).where(resources.REGISTERED).order_by(Resource.key).limit(MAX_OPTIONS)).all()


def _ticked(field: Field, options: list[Option]) -> list[Option]:
    """Tick the field's values, and put those first. A value that is not on offer is added, so that it is not lost."""
    values = field.items
    known = {option.value for option in options}
    unlisted = [Option(value, value, ticked=True) for value in values if value not in known]
    listed = [replace(option, ticked=option.value in values) for option in options]
    return unlisted + sorted(listed, key=lambda option: (option.heading, not option.ticked))
