"""What users see of, and do to, their own connections."""

from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.protocol.errors import NotFoundError
from authsrv.server.connections import links, oauth, vault
from authsrv.server.core.db.models import Connection, Organization, Resource, Service, User
from authsrv.server.core.instance import Instance
from authsrv.server.core.records import events
from authsrv.server.selfservice import own_grants


@dataclass(frozen=True)
class Offer:
    service: Service
    resource: Resource
    organization: Organization
    link_id: str | None
    """Set if a tool is waiting for it."""


def users_of(db: Session, connection: Connection) -> list[Resource]:
    """The resources that can get this connection's credential now."""
    approved_by_user = Resource.id.in_(connection.resource_ids)
    allowed_by_admin = Resource.key.in_(connection.service.resources)
    return list(db.scalars(select(Resource).where(approved_by_user, allowed_by_admin).order_by(Resource.key)))


def offers(db: Session, user: User) -> list[Offer]:
    """The services that the user can connect: those that a tool has asked for, and those that their MCP servers use."""
    found = {}
    in_use = {(grant.resource, grant.organization) for grant in own_grants.live(db, user)}
    held = {(connection.service_id, connection.organization_id): connection for connection in vault.of(db, user)}
    for service in db.scalars(select(Service).order_by(Service.name)):
        for resource, organization in sorted(in_use, key=lambda pair: (pair[0].key, pair[1].name)):
            connection = held.get((service.id, organization.id))
            if resource.key in service.resources and not vault.serves(connection, resource):
                found[service.id, resource.id, organization.id] = Offer(service, resource, organization, None)
    for link in reversed(links.pending(db, user)):
        connection = held.get((link.service_id, link.organization_id))
        if link.resource.key in link.service.resources and not vault.serves(connection, link.resource, link.scopes):
            offer = Offer(link.service, link.resource, link.organization, link.id)
            found[link.service_id, link.resource_id, link.organization_id] = offer
    return list(found.values())


def begin(db: Session, user: User, service_id: str, resource_id: str, organization_id: str) -> str:
    """Start connecting one of the offers, and return the id of its link."""
    for offer in offers(db, user):
        if (offer.service.id, offer.resource.id, offer.organization.id) != (service_id, resource_id, organization_id):
            continue
        if offer.link_id:
            return offer.link_id
        link, _ = links.find_or_add(db, user, offer.organization, offer.service, offer.resource, None, ())
        return link.id
    raise NotFoundError("there is nothing to connect; reload your account page")


async def remove(instance: Instance, user: User, connection_id: str) -> bool:
    """Forget the credential, and then ask the service to revoke it and those it replaced. Returns True if it did."""

    def forget(db: Session) -> tuple[Service, list[vault.Credential | None]]:
        connection = db.get(Connection, connection_id, with_for_update=True)
        if connection is None or connection.user_id != user.id:
            raise NotFoundError("you have no such connection")
        events.audit(db, events.actor(user), "connection.remove", connection.service.name, user=user.name)
        db.delete(connection)
        keys = instance.keys
        return connection.service, [*vault.read_replaced(keys, connection), vault.read(keys, connection)]

    return await oauth.revoke_all(instance, *await instance.database.write(forget))
