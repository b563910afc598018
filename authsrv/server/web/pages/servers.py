"""The MCP servers that a user may use, and how to connect to each."""

from fastapi import APIRouter
from starlette.responses import Response

from authsrv.protocol import text
from authsrv.protocol.mcp import anonymous
from authsrv.server.access import reach
from authsrv.server.clients import lookup
from authsrv.server.manage.servers import snippets
from authsrv.server.resources import portal
from authsrv.server.selfservice import approvals
from authsrv.server.tools import recording, rulebooks
from authsrv.server.web import requests
from authsrv.server.web.pages.sign_in import ask_to_sign_in_as_before
from authsrv.server.web.pages.visitor import AnyVisitor

router = APIRouter()
_PAGE_SIZE = 50


@router.get("/servers")
async def show(visitor: AnyVisitor) -> Response:
    if visitor.user is None:
        return await ask_to_sign_in_as_before(visitor, "/servers")
    query = requests.query(visitor.request)
    words = text.clean(query.get("q") or "")
    read = visitor.instance.database.read
    usable = [entry for entry in await read(reach.of, visitor.user) if entry.access.allowed]
    members = [entry.resource for entry in usable if portal.is_member(entry.resource)]
    matching = [entry for entry in usable if _mentions(entry, words)]
    keys = [entry.resource.key for entry in matching]
    start = keys.index(query.require("from")) if query.get("from") in keys else 0
    end = start + _PAGE_SIZE
    return visitor.page(
        "servers.html",
        servers=matching[start:end],
        total=len(usable),
        to_decide=await read(approvals.count_to_decide, visitor.user),
        recorded=await read(recording.for_user, visitor.user, [entry.resource.id for entry in matching[start:end]]),
        portal=await read(portal.find) if members and not words and not start else None,
        members=sorted(members, key=lambda member: str(member.short_name)),
        words=words,
        next_key=keys[end] if end < len(keys) else None,
        steps_for=snippets.to_connect,
        public_tools=rulebooks.public_tools,
        sign_in_url=anonymous.sign_in_url,
        label=lookup.label,
    )


def _mentions(entry: reach.Reach, words: str) -> bool:
    resource = entry.resource
    return words.casefold() in f"{resource.name} {resource.description} {resource.url}".casefold()
