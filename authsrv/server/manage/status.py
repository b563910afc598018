"""The installation on one screen: each MCP server, and whatever waits for an admin."""

from pydantic import BaseModel, Field
from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.protocol import text
from authsrv.protocol.mcp.health import Health, ServerState
from authsrv.server import resources
from authsrv.server.core.db.models import Resource
from authsrv.server.core.settings import Settings
from authsrv.server.manage import overview
from authsrv.server.manage.base.listing import Moment
from authsrv.server.tools import call_tallies, health


class ServerStatus(BaseModel):
    short_name: str
    url: str
    health: Health
    since: Moment | None
    why: str
    who: str = Field(description="Who may use it.")
    processes: int = Field(description="Of a command, on all replicas.")


class InstallationStatus(BaseModel):
    issuer: str
    servers: list[ServerStatus]
    waiting: list[str] = Field(description="What waits for an admin.")
    warnings: list[str]


def status(db: Session, settings: Settings) -> InstallationStatus:
    offered = db.scalars(select(Resource).where(resources.OFFERED).order_by(Resource.short_name)).all()
    states = health.states(db, offered)
    waiting = []
    if clients := overview.count_pending_reviews(db):
        waiting.append(f"Review {text.count(clients, 'client')}: `authsrv review list`.")
    if tools := overview.count_held_tools(db):
        waiting.append(f"Review {text.count(tools, 'tool')}: `authsrv tool list --held`.")
    return InstallationStatus(
        issuer=settings.issuer,
        servers=[_status_of(resource, states[resource.key]) for resource in offered],
        waiting=waiting,
        warnings=[*overview.installation_warnings(db, settings), *call_tallies.losses(db, overview.DAYS)],
    )


def _status_of(resource: Resource, state: ServerState) -> ServerStatus:
    return ServerStatus(
        short_name=str(resource.short_name),
        url=resource.url,
        health=state.health,
        since=state.since,
        why=state.why,
        who="admins" if resource.admins_only else ", ".join(resource.groups) or "everyone",
        processes=state.processes,
    )
