"""What the server keeps for itself."""

from typing import Any

from sqlalchemy import (
    CheckConstraint,
    Index,
    false,
)
from sqlalchemy.orm import Mapped, mapped_column

from authsrv import clock
from authsrv.protocol import secret
from authsrv.server.core.db.models.base import Base, Expiring, owner


class State(Base):
    """Single values that belong to the whole server."""

    __tablename__ = "state"
    name: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[str]


class SigningKey(Base):
    __tablename__ = "signing_keys"
    kid: Mapped[str] = mapped_column(primary_key=True)
    algorithm: Mapped[str]
    public: Mapped[dict[str, Any]]
    private_encrypted: Mapped[str]
    signs_from: Mapped[float]
    expires_at: Mapped[float | None]
    """Set once it has a successor: when the last token that it may have signed has expired."""
    created_at: Mapped[float] = mapped_column(default=clock.now)


class SingleUse(Expiring, Base):
    """Something that counts only once, such as an assertion's jti."""

    __tablename__ = "spent"
    digest: Mapped[str] = mapped_column(primary_key=True)


class Submission(Expiring, Base):
    """A form or API request that acts only once. It has no answer while it is being carried out."""

    __tablename__ = "submissions"
    id: Mapped[str] = mapped_column(primary_key=True)
    answer_encrypted: Mapped[str | None]


class Outage(Expiring, Base):
    """A time when the server was down. It does not count toward a refresh token's grace."""

    __tablename__ = "outages"
    id: Mapped[str] = mapped_column(primary_key=True, default=secret.new_id)
    began_at: Mapped[float]
    ended_at: Mapped[float]


class ApiKey(Base):
    __tablename__ = "api_keys"
    __table_args__ = (CheckConstraint("role IN ('viewer', 'admin')", name="role"),)
    name: Mapped[str] = mapped_column(primary_key=True)
    digest: Mapped[str] = mapped_column(unique=True)
    role: Mapped[str]
    created_at: Mapped[float] = mapped_column(default=clock.now)
    expires_at: Mapped[float | None]
    maker_id: Mapped[str | None] = mapped_column(index=True)
    """The user who was last shown it, or who was behind the API key that was. It outlasts that user."""


class Webhook(Base):
    __tablename__ = "webhooks"
    id: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(default="", server_default="")
    format: Mapped[str] = mapped_column(default="", server_default="")
    """Empty if it follows from the host."""
    origin: Mapped[str]
    url_encrypted: Mapped[str]
    secret_encrypted: Mapped[str]
    allow_private: Mapped[bool]
    tried_at: Mapped[float | None]
    failure: Mapped[str | None]
    events: Mapped[list[str]] = mapped_column(default=list, server_default="[]")
    """Globs for the events that it gets. With none, it gets all."""
    is_gone: Mapped[bool] = mapped_column(default=False, server_default=false())
    """Its receiver has answered 410, and is sent nothing more."""


class Alert(Expiring, Base):
    """An event that was sent lately, and whose repeats are only counted for a while."""

    __tablename__ = "alerts"
    __table_args__ = (Index(None, "event", "quiet_until"),)
    id: Mapped[str] = mapped_column(primary_key=True)
    """A digest of the event and of what it is about."""
    event: Mapped[str]
    quiet_until: Mapped[float]
    repeats: Mapped[int]


class Delivery(Expiring, Base):
    """An event that waits to be sent to a webhook."""

    __tablename__ = "deliveries"
    id: Mapped[str] = mapped_column(primary_key=True, default=secret.new_id)
    webhook_id: Mapped[str] = owner("webhooks.id")
    body: Mapped[str]
    tries: Mapped[int] = mapped_column(default=0)
    due_at: Mapped[float] = mapped_column(index=True)
