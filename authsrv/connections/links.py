"""The link that a user follows to connect a service. It works once, and only for the user whose call made it."""

from collections.abc import Sequence

from sqlalchemy import delete, select
from sqlalchemy.orm import Session, joinedload

from authsrv import clock
from authsrv.connections import vault
from authsrv.connections.vault import Credential
from authsrv.core import redirect_state
from authsrv.core.db.locks import lock_name
from authsrv.core.db.models import Connection, ConnectionLink, Resource, Service, User
from authsrv.core.keys import Keys
from authsrv.core.records import attempts, events
from authsrv.core.redirect_state import Ticket
from authsrv.protocol import secret
from authsrv.protocol.errors import Refusal

LIFETIME = 900
MAX_PER_RESOURCE = 20
"""For each user."""

_LIVE = select(ConnectionLink).options(joinedload("*")).order_by(ConnectionLink.expires_at.desc())


def pending(db: Session, user: User) -> Sequence[ConnectionLink]:
    return (
        db.scalars(_LIVE.where(ConnectionLink.user_id == user.id, ConnectionLink.expires_at > clock.now()))
        .unique()
        .all()
    )


def find_or_add(
    db: Session, user: User, service: Service, resource: Resource, client_id: str | None, scopes: Sequence[str]
) -> tuple[ConnectionLink, bool]:
    """The link, and whether it is new. Asking again gives the same one."""
    lock_name(db, "connections", user.id)
    theirs = [link for link in pending(db, user) if link.resource_id == resource.id]
    for link in theirs:
        same = (link.service_id, link.client_id) == (service.id, client_id) and set(scopes) <= set(link.scopes)
        if same and link.expires_at > clock.now() + 60:
            return link, False
    for surplus in theirs[MAX_PER_RESOURCE - 1 :]:
        db.delete(surplus)
    ids = {"user_id": user.id, "service_id": service.id, "resource_id": resource.id, "client_id": client_id}
    db.add(link := ConnectionLink(id=secret.new_id(), scopes=list(scopes), expires_at=clock.now() + LIFETIME, **ids))
    return link, True


def _gone() -> Refusal:
    return Refusal(
        "invalid_request",
        "This link has expired or has been used. If the tool still needs the connection, call it again.",
        reason="unknown connection link",
        remedy="The user must call the tool again, and connect within 15 minutes.",
    )


def require(db: Session, link_id: str, user: User) -> ConnectionLink:
    attempts.about(stage="connection", user=user.name)
    link = (
        db.scalars(_LIVE.where(ConnectionLink.id == link_id, ConnectionLink.expires_at > clock.now())).unique().first()
    )
    if link is None or link.resource.key not in link.service.resources:
        raise _gone()
    # Else whoever sent this link would get the credential of whoever followed it.
    if link.user_id != user.id or user.disabled:
        raise Refusal(
            "access_denied",
            "This link was made for another account. If someone sent it to you, do not use it. If that account is "
            "yours too, sign out and open the link again.",
            reason="another user's connection link",
            remedy="Unless one person has both accounts, the link's maker may be phishing for this user's credential.",
            sent=user.name,
            expected=link.user.name,
            status=403,
        )
    attempts.about(client_id=link.client_id, resource=link.resource.url)
    return link


def set_out(
    db: Session, keys: Keys, link_id: str, user: User, browser: str, network: str, scopes: Sequence[str]
) -> Ticket:
    """The link lasts until its user is back from the service."""
    link = require(db, link_id, user)
    link.expires_at = max(link.expires_at, clock.now() + redirect_state.LIFETIME)
    return redirect_state.begin(
        db, keys, browser, network, link.service_id, {"link": link_id, "scope": " ".join(scopes)}
    )


def spend(db: Session, link_id: str, user: User) -> ConnectionLink:
    """Of any concurrent callers, exactly one returns."""
    link = require(db, link_id, db.get_one(User, user.id))
    if db.scalar(delete(ConnectionLink).where(ConnectionLink.id == link.id).returning(ConnectionLink.id)) is None:
        raise _gone()
    return link


def scopes_to_ask(link: ConnectionLink, held: Connection | None) -> list[str]:
    """The new credential replaces the old, and so must do all that it did."""
    return list(dict.fromkeys([*link.service.scopes, *(held.scopes if held else ()), *link.scopes]))


def complete(
    db: Session, keys: Keys, link_id: str, user: User, credential: Credential | None, scopes: Sequence[str] = ()
) -> ConnectionLink:
    """With no credential, the resource is approved for the one that the user has."""
    connection = vault.find(db, user, require(db, link_id, user).service)
    link = spend(db, link_id, user)
    if credential:
        connection = connection or Connection(user_id=user.id, service_id=link.service_id, resource_ids=[])
        connection.scopes = list(scopes)
        vault.store(keys, connection, credential)
        db.add(connection)
    elif connection is None or not vault.covers(connection, link.scopes):
        raise _gone()
    connection.resource_ids = sorted({*connection.resource_ids, link.resource_id})
    facts = {"resource": link.resource.url, "client": link.client_id, "scopes": connection.scopes}
    events.audit(db, events.actor(user), "connection.add", link.service.name, **facts)
    return link
