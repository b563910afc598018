"""One provider's users and groups, as the SCIM library's storage.

It reads from a snapshot, and only notes what is to be written. So parsing a large request, and building its reply,
hold up no other writer.
"""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any

from scim2_models import Meta, Resource, ResourceType, ResponseParameters, SearchRequest
from scim2_server.storage import ScimStorage, SearchPage
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import secret
from authsrv.server.access.change import Change
from authsrv.server.core.db.models import Provider, ScimGroup, ScimUser
from authsrv.server.federation.scim import groups, rows, schemas, search, users

Write = Callable[[Change, Provider], None]


class Storage(ScimStorage):
    def __init__(self, db: Session, provider: Provider) -> None:
        self.db = db
        self.provider = provider
        self.write: Write | None = None
        """What the request changes. Its reply holds only once this has been committed."""

    def get(
        self,
        resource_type: ResourceType,
        resource_id: str,
        *,
        response_parameters: ResponseParameters[Any] | None = None,
    ) -> Resource[Any]:
        row = rows.require(self.db, self.provider, _model(resource_type), resource_id)
        return self._resource(row, with_members=returns_members(response_parameters))

    def search(
        self, resource_types: list[ResourceType], search_request: SearchRequest[Any], *, position: Any = None
    ) -> SearchPage:
        wanted = search_request.filter
        filters_members = "members" in str(wanted).lower()

        def matches(row: ScimUser | ScimGroup) -> bool:
            return wanted is None or wanted.match(self._resource(row, with_members=filters_members))

        skip = (search_request.start_index or 1) - 1
        total = 0
        found: list[ScimUser | ScimGroup] = []
        for resource_type in resource_types:
            room = (search_request.count or 0) - len(found)
            matching, page = search.page(
                self.db, self.provider, _model(resource_type), wanted, matches, skip=max(skip - total, 0), count=room
            )
            total += matching
            found += page
        with_members = returns_members(search_request)
        return SearchPage(total, [self._resource(row, with_members=with_members) for row in found])

    def create(self, resource_type: ResourceType, resource: Resource[Any]) -> Resource[Any]:
        new_id = secret.new_id()
        if isinstance(resource, schemas.UserResource):
            if resource.active is None:
                resource.active = True
            self.write = lambda change, provider: users.create(change, provider, new_id, resource)
        elif isinstance(resource, schemas.GroupResource):
            names = _names(resource)
            ids = member_ids(resource)
            self.write = lambda change, provider: groups.create(change, provider, new_id, names, ids)
        resource.id = new_id
        resource.meta = _meta(str(resource_type.name), clock.now(), clock.now())
        return resource

    def update(
        self, resource_type: ResourceType, resource: Resource[Any], *, expected_version: str | None = None
    ) -> Resource[Any]:
        row = rows.require(self.db, self.provider, _model(resource_type), str(resource.id))
        if isinstance(resource, schemas.UserResource):
            self.write = lambda change, provider: users.update(change, provider, row.id, row.version, resource)
        elif isinstance(resource, schemas.GroupResource):
            had = groups.members(self.db, row.id)
            has = member_ids(resource)
            self.update_group(row, resource, added=has - had, removed=had - has)
        resource.meta = _meta(str(resource_type.name), row.created_at, clock.now())
        return resource

    def update_group(self, row: ScimGroup, group: schemas.GroupResource, *, added: set[str], removed: set[str]) -> None:
        keeps_names = _names(group) == groups.Names(row.display_name, row.external_id)
        names = None if keeps_names else _names(group)
        self.write = lambda change, provider: groups.update(change, provider, row.id, names, added, removed)

    def delete(self, resource_type: ResourceType, resource_id: str, *, expected_version: str | None = None) -> None:
        delete = users.delete if _model(resource_type) is ScimUser else groups.delete
        self.write = lambda change, provider: delete(change, provider, resource_id)

    def _resource(self, row: ScimUser | ScimGroup, *, with_members: bool) -> Resource[Any]:
        if isinstance(row, ScimGroup):
            return as_group(row, groups.members(self.db, row.id) if with_members else ())
        user = schemas.UserResource.model_validate(row.attributes)
        user.id = row.id
        user.external_id = row.external_id
        user.meta = _meta("User", row.created_at, row.modified_at)
        return user


def as_group(row: ScimGroup, ids: Iterable[str]) -> schemas.GroupResource:
    return schemas.GroupResource(
        id=row.id,
        external_id=row.external_id,
        display_name=row.display_name,
        members=as_members(ids),
        meta=_meta("Group", row.created_at, row.modified_at),
    )


def as_members(ids: Iterable[str]) -> list[schemas.Member]:
    return [schemas.Member.model_validate({"value": user_id, "$ref": f"Users/{user_id}"}) for user_id in sorted(ids)]


def member_ids(group: schemas.GroupResource) -> set[str]:
    return {member.value or "" for member in group.members or ()}


def returns_members(parameters: ResponseParameters[Any] | None) -> bool:
    """Entra leaves the members out when it reads a group, and then we need not load them."""
    excluded = parameters.excluded_attributes if parameters else None
    return "members" not in [str(path).lower() for path in excluded or ()]


def _names(group: schemas.GroupResource) -> groups.Names:
    return groups.Names(group.display_name or "", group.external_id)


def _model(resource_type: ResourceType) -> Any:
    return ScimUser if resource_type.name == "User" else ScimGroup


def _meta(resource_type: str, created_at: float, modified_at: float) -> Meta:
    created, modified = (datetime.fromtimestamp(int(at), UTC) for at in (created_at, modified_at))
    return Meta(resource_type=resource_type, created=created, last_modified=modified)
