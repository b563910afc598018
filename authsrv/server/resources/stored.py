"""Stored upstreams: the resources that the built-in proxy serves from the database. Each is a URL, never a command."""

from dataclasses import dataclass, field
from urllib.parse import urlencode

from cryptography.exceptions import InvalidTag
from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.protocol import credential_headers, secret
from authsrv.server.core.db import state
from authsrv.server.core.db.models import Resource, Service
from authsrv.server.core.instance import Instance

LAST_CHANGE = "upstreams_last_change"
"""In the state table. Each process reads the rows, and the portal's members, again when this is replaced."""
IN_QUERY = "?"
"""A `credential_header` that starts with this names a parameter of the URL instead."""


@dataclass(frozen=True)
class Destination:
    """Where a request goes, and what it carries for every user."""

    url: str = field(repr=False)
    headers: tuple[tuple[str, str], ...] = field(repr=False)
    allow_private: bool


@dataclass(frozen=True)
class StoredRow:
    """All that the proxy needs to know of one."""

    resource: str
    destination: Destination
    url_digest: str
    service: str
    """The one whose credential each user sends. Empty if there is none."""
    service_header: str
    identity_headers: bool
    timeout: str


def mark_changed(db: Session) -> None:
    state.put(db, LAST_CHANGE, secret.new_id())


def were_ever_stored(db: Session) -> bool:
    return state.get(db, LAST_CHANGE) is not None


def loop_token(instance: Instance) -> str:
    """It is the same on every replica, and differs in a copy that is restored under another issuer."""
    return instance.keys.mac("loop", instance.settings.issuer)[:16]


def credential_place(resource: Resource) -> str:
    """The context that binds the encrypted key to its upstream's URL, so that it cannot be read for another."""
    return f"upstream {resource.id} {resource.upstream}"


def read_credential(instance: Instance, resource: Resource) -> str:
    if resource.credential_encrypted is None:
        return ""
    try:
        return instance.keys.decrypt(resource.credential_encrypted, credential_place(resource)).decode()
    except InvalidTag:  # Someone has changed the URL in the database.
        return ""


def destination_of(instance: Instance, resource: Resource, *, with_credential: bool) -> Destination:
    url = resource.upstream
    headers = {credential_headers.LOOP: loop_token(instance)}
    credential = read_credential(instance, resource) if with_credential else ""
    header = resource.credential_header or "authorization"
    if credential and header.startswith(IN_QUERY):
        url += ("&" if "?" in url else "?") + urlencode({header.removeprefix(IN_QUERY): credential})
    elif credential:
        headers[header] = credential_headers.value_for(header, credential)
    return Destination(url, tuple(headers.items()), resource.allow_private)


def services_of(db: Session, resource: Resource) -> list[Service]:
    """Those that name the resource. A stored upstream has at most one."""
    return [
        service for service in db.scalars(select(Service).order_by(Service.name)) if resource.key in service.resources
    ]


def read_all(db: Session, instance: Instance) -> list[StoredRow]:
    services = {key: service for service in db.scalars(select(Service)) for key in service.resources}
    rows = []
    for resource in db.scalars(select(Resource).where(Resource.upstream != "").order_by(Resource.key)):
        service = services.get(resource.key)
        has_own_header = service and service.api_key and not resource.credential_header.startswith(IN_QUERY)
        rows.append(
            StoredRow(
                resource=resource.url,
                destination=destination_of(instance, resource, with_credential=service is None),
                url_digest=secret.digest(resource.upstream),
                service=service.name if service else "",
                service_header=(resource.credential_header if has_own_header else "") or "authorization",
                identity_headers=resource.identity_headers,
                timeout=resource.timeout,
            )
        )
    return rows
