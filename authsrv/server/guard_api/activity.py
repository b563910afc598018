"""What guards report: the first tool call of a grant, and their refusals."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, OnErrorOmit
from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.server.access import entitlement
from authsrv.server.core.db.models import Grant, Resource
from authsrv.server.core.instance import Instance
from authsrv.server.core.records.attempts import Trail

ReportedReason = Literal[
    "wrong audience",
    "missing scope",
    "unlisted operation",
    "foreign origin",
    "share used up",
    "command failed",
    "stray output",
    "path denied",
    "process limit",
]
Words = Annotated[str, Field(max_length=1000)]


class Event(BaseModel):
    gid: Annotated[str, Field(pattern="^[0-9a-f]{24}$")] | None = None
    reason: ReportedReason | None = None
    description: Words = ""
    remedy: Words = ""
    detail: Words = ""
    sent: Words = ""
    expected: Words = ""


class ActivityReport(BaseModel):
    events: Annotated[list[OnErrorOmit[Event]], Field(max_length=50)]
    """An event that this release cannot read is left out, since the guard may be of a later one."""
    knows_tool_rules: bool = False
    """A guard of release 0.1.0 does not send this."""


def receive(
    db: Session, instance: Instance, resource: Resource, report: ActivityReport, *, is_built_in: bool
) -> list[Trail]:
    resource.heard_at = clock.now()
    if not is_built_in:  # Another guard has taken it over.
        resource.is_gone = False
    if not report.knows_tool_rules:
        resource.old_guard_heard_at = resource.heard_at
    trails = []
    for event in report.events:
        grant = db.scalar(select(Grant).where(Grant.public_id == event.gid)) if event.gid else None
        trail = Trail(instance.keys.mac, resource=resource.url)
        # A resource speaks only of its own grants, or of a token that was brought to it by mistake.
        if grant and (grant.resource_id == resource.id or event.reason == "wrong audience"):
            trail.attempt_id = grant.attempt_id
            trail.user = grant.user_name
            trail.client_id = grant.client_id
            trail.resource = grant.resource.url
            if event.reason == "missing scope":
                event.remedy = _remedy_by_group(grant, event.expected.split()) or event.remedy
        elif event.reason is None:
            continue
        trail.note("guard" if event.reason else "tool call", event.model_dump(exclude={"gid", "reason"}), event.reason)
        trails.append(trail)
    return trails


def _remedy_by_group(grant: Grant, needed: list[str]) -> str | None:
    """A guard does not know that a scope needs a group, so it advises connecting again, which cannot help."""
    if grant.user is None:
        return None
    for scope in needed:
        if groups := entitlement.groups_lacking(grant.resource.scope_groups, scope, grant.user.groups):
            return (
                f"{scope} is only for the group {' or '.join(groups)}. Add the user to it, and have them connect again."
            )
    return None
