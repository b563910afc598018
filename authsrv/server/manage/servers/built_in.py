"""Registering the built-in proxy's resources, at its start and at each reload. What an admin has set stays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import select

from authsrv.protocol import short_names, urls
from authsrv.protocol.errors import InputError
from authsrv.server import resources
from authsrv.server.accounts import users
from authsrv.server.core.db.models import Resource
from authsrv.server.manage.base.effects import Outcome
from authsrv.server.manage.base.operation import Operation
from authsrv.server.manage.servers import portal, resource_moves
from authsrv.server.manage.servers import resources as manage_resources
from authsrv.server.manage.servers.resource_settings import NewResource
from authsrv.server.resources import stored as stored_upstreams


@dataclass(frozen=True)
class Served:
    url: str
    name: str
    description: str
    base_scopes: Sequence[str]
    all_scopes: Sequence[str]
    groups: Sequence[str]
    everyone: bool

    @property
    def who(self) -> dict[str, Any]:
        """The settings by which its entry says who may use it. Empty if it does not say."""
        if self.everyone:
            return {"everyone": True}
        return {"groups": users.check_groups(self.groups), "admins_only": False} if self.groups else {}


def register(op: Operation, served: Sequence[Served], last_issuer: str | None) -> Outcome:
    """`last_issuer` is that of the last start, or None at an installation's first."""
    marked = op.db.scalars(select(Resource).where(Resource.served_path.is_not(None))).all()
    paths = {_path(op, wanted.url) for wanted in served}
    for stored in marked:
        if stored.upstream:
            _keep_stored(op, stored, paths)
    still_at_their_url = {urls.resource_key(wanted.url) for wanted in served}
    unclaimed = {
        resource.served_path: resource
        for resource in marked
        if not resource.upstream and resource.key not in still_at_their_url
    }
    for wanted in served:
        path = _path(op, wanted.url)
        resource = _find_or_move(op, wanted, unclaimed.pop(path, None))
        if resource:
            _complete(op, resource, wanted)
        else:
            _refuse_if_unclear(op, wanted, last_issuer and last_issuer + path)
            resource = _add(op, wanted, is_first_start=last_issuer is None)
        resource.served_path = path
        resource.is_gone = False
        _apply_who(op, resource, wanted)
    for resource in unclaimed.values():
        _mark_gone(op, resource)
    op.db.flush()
    portal.bring_up_to_date(op.db, op.instance.settings.issuer)
    stored_upstreams.mark_changed(op.db)
    return Outcome("Registering the proxy's resources")


def _path(op: Operation, url: str) -> str:
    key = urls.resource_key(url)
    issuer = urls.resource_key(op.instance.settings.issuer)
    return key.removeprefix(issuer) if key.startswith(f"{issuer}/") else urls.parse(key).path


def _keep_stored(op: Operation, resource: Resource, paths_in_file: set[str]) -> None:
    if resource.served_path in paths_in_file:
        raise InputError(
            f"{resource.served_path} is served from the database already. Give the file's server another name, or run "
            f"`authsrv resource remove {resource.short_name}`"
        )
    resource_moves.follow_issuer(op, resource)


def _short_name(op: Operation, wanted: Served) -> str:
    """Never from the host, which differs between staging and production."""
    return short_names.derive(wanted.name, _path(op, wanted.url))


def _find_or_move(op: Operation, wanted: Served, served_before: Resource | None) -> Resource | None:
    """`served_before` is the resource that we served at this path under another host name."""
    found = resources.find(op.db, wanted.url)
    if found and served_before:
        raise InputError(
            f"it is unclear which resource is meant: {served_before.url}, which authsrv has served at this path, or "
            f"{found.url}. Remove the one whose settings you do not want, with `authsrv resource remove URL`"
        )
    if served_before:
        resource_moves.move(op, served_before, wanted.url)
    return found or served_before


def _refuse_if_unclear(op: Operation, wanted: Served, last_url: str | None) -> None:
    """A resource that is not marked may have a guard of its own, or have been served before marks were stored."""
    earlier = resources.find(op.db, last_url) if last_url else None
    if earlier:
        raise InputError(
            f"it is unclear whether {wanted.url} is the same server as {earlier.url}. If it is, keep its settings with "
            f"`authsrv resource move {earlier.url} {wanted.url}`. If not, run `authsrv resource add {wanted.url}`"
        )


def _add(op: Operation, wanted: Served, *, is_first_start: bool) -> Resource:
    scopes = dict.fromkeys(wanted.all_scopes, "")
    who = wanted.who or {"admins_only": not is_first_start}
    short_name = manage_resources.free_short_name(op.db, _short_name(op, wanted))
    names: dict[str, Any] = {"name": wanted.name, "short_name": short_name, "description": wanted.description}
    new = NewResource(wanted.url, scopes, wanted.base_scopes, **names, **who)
    return manage_resources.add(op, new)[0]


def _complete(op: Operation, resource: Resource, wanted: Served) -> None:
    """Without a scope that the guard demands, nobody could call what needs it."""
    if missing := [name for name in wanted.all_scopes if name not in resource.scopes]:
        manage_resources.change(op, resource.url, scopes=resource.scopes | dict.fromkeys(missing, ""))
        op.notes.append(f"{resource.url} has gained {', '.join(missing)}, which its upstream's options name.")
    if wanted.name and not resource.name:
        manage_resources.change(op, resource.url, name=wanted.name)


def _apply_who(op: Operation, resource: Resource, wanted: Served) -> None:
    """Only when the entry has changed, so that a restart does not undo what an admin has set since."""
    groups = wanted.who.get("groups", [])
    entry_says = "everyone" if wanted.everyone else ", ".join(f"the group {name}" for name in groups)
    is_as_strict = bool(groups) and set(groups) <= set(resource.groups) and not resource.admins_only
    # Before its first start, a restriction can only have come from an admin, as through `apply`.
    would_lift_it = not resource.served_for and (resource.groups or resource.admins_only) and not is_as_strict
    if entry_says and entry_says != resource.served_for and not would_lift_it:
        manage_resources.change(op, resource.url, **wanted.who)
    elif entry_says and (resource.groups != groups or resource.admins_only):
        op.notes.append(
            f"{resource.url} is listed for {entry_says}, but an admin has set something else, which holds. "
            f"`authsrv resource set {resource.short_name}` changes that."
        )
    elif resource.admins_only:
        op.notes.append(
            f"{resource.url} is only for admins. To open it, run `authsrv resource set {resource.short_name}` with "
            "--everyone or --group GROUP."
        )
    resource.served_for = entry_says or "unsaid"


def _mark_gone(op: Operation, resource: Resource) -> None:
    if not resource.is_gone:
        resource.is_gone = True
        op.notes.append(
            f"{resource.url} is no longer served. If it has only a new name, its rules have not followed: remove the "
            f"new resource, and run `authsrv resource move {resource.url} NEW_URL`."
        )
