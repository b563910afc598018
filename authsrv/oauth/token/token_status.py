"""Revocation (RFC 7009) and introspection (RFC 7662): the endpoints that are handed a token."""

from typing import Any, ClassVar

from authlib.oauth2 import OAuth2Request
from authlib.oauth2.rfc7009 import RevocationEndpoint
from authlib.oauth2.rfc7662 import IntrospectionEndpoint
from sqlalchemy.orm import Session

from authsrv.access import revocation
from authsrv.clients import metadata
from authsrv.core.db.models import Resource
from authsrv.core.instance import Instance
from authsrv.oauth.adapter import Party, Reply, Server
from authsrv.oauth.call import Call
from authsrv.oauth.grant_types.redemption import invalid_grant
from authsrv.oauth.token import token_endpoint
from authsrv.oauth.token.token_lookup import Token, find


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
        if "jti" not in token.claims:
            revocation.end(db, actor, "the app signed out", [grant])
        elif token.active:
            revocation.revoke_token(db, actor, grant, token.claims)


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
    if token and token.is_live_access_token and token.grant.resource_id == resource.id:
        return {"active": True} | token.claims
    return {"active": False}
