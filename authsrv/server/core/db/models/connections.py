"""Services, and users' credentials at them."""

from typing import Any

from sqlalchemy import (
    UniqueConstraint,
    false,
)
from sqlalchemy.orm import Mapped, mapped_column, relationship

from authsrv import clock
from authsrv.protocol import secret
from authsrv.server.core.db.models.base import Base, Expiring, InOrganization, Versioned, owner
from authsrv.server.core.db.models.clients import Client
from authsrv.server.core.db.models.people import User
from authsrv.server.core.db.models.resources import Resource


class Service(Versioned, Base):
    """A third party that tools call for their users."""

    __tablename__ = "services"

    id: Mapped[str] = mapped_column(primary_key=True, default=secret.new_id)
    name: Mapped[str] = mapped_column(unique=True)
    label: Mapped[str]
    api_key: Mapped[bool]
    instructions: Mapped[str]
    preset: Mapped[str]
    issuer: Mapped[str]
    authorize_url: Mapped[str]
    token_url: Mapped[str]
    revoke_url: Mapped[str]
    client_id: Mapped[str]
    secret_encrypted: Mapped[str | None]
    secret_in_body: Mapped[bool]
    scopes: Mapped[list[str]]
    resources: Mapped[list[str]]
    """The keys of those that may use it."""
    allow_private: Mapped[bool]

    params: Mapped[dict[str, str]] = mapped_column(default=dict, server_default="{}")
    """Added to each authorization request."""
    mcp: Mapped[str] = mapped_column(default="", server_default="")
    """The URL of the MCP server that it is, if it is one. The columns below are only for such a service."""
    always_register: Mapped[bool] = mapped_column(default=False, server_default=false())
    """We register there even if it takes client metadata documents."""
    accept_issuer: Mapped[str] = mapped_column(default="", server_default="")
    """The issuer that its authorization server's metadata may name in place of its own URL."""
    unsafe_assume_pkce: Mapped[bool] = mapped_column(default=False, server_default=false())
    """That metadata need not name PKCE."""
    discovery: Mapped[dict[str, Any]] = mapped_column(default=dict, server_default="{}")
    """A `connections.discovery.Discovery`, of the authorization server that an admin has accepted."""
    new_server: Mapped[str] = mapped_column(default="", server_default="")
    """Another authorization server that it has since named, which waits for an admin."""
    registration_encrypted: Mapped[str | None]
    """What dynamic registration gave us."""
    registering_until: Mapped[float] = mapped_column(default=0, server_default="0")
    """Until then, one process is registering again, and no other may."""

    @property
    def base_scopes(self) -> list[str]:
        """Those that are always asked for: the admin's, or else those that the MCP server names."""
        return self.scopes or self.discovery.get("scopes", [])

    @property
    def authorization_server(self) -> str:
        return str(self.discovery.get("issuer", ""))

    @property
    def token_destination(self) -> tuple[object, ...]:
        """Tokens that were got while this had another value must not be stored or sent."""
        return self.mcp, self.client_id, self.authorization_server, self.discovery.get("endpoints")

    @property
    def identified_by(self) -> str:
        """How it knows us."""
        if not self.mcp:
            return ""
        if self.client_id:
            return "client id"
        return "registration" if self.registration_encrypted else "document"


class Connection(InOrganization, Versioned, Base):
    """One user's credential at one service."""

    __tablename__ = "connections"
    __table_args__ = (UniqueConstraint("user_id", "service_id", "organization_id"),)

    id: Mapped[str] = mapped_column(primary_key=True, default=secret.new_id)
    user_id: Mapped[str] = owner("users.id", index=False)
    service_id: Mapped[str] = owner("services.id")
    credential_encrypted: Mapped[str]
    scopes: Mapped[list[str]]
    """Those that the service granted."""
    resource_ids: Mapped[list[str]]
    """Those that the user approved."""
    refresh_at: Mapped[float | None]
    good_until: Mapped[float | None]
    refreshing_until: Mapped[float] = mapped_column(default=0)
    """Until then, one process is refreshing it, and no other may."""
    failed_at: Mapped[float] = mapped_column(default=0)
    times_refused: Mapped[int] = mapped_column(default=0, server_default="0")
    """How often in a row the service has answered its refresh token with 400."""
    created_at: Mapped[float] = mapped_column(default=clock.now)
    last_used_at: Mapped[float | None]
    service: Mapped[Service] = relationship()


class ConnectionLink(InOrganization, Expiring, Versioned, Base):
    """A resource's request for a user's connection. Its id is in a URL, and is of no use to anyone else."""

    __tablename__ = "connection_links"

    id: Mapped[str] = mapped_column(primary_key=True, default=secret.new_id)
    user_id: Mapped[str] = owner("users.id")
    service_id: Mapped[str] = owner("services.id")
    resource_id: Mapped[str] = owner("resources.id")
    client_id: Mapped[str | None] = owner("clients.id")
    """Absent when the user began at their account page."""
    scopes: Mapped[list[str]]
    user: Mapped[User] = relationship()
    service: Mapped[Service] = relationship()
    resource: Mapped[Resource] = relationship()
    client: Mapped[Client | None] = relationship()
