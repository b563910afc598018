"""Storing users' credentials for services. Each is encrypted, and bound to its user and service."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session, joinedload

from authsrv import clock
from authsrv.server.connections import granted_scopes
from authsrv.server.connections.leases import REFRESHING
from authsrv.server.core.db.locks import lock_name
from authsrv.server.core.db.models import Connection, Organization, Resource, Service, User
from authsrv.server.core.keys import Keys
from authsrv.server.core.records import events

REFRESH_AHEAD = 120
"""A token is due for refresh this many seconds before it expires, or halfway through its life if that is later."""
REFRESH_WITHOUT_EXPIRY = 900
"""A token is due for refresh after this many seconds if the service did not say when it expires."""
MAX_REPLACED = 20
GIVE_UP_AFTER = 2
"""When a refresh has got 400 this often in a row, and the token has expired, the user must connect again."""


@dataclass(frozen=True)
class Credential:
    """An API key, or an access token with its refresh token and lifetime."""

    value: str = field(repr=False)
    refresh_token: str = field(default="", repr=False)
    expires_in: float | None = None
    reported_scopes: Sequence[str] | None = None
    """What the service says that it granted. None if it does not say, which means all that were asked for."""


def find(db: Session, user: User, service: Service, organization_id: str) -> Connection | None:
    """Return the user's connection to the service, locked. If there is none, nobody can add one until we commit."""
    lock_name(db, "connections", user.id)
    query = select(Connection).where(Connection.user_id == user.id, Connection.service_id == service.id)
    return db.scalar(query.where(Connection.organization_id == organization_id).with_for_update())


def of(db: Session, user: User) -> Sequence[Connection]:
    query = select(Connection).where(Connection.user_id == user.id).options(joinedload(Connection.service))
    return db.scalars(query.order_by(Connection.created_at)).all()


def _encryption_context(connection: Connection) -> str:
    """Bind the ciphertext to its row, so that it cannot be decrypted for another user, service or organization."""
    return f"connection {connection.user_id} {connection.service_id} {connection.organization.id}".rstrip()


def write(keys: Keys, connection: Connection, credential: Credential, replaced: Sequence[Credential | None]) -> None:
    if len(replaced) > MAX_REPLACED:
        replaced = [None, *replaced[-MAX_REPLACED:]]
    replaced_tokens = [one and [one.value, one.refresh_token] for one in replaced]
    plaintext = json.dumps([credential.value, credential.refresh_token, replaced_tokens]).encode()
    connection.credential_encrypted = keys.encrypt(plaintext, _encryption_context(connection))


def store(keys: Keys, connection: Connection, credential: Credential, replaced: Sequence[Credential | None]) -> None:
    """Encrypt the credential into the connection, and set its scopes, when it expires and when to refresh it."""
    write(keys, connection, credential, replaced)
    if credential.reported_scopes is not None:
        connection.scopes = granted_scopes.of(connection.scopes, credential.reported_scopes)
    connection.good_until = None
    connection.refresh_at = None
    REFRESHING.release(connection)
    connection.failed_at = 0
    connection.times_refused = 0
    if credential.expires_in is not None:
        connection.good_until = clock.now() + credential.expires_in
        if credential.refresh_token:
            connection.refresh_at = connection.good_until - min(REFRESH_AHEAD, credential.expires_in / 2)
    elif credential.refresh_token:  # A refresh token implies that the access token expires at some time.
        connection.refresh_at = clock.now() + REFRESH_WITHOUT_EXPIRY


def put(
    db: Session,
    keys: Keys,
    user: User,
    service: Service,
    organization: Organization,
    credential: Credential,
    scopes: Sequence[str],
) -> Connection:
    """Make the user's connection, or replace its credential. `scopes` are those that were asked for."""
    connection = find(db, user, service, organization.id)
    replaced = []
    if connection and not service.api_key:
        replaced = [*read_replaced(keys, connection), read(keys, connection)]
    connection = connection or Connection(user_id=user.id, service_id=service.id, service=service, resource_ids=[])
    connection.organization = organization
    connection.scopes = list(scopes)
    connection.created_at = clock.now()
    store(keys, connection, credential, replaced)
    db.add(connection)
    return connection


def allow_resource(db: Session, user: User, connection: Connection, resource: Resource, client_id: str | None) -> None:
    """Record that the user lets this resource use the connection."""
    connection.resource_ids = sorted({*connection.resource_ids, resource.id})
    details = {"resource": resource.url, "client": client_id, "scopes": connection.scopes}
    events.audit(db, events.actor(user), "connection.add", connection.service.name, **details)


def _decrypt(keys: Keys, connection: Connection) -> list[Any]:
    return list(json.loads(keys.decrypt(connection.credential_encrypted, _encryption_context(connection))))


def read(keys: Keys, connection: Connection) -> Credential:
    value, refresh_token = _decrypt(keys, connection)[:2]
    return Credential(value, refresh_token)


def read_replaced(keys: Keys, connection: Connection) -> list[Credential | None]:
    """The credentials from the user's earlier approvals. None stands for any that were not kept.

    They are revoked when the connection is removed, and no sooner: at Google, revoking one ends the newer one too.
    """
    stored = _decrypt(keys, connection)
    if len(stored) == 2:  # Stored by a release that kept none.
        return [None]
    return [tokens and Credential(*tokens) for tokens in stored[2]]


def has_expired(connection: Connection) -> bool:
    return connection.good_until is not None and connection.good_until <= clock.now()


def covers(connection: Connection | None, scopes: Sequence[str]) -> bool:
    """Return True if the connection can serve these scopes without the user authorizing at the service again."""
    if connection is None:
        return False
    if has_expired(connection) and (connection.refresh_at is None or connection.times_refused >= GIVE_UP_AFTER):
        return False
    return connection.service.api_key or set(scopes) <= set(connection.scopes)


def serves(connection: Connection | None, resource: Resource, scopes: Sequence[str] = ()) -> bool:
    """Like `covers`, and the user has let this resource use it."""
    return connection is not None and resource.id in connection.resource_ids and covers(connection, scopes)
