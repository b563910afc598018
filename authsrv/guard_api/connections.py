"""Giving a user's credential at a service to the resource that is serving their call.

If the user has not connected the service, the resource gets the link by which they can.
"""

import asyncio
from collections.abc import Sequence
from functools import partial

from sqlalchemy import select
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.access.refusals import denied
from authsrv.connections import links, oauth, vault
from authsrv.connections.vault import Credential
from authsrv.core import single_use
from authsrv.core.db.database import FetchFirst
from authsrv.core.db.models import Connection, Organization, Resource, Service, User
from authsrv.core.instance import Instance
from authsrv.core.outbound import fetch
from authsrv.core.records import attempts, events
from authsrv.oauth import resource_auth
from authsrv.oauth.client_request import Reply
from authsrv.oauth.resource_auth import ResourceSecret
from authsrv.oauth.token import stored_grants, token_lookup
from authsrv.oauth.token.stored_grants import StoredGrant
from authsrv.oauth.token.token_lookup import Token
from authsrv.protocol import scopes, text, urls
from authsrv.protocol.errors import Refusal, malformed
from authsrv.protocol.params import Params

LEASE = 60
"""How long one process has to refresh a connection. A second refresh with the same token may lose the connection."""
PAUSE_AFTER_FAILURE = 5
MAX_WAIT_FOR_REFRESH = 2 * fetch.DEADLINE
MAX_SCOPES = 50


async def serve(instance: Instance, offered: ResourceSecret | None, params: Params) -> Reply:
    await instance.database.read(resource_auth.authenticate, offered)  # A stranger must not occupy the writer.
    return await instance.database.write(_respond, instance, offered, params, clock.ticks() + MAX_WAIT_FOR_REFRESH)


def _respond(
    db: Session, instance: Instance, offered: ResourceSecret | None, params: Params, wait_until: float
) -> Reply:
    resource = resource_auth.authenticate(db, offered)
    service_name = params.require("service").strip().lower()
    attempts.about(resource=resource.url)
    token = _require_live_token(db, instance, resource, params.require("token"))
    service = _require_service(db, resource, service_name)
    user = db.get(User, token.grant.user_id) if token.grant.user_id else None
    if user is None:
        raise denied(
            f"Only a person can connect {service.label}.",
            reason="machine has no connections",
            remedy="Give machines a tool that needs no connection.",
        )
    wanted = [scopes.check_syntax(name) for name in scopes.split(params.get("scope"))]
    if len(wanted) > MAX_SCOPES:
        raise malformed(f"A tool may ask for at most {MAX_SCOPES} scopes.")

    connection = vault.find(db, user, service, token.grant.organization_id)
    if connection is None or resource.id not in connection.resource_ids or not vault.covers(connection, wanted):
        reply = _link_to_connect(db, instance, user, service, resource, token.grant, wanted)
        return _naming_missing_scopes(reply, connection, wanted)
    if clock.ticks() < wait_until:
        _refresh_if_due(instance, service, connection)
    if vault.has_expired(connection):
        raise oauth.remote_server(service).unreachable("its token has expired, and was not refreshed")

    connection.last_used_at = clock.now()
    # A tool asks at every call, so the audit log has only the first time under each access token.
    if single_use.use(db, "release", connection.id, token.claims.get("jti", token.grant.id), until=token.claims["exp"]):
        events.audit(
            db,
            f"resource:{resource.url}",
            "connection.release",
            service.name,
            user=user.name,
            client=token.grant.client_id,
            grant=token.grant.id,
        )
    return {"credential": vault.read(instance.keys, connection).value}


def _require_live_token(db: Session, instance: Instance, resource: Resource, unverified: str) -> Token:
    token = token_lookup.find(db, instance, unverified)
    if token and token.grant.resource_id != resource.id:
        raise denied(
            "The MCP server's secret is for another resource than your token. Tell your admin.",
            reason="bad subject token",
            remedy="Give the guard's secret= that of its own resource.",
            sent=token.facts.resource.url,
            expected=resource.url,
        )
    if token is None or not token.is_live_access_token:
        raise denied(
            "Your sign-in has expired or ended. Try again.",
            reason="bad subject token",
            remedy="The MCP server must send the live access token of the request that it is serving.",
        )
    stored_grants.note_attempt(token.grant, token.facts)
    return token


def _require_service(db: Session, resource: Resource, name: str) -> Service:
    service = db.scalar(select(Service).where(Service.name == name)) if name.isprintable() else None
    if service is None or resource.key not in service.resources:
        raise denied(
            f"This MCP server may not use a service named {text.clean(name, 40)}. Ask your admin.",
            reason="service not allowed",
            remedy="Add the service, or name this resource in it: `authsrv service set NAME --resource URL`.",
            sent=name,
        )
    return service


def _link_to_connect(
    db: Session,
    instance: Instance,
    user: User,
    service: Service,
    resource: Resource,
    grant: StoredGrant,
    wanted: Sequence[str],
) -> Reply:
    organization = Organization(grant.organization_id, grant.organization_name)
    link, is_new = links.find_or_add(db, user, organization, service, resource, grant.client_id, wanted)
    if is_new:
        attempts.passed("connection", f"asked the user to connect {service.label}")
    return {
        "id": link.id,
        "url": f"{instance.settings.issuer}/connect/{link.id}",
        "message": f"Connect {service.label}, so that {urls.parse(resource.url).authority} can use it for you.",
        "label": service.label,
        "is_new": is_new,
    }


def _naming_missing_scopes(reply: Reply, connection: Connection | None, wanted: Sequence[str]) -> Reply:
    if connection is None or connection.service.api_key:
        return reply
    missing = " ".join(name for name in wanted if name not in connection.scopes)
    if not missing:
        return reply
    lacking = f"{connection.service.label} has not granted {missing}, which this tool needs."
    attempts.passed("connection", lacking)
    return reply | {"message": f"{lacking} {reply['message']}", "lacking": lacking}


def _refresh_if_due(instance: Instance, service: Service, connection: Connection) -> None:
    """Leave the transaction to refresh the connection's token, or to wait for whoever is already doing so."""
    now = clock.now()
    is_due = connection.refresh_at is not None and connection.refresh_at <= now
    if not is_due or connection.failed_at + PAUSE_AFTER_FAILURE > now:
        return
    if connection.refreshing_until > now:
        raise FetchFirst(partial(asyncio.sleep, 0.1))
    connection.refreshing_until = now + LEASE
    # Shielded, since the new token must be stored even if this request is cancelled.
    raise FetchFirst(lambda: asyncio.shield(_refresh(instance, service, connection)), commit=True)


async def _refresh(instance: Instance, service: Service, leased: Connection) -> None:
    try:
        fresh = await oauth.refresh(instance, service, vault.read(instance.keys, leased))
    except Refusal as refusal:
        await instance.database.write(_record_failure, leased)
        if vault.has_expired(leased):
            raise
        events.report(refusal)
        return
    while True:
        try:
            still_connected = await instance.database.write(_record_refresh, instance, service, leased, fresh)
            break
        except SQLAlchemyError:
            # The old token is spent, so a database that is briefly unavailable is waited for.
            if clock.now() > leased.refreshing_until:
                raise
            await asyncio.sleep(0.5)
    if fresh and not still_connected:
        await oauth.revoke(instance, service, fresh)


def _record_failure(db: Session, leased: Connection) -> None:
    connection = db.get(Connection, leased.id, with_for_update=True)
    if connection and connection.credential_encrypted == leased.credential_encrypted:
        connection.refreshing_until = 0
        connection.failed_at = clock.now()


def _record_refresh(
    db: Session, instance: Instance, service: Service, leased: Connection, fresh: Credential | None
) -> bool:
    """`fresh` is None if the service has ended the grant. Returns False if the user has removed the connection."""
    connection = db.get(Connection, leased.id, with_for_update=True)
    if connection is None:
        return False
    if connection.credential_encrypted != leased.credential_encrypted:
        return True  # The user has connected again meanwhile, and that credential stays.
    if fresh:
        vault.store(instance.keys, connection, fresh)
    else:
        user = db.get_one(User, connection.user_id)
        events.audit(db, events.SERVER, "connection.remove", service.name, user=user.name, why="ended there")
        db.delete(connection)
    return True
