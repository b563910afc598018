"""The console's pages on tools, tool rules and calls, and the review queue, which has tools beside clients."""

from typing import Any

from sqlalchemy import func, select
from sqlalchemy.orm import Session
from starlette.responses import Response

from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp import calls
from authsrv.server import resources
from authsrv.server.core.db.models import LoggedCall, Resource, ToolRuleRow
from authsrv.server.manage import overview
from authsrv.server.manage.base.listing import Search
from authsrv.server.manage.servers import tools
from authsrv.server.manage.servers.resources import search_resources
from authsrv.server.tools import call_tallies, doubts, enforcement, rulebooks
from authsrv.server.web import failures
from authsrv.server.web.admin.console import Staff, asked, names_of, show_list, show_page, staff_router

router = staff_router()
_MAX_CHOICES = 250
_MAX_TOOLS_IN_QUEUE = 10


def _choices(db: Session) -> dict[str, Any]:
    return {"resources": search_resources(db, Search(limit=_MAX_CHOICES)).items}


@router.get("/tools")
async def list_tools(visitor: Staff) -> Response:
    return await show_list(visitor, "tools", lambda db, items: _choices(db))


@router.get("/tools/show")
async def show_tool(visitor: Staff) -> Response:
    def gather(db: Session) -> dict[str, Any]:
        tool = tools.detail(db, asked(visitor, "url"), asked(visitor, "name"))
        return {"tool": tool} | names_of(db, [tool])

    return await show_page(visitor, "tool", "tools", gather)


def _chosen_resource(db: Session, url: str) -> Resource | None:
    """The one that was asked for, or else the only one. An unknown one is reported by the list."""
    if not url:
        some = db.scalars(select(Resource).where(resources.REGISTERED).limit(2)).all()
        return some[0] if len(some) == 1 else None
    try:
        return resources.require_typed(db, url)
    except InputError:
        return None


@router.get("/tool-rules")
async def list_tool_rules(visitor: Staff) -> Response:
    test = {name: asked(visitor, name) for name in ("tool", "user", "client", "arguments")}

    def gather(db: Session, items: list[Any]) -> dict[str, Any]:
        resource = _chosen_resource(db, asked(visitor, "url"))
        values = _choices(db) | {"resource": resource, "test": test, "explanation": None, "problem": None}
        if resource is None:
            return values | {"unenforced": enforcement.in_doubt(db)}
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

    return await show_list(visitor, "tool-rules", gather)


@router.get("/calls")
async def list_calls(visitor: Staff) -> Response:
    def gather(db: Session, items: list[Any]) -> dict[str, Any]:
        deciding = select(ToolRuleRow).where(ToolRuleRow.id.in_({call.rule for call in items if call.rule}))
        return _choices(db) | {
            "oldest": db.scalar(select(func.min(LoggedCall.at))),
            "outcomes": calls.OUTCOMES,
            "rules": {rule.id: str(rule) for rule in rulebooks.as_rules(db, db.scalars(deciding).all())},
            "call_losses": call_tallies.losses(db, overview.DAYS),
        }

    return await show_list(visitor, "calls", gather)


@router.get("/reviews")
async def list_reviews(visitor: Staff) -> Response:
    def gather(db: Session, items: list[Any]) -> dict[str, Any]:
        held = tools.KIND.listing.read(db, tools.ToolSearch(held=True, limit=_MAX_TOOLS_IN_QUEUE))
        details = [tools.detail(db, tool.resource, tool.name) for tool in held.items]
        return {"held_tools": details, "more_tools": bool(held.next_cursor)} | names_of(db, [*items, *details])

    return await show_list(visitor, "reviews", gather)
