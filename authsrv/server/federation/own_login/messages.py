"""What an app posts to us. An unknown member is refused: a misspelt `organization` would revoke too much."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from authsrv.protocol import jsontext, text
from authsrv.protocol.errors import InputError
from authsrv.server.accounts import users

MAX_ID = 255
MAX_ORGANIZATIONS = 200
MAX_CLAIMS_BYTES = 2048
"""For a user's claims and one organization's together, since they go into every access token."""


def _check_id(given: object) -> str:
    """A number is the same id as its digits, since most apps' keys are numbers."""
    id_ = str(given) if type(given) is int else given
    if not isinstance(id_, str) or not 0 < len(id_) <= MAX_ID or not id_.isprintable() or id_ != id_.strip():
        raise InputError(f"an id is a number, or 1 to {MAX_ID} printable characters with no space around them")
    return id_


def _address_or_none(given: str | None) -> str | None:
    """An app may hold anything as an address, and that must not keep its user out."""
    try:
        return users.check_email(given)
    except InputError:
        return None


Id = Annotated[str, BeforeValidator(_check_id)]
Name = Annotated[str, AfterValidator(lambda given: text.clean(given, 100))]


class OwnLoginMessage(BaseModel, extra="forbid"):
    pass


class OfferedOrganization(OwnLoginMessage):
    id: Id
    name: Name
    claims: dict[str, Any] | None = None


class Completion(OwnLoginMessage):
    login: Annotated[str, Field(max_length=200)]
    subject: Id | None = None
    username: Name | None = None
    email: Annotated[str | None, AfterValidator(_address_or_none)] = None
    claims: dict[str, Any] | None = None
    organizations: Annotated[list[OfferedOrganization], Field(max_length=MAX_ORGANIZATIONS)] | None = None
    decline: Annotated[str, AfterValidator(lambda given: text.clean(given, 500))] | None = None
    """Words for the user, in place of a subject."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.subject is None) == (self.decline is None):
            raise InputError("give either the user's subject, or as decline the words that tell them why not")
        organizations = self.organizations or []
        if len({organization.id for organization in organizations}) < len(organizations):
            raise InputError("two organizations have the same id")
        for organization in (None, *organizations):
            size = len(self.claims_for_tools(organization))
            if size > MAX_CLAIMS_BYTES:
                which = f" with those of the organization {organization.id}" if organization else ""
                raise InputError(f"the claims{which} come to {size:,} bytes, and the limit is {MAX_CLAIMS_BYTES:,}")
        return self

    def claims_for_tools(self, organization: OfferedOrganization | None) -> str:
        """As JSON, or empty if there are none. An organization's claim replaces the user's of the same name."""
        claims = dict(self.claims or {})
        if organization and organization.claims:
            claims |= organization.claims
        return jsontext.dumps(claims).decode() if claims else ""


class RevocationRequest(OwnLoginMessage):
    subject: Id | None = None
    organization: Id | None = None
    grant: Id | None = None
    """The id of one of the subject's connected apps."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if any(getattr(self, name) is None for name in self.model_fields_set):
            raise InputError("an id is null, which would revoke more than was meant; give it, or leave it out")
        if self.grant and not self.subject:
            raise InputError("with grant, give its subject too, so that one user cannot end another's")
        if not self.subject and not self.organization:
            raise InputError("give subject, organization or both")
        return self
