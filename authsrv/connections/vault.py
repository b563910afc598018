"""Where credentials are kept. Each is encrypted, and bound to its user and service."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

from sqlalchemy import select
from sqlalchemy.orm import Session, joinedload

from authsrv import clock
from authsrv.core.db.locks import lock_name
from authsrv.core.db.models import Connection, Service, User
from authsrv.core.keys import Keys

REFRESH_AHEAD = 120
REFRESH_BLINDLY = 900


@dataclass(frozen=True)
class Credential:
    value: str = field(repr=False)
    refresh_token: str = field(default="", repr=False)
    lasts: float | None = None


def find(db: Session, user: User, service: Service) -> Connection | None:
    """Locked. If there is none, nobody else makes one until the caller commits."""
    lock_name(db, "connections", user.id)
    theirs = select(Connection).where(Connection.user_id == user.id, Connection.service_id == service.id)
    return db.scalar(theirs.with_for_update())


def of(db: Session, user: User) -> Sequence[Connection]:
    theirs = select(Connection).where(Connection.user_id == user.id).options(joinedload(Connection.service))
    return db.scalars(theirs.order_by(Connection.created_at)).all()


def _place(connection: Connection) -> str:
    return f"connection {connection.user_id} {connection.service_id}"


def store(keys: Keys, connection: Connection, credential: Credential) -> None:
    plain, lasts = json.dumps([credential.value, credential.refresh_token]).encode(), credential.lasts
    connection.credential_encrypted = keys.encrypt(plain, _place(connection))
    connection.good_until = connection.refresh_at = None
    connection.refreshing_until = connection.failed_at = 0
    if lasts is not None:
        connection.good_until = clock.now() + lasts
        if credential.refresh_token:
            connection.refresh_at = connection.good_until - min(REFRESH_AHEAD, lasts / 2)
    elif credential.refresh_token:  # It does expire, and the service has not said when.
        connection.refresh_at = clock.now() + REFRESH_BLINDLY


def read(keys: Keys, connection: Connection) -> Credential:
    return Credential(*json.loads(keys.decrypt(connection.credential_encrypted, _place(connection))))


def has_expired(connection: Connection) -> bool:
    return connection.good_until is not None and connection.good_until <= clock.now()


def covers(connection: Connection | None, scopes: Sequence[str]) -> bool:
    """It would serve without a visit to the service."""
    if connection is None or (has_expired(connection) and connection.refresh_at is None):
        return False
    return connection.service.api_key or set(scopes) <= set(connection.scopes)
