"""Managing groups. One also comes into being when a user joins it."""

from typing import Annotated

from pydantic.dataclasses import dataclass
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from authsrv.access import revocation
from authsrv.access.reconcile import reconcile
from authsrv.accounts import users
from authsrv.core.db.models import Grant, Group, Membership
from authsrv.core.records import events
from authsrv.manage.effects import Effect
from authsrv.manage.inputs import STRICT, ask
from authsrv.protocol import text
from authsrv.protocol.errors import InputError, NotFoundError


@dataclass(frozen=True, config=STRICT)
class NewGroup:
    name: Annotated[str, ask("Name")]
    description: Annotated[str, ask("Description")] = ""


def check(wanted: NewGroup) -> NewGroup:
    names = users.check_groups([wanted.name])
    if len(names) != 1:
        raise InputError("a group needs one name, with no comma")
    return NewGroup(names[0], text.clean(wanted.description))


def put(db: Session, actor: str, wanted: NewGroup) -> None:
    wanted = check(wanted)
    db.merge(Group(name=wanted.name, description=wanted.description))
    events.audit(db, actor, "group.put", wanted.name)


def remove(db: Session, actor: str, typed: str) -> Effect:
    """Rules and resources that name it keep doing so, and so admit nobody by it."""
    name = check(NewGroup(typed)).name
    members = select(Membership.user_id).where(Membership.group_name == name)
    theirs = db.scalars(select(Grant).where(revocation.live(), Grant.user_id.in_(members))).all()
    if db.scalar(delete(Group).where(Group.name == name).returning(Group.name)) is None:
        raise NotFoundError(f"there is no group {name!r}")
    events.audit(db, actor, "group.remove", name)
    db.flush()
    revocation.renew_tokens(db, theirs)
    db.flush()
    db.expire_all()
    cut = reconcile(db, actor, ids=[grant.id for grant in theirs])
    return Effect.of(cut.ended, cut.narrowed)
