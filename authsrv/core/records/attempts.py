"""What the request being served adds to its attempt. Code says whom a request is about and which steps it passed."""

import re
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field

from authsrv import clock
from authsrv.core.db.models import Grant
from authsrv.protocol import secret, text
from authsrv.protocol.errors import Refusal

_SECRET = re.compile(r"authsrv_[a-z]+_[\w.-]{20,}|eyJ[\w-]+\.[\w.-]+")


def redact(unverified: str) -> str:
    """A client may put a secret where its id belongs."""
    return text.clean(_SECRET.sub("[a secret]", unverified[:4000]), 600)


def redact_url(unverified: str) -> str:
    """People put API keys in an MCP server's URL."""
    return redact(re.sub(r"(?<=://)[^/@\s]*@|\?\S*", "", unverified[:4000]))


@dataclass
class Noted:
    name: str
    reference: str
    facts: dict[str, str]
    reason: str | None = None
    at: float = field(default_factory=clock.now)
    times: int = 1


@dataclass
class Trail:
    mac: Callable[..., str]
    request_id: str = ""
    stage: str = "request"
    """The step that a refusal now would be blamed on."""
    attempt_id: str | None = None
    user: str | None = None
    client_id: str | None = None
    resource: str | None = None
    steps: list[Noted] = field(default_factory=list)

    def id_for(self, *parts: str) -> str:
        return secret.decode(self.mac("attempt", *parts)).hex()[:16]

    def note(self, name: str, facts: dict[str, str], reason: str | None = None) -> Noted:
        # Strangers' like failures share one attempt. A repeated step has the same reference, and so is merged.
        self.attempt_id = self.attempt_id or self.id_for("noise", name, reason or "", self.client_id or "")
        facts = {key: redact(value) for key, value in facts.items() if value}
        reference = self.id_for(self.attempt_id, name, reason or "", facts.get("sent", ""))[:10]
        self.steps.append(Noted(name, reference, facts, reason))
        return self.steps[-1]

    def refused(self, refusal: Refusal) -> Noted:
        facts = {name: getattr(refusal, name) for name in ("description", "remedy", "detail", "sent", "expected")}
        return self.note(self.stage, facts, refusal.reason)


current: ContextVar[Trail | None] = ContextVar("authsrv_trail", default=None)


def about(**known: str | None) -> None:
    if trail := current.get():
        vars(trail).update(known)


def about_grant(grant: Grant) -> None:
    about(attempt_id=grant.attempt_id, user=grant.user_name, client_id=grant.client_id, resource=grant.resource.url)


def identify(*parts: str) -> str:
    """Join the attempt that these name, and return its id."""
    trail = current.get()
    attempt_id = trail.id_for(*parts) if trail else ""
    about(attempt_id=attempt_id)
    return attempt_id


def passed(name: str, detail: str = "") -> None:
    if trail := current.get():
        trail.note(name, {"detail": detail})
