"""What is remembered of provisioned users who have been removed."""

from sqlalchemy import or_, select, update
from sqlalchemy.orm import Session

from authsrv.server.core.db.models import FormerScimUser, Identity, Provider, ScimUser
from authsrv.server.core.db.statements import among


def add(db: Session, identity: Identity, *, keep_out: bool) -> None:
    """Delete the identity's SCIM user, if it has one. With `keep_out`, signing in will not make them a new account."""
    row = db.scalar(select(ScimUser).where(ScimUser.identity_id == identity.id))
    if row is None:
        return
    former = FormerScimUser(id=row.id, provider_id=row.provider_id)
    if keep_out:
        former.external_id = row.external_id
        former.subject = identity.subject
    db.add(former)
    db.delete(row)
    db.flush()


def is_kept_out(db: Session, provider: Provider, subject: str, external_id: str | None) -> bool:
    same_person = [FormerScimUser.subject == subject]
    if external_id:
        same_person.append(FormerScimUser.external_id == external_id)
    return provider.id in db.scalars(select(FormerScimUser.provider_id).where(or_(*same_person))).all()


def let_all_back_in(db: Session, provider: Provider) -> None:
    its_own = update(FormerScimUser).where(FormerScimUser.provider_id == provider.id)
    db.execute(its_own.values(external_id=None, subject=None))


def among_ids(db: Session, provider: Provider, ids: set[str]) -> set[str]:
    found = select(FormerScimUser).where(among(db, FormerScimUser.id, filter(str.isprintable, ids)))
    return {former.id for former in db.scalars(found) if former.provider_id == provider.id}
