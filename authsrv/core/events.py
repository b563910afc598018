"""Records: the audit log, and the one place where refusals are reported."""

import logging
import re
import secrets

from sqlalchemy.orm import Session

from authsrv.core.models import AuditEntry, User
from authsrv.protocol import text
from authsrv.protocol.errors import Refusal

log = logging.getLogger("authsrv.refusals")

_SECRET = re.compile(r"authsrv_[a-z]+_[\w.-]{20,}|eyJ[\w-]+\.[\w.-]+")
SERVER, CLI = "server", "cli"


def actor(user: User) -> str:
    return f"user:{user.name}"


def audit(db: Session, actor: str, action: str, target: str, **details: object) -> None:
    """Written in the transaction that it describes, so both happen or neither does. Never pass a secret."""
    db.add(AuditEntry(actor=actor, action=action, target=target, details=details))


def redact(unverified: str) -> str:
    """A client may put a secret where its id belongs."""
    return text.clean(_SECRET.sub("[a secret]", unverified), 600)


def report(refusal: Refusal) -> str:
    """Tell the operator, and return the reference by which they can find it."""
    reference = secrets.token_hex(5)
    facts = {
        "told": refusal.description,
        "detail": refusal.detail,
        "sent": refusal.sent,
        "expected": refusal.expected,
        "remedy": refusal.remedy,
    }
    line = " | ".join(f"{name}: {redact(value)}" for name, value in facts.items() if value)
    log.warning("refused [%s] %s | %s", reference, refusal.reason, line)
    return reference
