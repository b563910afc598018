"""Making the first admin, by the one-time link that `authsrv serve` prints."""

from sqlalchemy.orm import Session

from authsrv.protocol import secret
from authsrv.protocol.errors import Refusal
from authsrv.server.accounts import editing, invitations
from authsrv.server.core.db import state
from authsrv.server.core.db.models import State, User
from authsrv.server.core.db.statements import insert_new
from authsrv.server.core.instance import Instance


def setup_token(db: Session, instance: Instance) -> str | None:
    """It is the same on every replica. Once there has been an admin there is none, even if that admin is removed."""
    return None if state.get(db, editing.SETUP_CLOSED) else instance.keys.mac("setup")


def require_setup_token(db: Session, instance: Instance, unverified_token: str) -> None:
    token = setup_token(db, instance)
    if token is None or not secret.same(token, unverified_token):
        raise _setup_closed()


def set_up(
    db: Session, instance: Instance, unverified_token: str, name: str, email: str, password_hash: str | None
) -> User:
    require_setup_token(db, instance, unverified_token)
    if not insert_new(db, State, name=editing.SETUP_CLOSED, value="yes"):  # Another request was quicker.
        raise _setup_closed()
    admin = editing.add(db, "setup", name, password_hash, role="admin", email=email)
    if password_hash is None:
        # They have no way in yet, so their link becomes an invitation, which lasts until they add one.
        invitations.store(db, admin, unverified_token)
        invitations.note_use(db, unverified_token)
    return admin


def _setup_closed() -> Refusal:
    return Refusal(
        "access_denied",
        "This setup link is incomplete or has been used. To add an admin, run: authsrv user add NAME --admin",
        reason="setup closed",
        remedy="Use the link that `authsrv serve` printed, or `authsrv user add NAME --admin`.",
        status=403,
    )
