"""The tables. Times are seconds since the epoch. Secrets are stored only as digests or encrypted."""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from sqlalchemy import (
    JSON,
    BigInteger,
    CheckConstraint,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Text,
    UniqueConstraint,
    exists,
    false,
    text,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, column_property, mapped_column, relationship

from authsrv import clock
from authsrv.protocol import secret
from authsrv.protocol.tool_rules import Conditions
from authsrv.protocol.tools import ToolClass

_SERIAL = BigInteger().with_variant(Integer, "sqlite")
_JSON = JSON(none_as_null=True)
_HAS_ORGANIZATION = text("organization_id <> ''")
_HAS_REFERENCE = text("reference IS NOT NULL")


def _owner(column: str, index: bool = True, **options: Any) -> Any:
    """A reference to the row without which this one has no meaning."""
    return mapped_column(ForeignKey(column, ondelete="CASCADE"), index=index, **options)


class Base(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ck": "ck_%(table_name)s_%(constraint_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "pk": "pk_%(table_name)s",
        }
    )
    type_annotation_map: ClassVar[dict[Any, Any]] = {
        str: Text,
        float: Double,
        int: BigInteger,
        list[str]: _JSON,
        list[float]: _JSON,
        list[dict[str, str]]: _JSON,
        dict[str, str]: _JSON,
        dict[str, list[str]]: _JSON,
        dict[str, Any]: _JSON,
    }


class Expiring:
    """Rows that the sweeper deletes some time after `expires_at`."""

    expires_at: Mapped[float] = mapped_column(index=True)


@dataclass(frozen=True)
class SignIn:
    """When and how a user proved who they are."""

    at: float
    methods: str
    """As an ID token's `amr`, separated by spaces."""
    provider_id: str | None = None
    ends_at: float | None = None
    """When sessions and grants that come from it end, and the user must sign in again."""
    passed_claims: str = ""
    """The identity provider's claims that go on to tools, as a JSON object. Empty if there are none."""

    @property
    def is_strong(self) -> bool:
        return "mfa" in self.methods.split()


class AfterSignIn:
    """Rows that come from one sign-in, and record when and how it happened."""

    signed_in_at: Mapped[float] = mapped_column(default=0)
    methods: Mapped[str] = mapped_column(default="")
    provider_id: Mapped[str | None]
    ends_at: Mapped[float | None]
    passed_claims: Mapped[str] = mapped_column(default="", server_default="")

    @property
    def sign_in(self) -> SignIn:
        return SignIn(
            self.signed_in_at or 0, self.methods or "", self.provider_id, self.ends_at, self.passed_claims or ""
        )

    @sign_in.setter
    def sign_in(self, sign_in: SignIn) -> None:
        self.signed_in_at = sign_in.at
        self.methods = sign_in.methods
        self.provider_id = sign_in.provider_id
        self.ends_at = sign_in.ends_at
        self.passed_claims = sign_in.passed_claims


@dataclass(frozen=True)
class Organization:
    """A customer of an app that has its own login."""

    id: str = ""
    """The app's own id for it. Empty stands for no organization."""
    name: str = ""


class InOrganization:
    """Rows that a user has apart for each of their organizations."""

    organization_id: Mapped[str] = mapped_column(default="", server_default="")
    organization_name: Mapped[str] = mapped_column(default="", server_default="")

    @property
    def organization(self) -> Organization:
        return Organization(self.organization_id or "", self.organization_name or "")

    @organization.setter
    def organization(self, organization: Organization) -> None:
        self.organization_id = organization.id
        self.organization_name = organization.name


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


class User(Base):
    __tablename__ = "users"
    __table_args__ = (
        CheckConstraint("role IN ('user', 'viewer', 'admin')", name="role"),
        Index(None, "app", "external_id", unique=True),
    )
    id: Mapped[str] = mapped_column(primary_key=True, default=secret.new_id)
    name: Mapped[str]
    name_key: Mapped[str] = mapped_column(unique=True)
    display_name: Mapped[str] = mapped_column(default="", server_default="")
    email: Mapped[str | None]
    email_key: Mapped[str | None] = mapped_column(index=True)
    password_hash: Mapped[str | None]
    role: Mapped[str] = mapped_column(default="user")
    disabled: Mapped[bool] = mapped_column(default=False)
    disabled_by_provider: Mapped[bool] = mapped_column(default=False, server_default=false())
    """An identity provider disabled them by SCIM, and so may enable them again."""
    claimable: Mapped[bool] = mapped_column(default=False, server_default=false())
    """The account was made for someone who has never used it. The first use clears this for good."""
    confirmed_until: Mapped[float | None]
    """For a user whose place or groups come from an identity provider: when they must sign in there again."""
    app: Mapped[str | None]
    """For a user of an app that has its own login: that provider's name. They have no other way to sign in."""
    external_id: Mapped[str | None]
    """The app's own id for them."""
    created_at: Mapped[float] = mapped_column(default=clock.now)
    memberships: Mapped[list["Membership"]] = relationship(cascade="all, delete-orphan", lazy="selectin")
    if TYPE_CHECKING:  # It is mapped below, after the tables that it reads.
        has_identity_or_passkey: Mapped[bool]

    @property
    def has_password(self) -> bool:
        return self.password_hash is not None

    @property
    def is_invited(self) -> bool:
        """True if the user has no way to sign in yet."""
        return self.app is None and not self.has_password and not self.has_identity_or_passkey

    @property
    def is_unconfirmed(self) -> bool:
        return self.confirmed_until is not None and self.confirmed_until <= clock.now()

    @property
    def groups(self) -> list[str]:
        return sorted(membership.group_name for membership in self.memberships)


class Group(Base):
    __tablename__ = "groups"
    name: Mapped[str] = mapped_column(primary_key=True)
    description: Mapped[str] = mapped_column(default="")


class Invitation(Expiring, Base):
    __tablename__ = "invitations"
    digest: Mapped[str] = mapped_column(primary_key=True)
    user_id: Mapped[str] = _owner("users.id")


class Membership(Base):
    __tablename__ = "memberships"
    user_id: Mapped[str] = mapped_column(ForeignKey("users.id", ondelete="CASCADE"), primary_key=True)
    group_name: Mapped[str] = _owner("groups.name", primary_key=True)


class BrowserSession(AfterSignIn, Expiring, Base):
    __tablename__ = "sessions"
    id: Mapped[str] = mapped_column(primary_key=True, default=secret.new_id)
    digest: Mapped[str] = mapped_column(unique=True)
    user_id: Mapped[str] = _owner("users.id")
    address: Mapped[str]
    user_agent: Mapped[str]
    created_at: Mapped[float] = mapped_column(default=clock.now)
    user: Mapped[User] = relationship(lazy="joined", innerjoin=True)


class Passkey(Base):
    __tablename__ = "passkeys"
    id: Mapped[str] = mapped_column(primary_key=True)
    """The digest of its credential id, which may be too long for an index."""
    credential_id: Mapped[str]
    user_id: Mapped[str] = _owner("users.id")
    name: Mapped[str]
    public_key: Mapped[str]
    sign_count: Mapped[int]
    created_at: Mapped[float] = mapped_column(default=clock.now)
    last_used_at: Mapped[float | None]


class Authenticator(Base):
    """A user's TOTP app."""

    __tablename__ = "authenticators"
    user_id: Mapped[str] = _owner("users.id", index=False, primary_key=True)
    secret_encrypted: Mapped[str]
    last_step: Mapped[int]
    recovery_macs: Mapped[list[str]]


class Provider(Base):
    """An identity provider."""

    __tablename__ = "providers"
    id: Mapped[str] = mapped_column(primary_key=True, default=secret.new_id)
    name: Mapped[str] = mapped_column(unique=True)
    label: Mapped[str]
    preset: Mapped[str]
    issuer: Mapped[str] = mapped_column(unique=True)
    api_url: Mapped[str]
    client_id: Mapped[str]
    secret_encrypted: Mapped[str | None]
    scopes: Mapped[list[str]]
    groups_claim: Mapped[str]
    join_domains: Mapped[list[str]]
    join_groups: Mapped[list[str]]
    join_everyone: Mapped[bool]
    group_map: Mapped[dict[str, list[str]]]
    admin_groups: Mapped[list[str]]
    max_age: Mapped[int]
    trust_mfa: Mapped[bool]
    vouch_clients: Mapped[list[str]]
    vouch_resources: Mapped[list[str]]
    allow_private: Mapped[bool]
    pass_claims: Mapped[list[str]] = mapped_column(default=list, server_default="[]")
    scim_claim: Mapped[str] = mapped_column(default="", server_default="")
    """The claim that a provisioned user's `externalId` matches. Empty for the preset's."""
    scim_confirmed_at: Mapped[float] = mapped_column(default=0, server_default="0")
    """Roughly when it last used SCIM. That confirms every user whom it has provisioned."""
    login_url: Mapped[str] = mapped_column(default="", server_default="")
    """Set for an app that has its own login, which uses only this, its secret, `label` and `max_age`."""
    app_secret_digest: Mapped[str | None]


class AppLogin(Expiring, Base):
    """One trip of a browser to an app's own login. The app completes it, and the browser then redeems its code."""

    __tablename__ = "app_logins"
    digest: Mapped[str] = mapped_column(primary_key=True)
    provider_id: Mapped[str] = _owner("providers.id")
    browser_digest: Mapped[str]
    network: Mapped[str] = mapped_column(index=True)
    host: Mapped[str]
    """The name under which the browser reached us, and so the one that its cookie is for."""
    then: Mapped[str]
    """The path that the browser goes on to."""
    answer: Mapped[str | None]
    """What the app posted, as JSON."""
    subject: Mapped[str | None]
    code_digest: Mapped[str | None]
    """Set from when it is completed until the code is opened."""
    ticket_digest: Mapped[str | None] = mapped_column(unique=True)
    """Set once the right browser has opened the code. The ticket lets it load the consent page."""
    signed_in_at: Mapped[float] = mapped_column(default=0)


class Identity(Base):
    """A user's account at an identity provider. The provider's issuer never changes, so this is (issuer, sub)."""

    __tablename__ = "identities"
    __table_args__ = (
        UniqueConstraint("provider_id", "subject"),
        UniqueConstraint("user_id", "provider_id"),
        Index(None, "provider_id", "external_id"),
        Index(None, "provider_id", "label_key"),
    )
    id: Mapped[str] = mapped_column(primary_key=True, default=secret.new_id)
    provider_id: Mapped[str] = _owner("providers.id", index=False)
    subject: Mapped[str]
    """Until a provisioned user first signs in, this starts with UNKNOWN_SUBJECT."""
    external_id: Mapped[str | None]
    """The value at the last sign-in of the claim that SCIM's `externalId` matches."""
    provisioned: Mapped[bool] = mapped_column(default=False, server_default=false())
    """It has a ScimUser."""
    scim_confirms: Mapped[bool] = mapped_column(default=False, server_default=false())
    """It is provisioned, and we have no reason to think that we missed its deactivation."""
    label_key: Mapped[str] = mapped_column(default="", server_default="")
    """The label, folded as addresses are."""
    user_id: Mapped[str] = _owner("users.id", index=False)
    label: Mapped[str]
    joined: Mapped[bool]
    """The user exists because the provider's rules let them in, so those rules go on applying."""
    anchors: Mapped[bool]
    """It was the user's first sign-in method, so their access depends on it whatever methods they add later."""
    domains: Mapped[list[str]]
    upstream_groups: Mapped[list[str]]
    gave_groups: Mapped[list[str]] = mapped_column(default=list)
    """The groups that the user has because of this identity, and loses with it."""
    gave_admin: Mapped[bool] = mapped_column(default=False)
    strong: Mapped[bool] = mapped_column(default=False)
    """The provider has reported a sign-in with a second factor."""
    confirmed_at: Mapped[float]
    """When the provider last vouched for the user; 0 once it has withdrawn that."""
    heard_at: Mapped[float] = mapped_column(default=0)
    """When the provider issued the newest assertion about the user that we have seen."""
    withdrawn_at: Mapped[float] = mapped_column(default=0)
    provider: Mapped[Provider] = relationship(lazy="joined", innerjoin=True)
    user: Mapped[User] = relationship()

    UNKNOWN_SUBJECT: ClassVar[str] = "\t"
    """No provider can send a subject with this in it, since we accept only printable ones."""

    @property
    def has_signed_in(self) -> bool:
        return not self.subject.startswith(self.UNKNOWN_SUBJECT)


User.has_identity_or_passkey = column_property(
    exists().where(Identity.user_id == User.id).correlate_except(Identity)
    | exists().where(Passkey.user_id == User.id).correlate_except(Passkey),
    deferred=True,
)


class ScimToken(Base):
    """An identity provider's credential for SCIM, with what the console shows of its use."""

    __tablename__ = "scim_tokens"
    provider_id: Mapped[str] = _owner("providers.id", index=False, primary_key=True)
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
    provider_id: Mapped[str] = _owner("providers.id", index=False)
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
    identity_id: Mapped[str] = _owner("identities.id", index=False, unique=True)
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
    provider_id: Mapped[str] = _owner("providers.id")
    external_id: Mapped[str | None] = mapped_column(index=True)
    subject: Mapped[str | None] = mapped_column(index=True)
    """These two are set if the provider deleted the user, who then may not join anew by signing in."""


class ScimGroup(Provisioned, Base):
    """A group in an identity provider's directory."""

    __tablename__ = "scim_groups"
    __table_args__ = _provisioned_indexes()
    display_name: Mapped[str]
    group_name: Mapped[str] = _owner("groups.name", index=False, unique=True)
    """The group of ours that stands for it."""


class ScimMember(Base):
    __tablename__ = "scim_members"
    group_id: Mapped[str] = _owner("scim_groups.id", index=False, primary_key=True)
    user_id: Mapped[str] = _owner("scim_users.id", primary_key=True)


class ProviderSession(Expiring, Base):
    """A provider's own session id, by which its logout message may name a user."""

    __tablename__ = "upstream_sessions"
    digest: Mapped[str] = mapped_column(primary_key=True)
    identity_id: Mapped[str] = _owner("identities.id")


class RedirectState(Expiring, Base):
    """The OAuth `state` of a browser that we sent to an identity provider or a service, and expect back."""

    __tablename__ = "trips"
    digest: Mapped[str] = mapped_column(primary_key=True)
    browser_digest: Mapped[str]
    network: Mapped[str] = mapped_column(index=True)
    destination: Mapped[str]
    payload: Mapped[dict[str, str]] = mapped_column("errand")


class Throttle(Expiring, Base):
    """Recent failed tries at a password or code, for one account or address."""

    __tablename__ = "throttles"
    key: Mapped[str] = mapped_column(primary_key=True)
    tries: Mapped[float]
    last_try_at: Mapped[float]


class Resource(Base):
    __tablename__ = "resources"
    id: Mapped[str] = mapped_column(primary_key=True, default=secret.new_id)
    url: Mapped[str]
    key: Mapped[str] = mapped_column(unique=True)
    name: Mapped[str] = mapped_column(default="", server_default="")
    description: Mapped[str] = mapped_column(default="", server_default="")
    scopes: Mapped[dict[str, str]]
    """Each scope's name and the words that consent shows for it."""
    default_scopes: Mapped[list[str]]
    tick_all: Mapped[bool] = mapped_column(default=False, server_default=false())
    """Consent starts with every scope ticked that the user may have."""
    groups: Mapped[list[str]] = mapped_column(default=list)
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

    tool_default: Mapped[str] = mapped_column(default="allow", server_default="allow")
    tool_changes: Mapped[str] = mapped_column(default="accept", server_default="accept")
    tool_groups: Mapped[list[str]] = mapped_column(default=list, server_default="[]")
    """The groups that its tool rules name."""
    tools_version: Mapped[str] = mapped_column(default="", server_default="")
    """Replaced whenever anything in its rulebook changes."""
    first_listed_at: Mapped[float | None]
    confirmed_version: Mapped[str | None]
    """The version that a guard last said it enforces."""
    confirmed_at: Mapped[float | None]
    old_guard_heard_at: Mapped[float | None]
    """When a guard last reported that knows nothing of tool rules."""

    @property
    def label(self) -> str:
        return self.name or self.url


class Tool(Base):
    """A tool that a guard has seen in its resource's list. `protocol.tools.KnownTool` explains the first fields."""

    __tablename__ = "tools"
    __table_args__ = (CheckConstraint("tool_class IN ('read', 'write', 'destructive')", name="tool_class"),)
    resource_id: Mapped[str] = _owner("resources.id", index=False, primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    tool_class: Mapped[ToolClass] = mapped_column(Text)
    hinted: Mapped[ToolClass] = mapped_column(Text)
    digest: Mapped[str]
    held: Mapped[bool] = mapped_column(index=True)
    confirmed: Mapped[bool]
    """It was in the first list, or an admin has accepted it since."""
    definition: Mapped[str] = mapped_column(deferred=True)
    earlier_definition: Mapped[str] = mapped_column(default="", deferred=True)
    """The last one that was in force before it. Empty if there was none."""
    changed_at: Mapped[float]
    audited_changes: Mapped[list[float]] = mapped_column(default=list)
    """When its changes of the last hour were audited."""
    resource: Mapped[Resource] = relationship()

    @property
    def state(self) -> str:
        if not self.confirmed:
            return "new"
        return "changed" if self.held else "accepted"


class ToolRuleRow(Base):
    __tablename__ = "tool_rules"
    __table_args__ = (Index(None, "resource_id", "pattern", "id"),)
    id: Mapped[str] = mapped_column(primary_key=True, default=secret.new_id)
    resource_id: Mapped[str] = _owner("resources.id", index=False)
    pattern: Mapped[str]
    verdict: Mapped[str | None]
    groups: Mapped[list[str]]
    except_groups: Mapped[list[str]]
    clients: Mapped[list[str]]
    per_minute: Mapped[int | None]
    approver_groups: Mapped[list[str]] = mapped_column(default=list, server_default="[]")
    passkey: Mapped[bool] = mapped_column(default=False, server_default=false())
    resource: Mapped[Resource] = relationship()


class Approval(Expiring, Base):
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
    grant_id: Mapped[str] = _owner("grants.id")
    subject: Mapped[str] = mapped_column(index=True)
    groups: Mapped[list[str]]
    """The caller's, when they asked."""
    tool: Mapped[str]
    tool_digest: Mapped[str]
    """Empty while no guard has seen the tool."""
    arguments_encrypted: Mapped[str | None]
    approver_groups: Mapped[str]
    """As JSON in text, which both databases can index. Read it through `conditions`."""
    passkey: Mapped[bool]
    created_at: Mapped[float] = mapped_column(default=clock.now)
    decider_id: Mapped[str | None] = _owner("users.id")
    decided_with: Mapped[str | None]
    void_because: Mapped[str | None]
    used_at: Mapped[float | None]
    step: Mapped[int] = mapped_column(default=0)
    """How many steps of the call have been let through. Most calls have one."""
    grant: Mapped["Grant"] = relationship()
    decider: Mapped[User | None] = relationship()

    @property
    def conditions(self) -> Conditions:
        return Conditions(tuple(map(tuple, json.loads(self.approver_groups))), self.passkey)

    @conditions.setter
    def conditions(self, conditions: Conditions) -> None:
        self.approver_groups = json.dumps(conditions.approver_groups)
        self.passkey = conditions.passkey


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
    """Made by the server, to stand for a workload or for personal access tokens."""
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
    client_id: Mapped[str] = _owner("clients.id")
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


class Service(Base):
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

    mcp: Mapped[str] = mapped_column(default="", server_default="")
    """The URL of the MCP server that it is, if it is one. The columns below are only for such a service."""
    always_register: Mapped[bool] = mapped_column(default=False, server_default=false())
    """We register there even if it takes client metadata documents."""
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
    def identified_by(self) -> str:
        """How it knows us."""
        if not self.mcp:
            return ""
        if self.client_id:
            return "client id"
        return "registration" if self.registration_encrypted else "document"


class Connection(InOrganization, Base):
    """One user's credential at one service."""

    __tablename__ = "connections"
    __table_args__ = (UniqueConstraint("user_id", "service_id", "organization_id"),)

    id: Mapped[str] = mapped_column(primary_key=True, default=secret.new_id)
    user_id: Mapped[str] = _owner("users.id", index=False)
    service_id: Mapped[str] = _owner("services.id")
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
    created_at: Mapped[float] = mapped_column(default=clock.now)
    last_used_at: Mapped[float | None]
    service: Mapped[Service] = relationship()


class ConnectionLink(InOrganization, Expiring, Base):
    """A resource's request for a user's connection. Its id is in a URL, and is of no use to anyone else."""

    __tablename__ = "connection_links"

    id: Mapped[str] = mapped_column(primary_key=True, default=secret.new_id)
    user_id: Mapped[str] = _owner("users.id")
    service_id: Mapped[str] = _owner("services.id")
    resource_id: Mapped[str] = _owner("resources.id")
    client_id: Mapped[str | None] = _owner("clients.id")
    """Absent when the user began at their account page."""
    scopes: Mapped[list[str]]
    user: Mapped[User] = relationship()
    service: Mapped[Service] = relationship()
    resource: Mapped[Resource] = relationship()
    client: Mapped[Client | None] = relationship()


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
    client_id: Mapped[str] = _owner("clients.id")
    user_id: Mapped[str] = _owner("users.id")
    resource_id: Mapped[str] = _owner("resources.id")
    times: Mapped[int]
    fingerprints: Mapped[list[str]]
    created_at: Mapped[float] = mapped_column(default=clock.now)
    user: Mapped[User] = relationship()
    client: Mapped[Client] = relationship()
    resource: Mapped[Resource] = relationship()


class PendingRequest(AfterSignIn, Expiring, Base):
    """An authorization request that passed every check and waits for the user's decision."""

    __tablename__ = "pending_requests"
    id: Mapped[str] = mapped_column(primary_key=True, default=secret.new_id)
    fingerprint: Mapped[str] = mapped_column(index=True)
    browser_digest: Mapped[str]
    attempt_id: Mapped[str]
    user_id: Mapped[str] = _owner("users.id")
    client_id: Mapped[str] = _owner("clients.id")
    resource_id: Mapped[str] = _owner("resources.id")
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


class Grant(AfterSignIn, InOrganization, Expiring, Base):
    __tablename__ = "grants"
    __table_args__ = (
        *(Index(None, *by, "created_at", "id") for by in ([], ["user_id"], ["client_id"], ["resource_id"])),
        Index(None, "organization_id", sqlite_where=_HAS_ORGANIZATION, postgresql_where=_HAS_ORGANIZATION),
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
    """For a token exchange: the grant that it ends with."""
    actors: Mapped[str] = mapped_column(default="")
    """For a token exchange: the URLs of the resources that it came through, the latest first, separated by spaces."""
    subject: Mapped[str | None]
    """For a workload, which shares its client with others."""
    label: Mapped[str] = mapped_column(default="")
    jkt: Mapped[str | None]
    """The DPoP key without which it cannot be redeemed or refreshed."""
    user_id: Mapped[str | None] = _owner("users.id", index=False)
    """Absent for a machine, which acts as itself."""
    client_id: Mapped[str] = _owner("clients.id", index=False)
    resource_id: Mapped[str] = _owner("resources.id", index=False)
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
    revoked_at: Mapped[float | None]
    revoked_why: Mapped[str | None]
    user: Mapped[User | None] = relationship()
    client: Mapped[Client] = relationship()
    resource: Mapped[Resource] = relationship()

    @property
    def user_name(self) -> str | None:
        return self.user.name if self.user else None


class Code(Expiring, Base):
    __tablename__ = "codes"
    digest: Mapped[str] = mapped_column(primary_key=True)
    grant_id: Mapped[str] = _owner("grants.id")
    challenge: Mapped[str | None]
    nonce: Mapped[str | None]
    used_at: Mapped[float | None]


class SingleUse(Expiring, Base):
    """Something that counts only once, such as an assertion's jti."""

    __tablename__ = "spent"
    digest: Mapped[str] = mapped_column(primary_key=True)


class Submission(Expiring, Base):
    """A form or API request that acts only once. It has no answer while it is being carried out."""

    __tablename__ = "submissions"
    id: Mapped[str] = mapped_column(primary_key=True)
    answer_encrypted: Mapped[str | None]


class Revocation(Expiring, Base):
    """The opaque id of a grant, token or key whose access tokens no longer count."""

    __tablename__ = "revocations"
    position: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    revoked_id: Mapped[str] = mapped_column(index=True)
    resource_key: Mapped[str | None]
    """Of the resource whose guards need the entry. Absent if all do. It is no reference, as it outlasts a removal."""
    renewed_as: Mapped[str | None]
    """The grant's new public id, if only its tokens' claims were out of date. A call under way may then finish."""


class Outage(Expiring, Base):
    """A time when the server was down. It does not count toward a refresh token's grace."""

    __tablename__ = "outages"
    id: Mapped[str] = mapped_column(primary_key=True, default=secret.new_id)
    began_at: Mapped[float]
    ended_at: Mapped[float]


class AuditEntry(Base):
    __tablename__ = "audit"
    # A list is in the order of ids, or of times if it is limited to a range of those.
    __table_args__ = (
        *(Index(None, column, *order) for column in ("actor", "action", "target") for order in (["id"], ["at", "id"])),
        Index(None, "position", "id"),
    )
    id: Mapped[int] = mapped_column(_SERIAL, primary_key=True)
    at: Mapped[float] = mapped_column(default=clock.now, index=True)
    actor: Mapped[str]
    action: Mapped[str]
    target: Mapped[str]
    details: Mapped[dict[str, Any]]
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
    )
    position: Mapped[int] = mapped_column(_SERIAL, primary_key=True, autoincrement=False)
    """In the order of arrival, with no gaps."""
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


class Step(Base):
    """One line of an attempt's timeline."""

    __tablename__ = "steps"
    id: Mapped[int] = mapped_column(_SERIAL, primary_key=True)
    attempt_id: Mapped[str] = _owner("attempts.id")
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


class ApiKey(Base):
    __tablename__ = "api_keys"
    __table_args__ = (CheckConstraint("role IN ('viewer', 'admin')", name="role"),)
    name: Mapped[str] = mapped_column(primary_key=True)
    digest: Mapped[str] = mapped_column(unique=True)
    role: Mapped[str]
    created_at: Mapped[float] = mapped_column(default=clock.now)
    expires_at: Mapped[float | None]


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


class Delivery(Expiring, Base):
    """An event that waits to be sent to a webhook."""

    __tablename__ = "deliveries"
    id: Mapped[str] = mapped_column(primary_key=True, default=secret.new_id)
    webhook_id: Mapped[str] = _owner("webhooks.id")
    body: Mapped[str]
    tries: Mapped[int] = mapped_column(default=0)
    due_at: Mapped[float] = mapped_column(index=True)
