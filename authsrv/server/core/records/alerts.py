"""Events that can repeat without end. The first is sent to webhooks at once, and its repeats are only counted."""

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import secret, text
from authsrv.server.core.db.models import Alert
from authsrv.server.core.db.statements import dialect_insert
from authsrv.server.core.records import events

QUIET_FOR = 3600
_REPEATS_KEPT_FOR = 86400


def _id(event: str, about: str) -> str:
    return secret.digest(f"{event} {about}")


def is_quiet(db: Session, event: str, about: str) -> bool:
    """Whether it was sent so lately that another would be merged."""
    return db.scalar(select(Alert.id).where(Alert.id == _id(event, about), Alert.quiet_until > clock.now())) is not None


def count_quiet(db: Session, event: str) -> int:
    return db.scalar(select(func.count()).where(Alert.event == event, Alert.quiet_until > clock.now())) or 0


def send(
    db: Session, event: str, about: str, summary: str, *, times: int = 1, quiet_for: int = QUIET_FOR, **data: object
) -> bool:
    """Return True if it is sent. `about` says which events are alike, and `times` how many this one stands for."""
    now = clock.now()
    alert_id = _id(event, about)
    new = dialect_insert(db, Alert).values(id=alert_id, event=event, quiet_until=0, repeats=0, expires_at=now)
    # The update changes nothing. It locks the row, which could otherwise be swept before it is read.
    db.execute(new.on_conflict_do_update(index_elements=[Alert.id], set_={"event": event}))
    alert = db.get_one(Alert, alert_id, with_for_update=True, populate_existing=True)
    is_sent = alert.quiet_until <= now
    if is_sent:
        if alert.repeats:
            summary += f" It happened {text.count(alert.repeats, 'more time')} after the last message."
        summary += f" Repeats are not sent for {text.describe_duration(quiet_for)}."
        events.notify(db, event, summary, None, **data, count=times, merged=alert.repeats)
        alert.repeats = 0
        alert.quiet_until = now + quiet_for
        alert.expires_at = alert.quiet_until + _REPEATS_KEPT_FOR
    else:
        alert.repeats += times
    db.flush()
    return is_sent
