"""The link that a user follows to connect a service. It works once, and only for the user whose call made it."""

from collections.abc import Sequence

from sqlalchemy import delete, select
from sqlalchemy.orm import Session, joinedload

from authsrv import clock
from authsrv.protocol import secret
from authsrv.protocol.errors import Refusal
from authsrv.server.connections import vault
from authsrv.server.connections.vault import Credential
from authsrv.server.core import redirect_state
from authsrv.server.core.db import versions
from authsrv.server.core.db.locks import lock_name
from authsrv.server.core.db.models import Connection, ConnectionLink, Organization, Resource, Service, User
from authsrv.server.core.keys import Keys
from authsrv.server.core.records import attempts
from authsrv.server.core.redirect_state import RequestSecrets

LIFETIME = 900
MAX_PER_RESOURCE = 20
"""The most links that one user may have pending for one resource."""

_NEWEST_FIRST = select(ConnectionLink).options(joinedload("*")).order_by(ConnectionLink.expires_at.desc())


def pending(db: Session, user: User) -> Sequence[ConnectionLink]:
    """Return the user's unexpired links, newest first."""
    query = _NEWEST_FIRST.where(ConnectionLink.user_id == user.id, ConnectionLink.expires_at > clock.now())
    return db.scalars(query).unique().all()


def find_or_add(
    db: Session,
    user: User,
    organization: Organization,
    service: Service,
    resource: Resource,
    client_id: str | None,
    scopes: Sequence[str],
) -> tuple[ConnectionLink, bool]:
    """Return a link for this request, and whether it is new. A matching link is reused if it has over a minute left."""
    lock_name(db, "connections", user.id)
    existing = [link for link in pending(db, user) if link.resource_id == resource.id]
    for link in existing:
        matches = link.service_id == service.id and link.client_id == client_id and set(scopes) <= set(link.scopes)
        if matches and link.organization_id == organization.id and link.expires_at > clock.now() + 60:
            return link, False
    for surplus in existing[MAX_PER_RESOURCE - 1 :]:
        db.delete(surplus)
    link = ConnectionLink(
        id=secret.new_id(),
        user_id=user.id,
        organization=organization,
        service_id=service.id,
        resource_id=resource.id,
        client_id=client_id,
        scopes=list(scopes),
        expires_at=clock.now() + LIFETIME,
    )
    db.add(link)
    return link, True


def _unknown_link() -> Refusal:
    return Refusal(
        "invalid_request",
        "This link has expired or has been used. If the tool still needs the connection, call it again.",
        reason="unknown connection link",
        remedy="The user must call the tool again, and connect within 15 minutes.",
    )


def require(db: Session, link_id: str, user: User) -> ConnectionLink:
    """Return the link. Refuse if it has expired, is another user's, or its resource may no longer use the service."""
    attempts.about(stage="connection", user=user.name)
    query = _NEWEST_FIRST.where(ConnectionLink.id == link_id, ConnectionLink.expires_at > clock.now())
    link = db.scalars(query).unique().first()
    if link is None or link.resource.key not in link.service.resources:
        raise _unknown_link()
    # Without this check, an attacker could send their own link to a victim and receive the victim's credential.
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


def app_of_owner(db: Session, link_id: str) -> str | None:
    """The name of the app at which the link's user signs in, if they are an app's."""
    return db.scalar(select(User.app).join(ConnectionLink).where(ConnectionLink.id == link_id))


def begin_authorization(
    db: Session, keys: Keys, link_id: str, user: User, browser: str, network: str, scopes: Sequence[str]
) -> RequestSecrets:
    """Store the OAuth `state` for a redirect to the service, and extend the link to last as long as that state."""
    link = require(db, link_id, user)
    link.expires_at = max(link.expires_at, clock.now() + redirect_state.LIFETIME)
    return redirect_state.create(
        db, keys, browser, network, link.service_id, {"link": link_id, "scope": " ".join(scopes)}
    )


def consume(db: Session, link_id: str, user: User) -> ConnectionLink:
    """Delete the link and return it. Of any concurrent callers, all but one are refused."""
    link = require(db, link_id, db.get_one(User, user.id))
    versions.outdate(db, ConnectionLink, ConnectionLink.id == link.id)
    if db.scalar(delete(ConnectionLink).where(ConnectionLink.id == link.id).returning(ConnectionLink.id)) is None:
        raise _unknown_link()
    return link


def scopes_to_request(service: Service, existing: Connection | None, wanted: Sequence[str] = ()) -> list[str]:
    """Return the scopes to request from the service.

    They include the existing connection's scopes, because the new credential will replace the old one.
    """
    existing_scopes = existing.scopes if existing else []
    return list(dict.fromkeys([*service.base_scopes, *existing_scopes, *wanted]))


def complete(
    db: Session, keys: Keys, link_id: str, user: User, credential: Credential | None, scopes: Sequence[str] = ()
) -> ConnectionLink:
    """Consume the link, store the credential, and allow the link's resource to use the connection.

    If `credential` is None, the user's existing connection is used, and it must cover the link's scopes.
    """
    link = require(db, link_id, user)
    connection = vault.find(db, user, link.service, link.organization_id)
    link = consume(db, link_id, user)
    if credential:
        connection = vault.put(db, keys, user, link.service, link.organization, credential, scopes)
    elif connection is None or not vault.covers(connection, link.scopes):
        raise _unknown_link()
    vault.allow_resource(db, user, connection, link.resource, link.client_id)
    return link
