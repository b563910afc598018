"""Whether a resource's guard enforces tool rules. authsrv knows only what guards have told it."""

from dataclasses import dataclass
from typing import Literal

from authsrv import clock
from authsrv.core.db.models import Resource
from authsrv.protocol import text

_MENTION_OLD_GUARD_FOR = 86400
_NONE_HAS_CONFIRMED = (
    "No guard has confirmed that it enforces this resource's tool rules. "
    "Give the guard the resource's secret (secret=, or AUTHSRV_RESOURCE_SECRET for the proxy), and restart it: "
    "without the secret it answers calls with 503 once there is a rule. "
    "A guard of release 0.1.0 and a Verifier ignore tool rules, so upgrade the one, or replace the other with Guard."
)


@dataclass(frozen=True)
class Status:
    state: Literal["confirmed", "behind", "unconfirmed"]
    """`behind` is an enforcing guard that has not yet fetched the current rules, as when it has had no request."""
    confirmed_at: float | None
    advice: str


def is_enforced(resource: Resource) -> bool:
    """True if the last guard that was heard from enforces tool rules."""
    return (resource.confirmed_at or 0) > (resource.old_guard_heard_at or 0)


def status(resource: Resource) -> Status:
    if not is_enforced(resource):
        advice = _of_old_guard(resource) if resource.old_guard_heard_at else _NONE_HAS_CONFIRMED
        return Status("unconfirmed", resource.confirmed_at, advice)
    ago = _ago(resource.confirmed_at)
    had_old_guard_lately = (resource.old_guard_heard_at or 0) > clock.now() - _MENTION_OLD_GUARD_FOR
    warning = f" {_of_old_guard(resource)}" if had_old_guard_lately else ""
    if resource.confirmed_version == resource.tools_version:
        return Status("confirmed", resource.confirmed_at, f"A guard confirmed the current tool rules {ago}.{warning}")
    advice = (
        f"A guard confirmed the earlier tool rules {ago}. "
        "It takes the current ones within 2 seconds or, if it is idle, before its next call."
    )
    return Status("behind", resource.confirmed_at, advice + warning)


def _of_old_guard(resource: Resource) -> str:
    return (
        f"A guard of release 0.1.0 reported {_ago(resource.old_guard_heard_at)}. "
        "It ignores tool rules, so upgrade it if it still runs."
    )


def _ago(moment: float | None) -> str:
    return f"{text.describe_duration(max(clock.now() - (moment or 0), 1))} ago"
