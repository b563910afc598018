"""What the tables have in common."""

from dataclasses import dataclass
from typing import Any, ClassVar

from sqlalchemy import (
    JSON,
    BigInteger,
    Double,
    ForeignKey,
    Integer,
    MetaData,
    Text,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

SERIAL = BigInteger().with_variant(Integer, "sqlite")
_JSON = JSON(none_as_null=True)


def owner(column: str, index: bool = True, **options: Any) -> Any:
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


class Versioned:
    """Rows that guards rely on for a while. `db/versions.py` tells them when one changes."""

    version: Mapped[int] = mapped_column(default=0, server_default="0")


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
