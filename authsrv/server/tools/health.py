"""How each MCP server is doing, from what the running proxies and the guards have said."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol.mcp.health import ServerState
from authsrv.server.core.db.models import ProxyReport, Resource
from authsrv.server.tools import enforcement

REPORT_EVERY = 10
_REPORT_LASTS = 3 * REPORT_EVERY
_WORST_FIRST = ("failing", "ready", "needs sign-in", "unknown")
"""A user's call that has worked on one replica shows more than another replica's probe."""


def store_report(db: Session, report_id: str, file_mistake: str, servers: dict[str, ServerState]) -> None:
    expires_at = clock.now() + _REPORT_LASTS
    states = msgspec.to_builtins(servers)
    db.merge(ProxyReport(id=report_id, file_mistake=file_mistake, servers=states, expires_at=expires_at))


def withdraw_report(db: Session, report_id: str) -> None:
    db.execute(delete(ProxyReport).where(ProxyReport.id == report_id))


def file_mistakes(db: Session) -> list[str]:
    current = select(ProxyReport.file_mistake).where(ProxyReport.expires_at > clock.now())
    return sorted(set(filter(None, db.scalars(current))))


def is_served_from_file(db: Session, resource_key: str) -> bool:
    """By any running authsrv, whether or not the resource is registered."""
    return any(report.get(resource_key, {}).get("is_from_file") for report in _current_reports(db))


def _current_reports(db: Session) -> Sequence[dict[str, Any]]:
    return db.scalars(select(ProxyReport.servers).where(ProxyReport.expires_at > clock.now())).all()


def states(db: Session, resources: Iterable[Resource]) -> dict[str, ServerState]:
    """By each resource's key."""
    reports = _current_reports(db)
    found = {}
    for resource in resources:
        said = [msgspec.convert(report[resource.key], ServerState) for report in reports if resource.key in report]
        state = _of_served(said) if resource.is_served else _of_guarded(resource)
        if resource.paused_at is not None:
            state = replace(state, health="paused", since=resource.paused_at, why=resource.pause_reason)
        found[resource.key] = state
    return found


def _of_served(said: Sequence[ServerState]) -> ServerState:
    if not said:
        return ServerState(why="It is starting, or authsrv is not running.")
    worst = min(said, key=lambda state: (_WORST_FIRST.index(state.health), state.since or 0))
    return replace(worst, processes=sum(state.processes for state in said))


def _of_guarded(resource: Resource) -> ServerState:
    if resource.is_gone:
        return ServerState(why="It is not in the file that authsrv serves.")
    if max(resource.heard_at or 0, resource.confirmed_at or 0) > clock.now() - enforcement.SILENT_AFTER:
        return ServerState("ready")
    if resource.confirmed_at is not None:
        return ServerState("failing", resource.confirmed_at, "Its guard is silent, so it is stopped or asleep.")
    return ServerState(why="Only a guard that has the resource's secret reports.")
