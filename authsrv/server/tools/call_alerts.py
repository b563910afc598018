"""Telling webhooks of calls that hit a limit, and of calls that the log has lost."""

from collections import Counter
from collections.abc import Sequence

from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import text
from authsrv.server.core.db.models.records import CallRow
from authsrv.server.core.records import alerts, events
from authsrv.server.tools import call_shares, rulebooks

MAX_CALLERS = 20
"""In an hour. Any more share one message, so that a crowd cannot push other events out of the queue."""
_DAY = 86400


def limited(db: Session, resource_url: str, calls: Sequence[CallRow]) -> None:
    event = "call.limited"
    if not calls or not events.listeners(db, event):
        return
    latest = {call.subject: call for call in calls}
    for subject, times in sorted(Counter(call.subject for call in calls).items()):
        call = latest[subject]
        caller = call.user or subject
        about = f"{resource_url} {subject}"
        rule = rulebooks.describe_rule(db, call.rule)
        summary = f"At {resource_url}, {caller} has hit a limit by calling {text.clean(call.tool, 80)}: {rule}."
        if not alerts.is_quiet(db, event, about) and alerts.count_quiet(db, event) >= MAX_CALLERS:
            about = "any other caller"
            summary += f" Over {MAX_CALLERS} callers have hit one in the last hour, so further ones are not named."
        data = {"caller": caller, "client_id": call.client_id, "tool": call.tool, "rule": call.rule}
        alerts.send(db, event, about, summary, times=times, quiet_for=alerts.QUIET_FOR, resource=resource_url, **data)


def dropped(db: Session, resource_url: str, count: int, users: Sequence[str]) -> None:
    if not events.listeners(db, "log.dropped"):
        return
    whose = f", among them calls of {text.clean(', '.join(users), 200)}" if users else ""
    summary = f"The guard of {resource_url} has dropped {text.count(count, 'call')}, which the log lacks{whose}."
    alerts.send(db, "log.dropped", resource_url, summary, times=count, resource=resource_url, users=users)


def has_unannounced_overflow(db: Session) -> bool:
    if not events.listeners(db, "log.dropped") or alerts.is_quiet(db, "log.dropped", "full"):
        return False
    return bool(call_shares.pushed_out_since(db, clock.now() - alerts.QUIET_FOR))


def announce_overflow(db: Session) -> None:
    """A full log stays full, so this is sent once a day."""
    if has_unannounced_overflow(db):
        users = [name for name, _ in call_shares.pushed_out_since(db, clock.now() - alerts.QUIET_FOR).most_common(10)]
        summary = (
            f"The call log is full, and is losing the oldest calls of {text.clean(', '.join(users), 200)}. "
            "To keep more, raise AUTHSRV_CALL_MAX_ROWS."
        )
        alerts.send(db, "log.dropped", "full", summary, quiet_for=_DAY, resource=None, users=users)
