"""The console's lists of tools, tool rules, calls and access, for all servers, and the review queue.

A server's own page shows the same lists, so it uses the functions that gather their values.
"""

from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

import msgspec
from sqlalchemy import func, select
from sqlalchemy.orm import Session
from starlette.responses import Response

from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp import calls, tool_patterns, tool_rules
from authsrv.protocol.mcp.judge import Judge
from authsrv.protocol.mcp.targets import Target
from authsrv.protocol.mcp.tool_rules import Asker, ToolRule
from authsrv.server import resources
from authsrv.server.core.db.models import LoggedCall, Resource, ToolRuleRow
from authsrv.server.manage import overview
from authsrv.server.manage.base.listing import Search
from authsrv.server.manage.records import access
from authsrv.server.manage.servers import held_tools, tools
from authsrv.server.manage.servers.resources import search_resources
from authsrv.server.manage.servers.tools import ToolView
from authsrv.server.tools import call_tallies, doubts, enforcement, rulebooks
from authsrv.server.web import failures
from authsrv.server.web.admin.console import BACK, Staff, asked, names_of, show_list, show_page, staff_router
from authsrv.server.web.pages.visitor import Visitor

router = staff_router()
_MAX_CHOICES = 250


def _choices(db: Session) -> dict[str, Any]:
    return {"resources": search_resources(db, Search(limit=_MAX_CHOICES)).items}


@dataclass(frozen=True)
class WhoMayCall:
    verdict: str
    """For a user in no group, whom no rule names, if no condition applies."""
    rules: list[ToolRule]
    can_be_named: bool
    """Its name, as a rule's pattern, would mean this tool alone."""


def who_may_call(db: Session, resource: Resource, listed: list[ToolView]) -> dict[str, WhoMayCall]:
    """By each tool's name."""
    judge = Judge(rulebooks.load(db, resource))
    rules: dict[str, list[ToolRule]] = {tool.name: [] for tool in listed}
    for rule in sorted(judge.rulebook.rules, key=lambda rule: rule.verdict is None):
        for name in rules.keys() & judge.tools_matched_by(rule):
            rules[name].append(rule)
    unconditional = tuple(rule for rule in judge.rulebook.rules if not rule.has_conditions)
    judge = Judge(msgspec.structs.replace(judge.rulebook, rules=unconditional))
    anyone = Asker(frozenset(), "")
    return {
        name: WhoMayCall(judge.decide_at_best(Target("tool", name), anyone).verdict, matching, _can_be_named(name))
        for name, matching in rules.items()
    }


def _can_be_named(name: str) -> bool:
    """A server chooses its tools' names, and could call one `*` or `class:write`."""
    try:
        pattern = tool_rules.parse_pattern(name)
    except InputError:
        return False
    is_special = tool_patterns.is_glob(name) or name in tool_rules.CLASS_PATTERNS or Target.parse(name).kind != "tool"
    return pattern == name and not is_special


@router.get("/tools")
async def list_tools(visitor: Staff) -> Response:
    return await show_list(visitor, "tools", lambda db, items: _choices(db))


@router.get("/tools/show")
async def show_tool(visitor: Staff) -> Response:
    def gather(db: Session) -> dict[str, Any]:
        tool = tools.detail(db, asked(visitor, "url"), asked(visitor, "name"))
        resource = resources.require_typed(db, tool.resource)
        here = visitor.seal(f"/admin/tools/show?{urlencode({'url': tool.resource, 'name': tool.name})}", BACK)
        return {"tool": tool, "resource": resource, "who": who_may_call(db, resource, [tool])[tool.name], "here": here}

    return await show_page(visitor, "tool", "resources", gather)


def _chosen_resource(db: Session, url: str) -> Resource | None:
    """The one that was asked for, or else the only one. An unknown one is reported by the list."""
    if not url:
        some = db.scalars(select(Resource).where(resources.REGISTERED).limit(2)).all()
        return some[0] if len(some) == 1 else None
    try:
        return resources.require_typed(db, url)
    except InputError:
        return None


def rule_values(db: Session, visitor: Visitor, resource: Resource) -> dict[str, Any]:
    test = {name: asked(visitor, name) for name in ("tool", "user", "client", "arguments")}
    values = {"resource": resource, "test": test, "explanation": None, "problem": None}
    try:
        if test["tool"]:
            call = tools.TestedCall(
                url=resource.url,
                name=test["tool"],
                user=test["user"],
                client=test["client"],
                arguments=test["arguments"],
            )
            values["explanation"] = tools.explain(db, call)
    except InputError as error:
        values["problem"] = failures.sentence(error)
    return values | {"enforcement": enforcement.status(resource), "doubts": doubts.about(db, resource)}


@router.get("/tool-rules")
async def list_tool_rules(visitor: Staff) -> Response:
    def gather(db: Session, items: list[Any]) -> dict[str, Any]:
        if resource := _chosen_resource(db, asked(visitor, "url")):
            return _choices(db) | rule_values(db, visitor, resource)
        return _choices(db) | {"resource": None, "unenforced": enforcement.in_doubt(db)}

    return await show_list(visitor, "tool-rules", gather)


def call_values(db: Session, items: list[Any], resource: Resource | None = None) -> dict[str, Any]:
    deciding = select(ToolRuleRow).where(ToolRuleRow.id.in_({call.rule for call in items if call.rule}))
    return {
        "oldest": db.scalar(select(func.min(LoggedCall.at))),
        "outcomes": calls.OUTCOMES,
        "rules": {rule.id: str(rule) for rule in rulebooks.as_rules(db, db.scalars(deciding).all())},
        "call_losses": call_tallies.losses(db, overview.DAYS, resource),
    }


@router.get("/calls")
async def list_calls(visitor: Staff) -> Response:
    return await show_list(visitor, "calls", lambda db, items: _choices(db) | call_values(db, items))


@router.get("/access")
async def list_access(visitor: Staff) -> Response:
    return await show_list(
        visitor, "access", lambda db, items: _choices(db) | {"unused_days": access.UNUSED_AFTER_DAYS}
    )


@router.get("/reviews")
async def list_reviews(visitor: Staff) -> Response:
    def gather(db: Session, items: list[Any]) -> dict[str, Any]:
        queue = held_tools.queue(db)
        return {"queue": queue, "here": visitor.seal("/admin/reviews", BACK)} | names_of(
            db, [*items, *queue.alike, *queue.others]
        )

    return await show_list(visitor, "reviews", gather)
