"""Clients, and the policy that admits them."""

from typing import Any

from sqlalchemy import (
    CheckConstraint,
    ForeignKey,
    Index,
    UniqueConstraint,
)
from sqlalchemy.orm import Mapped, mapped_column, relationship

from authsrv import clock
from authsrv.protocol import secret
from authsrv.server.core.db.models.base import Base, Expiring, owner
from authsrv.server.core.db.models.people import User
from authsrv.server.core.db.models.resources import Resource


class Client(Base):
    __tablename__ = "clients"
    __table_args__ = (
        CheckConstraint("kind IN ('document', 'registered', 'static')", name="kind"),
        CheckConstraint("kind <> 'document' OR secret_digest IS NULL", name="documents_have_no_secret"),
        Index(None, "kind", "expires_at"),
        Index(None, "created_at", "id"),
    )
    id: Mapped[str] = mapped_column(primary_key=True)
    kind: Mapped[str]
    name: Mapped[str]
    redirect_uris: Mapped[list[str]]
    logout_uris: Mapped[list[str]] = mapped_column(default=list)
    auth_methods: Mapped[list[str]]
    grant_types: Mapped[list[str]]
    jwks_uri: Mapped[str | None]
    keys: Mapped[list[dict[str, str]]] = mapped_column(default=list)
    details: Mapped[dict[str, Any]] = mapped_column(default=dict)
    """Descriptive members of the metadata. No decision rests on them."""
    secret_digest: Mapped[str | None]
    old_secret_digest: Mapped[str | None]
    old_secret_until: Mapped[float | None]
    require_dpop: Mapped[bool] = mapped_column(default=False)
    built_in: Mapped[bool] = mapped_column(default=False)
    """Made by the server, to stand for a workload, for personal access tokens or for `authsrv token --user`."""
    registration_digest: Mapped[str | None]
    disabled: Mapped[bool] = mapped_column(default=False)
    changed: Mapped[bool] = mapped_column(default=False)
    """Sent back to review, because its redirects or keys changed."""
    created_at: Mapped[float] = mapped_column(default=clock.now)
    expires_at: Mapped[float | None]
    """Set until the client gets its first grant."""

    # An admin's limits.
    only_resources: Mapped[list[str] | None]
    only_scopes: Mapped[list[str] | None]
    unsafe_without_pkce: Mapped[bool] = mapped_column(default=False)

    # The row is also the cache of a document and of the keys at jwks_uri, so every process shares one copy.
    pinned: Mapped[bool] = mapped_column(default=False)
    etag: Mapped[str | None]
    fetched_at: Mapped[float] = mapped_column(default=0)
    fresh_until: Mapped[float] = mapped_column(default=0)
    keys_fetched_at: Mapped[float] = mapped_column(default=0)
    keys_fresh_until: Mapped[float] = mapped_column(default=0)


class Workload(Base):
    """Trust in some of the JWTs that a platform gives its jobs."""

    __tablename__ = "workloads"
    name: Mapped[str] = mapped_column(primary_key=True)
    client_id: Mapped[str] = owner("clients.id")
    preset: Mapped[str]
    issuer: Mapped[str] = mapped_column(index=True)
    jwks_uri: Mapped[str]
    keys: Mapped[list[dict[str, str]]]
    claims: Mapped[dict[str, list[str]]]
    allow_private: Mapped[bool]
    client: Mapped[Client] = relationship(lazy="joined", innerjoin=True)

    @property
    def signer(self) -> tuple[str, str, list[dict[str, str]]]:
        """All that decides whose signature is trusted."""
        return self.issuer, self.jwks_uri, self.keys


class Logo(Base):
    __tablename__ = "logos"
    client_id: Mapped[str] = mapped_column(ForeignKey("clients.id", ondelete="CASCADE"), primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    source: Mapped[str]
    media_type: Mapped[str | None]
    """Absent when the source gave no usable image."""
    image: Mapped[bytes] = mapped_column(deferred=True)
    fresh_until: Mapped[float]


class RuleRow(Base):
    __tablename__ = "rules"
    __table_args__ = (
        CheckConstraint("verdict IN ('trust', 'allow', 'review', 'deny')", name="verdict"),
        Index(None, "pattern", "id"),
    )
    id: Mapped[str] = mapped_column(primary_key=True)
    pattern: Mapped[str]
    verdict: Mapped[str]
    resources: Mapped[list[str]]
    scopes: Mapped[list[str]]
    groups: Mapped[list[str]]
    note: Mapped[str]
    expires_at: Mapped[float | None]
    approved: Mapped[bool]
    grants: Mapped[list[str]] = mapped_column(default=list)


class ReviewRequest(Expiring, Base):
    """A user's request to use a client that an admin must approve first."""

    __tablename__ = "review_requests"
    __table_args__ = (UniqueConstraint("client_id", "user_id", "resource_id"),)
    id: Mapped[str] = mapped_column(primary_key=True, default=secret.new_id)
    client_id: Mapped[str] = owner("clients.id")
    user_id: Mapped[str] = owner("users.id")
    resource_id: Mapped[str] = owner("resources.id")
    times: Mapped[int]
    fingerprints: Mapped[list[str]]
    created_at: Mapped[float] = mapped_column(default=clock.now)
    user: Mapped[User] = relationship()
    client: Mapped[Client] = relationship()
    resource: Mapped[Resource] = relationship()
