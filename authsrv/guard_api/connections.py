"""Giving a user's credential to a resource that is serving their call, or else the link by which they connect."""

import asyncio
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.access import entitlement
from authsrv.connections import links, oauth, vault
from authsrv.connections.vault import Credential
from authsrv.core import single_use
from authsrv.core.db.models import Connection, Service, User
from authsrv.core.instance import Instance
from authsrv.core.outbound import fetch
from authsrv.core.records import attempts, events
from authsrv.oauth import resource_auth
from authsrv.oauth.adapter import Reply
from authsrv.oauth.token import token_lookup
from authsrv.protocol import scopes, text, urls
from authsrv.protocol.errors import Refusal, malformed
from authsrv.protocol.params import Params

LEASE = 60
"""Far longer than a refresh can take, since a second one with the same token may lose the connection."""
PAUSE_AFTER_FAILURE = 5
PATIENCE = 2 * fetch.DEADLINE
MAX_SCOPES = 50


@dataclass(frozen=True)
class _Due:
    """A connection whose token must be refreshed first: by this request if `ours`, else by another that is at it."""

    service: Service
    connection: Connection
    ours: bool


async def serve(instance: Instance, offered: resource_auth.Offered | None, params: Params) -> Reply:
    await instance.database.read(resource_auth.authenticate, offered)  # A stranger must not occupy the writer.
    give_up_at = clock.ticks() + PATIENCE
    while True:
        found = await instance.database.write(_release, instance, offered, params, clock.ticks() < give_up_at)
        if not isinstance(found, _Due):
            return found
        await (asyncio.shield(_refresh(instance, found)) if found.ours else asyncio.sleep(0.1))


def _admit(
    db: Session, instance: Instance, offered: resource_auth.Offered | None, params: Params
) -> tuple[token_lookup.Token, User, Service]:
    resource, name = resource_auth.authenticate(db, offered), params.require("service").strip().lower()
    attempts.about(resource=resource.url)
    token = token_lookup.find(db, instance, params.require("token"))
    if token and token.grant.resource_id != resource.id:
        raise entitlement.denied(
            "The MCP server's secret is for another resource than your token. Tell your admin.",
            reason="bad subject token",
            remedy="Give the guard's secret= that of its own resource.",
            sent=token.grant.resource.url,
            expected=resource.url,
        )
    if token is None or not token.is_live_access_token:
        remedy = "The MCP server must send the live access token of the request that it is serving."
        raise entitlement.denied(
            "Your sign-in has expired or ended. Try again.", reason="bad subject token", remedy=remedy
        )
    attempts.about_grant(token.grant)
    service = db.scalar(select(Service).where(Service.name == (name if name.isprintable() else "")))
    if service is None or resource.key not in service.resources:
        raise entitlement.denied(
            f"This MCP server may not use a service named {text.clean(name, 40)}. Ask your admin.",
            reason="service not allowed",
            remedy="Add the service, or name this resource in it: `authsrv service set NAME --resource URL`.",
            sent=name,
        )
    if token.grant.user is None:
        description, remedy = (
            f"Only a person can connect {service.label}.",
            "Give machines a tool that needs no connection.",
        )
        raise entitlement.denied(description, reason="machine has no connections", remedy=remedy)
    return token, token.grant.user, service


def _release(
    db: Session, instance: Instance, offered: resource_auth.Offered | None, params: Params, may_wait: bool
) -> Reply | _Due:
    token, user, service = _admit(db, instance, offered, params)
    grant, wanted, now = (
        token.grant,
        [scopes.check_syntax(one) for one in scopes.split(params.get("scope"))],
        clock.now(),
    )
    if len(wanted) > MAX_SCOPES:
        raise malformed(f"A tool may ask for at most {MAX_SCOPES} scopes.")
    connection = vault.find(db, user, service)
    if connection is None or grant.resource_id not in connection.resource_ids or not vault.covers(connection, wanted):
        link, is_new = links.find_or_add(db, user, service, grant.resource, grant.client_id, wanted)
        if is_new:
            attempts.passed("connection", f"asked the user to connect {service.label}")
        host = urls.parse(grant.resource.url).authority
        return {
            "id": link.id,
            "url": f"{instance.settings.issuer}/connect/{link.id}",
            "message": f"Connect {service.label}, so that {host} can use it for you.",
            "label": service.label,
            "is_new": is_new,
        }
    if may_wait and (connection.refresh_at or now + 1) <= now and connection.failed_at + PAUSE_AFTER_FAILURE <= now:
        if ours := connection.refreshing_until <= now:
            connection.refreshing_until = now + LEASE
        return _Due(service, connection, ours)
    if vault.has_expired(connection):
        raise oauth.site_of(service).down("its token has expired, and was not refreshed")
    connection.last_used_at = now
    # A tool asks at every call, so the log has the first release under each access token.
    if single_use.use(db, "release", connection.id, token.claims.get("jti", grant.id), until=token.claims["exp"]):
        facts = {"user": user.name, "client": grant.client_id, "grant": grant.id}
        events.audit(db, f"resource:{grant.resource.url}", "connection.release", service.name, **facts)
    return {"credential": vault.read(instance.keys, connection).value}


async def _refresh(instance: Instance, due: _Due) -> None:
    def settle(db: Session, fresh: Credential | None, *, failed: bool = False) -> bool:
        """False if the user has removed the connection meanwhile."""
        connection = db.get(Connection, due.connection.id, with_for_update=True)
        if connection is None or connection.credential_encrypted != due.connection.credential_encrypted:
            return connection is not None
        if fresh:
            vault.store(instance.keys, connection, fresh)
        elif failed:
            connection.refreshing_until, connection.failed_at = 0, clock.now()
        else:
            user = db.get_one(User, connection.user_id)
            events.audit(db, events.SERVER, "connection.remove", due.service.name, user=user.name, why="ended there")
            db.delete(connection)
        return True

    async def keep(fresh: Credential | None) -> bool:
        """The old token is spent, so a database that is briefly unavailable is waited for."""
        while True:
            try:
                return await instance.database.write(settle, fresh)
            except SQLAlchemyError:
                if clock.now() > due.connection.refreshing_until:
                    raise
                await asyncio.sleep(0.5)

    try:
        fresh = await oauth.refresh(instance, due.service, vault.read(instance.keys, due.connection))
    except Refusal as refusal:
        await instance.database.write(settle, None, failed=True)
        if vault.has_expired(due.connection):
            raise
        events.report(refusal)
    else:
        if not await keep(fresh) and fresh:
            await oauth.revoke(instance, due.service, fresh)
