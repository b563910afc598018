"""Giving a user's credential at a service to the resource that is serving their call.

If the user has not connected the service, the resource gets the link by which they can. Either answer has `ends_with`:
the ids that go on the revocation list when the answer may have changed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import secret, text, urls
from authsrv.protocol.errors import malformed
from authsrv.protocol.oauth import grant_types, scopes
from authsrv.protocol.oauth.params import Params
from authsrv.server.access import grant_kinds, revocation
from authsrv.server.access.refusals import denied
from authsrv.server.connections import links, vault
from authsrv.server.core import single_use
from authsrv.server.core.db import versions
from authsrv.server.core.db.models import Connection, Organization, Resource, Service, User
from authsrv.server.core.instance import Instance
from authsrv.server.core.records import attempts, events
from authsrv.server.guard_api import connection_refresh
from authsrv.server.guard_api.revocation_feed import RevocationFeed
from authsrv.server.oauth import resource_auth
from authsrv.server.oauth.client_request import Reply
from authsrv.server.oauth.resource_auth import ResourceSecret
from authsrv.server.oauth.token import stored_grants, token_lookup
from authsrv.server.oauth.token.token_lookup import Token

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


async def serve(instance: Instance, feed: RevocationFeed, offered: ResourceSecret | None, params: Params) -> Reply:
    await instance.database.read(resource_auth.authenticate, offered)  # A stranger must not occupy the writer.
    if params.get("refused"):
        await instance.database.write(_expire_if_refused, instance, offered, params)
    wait_until = clock.ticks() + connection_refresh.MAX_WAIT_FOR_REFRESH
    return await instance.database.write(_respond, instance, feed, offered, params, wait_until)


def _parse(db: Session, instance: Instance, offered: ResourceSecret | None, params: Params) -> _Asked:
    resource = resource_auth.authenticate(db, offered)
    service_name = params.require("service").strip().lower()
    attempts.about(resource=resource.url)
    if params.get("upstream") not in (None, secret.digest(resource.upstream)):
        raise denied(
            "The MCP server's URL has just been changed. Try again.",
            reason="upstream changed",
            remedy="Every replica takes the new URL up within 2 seconds.",
        )
    token = _require_live_token(db, instance, resource, params.require("token"))
    service = _require_service(db, resource, service_name)
    user = db.get(User, token.grant.user_id) if token.grant.user_id else None
    if user is None:
        raise denied(
            f"Only a person can connect {service.label}.",
            reason="machine has no connections",
            remedy="Give machines a tool that needs no connection.",
        )
    if token.grant.client_id == grant_types.COMMAND_LINE_CLIENT_ID:  # A grant exchanged from one has that client too.
        raise denied(
            f"A token from `authsrv token --user` cannot use {service.label}, since the user did not make it.",
            reason="service not allowed",
            remedy="Leave out --user, and sign in as the user.",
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
    db: Session,
    instance: Instance,
    feed: RevocationFeed,
    offered: ResourceSecret | None,
    params: Params,
    wait_until: float,
) -> Reply:
    asked = _parse(db, instance, offered, params)
    about_service: Reply = {"is_mcp": True} if asked.service.mcp else {}
    if asked.connection and vault.serves(asked.connection, asked.resource, asked.scopes):
        connection_refresh.require_fresh(db, instance, feed, asked.connection, wait_until)
        return _release(db, instance, asked, asked.connection) | about_service | _awaited_scopes(db, asked)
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


def _release(db: Session, instance: Instance, asked: _Asked, connection: Connection) -> Reply:
    service = asked.service
    token = asked.token
    connection.last_used_at = clock.now()
    # Every worker of a guard asks, so the audit log has only the first time under each access token.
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
    return {
        "credential": vault.read(instance.keys, connection).value,
        "keep_for": _seconds_to_keep(connection),
        "ends_with": [versions.id_of(connection), versions.id_of(service)],
    }


def _seconds_to_keep(connection: Connection) -> float:
    """Until it is due for a refresh. If that has just failed, or is slow, until it is worth asking again."""
    now = clock.now()
    seconds: float = versions.KEPT_AT_MOST
    if connection.refresh_at is not None:
        is_due = connection.refresh_at <= now
        seconds = min(seconds, connection_refresh.PAUSE_AFTER_FAILURE if is_due else connection.refresh_at - now)
    if connection.good_until is not None:
        seconds = min(seconds, connection.good_until - now)
    return seconds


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
        "ends_with": [versions.id_of(link), versions.id_of(service)],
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
