"""Registering the resources of the built-in proxy as it starts. What an admin has set on them stays."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import select

from authsrv import resources
from authsrv.core.db.models import Resource
from authsrv.manage import resources as manage_resources
from authsrv.manage.base.effects import Outcome
from authsrv.manage.base.operation import Operation
from authsrv.protocol import urls
from authsrv.tools import rulebooks


@dataclass(frozen=True)
class Served:
    url: str
    name: str
    description: str
    base_scopes: Sequence[str]
    all_scopes: Sequence[str]


def register(op: Operation, served: Sequence[Served]) -> Outcome:
    for wanted in served:
        if resource := resources.find(op.db, wanted.url):
            _complete(op, resource, wanted)
        else:
            _add(op, wanted)
    return Outcome("Registering the proxy's resources")


def _add(op: Operation, wanted: Served) -> None:
    scopes = dict.fromkeys(wanted.all_scopes, "")
    new = manage_resources.NewResource(
        wanted.url, scopes, wanted.base_scopes, name=wanted.name, description=wanted.description
    )
    resource, _ = manage_resources.add(op, new)
    # A tunnel may have a new host name at every start.
    for other in op.db.scalars(select(Resource).where(resources.REGISTERED, Resource.id != resource.id)):
        if urls.parse(other.key).path == urls.parse(resource.key).path and _is_restricted(op, other):
            op.notes.append(
                f"{resource.url} is a new resource. The tool rules and limits of {other.url} do not apply to it. "
                "To copy them, use `authsrv export` and `authsrv apply`."
            )


def _is_restricted(op: Operation, resource: Resource) -> bool:
    limits = (
        resource.groups,
        resource.scope_groups,
        resource.default_verdict,
        resource.second_factor,
        resource.sign_in,
    )
    return any(limits) or rulebooks.has_rules(op.db, resource)


def _complete(op: Operation, resource: Resource, wanted: Served) -> None:
    """Without a scope that the guard demands, nobody could call what needs it."""
    if missing := [name for name in wanted.all_scopes if name not in resource.scopes]:
        manage_resources.change(op, resource.url, scopes=resource.scopes | dict.fromkeys(missing, ""))
        op.notes.append(f"{resource.url} has gained {', '.join(missing)}, which its upstream's options name.")
    if wanted.name and not resource.name:
        manage_resources.change(op, resource.url, name=wanted.name)
