"""Giving a resource a new URL. Other settings name it by its key, so each of those must follow."""

from pathlib import Path
from typing import Any
from urllib.parse import unquote

from sqlalchemy import select

from authsrv import user_folders
from authsrv.protocol import urls
from authsrv.protocol.errors import InputError
from authsrv.server import resources
from authsrv.server.access.change import changing
from authsrv.server.core import data_folder
from authsrv.server.core.db.models import Client, Grant, Group, Provider, Resource, RuleRow, Service
from authsrv.server.core.records import differences
from authsrv.server.manage.base.operation import Operation
from authsrv.server.manage.servers import upstreams
from authsrv.server.resources import stored
from authsrv.server.tools import rulebooks

_LISTS_OF_KEYS: tuple[Any, ...] = (
    RuleRow.resources,
    Client.only_resources,
    Provider.vouch_resources,
    Service.resources,
    Group.only_resources,
)


def move(op: Operation, resource: Resource, url: str) -> None:
    old_url = resource.url
    old_key = resource.key
    new_key = urls.resource_key(url)
    resources.refuse_portal(op.db, url)
    if other := resources.find(op.db, url):
        raise InputError(f"there is already a resource {other.url}; to replace it, remove it first")
    for service in op.db.scalars(select(Service)) if resource.upstream else ():
        if new_key in service.resources and old_key not in service.resources:
            upstreams.refuse_earlier_service(resource, service, url)
    # Now, so that the revocations are listed under the key that a guard at the old URL still polls.
    with changing(op.db, op.actor) as change:
        change.revoke("the MCP server has a new URL", Grant.resource_id == resource.id)
    op.change.watch_rules()
    if resource.served_path is not None:
        _move_folders(op, old_url, url)
    resource.url = url
    resource.key = new_key
    resource.is_gone = False
    _rename_key(op, old_key, new_key)
    rulebooks.mark_changed(op.db, resource)
    if resource.upstream:
        stored.mark_changed(op.db)
    op.changed("resource.move", url, differences.between("resource", url, {"url": old_url}, {"url": url}))
    op.notes.append(f"{old_url} is now {url}, with all of its settings. Its grants end, so clients must connect again.")


def follow_issuer(op: Operation, resource: Resource) -> None:
    """Move a stored upstream to its path under the present issuer, unless it is there."""
    url = f"{op.instance.settings.issuer}{resource.served_path}"
    if urls.resource_key(url) != resource.key:
        move(op, resource, url)


def _rename_key(op: Operation, old_key: str, new_key: str) -> None:
    for column in _LISTS_OF_KEYS:
        for row in op.db.scalars(select(column.class_).where(column.is_not(None))).all():
            keys = getattr(row, column.key)
            if old_key in keys:
                setattr(row, column.key, sorted({new_key if key == old_key else key for key in keys}))
    for acting in op.db.scalars(select(Resource)).all():
        if old_key in acting.exchanges:
            acting.exchanges = {new_key if key == old_key else key: names for key, names in acting.exchanges.items()}


def _folder_name(url: str) -> str:
    """A stdio server's folders are named after its path."""
    return user_folders.server_name(unquote(urls.parse(url).path))


def _has_users_folders(folder: Path) -> bool:
    """Listing a server's tools leaves its folder behind, with nobody's files in it."""
    return any(entry.is_dir() and not user_folders.is_trial(entry.name) for entry in folder.glob("*"))


def _move_folders(op: Operation, old_url: str, new_url: str) -> None:
    """If this is run twice, the second time finds nothing to do."""
    old_name, new_name = _folder_name(old_url), _folder_name(new_url)
    for kind in user_folders.KINDS if old_name != new_name else ():
        old = data_folder.of(op.db) / kind / old_name
        new = old.with_name(new_name)
        if old.exists() and _has_users_folders(new):
            op.notes.append(f"Users' earlier files stay in {old}, since {new} exists. Move those that they need.")
        elif old.exists():
            op.notes.append(f"Users' files move to {new}.")
            if not op.invocation.is_dry_run:
                user_folders.delete_tree(new)
                old.rename(new)


def note_folders_that_stay(op: Operation, removed: Resource) -> None:
    folders = [data_folder.of(op.db) / kind / _folder_name(removed.url) for kind in user_folders.LASTING_KINDS]
    is_at_our_origin = urls.covers(op.instance.settings.issuer, removed.url)
    if is_at_our_origin and (staying := list(filter(_has_users_folders, folders))):
        op.notes.append(
            f"Users' files stay in {' and '.join(map(str, staying))}. A command that is served under this name "
            "later will have them, so delete or move those folders first."
        )
