"""Keeping a service that is an MCP server working, when its metadata changes or it forgets our registration."""

import asyncio
import itertools
from collections.abc import Iterator
from dataclasses import replace

from cachetools import TTLCache
from sqlalchemy import delete
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.outbound import oauth_client
from authsrv.outbound.fetch import FetchError
from authsrv.outbound.oauth_client import TokenRefusal
from authsrv.protocol import secret
from authsrv.protocol.errors import Refusal
from authsrv.server.connections import discovery, oauth, registration
from authsrv.server.connections.discovery import (
    Discovery,
    Leniency,
    NewServerError,
    ServiceUnreachableError,
    SetUpError,
)
from authsrv.server.connections.leases import REGISTERING
from authsrv.server.connections.registration import Registered
from authsrv.server.connections.vault import Credential
from authsrv.server.core.db.models import Connection, Service
from authsrv.server.core.instance import Instance
from authsrv.server.core.records import events

PAUSE_AFTER_REFUSAL = 300
_LOOK_EVERY = 0.25
MAX_CHECKS = 10
"""Of one registration, in 15 minutes and one process. The TypeScript SDK allows an address 50 token requests in all."""
_checks: TTLCache[str, Iterator[int]] = TTLCache(1000, 900, clock.ticks)


async def prepare_to_connect(instance: Instance, service: Service) -> Service:
    """Call this before a user is sent to any service, and use what it returns.

    A server that is down, or has forgotten us, would leave the user on a page with no way back. So we ask it first.
    """
    if not service.mcp:
        return service
    try:
        service = await _discover_again(instance, service)
        registered = registration.read(instance, service)
        if registered and await _is_useless(instance, service, registered):
            service = await _register_again(instance, service)
    except SetUpError as error:
        raise _refusal(service, error) from None
    return service


async def refresh(instance: Instance, service: Service, old: Credential) -> Credential | None:
    """Like `oauth.refresh`. A grant has ended too if the server has forgotten the client that it was made for."""
    try:
        return await oauth.refresh(instance, service, old)
    except TokenRefusal as refusal:
        registered = registration.read(instance, service)
        if registered is None or not oauth_client.refuses_client(refusal.remote_status, refusal.remote_error):
            raise
        first_refusal = refusal
    try:
        if not await _is_refused(instance, service, registered):
            raise first_refusal
        await _register_again(instance, service)
    except SetUpError as error:
        raise _refusal(service, error) from None
    return None


def _refusal(service: Service, error: SetUpError) -> Refusal:
    remote = oauth.remote_server(service)
    if isinstance(error, ServiceUnreachableError):
        return remote.unreachable(str(error))
    if not isinstance(error, NewServerError):
        return remote.bad_response(str(error), f"`authsrv check {service.mcp}` shows what a client finds there.")
    return Refusal(
        "access_denied",
        f"{service.label} has changed where its users sign in. Nobody can connect it until your admin accepts that.",
        reason="new authorization server",
        remedy=f"If its vendor confirms the change, accept it: `authsrv service accept {service.name} SERVER`.",
        sent=error.server,
        expected=service.authorization_server,
        status=403,
    )


def _lock_if_unchanged(db: Session, seen: Service) -> Service:
    """Refuse if an admin has pointed the service elsewhere since it was read."""
    service = db.get(Service, seen.id, with_for_update={"key_share": True})
    if service is None or service.token_destination != seen.token_destination:
        raise ServiceUnreachableError("an admin has just changed the service")
    return service


async def _discover_again(instance: Instance, service: Service) -> Service:
    pinned = Discovery.of(service)
    try:
        leniency = replace(Leniency.of(service), allow_private=pinned.was_private)
        found = await discovery.discover(instance.fetcher, service.mcp, leniency, pinned=pinned)
    except NewServerError as error:
        if error.server != service.new_server:
            await instance.database.write(_note_new_server, service, error.server)
        raise
    if found == pinned and not service.new_server:
        return service
    return await instance.database.write(_store_discovery, service, found)


def _store_discovery(db: Session, seen: Service, found: Discovery) -> Service:
    service = _lock_if_unchanged(db, seen)
    service.discovery = found.to_store()
    service.new_server = ""
    return service


def _note_new_server(db: Session, seen: Service, server: str) -> None:
    service = _lock_if_unchanged(db, seen)
    is_first = not service.new_server  # A server that names another each time must not flood the records.
    service.new_server = server
    if is_first:
        change = {"accepted": service.authorization_server, "named": server}
        events.audit(db, events.SERVER, "service.new-server", service.name, **change)
        summary = (
            f"{service.label} names a new authorization server. Nobody can connect it until an admin accepts that."
        )
        events.notify(db, "service.changed", summary, None, service=service.name, **change)


async def _is_useless(instance: Instance, service: Service, registered: Registered) -> bool:
    if registered.redirect_uri != registration.redirect_uri(instance.settings.issuer, service.name):
        return True  # It was made under another issuer, such as the default one before the first start.
    if next(_checks.setdefault(service.id, itertools.count())) >= MAX_CHECKS:
        return False
    # Asked twice, since a new registration ends every user's connection.
    return await _is_refused(instance, service, registered) and await _is_refused(instance, service, registered)


async def _is_refused(instance: Instance, service: Service, registered: Registered) -> bool:
    """Redeem a made-up code. A server that knows us refuses the code, and one that does not refuses the client.

    Any other answer means that it knows us: the TypeScript SDK's providers answer a wrong code with 500.
    """
    made_up = {"grant_type": "authorization_code", "code": secret.new(), "code_verifier": secret.new()}
    headers, body = registered.credentials.sign(made_up | {"redirect_uri": registered.redirect_uri})
    found = Discovery.of(service)
    url = found.endpoints["token_endpoint"]
    try:
        answer = await instance.fetcher.ask(url, headers, body, private=found.is_private)
    except FetchError as error:
        raise ServiceUnreachableError(f"{url}: {error.detail}") from None
    return oauth_client.refuses_client(answer.status, answer.json.get("error"))


async def _register_again(instance: Instance, seen: Service) -> Service:
    """Of all who find the same registration useless, on any replica, one registers and the others wait for it."""
    while True:
        service, has_lease = await instance.database.write(_take_lease, seen)
        if has_lease:
            break
        if service.registration_encrypted != seen.registration_encrypted:
            return service
        if REGISTERING.seconds_left(service) > REGISTERING.seconds:
            raise SetUpError("it refused to register us again a few minutes ago")
        await asyncio.sleep(_LOOK_EVERY)
    try:
        registered = await registration.register(instance, service.name, Discovery.of(service), service.base_scopes)
        # If a new client is refused too, then the old one was not forgotten, and its connections must stay.
        if await _is_refused(instance, service, registered):
            raise SetUpError("its token endpoint refuses every client that it registers")
    except SetUpError as error:
        pause = 0 if isinstance(error, ServiceUnreachableError) else PAUSE_AFTER_REFUSAL
        await instance.database.write(_end_lease, seen, pause)
        raise
    return await instance.database.write(_replace_registration, instance, seen, registered)


def _take_lease(db: Session, seen: Service) -> tuple[Service, bool]:
    service = _lock_if_unchanged(db, seen)
    is_still_needed = service.registration_encrypted == seen.registration_encrypted
    return service, is_still_needed and REGISTERING.take(service)


def _end_lease(db: Session, seen: Service, pause: float) -> None:
    REGISTERING.release(_lock_if_unchanged(db, seen), after=pause)


def _replace_registration(db: Session, instance: Instance, seen: Service, registered: Registered) -> Service:
    service = _lock_if_unchanged(db, seen)
    if service.registration_encrypted == seen.registration_encrypted:
        registration.store(instance, service, registered)
        # Their tokens were issued to the old client.
        ended = db.scalars(delete(Connection).where(Connection.service_id == service.id).returning(Connection.id)).all()
        events.audit(db, events.SERVER, "service.register", service.name, connections_ended=len(ended))
    return service
