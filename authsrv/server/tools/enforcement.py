"""Whether a resource's guard enforces tool rules. authsrv knows only what guards have told it."""

from dataclasses import dataclass
from typing import Literal

from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import text
from authsrv.server.core.db.models import Resource
from authsrv.server.tools import rulebooks

SILENT_AFTER = 15 * 60
"""A guard that runs confirms every five minutes, and at its start."""
FORGOTTEN_AFTER = 7 * 86400
"""Until then, a silent guard is taken to be asleep, as on a platform that stops idle servers."""
_MENTION_OLD_GUARD_FOR = 86400
_ONLY_TOOLS = (
    "A guard or proxy of release 0.2.0 has reported. It judges only tools, so MCP resources, prompts and other methods "
    "pass unchecked and unlogged until you upgrade it. It denies every call that a rule with a condition, a daily "
    "limit or a user might restrict. This note goes within 15 minutes of an upgrade."
)
VERIFIER_STOPS = (
    "Its server has a Verifier, which cannot enforce tool rules, and so serves nothing while there is a rule, "
    "a default other than allow, or review. Use Guard or `authsrv proxy` in its place."
)
_WHAT_TO_DO = (
    "Give the guard the resource's secret (secret=, or AUTHSRV_RESOURCE_SECRET for the proxy), and restart it. "
    "Without the secret, it answers calls with 503 once there is a rule. "
    "A Verifier cannot enforce tool rules, and a guard of release 0.1.0 ignores them: use today's Guard or proxy."
)


@dataclass(frozen=True)
class EnforcementStatus:
    state: Literal["confirmed", "behind", "unconfirmed"]
    """`behind` is a running guard that has yet to fetch the current rules."""
    confirmed_at: float | None
    advice: str
    judges_only_tools: bool = False


def is_enforced(resource: Resource) -> bool:
    """True if the last guard that was heard from enforces tool rules."""
    return (resource.confirmed_at or 0) > max(resource.old_guard_heard_at or 0, clock.now() - FORGOTTEN_AFTER)


def can_limit_to_reading(resource: Resource) -> bool:
    """Whether a token for only tools that read would be held to that."""
    return resource.is_served or is_enforced(resource)


def has_verifier(resource: Resource) -> bool:
    """Whether a Verifier seems to check its tokens. Any caller can claim that, so a running guard's word wins."""
    heard_at = resource.verifier_heard_at or 0
    return heard_at > clock.now() - FORGOTTEN_AFTER and heard_at > (resource.confirmed_at or 0) + SILENT_AFTER


def judges_only_tools(resource: Resource) -> bool:
    """Whether a guard that lets MCP resources, prompts and other methods pass may still be running."""
    heard_at = resource.tools_only_guard_heard_at
    if heard_at is None or resource.served_path is not None:
        return False
    return heard_at == resource.confirmed_at or heard_at > clock.now() - SILENT_AFTER


def status(resource: Resource) -> EnforcementStatus:
    confirmed_at = resource.confirmed_at
    old_guard_heard_at = resource.old_guard_heard_at or 0
    old_guard = (
        f"A guard of release 0.1.0 reported {_ago(old_guard_heard_at)}. "
        "It ignores tool rules, so upgrade it if it still runs."
    )
    if has_verifier(resource):
        return EnforcementStatus("unconfirmed", confirmed_at, VERIFIER_STOPS)
    if old_guard_heard_at > (confirmed_at or 0):
        return EnforcementStatus("unconfirmed", confirmed_at, old_guard)
    if confirmed_at is None:
        return EnforcementStatus(
            "unconfirmed", None, f"No guard has confirmed that it enforces tool rules here. {_WHAT_TO_DO}"
        )
    ago = _ago(confirmed_at)
    if confirmed_at < clock.now() - SILENT_AFTER:
        advice = f"No guard has confirmed the tool rules since {ago}. If the server is running, check it. {_WHAT_TO_DO}"
        return EnforcementStatus("unconfirmed", confirmed_at, advice)

    warning = f" {old_guard}" if old_guard_heard_at > clock.now() - _MENTION_OLD_GUARD_FOR else ""
    only_tools = judges_only_tools(resource)
    if only_tools:
        warning += f" {_ONLY_TOOLS}"
    if resource.confirmed_version == resource.tools_version:
        return EnforcementStatus(
            "confirmed", confirmed_at, f"A guard confirmed the current tool rules {ago}.{warning}", only_tools
        )
    advice = f"A guard confirmed the earlier tool rules {ago}, and takes any change within 2 seconds."
    return EnforcementStatus("behind", confirmed_at, advice + warning, only_tools)


def in_doubt(db: Session) -> list[Resource]:
    """The resources that have tool rules, and no guard that is known to enforce them."""
    return [resource for resource in rulebooks.with_rules(db) if status(resource).state == "unconfirmed"]


def _ago(moment: float) -> str:
    return f"{text.describe_duration(max(clock.now() - moment, 1))} ago"
