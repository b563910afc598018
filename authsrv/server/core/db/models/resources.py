"""MCP servers, their tools and their tool rules."""

from typing import Any

from sqlalchemy import (
    CheckConstraint,
    Index,
    Text,
    false,
)
from sqlalchemy.orm import Mapped, mapped_column, relationship

from authsrv import clock
from authsrv.protocol import secret
from authsrv.protocol.mcp.tools import ToolClass
from authsrv.server.core.db.models.base import Base, Expiring, owner


class Resource(Base):
    __tablename__ = "resources"
    id: Mapped[str] = mapped_column(primary_key=True, default=secret.new_id)
    url: Mapped[str]
    key: Mapped[str] = mapped_column(unique=True)
    short_name: Mapped[str | None] = mapped_column(unique=True, index=True)
    """Only the built-in rows have none."""
    name: Mapped[str] = mapped_column(default="", server_default="")
    description: Mapped[str] = mapped_column(default="", server_default="")
    scopes: Mapped[dict[str, str]]
    """Each scope's name and the words that consent shows for it."""
    default_scopes: Mapped[list[str]]
    tick_all: Mapped[bool] = mapped_column(default=False, server_default=false())
    """Consent starts with every scope ticked that the user may have."""
    groups: Mapped[list[str]] = mapped_column(default=list)
    admins_only: Mapped[bool] = mapped_column(default=False, server_default=false())
    scope_groups: Mapped[dict[str, list[str]]] = mapped_column(default=dict)
    default_verdict: Mapped[str | None]
    algorithm: Mapped[str] = mapped_column(default="ES256")
    is_default: Mapped[bool] = mapped_column(default=False)
    second_factor: Mapped[bool] = mapped_column(default=False)
    require_dpop: Mapped[bool] = mapped_column(default=False)
    personal_tokens: Mapped[bool] = mapped_column(default=False)
    pass_email: Mapped[bool] = mapped_column(default=False, server_default=false())
    exchanges: Mapped[dict[str, list[str]]] = mapped_column(default=dict)
    """The keys of the resources for which it may exchange its callers' tokens, with the scopes that it may get."""
    secret_digest: Mapped[str] = mapped_column(unique=True)
    heard_at: Mapped[float | None]
    """When its guard last reported."""
    created_at: Mapped[float] = mapped_column(default=clock.now)

    sign_in: Mapped[str] = mapped_column(default="", server_default="")
    """The name of the app whose users, and no others, may use it. Empty for our own users."""

    portal: Mapped[bool] = mapped_column(default=False, server_default=false())
    """It is a member of the portal, though it has a guard of its own."""
    served_path: Mapped[str | None]
    """Set once the built-in proxy has served it: its path, beneath the issuer if it is there."""
    served_for: Mapped[str] = mapped_column(default="", server_default="")
    """Who may use it, as the proxy's file or command last said. An admin's change holds until that says otherwise.

    It is empty until the first start, and "unsaid" if the entry does not say.
    """
    is_gone: Mapped[bool] = mapped_column(default=False, server_default=false())
    """The built-in proxy has served it, and no longer does."""
    upstream: Mapped[str] = mapped_column(default="", server_default="")
    """The URL of the MCP server behind it, if the built-in proxy serves it from this row. Never a command."""
    allow_private: Mapped[bool] = mapped_column(default=False, server_default=false())
    credential_encrypted: Mapped[str | None]
    """The key that the upstream is sent for every user."""
    credential_header: Mapped[str] = mapped_column(default="", server_default="")
    identity_headers: Mapped[bool] = mapped_column(default=False, server_default=false())
    timeout: Mapped[str] = mapped_column(default="", server_default="")
    paused_at: Mapped[float | None]
    pause_reason: Mapped[str] = mapped_column(default="", server_default="")
    announced_failing: Mapped[bool] = mapped_column(default=False, server_default=false())
    """Webhooks were told that it fails, and not yet that it has recovered."""
    tool_default: Mapped[str] = mapped_column(default="allow", server_default="allow")
    tool_changes: Mapped[str] = mapped_column(default="accept", server_default="accept")
    tool_groups: Mapped[list[str]] = mapped_column(default=list, server_default="[]")
    """The groups that its tool rules name."""
    tools_version: Mapped[str] = mapped_column(default="", server_default="")
    """Replaced whenever anything in its rulebook changes."""
    public_tools: Mapped[list[str]] = mapped_column(default=list, server_default="[]")
    """Those that its guard last said it lets anyone call. It is only shown: the guard's own options decide."""
    first_listed_at: Mapped[float | None]
    confirmed_version: Mapped[str | None]
    """The version that a guard last said it enforces."""
    confirmed_at: Mapped[float | None]
    old_guard_heard_at: Mapped[float | None]
    """When a guard last reported that knows nothing of tool rules."""
    verifier_heard_at: Mapped[float | None]
    """When a Verifier last said that it checks this resource's tokens."""
    tools_only_guard_heard_at: Mapped[float | None]
    """When a guard last reported that applies tool rules to tools, and to no other request."""

    @property
    def label(self) -> str:
        return self.name or self.url

    @property
    def is_served(self) -> bool:
        """Whether the built-in proxy serves it, from a file or from this row."""
        return self.served_path is not None and not self.is_gone


class Tool(Base):
    """A tool that a guard has seen in its resource's list. `protocol.tools.KnownTool` explains the first fields."""

    __tablename__ = "tools"
    __table_args__ = (CheckConstraint("tool_class IN ('read', 'write', 'destructive')", name="tool_class"),)
    resource_id: Mapped[str] = owner("resources.id", index=False, primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    tool_class: Mapped[ToolClass] = mapped_column(Text)
    hinted: Mapped[ToolClass] = mapped_column(Text)
    digest: Mapped[str]
    held: Mapped[bool] = mapped_column(index=True)
    pages: Mapped[list[str]] = mapped_column(default=list, server_default="[]")
    digest_before_hold: Mapped[str] = mapped_column(default="", server_default="")
    accepted_for: Mapped[dict[str, str]] = mapped_column(default=dict, server_default="{}")
    arguments: Mapped[dict[str, str] | None]
    former_arguments: Mapped[list[str]] = mapped_column(default=list, server_default="[]")
    seen_by: Mapped[str] = mapped_column(default="", server_default="")
    """The `Viewer.key` of whoever was first sent the definition that was last seen."""
    confirmed: Mapped[bool]
    """It was in the first list, or an admin has accepted it since."""
    has_chosen_class: Mapped[bool] = mapped_column(default=False, server_default=false())
    """An admin has set its class, so accepting it does not give it the class of its hints."""
    definition: Mapped[str] = mapped_column(deferred=True)
    earlier_definition: Mapped[str] = mapped_column(default="", deferred=True)
    """The last one that was in force before it. Empty if there was none."""
    changed_at: Mapped[float]
    audited_changes: Mapped[list[float]] = mapped_column(default=list)
    """When its changes of the last hour were audited."""
    resource: Mapped[Resource] = relationship()

    @property
    def class_once_accepted(self) -> ToolClass:
        return self.tool_class if self.confirmed or self.has_chosen_class else self.hinted

    @property
    def state(self) -> str:
        if not self.confirmed:
            return "new"
        return "changed" if self.held else "accepted"


class ToolRuleRow(Base):
    __tablename__ = "tool_rules"
    __table_args__ = (Index(None, "resource_id", "pattern", "id"),)
    id: Mapped[str] = mapped_column(primary_key=True, default=secret.new_id)
    resource_id: Mapped[str] = owner("resources.id", index=False)
    pattern: Mapped[str]
    verdict: Mapped[str | None]
    groups: Mapped[list[str]]
    except_groups: Mapped[list[str]]
    users: Mapped[list[str]] = mapped_column(default=list, server_default="[]")
    """Their ids."""
    clients: Mapped[list[str]]
    per_minute: Mapped[int | None]
    approver_groups: Mapped[list[str]] = mapped_column(default=list, server_default="[]")
    passkey: Mapped[bool] = mapped_column(default=False, server_default=false())
    when: Mapped[list[str]] = mapped_column(default=list, server_default="[]")
    unless: Mapped[list[str]] = mapped_column(default=list, server_default="[]")
    record: Mapped[list[str]] = mapped_column(default=list, server_default="[]")
    remember: Mapped[int] = mapped_column(default=0, server_default="0")
    vary: Mapped[list[str]] = mapped_column(default=list, server_default="[]")
    per_day: Mapped[int | None]
    resource: Mapped[Resource] = relationship()


class MinuteCount(Expiring, Base):
    """One report of the limited calls that one guard process has let through. It expires when they stop counting."""

    __tablename__ = "minute_counts"
    __table_args__ = (Index(None, "resource_id", "position"),)
    id: Mapped[str] = mapped_column(primary_key=True)
    resource_id: Mapped[str]
    position: Mapped[int]
    sender: Mapped[str]
    counts: Mapped[str]
    """The JSON of `protocol.mcp.limits.Counts`."""


class DailyCount(Expiring, Base):
    __tablename__ = "daily_counts"
    id: Mapped[str] = mapped_column(primary_key=True)
    """A digest of the resource, which calls are counted, the user or machine, and the day."""
    count: Mapped[int]


class ProxyReport(Expiring, Base):
    """What one running process says of the servers that it serves. It renews this until it ends."""

    __tablename__ = "proxy_reports"
    id: Mapped[str] = mapped_column(primary_key=True)
    file_mistake: Mapped[str]
    """Why it has not taken up the last change to its file. Empty if it has."""
    servers: Mapped[dict[str, Any]]
    """A `protocol.mcp.health.ServerState` for each resource's key."""
