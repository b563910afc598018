"""Connecting a resource's MCP services as part of consent. Many of them want a token even to list their tools.

The user's Allow comes first, and is kept with the OAuth `state` while they are at the service. The grant is made once
they are back, so a user who cancels there has given the client nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.protocol.errors import InputError
from authsrv.server.connections import links, vault
from authsrv.server.connections.vault import Credential
from authsrv.server.core.db.models import Connection, Organization, PendingRequest, Service
from authsrv.server.core.keys import Keys
from authsrv.server.core.records import attempts


@dataclass(frozen=True)
class Needed:
    """A service that the resource may not use for this user yet."""

    label: str
    needs_sign_in: bool
    """Otherwise the user has connected it for another resource."""


def _services(db: Session, pending: PendingRequest) -> list[Service]:
    mcp_servers = db.scalars(select(Service).where(Service.mcp != "").order_by(Service.name))
    return [service for service in mcp_servers if pending.resource.key in service.resources]


def _works(connection: Connection | None) -> bool:
    """One whose refresh has failed may never work again, and consent is the user's way to replace it."""
    if connection is None or (connection.failed_at and vault.has_expired(connection)):
        return False
    return vault.covers(connection, ())


def needed(db: Session, pending: PendingRequest) -> list[Needed]:
    """The services that the user must connect before this grant can be made, for any organization on offer."""
    services = _services(db, pending)
    if not services:
        return []
    held = {(one.service_id, one.organization_id): one for one in vault.of(db, pending.user)}
    organization_ids = [organization["id"] for organization in pending.organizations] or [""]
    found = []
    for service in services:
        connections = [held.get((service.id, organization_id)) for organization_id in organization_ids]
        needs_sign_in = not all(map(_works, connections))
        if needs_sign_in or not all(vault.serves(connection, pending.resource) for connection in connections):
            found.append(Needed(service.label, needs_sign_in))
    return found


def next_service(db: Session, pending: PendingRequest, organization: Organization) -> tuple[Service, list[str]] | None:
    """The service at which the user must sign in next, and the scopes to ask it for.

    Call this once the user has chosen Allow. It also lets the resource use the connections that they have already.
    """
    for service in _services(db, pending):
        connection = vault.find(db, pending.user, service, organization.id)
        if connection is None or not _works(connection):
            attempts.passed("connection", f"sent to {service.label}")
            return service, links.scopes_to_request(service, connection)
        if not vault.serves(connection, pending.resource):
            vault.allow_resource(db, pending.user, connection, pending.resource, pending.client_id)
    return None


def store(
    db: Session,
    keys: Keys,
    pending: PendingRequest,
    organization: Organization,
    visited: Service,
    credential: Credential,
    scopes: Sequence[str],
) -> None:
    """Keep what the user has brought back. `next_service` then lets the resource use it."""
    service = db.get(Service, visited.id, with_for_update={"read": True}, populate_existing=True)
    if service is None or service.token_destination != visited.token_destination:
        raise InputError(f"an admin has just changed {visited.label}; connect again from the app")
    vault.put(db, keys, pending.user, service, organization, credential, scopes)
    attempts.passed("connection", f"connected {service.label}")
