"""Giving a user's credential at a service to the resource that is serving their call.

If the user has not connected the service, the resource gets the link by which they can.
"""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from sqlalchemy import select
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.outbound import fetch
from authsrv.protocol import secret, text, urls
from authsrv.protocol.errors import Refusal, malformed
from authsrv.protocol.oauth import scopes
from authsrv.protocol.oauth.params import Params
from authsrv.server.access import grant_kinds, revocation
from authsrv.server.access.refusals import denied
from authsrv.server.connections import leases, links, oauth, upkeep, vault
from authsrv.server.connections.leases import REFRESHING
from authsrv.server.connections.vault import Credential
from authsrv.server.core import single_use
from authsrv.server.core.db.database import FetchFirst
from authsrv.server.core.db.models import Connection, Organization, Resource, Service, User
from authsrv.server.core.instance import Instance
from authsrv.server.core.keys import Keys
from authsrv.server.core.records import attempts, events
from authsrv.server.oauth import resource_auth
from authsrv.server.oauth.client_request import Reply
from authsrv.server.oauth.resource_auth import ResourceSecret
from authsrv.server.oauth.token import stored_grants, token_lookup
from authsrv.server.oauth.token.token_lookup import Token

log = logging.getLogger(__name__)

PAUSE_AFTER_FAILURE = 5
MAX_WAIT_FOR_REFRESH = 2 * fetch.DEADLINE
MAX_SCOPES = 50
NEW_FOR = 30
"""A token that is refused within this many seconds of the user's connecting cannot have been good."""


@dataclass(frozen=True)
class _Asked:
    resource: Resource
    token: Token
    service: Service
    user: User
    scopes: list[str]
    connection: Connection | None


async def serve(instance: Instance, offered: ResourceSecret | None, params: Params) -> Reply:
    await instance.database.read(resource_auth.authenticate, offered)  # A stranger must not occupy the writer.
    if params.get("refused"):
        await instance.database.write(_expire_if_refused, instance, offered, params)
    return await instance.database.write(_respond, instance, offered, params, clock.ticks() + MAX_WAIT_FOR_REFRESH)


def _parse(db: Session, instance: Instance, offered: ResourceSecret | None, params: Params) -> _Asked:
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
    return _Asked(resource, token, service, user, wanted, vault.find(db, user, service, token.grant.organization_id))


def _expire_if_refused(db: Session, instance: Instance, offered: ResourceSecret | None, params: Params) -> None:
    """`refused` is the digest of a token that an MCP service answered with 401. It may have been replaced since."""
    asked = _parse(db, instance, offered, params)
    connection = asked.connection
    if connection is None or not asked.service.mcp:
        return
    if secret.same(params.require("refused"), secret.digest(vault.read(instance.keys, connection).value)):
        connection.good_until = clock.now()
        if connection.refresh_at is not None:
            connection.refresh_at = connection.good_until


def _respond(
    db: Session, instance: Instance, offered: ResourceSecret | None, params: Params, wait_until: float
) -> Reply:
    asked = _parse(db, instance, offered, params)
    about_service: Reply = {"is_mcp": True} if asked.service.mcp else {}
    if asked.connection and vault.serves(asked.connection, asked.resource, asked.scopes):
        credential = _release(db, instance, asked, asked.connection, wait_until)
        return {"credential": credential} | about_service | _awaited_scopes(db, asked)
    if asked.service.mcp and _was_refused_when_new(asked.connection):
        # Signing in again would only go round in a circle.
        why = f"{asked.service.label} refused a token that it had just issued. If that happens again, tell your admin."
        attempts.passed("connection", f"{why} Check that the upstream's URL is {asked.service.mcp}")
        return _link_to_connect(db, instance, asked) | {"lacking": why} | about_service
    if params.get("may_sign_out") and _can_connect_at_consent(asked):
        revocation.revoke_grant(db, events.SERVER, f"{asked.service.label} is not connected", asked.token.grant.id)
        return {"signed_out": True} | about_service
    reply = _link_to_connect(db, instance, asked)
    return _naming_missing_scopes(reply, asked.connection, asked.scopes) | about_service


def _was_refused_when_new(connection: Connection | None) -> bool:
    if connection is None or connection.good_until is None or vault.covers(connection, ()):
        return False
    return connection.good_until < connection.created_at + NEW_FOR


def _can_connect_at_consent(asked: _Asked) -> bool:
    """Whether the user would come to connect the service, if their client had to sign in again."""
    has_consent_page = asked.token.grant.kind in (grant_kinds.CONSENT.name, grant_kinds.DEVICE.name)
    return bool(asked.service.mcp) and has_consent_page and not vault.serves(asked.connection, asked.resource)


def _awaited_scopes(db: Session, asked: _Asked) -> Reply:
    """The scopes that the user has a link for, since an MCP service demanded them. A retry can then wait for those."""
    if not asked.service.mcp:
        return {}
    for link in links.pending(db, asked.user):
        parties = (link.service_id, link.resource_id, link.client_id, link.organization_id)
        grant = asked.token.grant
        is_this_callers = parties == (asked.service.id, asked.resource.id, grant.client_id, grant.organization_id)
        if is_this_callers and not vault.covers(asked.connection, link.scopes):
            return {"awaited_scopes": link.scopes}
    return {}


def _release(db: Session, instance: Instance, asked: _Asked, connection: Connection, wait_until: float) -> str:
    service = asked.service
    token = asked.token
    if clock.ticks() < wait_until:
        _refresh_if_due(instance, service, connection)
    if vault.has_expired(connection):
        raise oauth.remote_server(service).unreachable("its token has expired, and was not refreshed")

    connection.last_used_at = clock.now()
    # A tool asks at every call, so the audit log has only the first time under each access token.
    if single_use.use(db, "release", connection.id, token.claims.get("jti", token.grant.id), until=token.claims["exp"]):
        events.audit(
            db,
            f"resource:{asked.resource.url}",
            "connection.release",
            service.name,
            user=asked.user.name,
            client=token.grant.client_id,
            grant=token.grant.id,
        )
    return vault.read(instance.keys, connection).value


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


def _link_to_connect(db: Session, instance: Instance, asked: _Asked) -> Reply:
    grant = asked.token.grant
    service = asked.service
    resource = asked.resource
    organization = Organization(grant.organization_id, grant.organization_name)
    link, is_new = links.find_or_add(db, asked.user, organization, service, resource, grant.client_id, asked.scopes)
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
    if REFRESHING.take(connection):
        raise FetchFirst(partial(_begin_refresh, instance, service, connection), commit=True)
    held_for = REFRESHING.seconds - REFRESHING.seconds_left(connection)
    if vault.has_expired(connection) or held_for < MAX_WAIT_FOR_REFRESH:
        raise FetchFirst(partial(asyncio.sleep, leases.POLL_EVERY))


async def _begin_refresh(instance: Instance, service: Service, leased: Connection) -> None:
    """The request waits only so long. The refresh goes on, since the service may already have spent the old token."""
    task = asyncio.create_task(_refresh(instance, service, leased))
    instance.refreshes.add(task)
    task.add_done_callback(instance.refreshes.discard)
    await asyncio.wait([task], timeout=MAX_WAIT_FOR_REFRESH)
    if task.done():
        task.result()
    else:
        task.add_done_callback(_log_late_failure)


def _log_late_failure(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and task.exception():
        log.warning("A connection could not be refreshed: %s", task.exception())


async def _refresh(instance: Instance, service: Service, leased: Connection) -> None:
    try:
        fresh = await upkeep.refresh(instance, service, vault.read(instance.keys, leased))
    except Refusal as refusal:
        await instance.database.write(_record_failure, instance.keys, leased)
        if vault.has_expired(leased):
            raise
        events.report(refusal)
        return
    while True:
        try:
            unwanted = await instance.database.write(_record_refresh, instance, service, leased, fresh)
            break
        except SQLAlchemyError:
            # The old token is spent, so a database that is briefly unavailable is waited for.
            if REFRESHING.seconds_left(leased) < 0:
                raise
            await asyncio.sleep(0.5)
    await oauth.revoke_all(instance, service, unwanted)


def _is_unchanged(keys: Keys, connection: Connection, leased: Connection) -> bool:
    return vault.read(keys, connection) == vault.read(keys, leased)


def _record_failure(db: Session, keys: Keys, leased: Connection) -> None:
    connection = db.get(Connection, leased.id, with_for_update=True)
    if connection and _is_unchanged(keys, connection, leased):
        REFRESHING.release(connection)
        connection.failed_at = clock.now()


def _record_refresh(
    db: Session, instance: Instance, service: Service, leased: Connection, fresh: Credential | None
) -> list[Credential | None]:
    """`fresh` is None if the service has ended the grant. Returns the credentials that are left to revoke."""
    keys = instance.keys
    connection = db.get(Connection, leased.id, with_for_update=True)
    if connection is None:  # The user has removed it meanwhile.
        return [fresh]
    replaced = vault.read_replaced(keys, connection)
    if not _is_unchanged(keys, connection, leased):
        # The user has connected again meanwhile, and that credential stays.
        if fresh:
            vault.write(keys, connection, vault.read(keys, connection), [*replaced, fresh])
        return []
    if fresh:
        vault.store(keys, connection, fresh, replaced)
        return []
    user = db.get_one(User, connection.user_id)
    events.audit(db, events.SERVER, "connection.remove", service.name, user=user.name, why="ended there")
    db.delete(connection)
    return replaced
