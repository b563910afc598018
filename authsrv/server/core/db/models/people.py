"""Users, their groups, and how they sign in."""

from typing import TYPE_CHECKING, ClassVar

from sqlalchemy import (
    CheckConstraint,
    ForeignKey,
    Index,
    UniqueConstraint,
    exists,
    false,
)
from sqlalchemy.orm import Mapped, column_property, mapped_column, relationship

from authsrv import clock
from authsrv.protocol import secret
from authsrv.server.core.db.models.base import SERIAL, AfterSignIn, Base, Expiring, owner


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
    only_resources: Mapped[list[str] | None]
    """If it is set, a member may use no resource but those whose keys their groups list here."""
    former_name_key: Mapped[str | None] = mapped_column(index=True)
    former_external_id: Mapped[str | None] = mapped_column(index=True)
    """These two are set while it stands for a directory's group that has been deleted there."""
    former_inherits_from: Mapped[list[str]] = mapped_column(default=list, server_default="[]")
    """What that group had inherited when it was deleted. The one that it may have replaced comes first."""


class Invitation(Expiring, Base):
    __tablename__ = "invitations"
    digest: Mapped[str] = mapped_column(primary_key=True)
    user_id: Mapped[str] = owner("users.id")


class Membership(Base):
    __tablename__ = "memberships"
    user_id: Mapped[str] = mapped_column(ForeignKey("users.id", ondelete="CASCADE"), primary_key=True)
    group_name: Mapped[str] = owner("groups.name", primary_key=True)


class BrowserSession(AfterSignIn, Expiring, Base):
    __tablename__ = "sessions"
    id: Mapped[str] = mapped_column(primary_key=True, default=secret.new_id)
    digest: Mapped[str] = mapped_column(unique=True)
    user_id: Mapped[str] = owner("users.id")
    address: Mapped[str]
    user_agent: Mapped[str]
    created_at: Mapped[float] = mapped_column(default=clock.now)
    user: Mapped[User] = relationship(lazy="joined", innerjoin=True)


class Passkey(Base):
    __tablename__ = "passkeys"
    id: Mapped[str] = mapped_column(primary_key=True)
    """The digest of its credential id, which may be too long for an index."""
    credential_id: Mapped[str]
    user_id: Mapped[str] = owner("users.id")
    name: Mapped[str]
    public_key: Mapped[str]
    sign_count: Mapped[int]
    created_at: Mapped[float] = mapped_column(default=clock.now)
    last_used_at: Mapped[float | None]


class Authenticator(Base):
    """A user's TOTP app."""

    __tablename__ = "authenticators"
    user_id: Mapped[str] = owner("users.id", index=False, primary_key=True)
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
    provider_id: Mapped[str] = owner("providers.id")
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
    last_revocation: Mapped[int] = mapped_column(default=0, server_default="0")
    """The position of the newest AppRevocation when it began. Any later one may void it."""


class AppRevocation(Expiring, Base):
    """An app's revocation, kept for as long as a login that began before it could still be used."""

    __tablename__ = "app_revocations"
    position: Mapped[int] = mapped_column(SERIAL, primary_key=True, autoincrement=False)
    provider_id: Mapped[str] = owner("providers.id")
    subject: Mapped[str | None] = mapped_column(index=True)
    organization: Mapped[str | None]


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
    provider_id: Mapped[str] = owner("providers.id", index=False)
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
    user_id: Mapped[str] = owner("users.id", index=False)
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


class ProviderSession(Expiring, Base):
    """A provider's own session id, by which its logout message may name a user."""

    __tablename__ = "upstream_sessions"
    digest: Mapped[str] = mapped_column(primary_key=True)
    identity_id: Mapped[str] = owner("identities.id")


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
