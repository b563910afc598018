"""What our SCIM service keeps of users and groups, and what it supports.

Any other attribute is accepted and dropped, so we store no password, phone number or postal address.
"""

from typing import Annotated, Any

from pydantic import Field
from scim2_models import (
    URN,
    AuthenticationScheme,
    Bulk,
    CaseExact,
    ChangePassword,
    ComplexAttribute,
    ETag,
    Filter,
    Name,
    Patch,
    Reference,
    Required,
    Resource,
    ScimPolicy,
    ScimProvider,
    ServiceProviderConfig,
    Sort,
    Uniqueness,
)

PAGE_SIZE = 200


# "User" is the name of SCIM's resource type, and not of a class.
_UserReference = Reference["User"]  # type: ignore[name-defined]


class Email(ComplexAttribute):
    # The library's own class refuses domains such as corp.local, which directories use.
    value: str | None = None
    type: str | None = None
    primary: bool | None = None


class UserResource(Resource[Any]):
    """A person who signs in through this identity provider."""

    __schema__ = URN("urn:ietf:params:scim:schemas:core:2.0:User")

    user_name: Annotated[str | None, Uniqueness.server, Required.true] = None
    name: Name | None = None
    display_name: str | None = None
    active: bool | None = None
    emails: list[Email] | None = None


class Member(ComplexAttribute):
    value: Annotated[str | None, CaseExact.true] = None
    ref: _UserReference | None = Field(None, serialization_alias="$ref", validation_alias="$ref")


class GroupResource(Resource[Any]):
    """A group of users. It cannot hold other groups."""

    __schema__ = URN("urn:ietf:params:scim:schemas:core:2.0:Group")

    display_name: Annotated[str | None, Uniqueness.server, Required.true] = None
    members: list[Member] | None = None


_BEARER = AuthenticationScheme(
    type=AuthenticationScheme.Type.oauthbearertoken,
    name="Bearer token",
    description="The token from `authsrv provider scim-token NAME`.",
)
DESCRIPTION = ScimProvider(
    models=[UserResource, GroupResource],
    config=ServiceProviderConfig(
        patch=Patch(supported=True),
        bulk=Bulk(supported=False, max_operations=0, max_payload_size=0),
        filter=Filter(supported=True, max_results=PAGE_SIZE),
        change_password=ChangePassword(supported=False),
        sort=Sort(supported=False),
        etag=ETag(supported=False),
        authentication_schemes=[_BEARER],
    ),
    policy=ScimPolicy(
        unknown=ScimPolicy.Unknown.ignore,
        # Entra names the members to remove in `value`, and sets an address by a filter that may match nothing yet.
        remove_value_as_filter=ScimPolicy.RemoveValue.apply,
        unmatched_path_filter=ScimPolicy.UnmatchedPathFilter.create,
    ),
)
