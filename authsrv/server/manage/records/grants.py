"""Grants: listing them, and revoking them on request."""

from typing import Annotated

from pydantic.dataclasses import dataclass
from sqlalchemy import ColumnElement, ScalarResult, or_, select
from sqlalchemy.orm import Session, joinedload, undefer

from authsrv import clock
from authsrv.protocol.errors import InputError, NotFoundError
from authsrv.server import resources
from authsrv.server.access import revocation
from authsrv.server.accounts import users
from authsrv.server.clients import lookup
from authsrv.server.core.db.models import Grant, Resource
from authsrv.server.manage.base import listing
from authsrv.server.manage.base.effects import Outcome
from authsrv.server.manage.base.inputs import RESOURCES, STRICT, ask, target
from authsrv.server.manage.base.kind import Kind
from authsrv.server.manage.base.listing import Listing, Moment, Page, Search, View, read_from
from authsrv.server.manage.base.operation import Operation


@dataclass(frozen=True, config=STRICT)
class Which:
    """The grants that match all that is given."""

    id: Annotated[str | None, target("Grant")] = None
    user: Annotated[str | None, ask("Of this user")] = None
    client: Annotated[str | None, ask("To this client id")] = None
    resource: Annotated[str | None, ask("For this resource"), RESOURCES] = None

    def conditions(self, db: Session) -> list[ColumnElement[bool]]:
        found = [Grant.id == self.id.strip()] if self.id else []
        if self.user:
            found.append(Grant.user_id == users.require(db, self.user).id)
        if self.client:
            found.append(Grant.client_id == lookup.require_typed(db, self.client).id)
        if self.resource:
            found.append(Grant.resource_id == _resource_id(db, self.resource))
        return found


def _resource_id(db: Session, typed: str) -> str:
    if "://" in typed and resources.is_portal(db, typed.strip()):
        return resources.PORTAL
    return resources.require_typed(db, typed).id


class GrantView(View):
    id: str
    kind: str
    user: str | None = read_from("user_name")
    subject: str | None
    client_id: str
    client_name: str = read_from("client", "name")
    resource: str = read_from("resource", "url")
    scopes: list[str]
    read_only: bool
    organization_id: str
    organization_name: str
    created_at: Moment
    last_used_at: Moment | None = read_from("last_active_at")


_WITH_PARTIES = (
    undefer(Grant.last_call_at),
    joinedload(Grant.user).lazyload("*"),
    joinedload(Grant.client),
    joinedload(Grant.resource),
)


def search_grants(db: Session, search: Search) -> Page[GrantView]:
    words = search.words
    user = users.find(db, words)
    is_that_resource = or_(Resource.url == words, Resource.key == words.rstrip("/"), resources.named(words))
    resource_id = db.scalar(select(Resource.id).where(is_that_resource))
    matching = listing.first_that_matches(
        db,
        search,
        Grant.user_id == (user.id if user else ""),
        Grant.client_id == words,
        Grant.resource_id == (resource_id or ""),
        Grant.id == words,
        Grant.client_id.in_(lookup.with_name_like(words)),
    )
    return live_page(db, search, matching)


def live_page(db: Session, search: Search, matching: list[ColumnElement[bool]]) -> Page[GrantView]:
    # The + 0 keeps SQLite off the index of expiry times, which would have it sort every live grant.
    query = select(Grant).where(Grant.revoked_at.is_(None), Grant.expires_at + 0 > clock.now(), *matching)
    query = query.options(*_WITH_PARTIES)
    return listing.page(db, GrantView, query, search, Grant.created_at, Grant.id, newest=True)


KIND = Kind(
    "grants",
    "The access that each client has been given.",
    Listing(GrantView, search_grants, "No live grants. One is made each time that a user allows an app."),
)


def every(db: Session, which: Which) -> ScalarResult[Grant]:
    """The live grants, oldest first. They are read in batches, as they are needed, so close the result."""
    query = select(Grant).where(revocation.live(), *which.conditions(db)).order_by(Grant.created_at)
    return db.scalars(query.options(*_WITH_PARTIES).execution_options(yield_per=500))


@KIND.action("revoke", "Revoke grants")
def revoke(op: Operation, given: Which) -> Outcome:
    """End one grant, or all that match the options."""
    conditions = given.conditions(op.db)
    if not conditions:
        raise InputError("name a grant, or the user, client or resource whose grants should end")
    if given.id and op.db.scalar(select(Grant.id).where(revocation.live(), *conditions)) is None:
        raise NotFoundError(f"there is no live grant {given.id!r}; `authsrv grant list` shows them")
    op.change.revoke("an admin revoked it", *conditions)
    return Outcome("Revoking")
