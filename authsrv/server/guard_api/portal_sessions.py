"""The sessions that the portal has opened at legacy members. They are stored so that every replica uses the same."""

import json
from dataclasses import asdict

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import secret
from authsrv.protocol.mcp.portal import StoredSession
from authsrv.server.core.db.models import PortalSession, User
from authsrv.server.core.instance import Instance

LIFETIME = 7 * 86400
MAX_PER_USER = 2000


def find_all(db: Session, instance: Instance, client_key: str) -> dict[str, StoredSession]:
    """By the member's id. `client_key` stands for one user, their client and its session at the portal."""
    rows = select(PortalSession).where(PortalSession.client_key == client_key, PortalSession.expires_at > clock.now())
    return {row.resource_id: _read(instance, row) for row in db.scalars(rows)}


def keep(
    db: Session, instance: Instance, user_id: str, client_key: str, resource_id: str, new: StoredSession, lost_id: str
) -> StoredSession:
    """Return the session to use. That is another, if some replica has stored one other than `lost_id` meanwhile."""
    if db.get(User, user_id, with_for_update={"key_share": True}) is None:  # One user's requests take turns.
        return new
    row_id = secret.digest(f"{client_key} {resource_id}")
    row = db.get(PortalSession, row_id)
    if row and row.expires_at > clock.now() and (stored := _read(instance, row)).session_id != lost_id:
        return stored
    encrypted = instance.keys.encrypt(json.dumps(asdict(new)).encode(), _place(row_id))
    parties = {"client_key": client_key, "user_id": user_id, "resource_id": resource_id}
    db.merge(PortalSession(id=row_id, **parties, session_encrypted=encrypted, expires_at=clock.now() + LIFETIME))
    db.flush()
    theirs = select(PortalSession.id).where(PortalSession.user_id == user_id)
    surplus = theirs.order_by(PortalSession.expires_at.desc()).offset(MAX_PER_USER)
    db.execute(delete(PortalSession).where(PortalSession.id.in_(surplus)))
    return new


def forget_all(db: Session, client_key: str) -> None:
    db.execute(delete(PortalSession).where(PortalSession.client_key == client_key))


def _read(instance: Instance, row: PortalSession) -> StoredSession:
    return StoredSession(**json.loads(instance.keys.decrypt(row.session_encrypted, _place(row.id))))


def _place(row_id: str) -> str:
    return f"portal session {row_id}"
