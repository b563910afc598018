"""What has happened: the audit log, the call log and the attempts."""

from typing import Any, NamedTuple

from sqlalchemy import (
    Index,
    false,
    text,
)
from sqlalchemy.orm import Mapped, mapped_column

from authsrv import clock
from authsrv.server.core.db.models.base import SERIAL, Base, Expiring, owner

_HAS_REFERENCE = text("reference IS NOT NULL")
_HAS_RUNNING_ID = text("running_id IS NOT NULL")


class AuditEntry(Base):
    __tablename__ = "audit"
    # A list is in the order of ids, or of times if it is limited to a range of those.
    __table_args__ = (
        *(Index(None, column, *order) for column in ("actor", "action", "target") for order in (["id"], ["at", "id"])),
        Index(None, "position", "id"),
    )
    id: Mapped[int] = mapped_column(SERIAL, primary_key=True)
    at: Mapped[float] = mapped_column(default=clock.now, index=True)
    actor: Mapped[str]
    action: Mapped[str]
    target: Mapped[str]
    details: Mapped[dict[str, Any]]
    user: Mapped[str | None] = mapped_column(index=True)
    """The user whom the details name, so that a search finds what was done to their grants and connections."""
    position: Mapped[int | None]
    """Its place in the feed, given when the feed is next read. Ids will not do: a lower one may commit later."""


class LoggedCall(Base):
    """One `tools/call`. Like an attempt, it holds names rather than references. `protocol.calls` explains them."""

    __tablename__ = "calls"
    __table_args__ = (
        *(Index(None, *by, "at", "position") for by in ([], ["client_id"], ["resource"])),
        # With their last columns, a search for two values reads no row that does not match.
        Index(None, "user", "at", "position", "tool", "outcome"),
        Index(None, "tool", "at", "position", "outcome"),
        Index(None, "outcome", "at", "position", "tool"),
        Index(None, "reference", sqlite_where=_HAS_REFERENCE, postgresql_where=_HAS_REFERENCE),
        Index(None, "running_id", sqlite_where=_HAS_RUNNING_ID, postgresql_where=_HAS_RUNNING_ID),
        Index(None, "subject", "position"),
    )
    position: Mapped[int] = mapped_column(SERIAL, primary_key=True, autoincrement=False)
    """In the order of arrival. It is negative while the call runs, which keeps it out of the feed."""
    at: Mapped[float]
    subject: Mapped[str]
    user: Mapped[str | None]
    client_id: Mapped[str]
    grant_id: Mapped[str | None]
    resource: Mapped[str]
    tool: Mapped[str]
    outcome: Mapped[str]
    cause: Mapped[str | None]
    rule: Mapped[str | None]
    reference: Mapped[str | None]
    duration_ms: Mapped[float]
    trace_id: Mapped[str | None]
    organization: Mapped[str | None]
    approval: Mapped[str | None]
    decided_by: Mapped[str | None]
    decided_with: Mapped[str | None]
    arguments: Mapped[str | None]
    running_id: Mapped[str | None]
    """If its end has not been reported: the id of its sender, and that one's number for it."""


class CallRow(NamedTuple):
    """A `LoggedCall` without its position, as it is stored in bulk."""

    at: float
    subject: str
    user: str | None
    client_id: str
    grant_id: str | None
    resource: str
    tool: str
    outcome: str
    cause: str | None
    rule: str | None
    reference: str | None
    duration_ms: float
    trace_id: str | None
    organization: str | None
    approval: str | None
    decided_by: str | None
    decided_with: str | None
    arguments: str | None
    running_id: str | None


class CallShare(Base):
    """How much of the call log one user or machine has. Calls that are running do not count."""

    __tablename__ = "call_shares"

    subject: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str]
    count: Mapped[int] = mapped_column(index=True)
    pushed_out: Mapped[int] = mapped_column(default=0, server_default="0")
    """Their calls that were deleted before their time, because the log was full."""
    pushed_out_at: Mapped[float] = mapped_column(default=0, server_default="0")


class CallSender(Expiring, Base):
    """One process that sends calls for one resource."""

    __tablename__ = "call_senders"
    id: Mapped[str] = mapped_column(primary_key=True)
    next_number: Mapped[int]
    """Its calls with lower numbers have been counted."""


class CallTally(Expiring, Base):
    """One day's count of one resource's calls with one outcome, or of those that its guards dropped."""

    __tablename__ = "call_tallies"
    __table_args__ = (Index(None, "resource", "day"),)
    key: Mapped[str] = mapped_column(primary_key=True)
    resource: Mapped[str]
    day: Mapped[int] = mapped_column(index=True)
    outcome: Mapped[str]
    count: Mapped[int]
    user: Mapped[str] = mapped_column(default="", server_default="")
    """Whose calls were dropped. Empty for other outcomes, and if the guard did not say."""


class LastUse(Expiring, Base):
    """A grant's last call, or once the grant is deleted its last token too. It outlasts the grant and the call."""

    __tablename__ = "last_uses"
    grant_id: Mapped[str] = mapped_column(primary_key=True)
    subject: Mapped[str] = mapped_column(index=True)
    """A user's id, or for a machine its client's."""
    resource_id: Mapped[str]
    at: Mapped[float]


class Attempt(Expiring, Base):
    """Holds names rather than references, since it must outlast, or do without, what it is about."""

    __tablename__ = "attempts"
    __table_args__ = tuple(
        Index(None, *by, "updated_at", "id")
        for by in ([], ["user"], ["client_id"], ["resource"], ["outcome"], ["reason"])
    )
    id: Mapped[str] = mapped_column(primary_key=True)
    user: Mapped[str | None]
    client_id: Mapped[str | None]
    resource: Mapped[str | None]
    outcome: Mapped[str]
    step: Mapped[str]
    reason: Mapped[str | None]
    updated_at: Mapped[float]
    is_check: Mapped[bool] = mapped_column(default=False, server_default=false())
    """Nobody signed in, and its requests said that they come from `authsrv check`."""


class AttemptStep(Base):
    """One line of an attempt's timeline."""

    __tablename__ = "steps"
    id: Mapped[int] = mapped_column(SERIAL, primary_key=True)
    attempt_id: Mapped[str] = owner("attempts.id")
    name: Mapped[str]
    reference: Mapped[str] = mapped_column(index=True)
    reason: Mapped[str | None]
    facts: Mapped[dict[str, str]]
    times: Mapped[int]
    first_at: Mapped[float]
    at: Mapped[float]


class Tally(Expiring, Base):
    """One day's count of connections, or of refusals for one reason."""

    __tablename__ = "tallies"
    key: Mapped[str] = mapped_column(primary_key=True)
    day: Mapped[int]
    kind: Mapped[str]
    count: Mapped[int]
