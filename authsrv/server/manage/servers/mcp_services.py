"""Setting up a service that is an MCP server: finding its authorization server, and becoming a client there."""

import shlex
from dataclasses import dataclass

from authsrv.protocol.errors import InputError
from authsrv.server.connections import discovery, registration
from authsrv.server.connections.discovery import Discovery, Leniency, NewServerError
from authsrv.server.connections.registration import Registered
from authsrv.server.core.db.models import Service
from authsrv.server.core.instance import Instance
from authsrv.server.manage.base.operation import Operation


@dataclass(frozen=True)
class _WantedService:
    name: str
    url: str
    leniency: Leniency
    accepting: str
    client_id: str
    scopes: tuple[str, ...]
    must_register: bool
    needs_identity: bool


@dataclass(frozen=True)
class _Found:
    discovery: Discovery
    registered: Registered | None = None
    turned_away: str | None = None


def forget(service: Service) -> None:
    service.discovery = {}
    service.new_server = ""
    service.registration_encrypted = None


def set_up(op: Operation, service: Service, *, needs_identity: bool, accepting: str = "") -> None:
    """A dry run discovers, and registers nothing."""
    wanted = _WantedService(
        name=service.name,
        url=service.mcp,
        leniency=Leniency.of(service),
        accepting=accepting,
        client_id=service.client_id,
        scopes=tuple(service.scopes),
        must_register=service.always_register,
        needs_identity=needs_identity and not op.invocation.is_dry_run,
    )
    pinned = Discovery.of(service) if service.discovery else None
    instance = op.instance
    try:
        found = op.fetch(wanted, lambda: _find(instance, wanted, pinned))
    except NewServerError as error:
        command = f"authsrv service accept {service.name} {shlex.quote(error.server)}"
        raise InputError(f"{service.mcp} cannot be used: {error}. If it is right, run `{command}`") from None
    except InputError as error:
        raise InputError(f"{service.mcp} cannot be used: {error}") from None

    service.discovery = found.discovery.to_store()
    service.new_server = ""
    if needs_identity:
        registration.store(instance, service, found.registered)
    op.notes.append(f"Users of {service.label} sign in at {found.discovery.issuer}.")
    if found.turned_away:
        op.notes.append(_turned_away_note(instance, service, found.turned_away))


async def _find(instance: Instance, wanted: _WantedService, pinned: Discovery | None) -> _Found:
    found = await discovery.discover(
        instance.fetcher, wanted.url, wanted.leniency, pinned=pinned, accepting=wanted.accepting
    )
    if not wanted.needs_identity:
        return _Found(found)
    registered = None
    if wanted.client_id:
        client_id = wanted.client_id
    elif not wanted.must_register and await registration.can_use_document(instance, found):
        client_id = registration.document_url(instance.settings.issuer, wanted.name)
    else:
        registered = await registration.register(instance, wanted.name, found, wanted.scopes or found.scopes)
        client_id = registered.client_id
    return _Found(found, registered, await registration.why_turned_away(instance, wanted.name, found, client_id))


def _turned_away_note(instance: Instance, service: Service, why: str) -> str:
    note = f"Nobody may be able to connect: {why}, so it seems to admit only clients that it has listed. "
    note += f"{registration.how_to_get_listed(instance.settings.issuer, service.name)}."
    if service.identified_by == "document":
        url = registration.document_url(instance.settings.issuer, service.name)
        note += f" Or it could not fetch {url}: start authsrv, or use --always-register."
    return note
