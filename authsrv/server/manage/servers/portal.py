"""Making the portal's row when it is first needed, keeping it beneath the issuer, and checking its members."""

from sqlalchemy.orm import Session

from authsrv.protocol import urls
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp.portal import PATH
from authsrv.server import resources
from authsrv.server.access.change import changing
from authsrv.server.core.db.models import Resource
from authsrv.server.core.db.statements import insert_new
from authsrv.server.core.records import events
from authsrv.server.manage.base import inputs
from authsrv.server.manage.base.operation import Operation
from authsrv.server.resources import portal, stored


def is_out_of_date(db: Session, issuer: str) -> bool:
    row = db.get(Resource, resources.PORTAL)
    if row:
        return row.url != issuer + PATH
    return portal.is_needed(db) and resources.find(db, issuer + PATH) is None


def bring_up_to_date(db: Session, issuer: str) -> None:
    """A resource that is at the portal's URL already keeps it, and there is then no portal."""
    row = db.get(Resource, resources.PORTAL)
    url = issuer + PATH
    if row and row.url != url:
        with changing(db, events.SERVER) as change:
            change.delete(row, "the portal has a new URL", "resource.move", url)
        db.flush()
    if portal.is_needed(db):
        columns = {"name": portal.NAME, "scopes": {}, "default_scopes": [], "secret_digest": resources.PORTAL}
        insert_new(db, Resource, id=resources.PORTAL, url=url, key=urls.resource_key(url), **columns)


def note_settings(op: Operation, resource: Resource, *, was_member: bool) -> None:
    """Call this when a resource is added or changed. It checks what the portal needs, and has every process follow."""
    for target in resource.exchanges:
        resources.refuse_portal(op.db, target)
    if resource.portal and resource.sign_in:
        raise InputError("an MCP server with an app's own login cannot be in the portal, which is for our own users")
    if resource.portal and resource.served_path is None:
        may_be_private = resource.allow_private or portal.is_on_this_machine(resource.url, op.instance.settings)
        inputs.check_url("the portal calls it, so its URL", resource.url, may_be_private)
    if was_member or portal.is_member(resource):
        stored.mark_changed(op.db)
