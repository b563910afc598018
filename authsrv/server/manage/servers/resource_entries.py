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
    is_at_its_name = resource.upstream and resource.served_path == f"/{resource.short_name}/mcp"
    path = "" if is_at_its_name else resource.served_path
    return replace(settings, url=settings.short_name, short_name="", path=path, everyone=is_for_everyone)


def _find(db: Session, name: str, entry: NewResource) -> Resource | None:
    """An entry with a path means what is served there. Two installations may give one name to different servers."""
    return resources.served_at(db, entry.path.strip()) if entry.path.strip() else resources.by_short_name(db, name)


def key_of(db: Session, entry: NewResource) -> str:
    """For one that is yet to be served, it is the short name."""
    name = short_names.as_typed(entry.url)
    if name is None:
        return urls.resource_key(resource_settings.check_url(entry.url))
    resource = _find(db, name, entry)
    return resource.key if resource else name


def is_for_admins_by_default(db: Session, entry: NewResource) -> bool:
    name = short_names.as_typed(entry.url)
    if name is None:
        return False
    with suppress(InputError):  # The mistake is reported with its entry.
        if resource_settings.says_who_may_use(entry):
            return False
    resource = _find(db, name, entry)
    return resource is None or resource.served_path is not None


def path_of_new(entry: NewResource) -> str:
    path = entry.path.strip() or upstream_settings.served_path(entry.url)
    if not path.startswith("/"):
        raise InputError("path must begin with a slash, as in /wiki/mcp")
    return path


def urls_by_short_name(op: Operation, entries: Sequence[NewResource]) -> dict[str, str]:
    found: dict[str, str] = {}
    for entry in entries:
        name = short_names.as_typed(entry.url)
        with suppress(InputError):  # The mistake is reported with its entry.
            url = entry.url.strip()
            if name:
                resource = _find(op.db, name, entry)
                url = resource.url if resource else op.instance.settings.issuer + path_of_new(entry)
            found |= {given: url for given in (name, short_names.as_typed(entry.short_name)) if given}
    return found
