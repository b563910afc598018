"""What users see of, and do to, their own connections."""

from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.access import revocation
from authsrv.connections import links, oauth, vault
from authsrv.core.db.models import Connection, Grant, Resource, Service, User
from authsrv.core.instance import Instance
from authsrv.core.records import events
from authsrv.protocol.errors import NotFoundError


@dataclass(frozen=True)
class Offer:
    service: Service
    resource: Resource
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
    in_use = Resource.id.in_(select(Grant.resource_id).where(revocation.live(), Grant.user_id == user.id))
    resources = db.scalars(select(Resource).where(in_use)).all()
    held = {connection.service_id: connection for connection in vault.of(db, user)}
    for service in db.scalars(select(Service).order_by(Service.name)):
        approved = held[service.id].resource_ids if vault.covers(held.get(service.id), ()) else []
        for resource in resources:
            if resource.key in service.resources and resource.id not in approved:
                found[service.id, resource.id] = Offer(service, resource, None)
    for link in reversed(links.pending(db, user)):
        connection = held.get(link.service_id)
        met = connection and link.resource_id in connection.resource_ids and vault.covers(connection, link.scopes)
        if link.resource.key in link.service.resources and not met:
            found[link.service_id, link.resource_id] = Offer(link.service, link.resource, link.id)
    return list(found.values())


def begin(db: Session, user: User, service_id: str, resource_id: str) -> str:
    """Start connecting one of the offers, and return the id of its link."""
    for offer in offers(db, user):
        if (offer.service.id, offer.resource.id) == (service_id, resource_id):
            return offer.link_id or links.find_or_add(db, user, offer.service, offer.resource, None, ())[0].id
    raise NotFoundError("there is nothing to connect; reload your account page")


async def remove(instance: Instance, user: User, connection_id: str) -> bool:
    """Forget the credential, and then ask the service to revoke it. Returns True if the service did."""

    def forget(db: Session) -> tuple[Service, vault.Credential]:
        connection = db.get(Connection, connection_id, with_for_update=True)
        if connection is None or connection.user_id != user.id:
            raise NotFoundError("you have no such connection")
        events.audit(db, events.actor(user), "connection.remove", connection.service.name, user=user.name)
        db.delete(connection)
        return connection.service, vault.read(instance.keys, connection)

    return await oauth.revoke(instance, *await instance.database.write(forget))
