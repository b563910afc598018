"""A user's own grants, which both their list of apps and their list of personal access tokens are made from."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session, joinedload, undefer

from authsrv.server.access import revocation
from authsrv.server.core.db.models import Grant, User


def live(db: Session, user: User) -> Sequence[Grant]:
    """The oldest comes first. Each has its client and resource loaded."""
    theirs = select(Grant).where(revocation.live(), Grant.user_id == user.id).order_by(Grant.created_at)
    return db.scalars(
        theirs.options(joinedload(Grant.client), joinedload(Grant.resource), undefer(Grant.last_call_at))
    ).all()
