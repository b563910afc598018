"""Pausing a resource. Its guards learn of that from the revocation list, and its grants stay."""

from authsrv import clock
from authsrv.protocol import text
from authsrv.server.core.db.models import Resource
from authsrv.server.core.records import differences
from authsrv.server.manage.base.operation import Operation
from authsrv.server.tools import enforcement, rulebooks


def pause(op: Operation, resource: Resource, reason: str) -> None:
    """Pausing it again only replaces the reason, if one is given."""
    rulebooks.lock(op.db, resource)
    _set(op, resource, "resource.pause", resource.paused_at or clock.now(), text.clean(reason) or resource.pause_reason)
    if resource.is_served:
        return
    if enforcement.judges_only_tools(resource):
        op.notes.append("Its guard is of release 0.2.0. That refuses every new call to a tool, and stops nothing else.")
    elif not enforcement.is_enforced(resource):
        op.notes.append(
            "authsrv cannot tell what checks its tokens. A guard of release 0.1.0, a Verifier of 0.2.0 and a check of "
            "your own do not see a pause. To stop one of those, revoke the grants."
        )


def resume(op: Operation, resource: Resource) -> None:
    rulebooks.lock(op.db, resource)
    if resource.paused_at is None:
        op.notes.append("It was not paused.")
    _set(op, resource, "resource.resume", None, "")


def _set(op: Operation, resource: Resource, action: str, paused_at: float | None, reason: str) -> None:
    before = _settings(resource)
    if op.set_fields(resource, {"paused_at": paused_at, "pause_reason": reason}):
        rulebooks.mark_changed(op.db, resource)
        op.changed(action, resource.url, differences.between("resource", resource.url, before, _settings(resource)))


def _settings(resource: Resource) -> dict[str, object]:
    return {"paused": resource.paused_at is not None, "reason": resource.pause_reason}
