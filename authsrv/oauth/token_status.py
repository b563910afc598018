"""Revocation (RFC 7009) and introspection (RFC 7662): the endpoints that are handed a token."""

from dataclasses import dataclass
from typing import Any, ClassVar

from authlib.oauth2 import OAuth2Request
from authlib.oauth2.rfc6749 import TokenMixin
from authlib.oauth2.rfc7009 import RevocationEndpoint
from authlib.oauth2.rfc7662 import IntrospectionEndpoint
from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.clients import metadata
from authsrv.core import events
from authsrv.core.instance import Instance
from authsrv.core.models import Grant, Resource
from authsrv.oauth import issuing, revocation, token_endpoint, tokens
from authsrv.oauth.adapter import Party, Reply, Server
from authsrv.oauth.call import Call
from authsrv.oauth.grants.claim import invalid_grant
from authsrv.protocol import jwt
from authsrv.protocol.errors import Refusal


@dataclass
class Token(TokenMixin):
    """One of our tokens, of either kind, as Authlib sees it."""

    grant: Grant
    claims: jwt.Claims
    active: bool
    is_access_token: bool

    def check_client(self, client: Any) -> bool:
        return bool(self.grant.client_id == client.row.id)

    def is_expired(self) -> bool:
        return self.is_access_token and self.claims["exp"] <= clock.now()

    def is_revoked(self) -> bool:
        return not self.active

    def is_refresh_token_active(self) -> bool:
        return self.active


def find(db: Session, instance: Instance, unverified: str) -> Token | None:
    if refresh := tokens.read_refresh_token(db, instance, unverified, lock=False):
        grant = refresh.grant
        claims: jwt.Claims = {"iss": instance.settings.issuer, "aud": grant.resource.url, "sub": grant.user_id}
        claims |= {"client_id": grant.client_id, "username": grant.user_name, "scope": " ".join(grant.scopes)}
        current = refresh.generation >= grant.generation
        return Token(grant, claims, current and _stands(db, grant), is_access_token=False)
    # With leeway, since a guard still takes a token that has only just expired, and it must be revocable until then.
    access = tokens.read_access_token(db, instance, unverified, leeway=jwt.LEEWAY)
    owner = db.scalar(select(Grant).where(Grant.public_id == access["gid"])) if access else None
    if access is None or owner is None:
        return None
    active = _stands(db, owner) and not revocation.is_listed(db, access["jti"])
    return Token(owner, access | {"token_type": "Bearer"}, active, is_access_token=True)


def _stands(db: Session, grant: Grant) -> bool:
    try:
        issuing.check_grant(db, grant)
    except Refusal:
        return False
    return revocation.is_live(grant)


class _Revocation(RevocationEndpoint[Party, None, Token]):
    CLIENT_AUTH_METHODS: ClassVar[list[str]] = list(metadata.AUTH_METHODS)  # type: ignore[misc]
    server: Server

    def query_token(self, token_string: str, token_type_hint: str) -> Token | None:
        token = find(self.server.db, self.server.call.instance, token_string)
        if token and token.grant.client_id != self.server.call.credentials.unverified_client_id:
            remedy = "A client may revoke only its own tokens."
            raise invalid_grant("The token was issued to another client.", reason="foreign token", remedy=remedy)
        return token

    def revoke_token(self, token: Token, request: OAuth2Request[Party, None]) -> None:
        db, grant = self.server.db, token.grant
        token_endpoint.require_same_proof(self.server.call, grant)
        actor = f"client:{grant.client_id}"
        if not token.is_access_token:
            revocation.end(db, actor, "the app signed out", [grant])
        elif token.active:
            revocation.publish(db, [(token.claims["jti"], token.claims["exp"])])
            events.audit(db, actor, "token.revoke", grant.id)


class _Introspection(IntrospectionEndpoint[Party, None, Token]):
    CLIENT_AUTH_METHODS: ClassVar[list[str]] = [*metadata.SECRET_METHODS, metadata.PRIVATE_KEY]  # type: ignore[misc]
    server: Server

    def query_token(self, token_string: str, token_type_hint: str) -> Token | None:
        token = find(self.server.db, self.server.call.instance, token_string)
        return token if token and token.is_access_token == (token_type_hint == "access_token") else None

    def check_permission(self, token: Token, client: Party, request: OAuth2Request[Party, None]) -> bool:
        return token.check_client(client)

    def introspect_token(self, token: Token) -> Reply:
        return dict(token.claims)


def respond(db: Session, call: Call) -> Reply:
    call.params.require("token")
    with Server().serving(db, call) as server:
        endpoint: Any = _Revocation(server) if call.endpoint == "revoke" else _Introspection(server)
        server.register_endpoint(endpoint)
        return server.create_endpoint_response(endpoint.ENDPOINT_NAME or "") or {}


def introspect_for_resource(db: Session, instance: Instance, resource: Resource, unverified: str) -> Reply:
    """A resource is no client, and sees only the access tokens that are meant for it."""
    token = find(db, instance, unverified)
    if token and token.is_access_token and token.grant.resource_id == resource.id:  # noqa: SIM102
        if token.active and not token.is_expired():
            return {"active": True} | token.claims
    return {"active": False}
