"""Where settings other than its own name a resource."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.server.clients import rulebook
from authsrv.server.core.db.models import Client, Provider, Resource, Service


def of(db: Session, resource: Resource) -> list[str]:
    key = resource.key
    uses = [f"the rule {rule}" for rule in rulebook.load(db).all() if key in rule.resources]
    limited = select(Client.name, Client.only_resources).where(Client.only_resources.is_not(None))
    uses += [f"the client {name}" for name, keys in db.execute(limited.order_by(Client.name)) if key in (keys or ())]
    for service in db.scalars(select(Service).order_by(Service.name)):
        if key in service.resources:
            uses.append(f"the service {service.name}")
    for provider in db.scalars(select(Provider).order_by(Provider.name)):
        if key in provider.vouch_resources:
            uses.append(f"the identity provider {provider.label}")
    for other in db.scalars(select(Resource).order_by(Resource.key)):
        if key in other.exchanges and other is not resource:
            uses.append(f"the token exchanges of {other.label}")
    return uses
