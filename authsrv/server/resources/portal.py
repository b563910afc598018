"""The portal's row, and which resources are its members.

The row gives the portal's tokens their audience. It has no settings, as each member's own are what count.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import urls
from authsrv.protocol.errors import Refusal
from authsrv.protocol.mcp.portal import MemberListing
from authsrv.server import resources
from authsrv.server.core.db.models import Grant, Resource, Tool
from authsrv.server.core.settings import Settings

NAME = "All your MCP servers"
_IS_MEMBER = (Resource.served_path.is_not(None) | Resource.portal) & (Resource.sign_in == "") & ~Resource.is_gone


def is_member(resource: Resource) -> bool:
    return (resource.served_path is not None or resource.portal) and not resource.sign_in and not resource.is_gone


def members(db: Session) -> Sequence[Resource]:
    return db.scalars(select(Resource).where(_IS_MEMBER).order_by(Resource.short_name)).all()


def is_needed(db: Session) -> bool:
    """Whether there are two members or more, or some client still uses the portal."""
    if (db.scalar(select(func.count()).where(_IS_MEMBER)) or 0) >= 2:
        return True
    live = (Grant.resource_id == resources.PORTAL, Grant.revoked_at.is_(None), Grant.expires_at > clock.now())
    return db.scalar(select(Grant.id).where(*live).limit(1)) is not None


def find(db: Session) -> Resource | None:
    """None while there is no portal."""
    row = db.get(Resource, resources.PORTAL)
    return row if row and is_needed(db) else None


def listings(db: Session, settings: Settings) -> list[MemberListing]:
    return [
        MemberListing(
            resource_id=member.id,
            short_name=str(member.short_name),
            url=member.url,
            label=member.name or str(member.short_name),
            is_served=member.is_served,
            allow_private=member.allow_private or is_on_this_machine(member.url, settings),
        )
        for member in members(db)
    ]


def members_with_tool(db: Session, name: str) -> Sequence[str]:
    return db.scalars(select(Tool.resource_id).join(Resource).where(_IS_MEMBER, Tool.name == name)).all()


def is_on_this_machine(url: str, settings: Settings) -> bool:
    """An authsrv that only this machine can use needs no switch to call a guard beside it."""
    return settings.issuer_url.is_loopback and urls.parse(url).is_loopback


def check_at_any_member(db: Session, resource: Resource | None, check: Callable[[Resource | None], None]) -> None:
    """Run a check that raises Refusal. For the portal, it is enough that it passes at one member."""
    is_portal = resource is not None and resource.id == resources.PORTAL
    candidates: Sequence[Resource | None] = members(db) if is_portal else ()
    *others, last = candidates or (resource,)
    for member in others:
        with suppress(Refusal):
            return check(member)
    return check(last)
