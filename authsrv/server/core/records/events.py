"""Writing audit entries, queueing webhook notifications and reporting refusals."""

import logging
from collections.abc import Sequence
from datetime import UTC, datetime
from fnmatch import fnmatchcase

from cachetools import TTLCache
from sqlalchemy import delete, insert, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import jsontext, secret
from authsrv.protocol.errors import Refusal
from authsrv.server.core.db.models import AuditEntry, Delivery, User, Webhook
from authsrv.server.core.records import attempts
from authsrv.server.core.records.differences import Difference

log = logging.getLogger("authsrv.refusals")

# The audit log's names for actors that are not users.
SERVER = "server"
CLI = "cli"
GUARD = "guard"

NOTIFIED = (
    "approval.decided",
    "approval.waiting",
    "call.limited",
    "client.changed",
    "group.pushed-again",
    "log.dropped",
    "review.pending",
    "server.failing",
    "server.recovered",
    "service.changed",
    "token.reused",
    "tool-rule.widened",
    "tool.changed",
    "tool.new",
)
"""The events that webhooks are told of. docs/alerts.md describes each."""
MAX_DELIVERIES = 1000
DELIVERY_LIFETIME = 2 * 86400
_recently_logged: TTLCache[str, bool] = TTLCache(1000, 10, clock.ticks)


def actor(user: User) -> str:
    return f"user:{user.name}"


def audit(db: Session, actor: str, action: str, target: str, **details: object) -> None:
    """Add an audit entry in the same transaction as the change that it describes. Never pass a secret."""
    db.add(AuditEntry(actor=actor, action=action, target=target, details=details, user=details.get("user")))


def audit_many(db: Session, actor: str, action: str, entries: Sequence[tuple[str, dict[str, object]]]) -> None:
    """Like `audit`, for many pairs of a target and its details."""
    rows = [{"actor": actor, "action": action, "target": target, "details": details} for target, details in entries]
    if rows:
        db.execute(insert(AuditEntry), rows)


def audit_change(
    db: Session, actor: str, action: str, target: str, difference: Difference, /, **details: object
) -> None:
    """Like `audit`, with each changed field under `changes`. If nothing changed, no entry is written."""
    if not difference.is_empty:
        audit(db, actor, action, target, **details, changes=difference.for_audit())


def listeners(db: Session, kind: str) -> list[str]:
    """The ids of the webhooks that get this event."""
    webhooks = db.execute(select(Webhook.id, Webhook.events).where(~Webhook.is_gone))
    return [id_ for id_, globs in webhooks if not globs or any(fnmatchcase(kind, glob) for glob in globs)]


def notify(db: Session, kind: str, summary: str, only: str | None = None, **data: object) -> None:
    """Queue a message for every webhook that gets this event, or just for the webhook whose id is `only`."""
    now = clock.now()
    # Chat services display `text`, and read <...> in it as a link or a mention. The summary may hold untrusted text.
    escaped_summary = summary.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    message = {
        "type": kind,
        "timestamp": datetime.fromtimestamp(int(now), UTC).isoformat(),
        "text": escaped_summary,
        "data": data,
    }
    webhook_ids = [only] if only else listeners(db, kind)
    for webhook_id in webhook_ids:
        body = jsontext.dumps(message).decode()
        db.add(Delivery(webhook_id=webhook_id, body=body, due_at=now, expires_at=now + DELIVERY_LIFETIME))
        queued = select(Delivery.id).where(Delivery.webhook_id == webhook_id)
        surplus = queued.order_by(Delivery.expires_at.desc()).offset(MAX_DELIVERIES)
        db.execute(delete(Delivery).where(Delivery.id.in_(surplus)))


def report(refusal: Refusal) -> str:
    """Record a refusal in the log and the timeline, and return the reference by which an operator can find it."""
    trail = attempts.current.get()
    if trail is None:  # Outside a request there is no timeline, so the reference is random.
        trail = attempts.Trail(mac=lambda *_: secret.new())
    step = trail.refused(refusal)
    if step.reference not in _recently_logged:
        _recently_logged[step.reference] = True
        line = " | ".join(f"{name}: {value}" for name, value in step.facts.items())
        log.warning(
            "refused [%s] %s | %s",
            step.reference,
            refusal.reason,
            line,
            extra={"fields": {"reference": step.reference, "reason": refusal.reason}},
        )
    return step.reference
