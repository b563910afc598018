"""Records: the audit log, notifications, and the one place where refusals are reported."""

import logging
from datetime import UTC, datetime

from cachetools import TTLCache
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.core.db.models import AuditEntry, Delivery, User, Webhook
from authsrv.core.records import attempts
from authsrv.protocol import jsontext, secret
from authsrv.protocol.errors import Refusal

log = logging.getLogger("authsrv.refusals")

SERVER, CLI = "server", "cli"
MAX_DELIVERIES = 1000
_just_logged: TTLCache[str, bool] = TTLCache(1000, 10, clock.ticks)


def actor(user: User) -> str:
    return f"user:{user.name}"


def audit(db: Session, actor: str, action: str, target: str, **details: object) -> None:
    """Written in the transaction that it describes, so both happen or neither does. Never pass a secret."""
    db.add(AuditEntry(actor=actor, action=action, target=target, details=details))


def notify(db: Session, kind: str, summary: str, only: str | None = None, **data: object) -> None:
    """Queue a message for every webhook. `text` is what chat services show."""
    now = clock.now()
    # Chat services read <...> as a link or a mention, and part of the summary is a stranger's.
    shown = summary.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    message = {
        "type": kind,
        "timestamp": datetime.fromtimestamp(int(now), UTC).isoformat(),
        "text": shown,
        "data": data,
    }
    for webhook_id in [only] if only else db.scalars(select(Webhook.id)).all():
        db.add(
            Delivery(
                webhook_id=webhook_id, body=jsontext.dumps(message).decode(), due_at=now, expires_at=now + 2 * 86400
            )
        )
        surplus = select(Delivery.id).order_by(Delivery.expires_at.desc()).offset(MAX_DELIVERIES)
        db.execute(delete(Delivery).where(Delivery.id.in_(surplus)))


def report(refusal: Refusal) -> str:
    """Tell the operator, in the log and the timeline, and return the reference by which they can find it."""
    trail = attempts.current.get() or attempts.Trail(lambda *_: secret.new())
    noted = trail.refused(refusal)
    if noted.reference not in _just_logged:
        _just_logged[noted.reference] = True
        line = " | ".join(f"{name}: {value}" for name, value in noted.facts.items())
        log.warning(
            "refused [%s] %s | %s",
            noted.reference,
            refusal.reason,
            line,
            extra={"fields": {"reference": noted.reference, "reason": refusal.reason}},
        )
    return noted.reference
