"""Telling webhooks when an MCP server begins to fail, and when it has recovered."""

import re

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol.mcp.health import ServerState
from authsrv.server.core.db.models import Resource
from authsrv.server.core.records import alerts, events
from authsrv.server.core.uptime import Uptime
from authsrv.server.resources import OFFERED
from authsrv.server.tools import enforcement, health

FLAPPING_WITHIN = 15 * 60
"""A server that fails again so soon is announced only once this has passed, and only if it still fails."""
_URL_PATH = re.compile(r"(https?://[^/\s]+)/\S*[^\s:.,]")
"""Some hosted servers have their key in the path."""


def find_news(db: Session, uptime: Uptime) -> list[tuple[Resource, ServerState]]:
    """The servers whose health is not what webhooks were last told."""
    if not events.listeners(db, "server.failing") and not events.listeners(db, "server.recovered"):
        return []
    offered = db.scalars(select(Resource).where(OFFERED).order_by(Resource.id)).all()
    states = health.states(db, offered)
    # No guard could report while authsrv was down, so silence means nothing at first.
    has_heard_guards = uptime.since(db, clock.now() - enforcement.SILENT_AFTER - 1) > enforcement.SILENT_AFTER
    news = []
    for resource in offered:
        state = states[resource.key]
        if resource.announced_failing:
            is_news = state.health in ("ready", "needs sign-in")
        else:
            is_failing = state.health == "failing" and (resource.is_served or has_heard_guards)
            is_news = is_failing and not alerts.is_quiet(db, "server.failing", resource.id)
        if is_news:
            news.append((resource, state))
    return news


def announce(db: Session, resource: Resource, state: ServerState) -> None:
    """Of any concurrent callers, exactly one sends the message."""
    is_failing = state.health == "failing"
    unannounced = update(Resource).where(Resource.id == resource.id, Resource.announced_failing != is_failing)
    if db.scalar(unannounced.values(announced_failing=is_failing).returning(Resource.id)) is None:
        return
    if not is_failing:
        summary = f"{resource.label} works again."
        events.notify(db, "server.recovered", summary, resource=resource.url, short_name=resource.short_name)
        return
    why = _URL_PATH.sub(r"\1", state.why)
    alerts.send(
        db,
        "server.failing",
        resource.id,
        f"{resource.label} is failing. {why}",
        quiet_for=FLAPPING_WITHIN,
        resource=resource.url,
        short_name=resource.short_name,
        why=why,
    )
