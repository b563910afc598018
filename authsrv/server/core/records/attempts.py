"""Collecting the steps that the current request adds to its attempt's timeline.

Request handlers call `about` to say whom the request concerns, and `passed` for each step that succeeds. Refusals are
added by `events.report`. The `timeline` module stores the result.
"""

import re
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field

from authsrv import clock
from authsrv.protocol import secret, text
from authsrv.protocol.errors import Refusal

_SECRET = re.compile(r"authsrv_[a-z]+_[\w.-]{20,}|eyJ[\w-]+\.[\w.-]+")


def redact(unverified: str) -> str:
    """Remove our secrets and any JWTs from text. A misconfigured client may send a secret in place of its id."""
    return text.clean(_SECRET.sub("[a secret]", unverified[:4000]), 600)


def redact_url(unverified: str) -> str:
    """Also remove a URL's user information and query, where people put API keys."""
    return redact(re.sub(r"(?<=://)[^/\s]*@|\?\S*", "", unverified[:4000]))


@dataclass
class RecordedStep:
    """A step that has not been stored yet. It has a `reason` if it was refused."""

    name: str
    reference: str
    facts: dict[str, str]
    reason: str | None = None
    at: float = field(default_factory=clock.now)
    times: int = 1


@dataclass
class Trail:
    """The steps of one request, and whom they concern."""

    mac: Callable[..., str]
    request_id: str = ""
    stage: str = "request"
    """The name of the step in progress, under which a refusal is recorded."""
    attempt_id: str | None = None
    user: str | None = None
    client_id: str | None = None
    resource: str | None = None
    is_check: bool = False
    """The request says that it comes from `authsrv check`, which provokes refusals on purpose."""
    steps: list[RecordedStep] = field(default_factory=list)

    def id_for(self, *parts: str) -> str:
        return secret.decode(self.mac("attempt", *parts)).hex()[:16]

    def note(self, name: str, facts: dict[str, str], reason: str | None = None) -> RecordedStep:
        """Add a step. A repeat of a step gets the same reference, so the two are merged when they are stored."""
        if not self.attempt_id:
            # Requests that belong to no attempt share one for each combination of step, reason, client and user.
            origin = "check" if self.is_check else "noise"
            self.attempt_id = self.id_for(origin, name, reason or "", self.client_id or "", self.user or "")
        facts = {key: redact(value) for key, value in facts.items() if value}
        refused_user = self.user if reason else None
        reference = self.id_for(self.attempt_id, name, reason or "", facts.get("sent", ""), refused_user or "")[:10]
        self.steps.append(RecordedStep(name, reference, facts, reason))
        return self.steps[-1]

    def refused(self, refusal: Refusal) -> RecordedStep:
        facts = {name: getattr(refusal, name) for name in ("description", "remedy", "detail", "sent", "expected")}
        return self.note(self.stage, facts, refusal.reason)


current: ContextVar[Trail | None] = ContextVar("authsrv_trail", default=None)


def about(**fields: str | None) -> None:
    """Set fields of the current request's `Trail`, such as `user`, `client_id` or `stage`."""
    if trail := current.get():
        vars(trail).update(fields)


def identify(*parts: str) -> str:
    """Assign the current request to the attempt whose id derives from `parts`, and return that id."""
    trail = current.get()
    attempt_id = trail.id_for(*parts) if trail else ""
    about(attempt_id=attempt_id)
    return attempt_id


def passed(name: str, detail: str = "") -> None:
    """Record that the current request passed a step."""
    if trail := current.get():
        trail.note(name, {"detail": detail})
