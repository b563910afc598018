"""Resources in a configuration file. One that authsrv serves goes by its short name, so that any issuer can take it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from sqlalchemy.orm import Session

from authsrv.protocol import short_names, urls
from authsrv.protocol.errors import InputError
from authsrv.server import resources
from authsrv.server.core.db.models import Resource
from authsrv.server.manage.base.operation import Operation
from authsrv.server.manage.servers import resource_settings, upstream_settings
from authsrv.server.manage.servers.resource_settings import NewResource


def as_entry(resource: Resource) -> NewResource:
    settings = resource_settings.as_input(resource)
    if resource.served_path is None:
        return settings
    is_for_everyone = not resource.groups and not resource.admins_only
    return replace(settings, url=settings.short_name, short_name="", everyone=is_for_everyone)


def key_of(db: Session, entry: NewResource) -> str:
    """For one that is yet to be served, it is the short name."""
    name = short_names.as_typed(entry.url)
    if name is None:
        return urls.resource_key(resource_settings.check_url(entry.url))
    resource = resources.by_short_name(db, name)
    return resource.key if resource else name


def is_for_admins_by_default(db: Session, entry: NewResource) -> bool:
    name = short_names.as_typed(entry.url)
    if name is None or entry.everyone or entry.groups:
        return False
    resource = resources.by_short_name(db, name)
    return resource is None or resource.served_path is not None


def urls_by_short_name(op: Operation, entries: Sequence[NewResource]) -> dict[str, str]:
    found: dict[str, str] = {}
    for entry in entries:
        name = short_names.as_typed(entry.url)
        with suppress(InputError):  # The mistake is reported with its entry.
            url = entry.url.strip()
            if name:
                resource = resources.by_short_name(op.db, name)
                url = resource.url if resource else op.instance.settings.issuer + upstream_settings.served_path(name)
            found |= {given: url for given in (name, short_names.as_typed(entry.short_name)) if given}
    return found
