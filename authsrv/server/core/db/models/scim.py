"""What identity providers have provisioned."""

from typing import Any

from sqlalchemy import (
    Index,
    UniqueConstraint,
)
from sqlalchemy.orm import Mapped, mapped_column, relationship

from authsrv import clock
from authsrv.server.core.db.models.base import Base, owner
from authsrv.server.core.db.models.people import Identity, Provider


class ScimToken(Base):
    """An identity provider's credential for SCIM, with what the console shows of its use."""

    __tablename__ = "scim_tokens"
    provider_id: Mapped[str] = owner("providers.id", index=False, primary_key=True)
    digest: Mapped[str] = mapped_column(unique=True)
    created_at: Mapped[float] = mapped_column(default=clock.now)
    used_at: Mapped[float | None]
    last_request: Mapped[str] = mapped_column(default="")
    failed_at: Mapped[float | None]
    last_failure: Mapped[dict[str, str]] = mapped_column(default=dict)
    """Its `request`, `cause` and `remedy`."""
    provider: Mapped[Provider] = relationship(lazy="joined", innerjoin=True)


class Provisioned:
    """What SCIM's users and groups have in common."""

    id: Mapped[str] = mapped_column(primary_key=True)
    provider_id: Mapped[str] = owner("providers.id", index=False)
    name_key: Mapped[str]
    """Its `userName` or `displayName`, as SCIM compares those."""
    external_id: Mapped[str | None]
    created_at: Mapped[float] = mapped_column(default=clock.now)
    modified_at: Mapped[float] = mapped_column(default=clock.now)


def _provisioned_indexes() -> tuple[UniqueConstraint | Index, ...]:
    return (
        UniqueConstraint("provider_id", "name_key"),
        UniqueConstraint("provider_id", "external_id"),
        Index(None, "provider_id", "created_at", "id"),
    )


class ScimUser(Provisioned, Base):
    """A user as an identity provider has provisioned them."""

    __tablename__ = "scim_users"
    __table_args__ = _provisioned_indexes()
    identity_id: Mapped[str] = owner("identities.id", index=False, unique=True)
    attributes: Mapped[dict[str, Any]]
    """Those that we keep, as the provider sent them."""
    email_keys: Mapped[str]
    """All their addresses in lower case, with spaces between, for searching."""
    active: Mapped[bool]
    version: Mapped[int] = mapped_column(default=0)
    identity: Mapped[Identity] = relationship()


class FormerScimUser(Base):
    """A provisioned user who has been removed. The provider may go on listing the id among a group's members."""

    __tablename__ = "former_scim_users"
    id: Mapped[str] = mapped_column(primary_key=True)
    provider_id: Mapped[str] = owner("providers.id")
    external_id: Mapped[str | None] = mapped_column(index=True)
    subject: Mapped[str | None] = mapped_column(index=True)
    """These two are set if the provider deleted the user, who then may not join anew by signing in."""


class ScimGroup(Provisioned, Base):
    """A group in an identity provider's directory."""

    __tablename__ = "scim_groups"
    __table_args__ = _provisioned_indexes()
    display_name: Mapped[str]
    group_name: Mapped[str] = owner("groups.name", index=False, unique=True)
    """The group of ours that stands for it."""
    may_replace: Mapped[str | None] = mapped_column(index=True)
    """The group of ours that it has the name of, and may be the same as. An admin has yet to say."""
    inherits_from: Mapped[list[str]] = mapped_column(default=list, server_default="[]")
    """Meanwhile, the groups whose restrictions hold for its members too."""


class ScimMember(Base):
    __tablename__ = "scim_members"
    group_id: Mapped[str] = owner("scim_groups.id", index=False, primary_key=True)
    user_id: Mapped[str] = owner("scim_users.id", primary_key=True)
