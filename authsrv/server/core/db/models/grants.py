"""Grants, the requests that lead to them, and what rests on them."""

import json

from sqlalchemy import (
    CheckConstraint,
    ForeignKey,
    Index,
    false,
    select,
    text,
)
from sqlalchemy.orm import Mapped, column_property, mapped_column, relationship

from authsrv import clock
from authsrv.protocol import secret
from authsrv.protocol.mcp.targets import Target
from authsrv.protocol.mcp.tool_rules import ApprovalTerms
from authsrv.server.core.db.models.base import AfterSignIn, Base, Expiring, InOrganization, Versioned, owner
from authsrv.server.core.db.models.clients import Client
from authsrv.server.core.db.models.people import User
from authsrv.server.core.db.models.records import LastUse
from authsrv.server.core.db.models.resources import Resource

_HAS_ORGANIZATION = text("organization_id <> ''")
_AWAITS_MEMBERS = text("awaited_members IS NOT NULL")


class PushedRequest(Expiring, Base):
    """An authorization request that the client sent us itself: a pushed one, or a device's."""

    __tablename__ = "pushes"
    digest: Mapped[str] = mapped_column(primary_key=True)
    client_id: Mapped[str]
    params: Mapped[str]
    network: Mapped[str] = mapped_column(index=True)
    opened: Mapped[bool] = mapped_column(default=False)
    decision: Mapped[str | None]
    user_code_mac: Mapped[str | None] = mapped_column(unique=True)
    grant_id: Mapped[str | None]
    polled_at: Mapped[float] = mapped_column(default=0)
    interval: Mapped[int] = mapped_column(default=5)
    used_at: Mapped[float | None]


class PendingRequest(AfterSignIn, Expiring, Base):
    """An authorization request that passed every check and waits for the user's decision."""

    __tablename__ = "pending_requests"
    id: Mapped[str] = mapped_column(primary_key=True, default=secret.new_id)
    fingerprint: Mapped[str] = mapped_column(index=True)
    browser_digest: Mapped[str]
    attempt_id: Mapped[str]
    user_id: Mapped[str] = owner("users.id")
    client_id: Mapped[str] = owner("clients.id")
    resource_id: Mapped[str] = owner("resources.id")
    redirect_uri: Mapped[str]
    """Empty for a device."""
    state: Mapped[str | None]
    nonce: Mapped[str | None]
    challenge: Mapped[str | None]
    jkt: Mapped[str | None]
    """The thumbprint of the client's DPoP key (RFC 9449 §10)."""
    push_digest: Mapped[str | None]
    asked_scopes: Mapped[list[str]]
    offered_scopes: Mapped[list[str]]
    app_login: Mapped[str | None]
    """The digest of the login at an app that it came from. It then needs no session of ours."""
    organizations: Mapped[list[dict[str, str]]] = mapped_column(default=list, server_default="[]")
    """Those on offer. Each has an `id`, a `name`, and as `claims` all that its grant would pass to tools."""
    decision: Mapped[str | None]
    user: Mapped[User] = relationship()
    client: Mapped[Client] = relationship()
    resource: Mapped[Resource] = relationship()


class Grant(AfterSignIn, InOrganization, Expiring, Versioned, Base):
    __tablename__ = "grants"
    __table_args__ = (
        *(Index(None, *by, "created_at", "id") for by in ([], ["user_id"], ["client_id"], ["resource_id"])),
        Index(None, "organization_id", sqlite_where=_HAS_ORGANIZATION, postgresql_where=_HAS_ORGANIZATION),
        Index("ix_grants_awaiting", "id", sqlite_where=_AWAITS_MEMBERS, postgresql_where=_AWAITS_MEMBERS),
    )
    id: Mapped[str] = mapped_column(primary_key=True, default=secret.new_id)
    public_id: Mapped[str] = mapped_column(unique=True, default=secret.new_id)
    """What access tokens carry. Replacing it ends them without ending the grant."""
    attempt_id: Mapped[str | None] = mapped_column(index=True)
    kind: Mapped[str] = mapped_column(default="consent")
    """The name of its kind in `access.grant_kinds`."""
    shared_key: Mapped[str | None] = mapped_column("standing", index=True)
    """For a grant that many tokens share, and that nobody consented to: the key by which they find it."""
    parent_id: Mapped[str | None] = mapped_column(index=True)
    """For a token exchange, or a member of the portal: the grant that it ends with."""
    awaited_members: Mapped[dict[str, list[str]] | None]
    """For the portal: the ids of the ticked members at which the client waits for a review, with their scopes."""
    actors: Mapped[str] = mapped_column(default="")
    """For a token exchange: the URLs of the resources that it came through, the latest first, separated by spaces."""
    subject: Mapped[str | None]
    """For a workload, which shares its client with others."""
    label: Mapped[str] = mapped_column(default="")
    jkt: Mapped[str | None]
    """The DPoP key without which it cannot be redeemed or refreshed."""
    user_id: Mapped[str | None] = owner("users.id", index=False)
    """Absent for a machine, which acts as itself."""
    client_id: Mapped[str] = owner("clients.id", index=False)
    resource_id: Mapped[str] = owner("resources.id", index=False)
    scopes: Mapped[list[str]]
    asked_scopes: Mapped[list[str]]
    read_only: Mapped[bool] = mapped_column(default=False, server_default=false())
    """The user allowed only tools that read."""
    joined_group_at: Mapped[float | None]
    """When its user last joined a group that no tool rule named. Tokens from before then do not claim that group."""
    redirect_uri: Mapped[str]
    remembered: Mapped[bool] = mapped_column(default=False)
    """While it lives, the same request from its trusted client needs no consent page."""
    used_key: Mapped[bool] = mapped_column(default=False)
    """The client has authenticated with `private_key_jwt`, and may not step down to `none`."""
    salt: Mapped[str] = mapped_column(default=secret.new_id)
    generation: Mapped[int] = mapped_column(default=0)
    rotated_at: Mapped[list[float]] = mapped_column(default=list)
    """When the last few generations were replaced, newest first."""
    refreshed_from: Mapped[str | None]
    """The network address of the last refresh."""
    tokens_expire_at: Mapped[float] = mapped_column(default=0)
    """No access token of this grant outlives this time."""
    created_at: Mapped[float] = mapped_column(default=clock.now)
    last_used_at: Mapped[float | None]
    """When it last got a token."""
    last_call_at: Mapped[float | None] = column_property(
        select(LastUse.at).where(LastUse.grant_id == id).scalar_subquery(), deferred=True
    )
    revoked_at: Mapped[float | None]
    revoked_why: Mapped[str | None]
    user: Mapped[User | None] = relationship()
    client: Mapped[Client] = relationship()
    resource: Mapped[Resource] = relationship()

    @property
    def user_name(self) -> str | None:
        return self.user.name if self.user else None

    @property
    def last_active_at(self) -> float | None:
        """When it last got a token or made a call."""
        return max(self.last_used_at or 0, self.last_call_at or 0) or None


class Code(Expiring, Base):
    __tablename__ = "codes"
    digest: Mapped[str] = mapped_column(primary_key=True)
    grant_id: Mapped[str] = owner("grants.id")
    challenge: Mapped[str | None]
    nonce: Mapped[str | None]
    used_at: Mapped[float | None]


class PortalSession(Expiring, Base):
    """A session that the portal has opened at a member."""

    __tablename__ = "portal_sessions"
    __table_args__ = (Index(None, "user_id", "expires_at"),)
    id: Mapped[str] = mapped_column(primary_key=True)
    client_key: Mapped[str] = mapped_column(index=True)
    """A digest of the user, their client and its session at the portal."""
    user_id: Mapped[str] = owner("users.id", index=False)
    resource_id: Mapped[str]
    session_encrypted: Mapped[str]


class Revocation(Expiring, Base):
    """The opaque id of a grant, token or key whose access tokens no longer count, or of a row's outdated version."""

    __tablename__ = "revocations"
    position: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    revoked_id: Mapped[str] = mapped_column(index=True)
    resource_key: Mapped[str | None]
    """Of the resource whose guards need the entry. Absent if all do. It is no reference, as it outlasts a removal."""
    renewed_as: Mapped[str | None]
    """The grant's new public id, if only its tokens' claims were out of date. A call under way may then finish."""


class Approval(Expiring, Versioned, Base):
    """The question whether one exact call may run, and what has come of it. Its id is in a URL, and is no secret."""

    __tablename__ = "approvals"
    __table_args__ = (
        CheckConstraint("state IN ('waiting', 'allowed', 'denied', 'used', 'void')", name="state"),
        CheckConstraint("(state = 'waiting') = (arguments_encrypted IS NOT NULL)", name="arguments_only_while_waiting"),
        Index(None, "state", "created_at", "id"),
        Index(None, "state", "approver_groups", "expires_at"),
    )
    id: Mapped[str] = mapped_column(primary_key=True, default=secret.new_id)
    binding: Mapped[str] = mapped_column(index=True)
    """A MAC over the caller, the resource, the tool and the arguments."""
    state: Mapped[str]
    grant_id: Mapped[str] = owner("grants.id")
    subject: Mapped[str] = mapped_column(index=True)
    groups: Mapped[list[str]]
    """The caller's, when they asked."""
    tool: Mapped[str]
    tool_digest: Mapped[str]
    """Of the definition that any guard last saw. Empty while none has seen the tool."""
    seen_digest: Mapped[str] = mapped_column(default="", server_default="")
    """Of the definition that the caller was last sent. Empty if their guard did not know."""
    arguments_encrypted: Mapped[str | None]
    approver_groups: Mapped[str]
    """As JSON in text, which both databases can index. Read it through `terms`."""
    passkey: Mapped[bool]
    remember: Mapped[int] = mapped_column(default=0, server_default="0")
    vary: Mapped[list[str]] = mapped_column(default=list, server_default="[]")
    like_binding: Mapped[str | None] = mapped_column(index=True)
    """If a yes may be remembered: as `binding`, without the arguments that may vary, and with the rules that ask."""
    is_remembered: Mapped[bool] = mapped_column(default=False, server_default=false())
    """It then stays `allowed` until it expires, however many calls it lets through."""
    causes: Mapped[list[str]] = mapped_column(default=list, server_default="[]")
    """The conditions that caused the question, in words. They hold no value."""
    conditions_digest: Mapped[str] = mapped_column(default="", server_default="")
    created_at: Mapped[float] = mapped_column(default=clock.now)
    decider_id: Mapped[str | None] = mapped_column(ForeignKey("users.id", ondelete="SET NULL"), index=True)
    decided_with: Mapped[str | None]
    void_because: Mapped[str | None]
    used_at: Mapped[float | None]
    step: Mapped[int] = mapped_column(default=0)
    """How many steps of the call have been let through. Most calls have one."""
    grant: Mapped[Grant] = relationship()
    decider: Mapped[User | None] = relationship()

    @property
    def target(self) -> Target:
        return Target.parse(self.tool)

    @property
    def terms(self) -> ApprovalTerms:
        approver_groups = tuple(map(tuple, json.loads(self.approver_groups)))
        return ApprovalTerms(approver_groups, self.passkey, self.remember, tuple(self.vary or ()))

    @terms.setter
    def terms(self, terms: ApprovalTerms) -> None:
        self.approver_groups = json.dumps(terms.approver_groups)
        self.passkey = terms.passkey
        self.remember = terms.remember
        self.vary = list(terms.vary)
