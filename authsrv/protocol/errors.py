"""The two kinds of error: `Refusal` rejects a request, and `InputError` rejects a value."""

import re
from dataclasses import KW_ONLY, dataclass, field

from authsrv.protocol.reasons import Reason

_NOT_ALLOWED_IN_DESCRIPTION = re.compile(r"[^\x20\x21\x23-\x5b\x5d-\x7e]")


class InputError(ValueError):
    """A value that cannot be used. The message names the cause and, where possible, how to fix it."""


class NotFoundError(InputError):
    """A name that refers to nothing."""


@dataclass(eq=False)
class Refusal(Exception):
    """A request that we will not serve. `error` and `description` are public; the rest is for the operator."""

    error: str
    description: str
    _: KW_ONLY
    reason: Reason
    """Failures with the same reason are counted together."""
    remedy: str
    detail: str = ""
    sent: str = ""
    expected: str = ""
    status: int = 400
    retry_after: int | None = None
    headers: dict[str, str] = field(default_factory=dict)
    commit: bool = False
    """Commit the transaction instead of rolling it back, as when a replayed token causes a revocation."""

    def __str__(self) -> str:
        return self.description

    def public(self) -> dict[str, str]:
        """Return the body of the OAuth error response."""
        # RFC 6749 §5.2: a description is printable ASCII with no quote or backslash.
        description = _NOT_ALLOWED_IN_DESCRIPTION.sub("?", self.description.replace('"', "'")[:600])
        return {"error": self.error, "error_description": description}


def malformed(description: str, *, status: int = 400) -> Refusal:
    """Build the refusal for a malformed request, which only its sender can fix."""
    return Refusal(
        "invalid_request",
        description,
        reason="malformed request",
        remedy="The client sent this; pass the description on to its makers.",
        status=status,
    )
