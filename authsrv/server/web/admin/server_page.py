"""The console's page about one MCP server. Each of its tabs has a function here, and a template."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from sqlalchemy import func, select
from sqlalchemy.orm import Session
from starlette.responses import Response

from authsrv.protocol.errors import NotFoundError
from authsrv.server import resources
from authsrv.server.clients import rulebook
from authsrv.server.core.db.models import Grant, Resource, Tool
from authsrv.server.manage import overview
from authsrv.server.manage.base.listing import Search
from authsrv.server.manage.records import access, grants
from authsrv.server.manage.servers import snippets
from authsrv.server.resources import built_in, portal, stored
from authsrv.server.tools import call_tallies, enforcement, health, rulebooks
from authsrv.server.web.admin import pickers, tool_pages
from authsrv.server.web.admin.console import BACK, Staff, asked, list_values, names_of, page, search_of, staff_router
from authsrv.server.web.pages.visitor import Visitor

router = staff_router()
_MAX_LISTED = 8


def _list(db: Session, visitor: Visitor, name: str, **fixed: str) -> dict[str, Any]:
    return list_values(db, name, search_of(visitor, name), **fixed)


def _health(db: Session, visitor: Visitor, server: Resource) -> dict[str, Any]:
    in_use = grants.live_page(db, Search(limit=_MAX_LISTED), [Grant.resource_id == server.id])
    return {
        "in_use": in_use,
        "has_rules": rulebooks.has_rules(db, server),
        "enforcement": enforcement.status(server),
        "call_days": call_tallies.days(db, overview.DAYS, server),
        "call_losses": call_tallies.losses(db, overview.DAYS, server),
        "snippets": snippets.to_guard(visitor.instance.settings.issuer, server),
        "upstream": built_in.upstreams_by_key.get(server.key),
        "services": stored.services_of(db, server) if server.upstream else [],
    } | names_of(db, in_use.items)


def _tools(db: Session, visitor: Visitor, server: Resource) -> dict[str, Any]:
    values = _list(db, visitor, "tools", url=server.url)
    who = tool_pages.who_may_call(db, server, values["items"])
    return values | {
        "who": who,
        "has_rules": rulebooks.has_rules(db, server),
        "enforcement": enforcement.status(server),
    }


def _rules(db: Session, visitor: Visitor, server: Resource) -> dict[str, Any]:
    return _list(db, visitor, "tool-rules", url=server.url) | tool_pages.rule_values(db, visitor, server)


def _access(db: Session, visitor: Visitor, server: Resource) -> dict[str, Any]:
    book = rulebook.load(db)
    rules = [rule for rule in book.all() if server.key in rule.resources]
    values = _list(db, visitor, "access", resource=server.url)
    return values | {
        "is_open_to_all": rulebooks.is_open_to_all(server),
        "is_member": portal.is_member(server) and portal.find(db) is not None,
        "default_verdict": server.default_verdict or book.options.default,
        "rules": rules[:_MAX_LISTED],
        "more_rules": len(rules[_MAX_LISTED:]),
        "groups": pickers.groups(db),
        "read_only_groups": _read_only_groups(db, server),
        "unused_days": access.UNUSED_AFTER_DAYS,
        **names_of(db, [server, *rules[:_MAX_LISTED]]),
    }


def _read_only_groups(db: Session, server: Resource) -> list[str]:
    denying = [
        rule for rule in rulebooks.rules_of(db, server) if (rule.pattern, rule.verdict) == ("class:write", "deny")
    ]
    plain = [rule for rule in denying if not (rule.has_conditions or rule.users or rule.clients or rule.except_groups)]
    return sorted({name for rule in plain for name in rule.groups})


def _calls(db: Session, visitor: Visitor, server: Resource) -> dict[str, Any]:
    values = _list(db, visitor, "calls", resource=server.url)
    return values | tool_pages.call_values(db, values["items"], server)


def _connect(db: Session, visitor: Visitor, server: Resource) -> dict[str, Any]:
    return {"steps": snippets.to_connect(server), "portal": portal.find(db) if portal.is_member(server) else None}


@dataclass(frozen=True)
class Tab:
    label: str
    template: str
    gather: Callable[[Session, Visitor, Resource], dict[str, Any]]


TABS = {
    "": Tab("Health", "server/health", _health),
    "tools": Tab("Tools", "server/tools", _tools),
    "rules": Tab("Rules", "tool-rules", _rules),
    "access": Tab("Who may use it", "server/access", _access),
    "calls": Tab("Calls", "calls", _calls),
    "connect": Tab("How to connect", "server/connect", _connect),
}


async def _show(visitor: Visitor, typed: str, tab: str) -> Response:
    if tab not in TABS:
        raise NotFoundError("there is nothing at this address")

    def gather(db: Session) -> dict[str, Any]:
        server = resources.require_typed(db, typed)
        values = TABS[tab].gather(db, visitor, server)
        kept = urlencode(values.get("filters", {}) | _cursor_of(values))
        here = f"/admin/servers/{server.short_name}/{tab}?{kept}".removesuffix("?").removesuffix("/")
        return values | {
            "server": server,
            "tab": tab,
            "tabs": TABS,
            "state": health.states(db, [server])[server.key],
            "held": db.scalar(select(func.count()).where(Tool.resource_id == server.id, Tool.held)),
            "here": visitor.seal(here, BACK),
            # For a form that can change the short name.
            "here_by_url": visitor.seal(f"/admin/resources/show?{urlencode({'url': server.url, 'tab': tab})}", BACK),
        }

    return page(visitor, TABS[tab].template, "resources", **await visitor.instance.database.read(gather))


def _cursor_of(values: dict[str, Any]) -> dict[str, str]:
    return {"cursor": values["search"].cursor} if "search" in values and values["search"].cursor else {}


@router.get("/servers/{short_name}")
async def show_first_tab(visitor: Staff, short_name: str) -> Response:
    return await _show(visitor, short_name, "")


@router.get("/servers/{short_name}/{tab}")
async def show_tab(visitor: Staff, short_name: str, tab: str) -> Response:
    return await _show(visitor, short_name, tab)


@router.get("/resources/show")
async def show_by_url(visitor: Staff) -> Response:
    return await _show(visitor, asked(visitor, "url"), asked(visitor, "tab"))
