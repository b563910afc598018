"""Listing and revoking grants."""

from collections.abc import Sequence
from typing import Annotated

from pydantic.dataclasses import dataclass
from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session, joinedload

from authsrv import resources
from authsrv.access import revocation
from authsrv.accounts import users
from authsrv.clients import lookup
from authsrv.core.db.models import Grant
from authsrv.manage.effects import Effect
from authsrv.manage.inputs import STRICT, ask, target
from authsrv.protocol.errors import InputError, NotFoundError


@dataclass(frozen=True, config=STRICT)
class Which:
    """The grants that match all that is given."""

    id: Annotated[str | None, target("Grant")] = None
    user: Annotated[str | None, ask("Of this user")] = None
    client: Annotated[str | None, ask("To this client id")] = None
    resource: Annotated[str | None, ask("For this resource")] = None

    def conditions(self, db: Session) -> list[ColumnElement[bool]]:
        found = [Grant.id == self.id.strip()] if self.id else []
        if self.user:
            found.append(Grant.user_id == users.require(db, self.user).id)
        if self.client:
            found.append(Grant.client_id == lookup.named(db, self.client).id)
        if self.resource:
            found.append(Grant.resource_id == resources.named(db, self.resource).id)
        return found


def every(db: Session, which: Which) -> Sequence[Grant]:
    related = [joinedload(relation) for relation in (Grant.user, Grant.client, Grant.resource)]
    query = select(Grant).where(revocation.live(), *which.conditions(db)).order_by(Grant.created_at)
    return db.scalars(query.options(*related)).all()


def revoke(db: Session, actor: str, which: Which, why: str = "an admin revoked it") -> Effect:
    conditions = which.conditions(db)
    if not conditions:
        raise InputError("name a grant, or the user, client or resource whose grants should end")
    ended = revocation.revoke_grants(db, actor, why, *conditions)
    if which.id and not ended:
        raise NotFoundError(f"there is no live grant {which.id!r}; `authsrv grant list` shows them")
    return Effect.of(ended)
