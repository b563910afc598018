"""The tool calls that a user's apps have made."""

from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.server import resources
from authsrv.server.clients import lookup
from authsrv.server.core.db.models import Client, Grant, User
from authsrv.server.manage.base.listing import Search
from authsrv.server.manage.records.calls import CallView, of_subject


@dataclass(frozen=True)
class OwnCall:
    call: CallView
    app: str
    server: str
    organization: str | None


def of(db: Session, user: User, *, limit: int, cursor: str = "") -> tuple[list[OwnCall], str | None]:
    """One page, newest first, and the cursor of the next."""
    page = of_subject(db, user.id, Search(limit=limit, cursor=cursor))
    clients = db.scalars(select(Client).where(Client.id.in_({call.client_id for call in page.items})))
    apps = {client.id: lookup.label(client) for client in clients}
    servers = {
        url: resource.label for url, resource in resources.by_url(db, (call.resource for call in page.items)).items()
    }
    named = select(Grant.id, Grant.organization_name).where(Grant.id.in_({call.grant_id for call in page.items}))
    organizations = dict(db.execute(named).all())
    calls = [
        OwnCall(
            call,
            app=apps.get(call.client_id, "A removed app"),
            server=servers.get(call.resource, call.resource),
            organization=organizations.get(call.grant_id or "") or call.organization,
        )
        for call in page.items
    ]
    return calls, page.next_cursor
