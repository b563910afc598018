"""Revocation (RFC 7009) and introspection (RFC 7662): the endpoints that are handed a token."""

from typing import Any, ClassVar, Literal

from authlib.oauth2.rfc7009 import RevocationEndpoint
from authlib.oauth2.rfc7662 import IntrospectionEndpoint
from sqlalchemy.orm import Session

from authsrv.protocol.errors import Refusal
from authsrv.server.access import revocation
from authsrv.server.clients import documents, metadata
from authsrv.server.core.db.models import Resource
from authsrv.server.core.instance import Instance
from authsrv.server.oauth import client_auth, fetching
from authsrv.server.oauth.adapter import Server
from authsrv.server.oauth.client_auth import KnownClient
from authsrv.server.oauth.client_request import ClientRequest, Reply
from authsrv.server.oauth.token import stored_grants, token_lookup, tokens
from authsrv.server.oauth.token.token_lookup import Token


def _find_token(request: ClientRequest) -> Token | None:
    """A token's form says what kind it is, so token_type_hint is not needed."""
    return token_lookup.find(request.db, request.instance, request.params.require("token"))


def _end_calls_in_overtime(request: Any) -> None:
    """An access token that has expired or been renewed opens nothing more, but a call may still be under way."""
    unverified = request.params.require("token")
    claims = tokens.read_access_token(request.db, request.instance, unverified, leeway=revocation.REVOCABLE_PAST_EXPIRY)
    if claims and claims["client_id"] == request.client.id and not revocation.is_listed(request.db, claims["jti"]):
        revocation.publish(request.db, claims["jti"], claims["exp"])


class _Revocation(RevocationEndpoint[KnownClient, None, Token]):
    CLIENT_AUTH_METHODS: ClassVar[list[str]] = list(metadata.AUTH_METHODS)  # type: ignore[misc]

    def search_token(self, request: Any) -> Token | None:
        token = _find_token(request)
        if token and not token.check_client(request.client):
            raise Refusal(
                "invalid_grant",
                "The token was issued to another client.",
                reason="foreign token",
                remedy="A client may revoke only its own tokens.",
            )
        if token is None:
            _end_calls_in_overtime(request)
        return token

    def revoke_token(self, token: Token, request: Any) -> None:
        grant = token.grant
        client_auth.refuse_step_down(request, grant.used_key)
        if request.credentials.method == metadata.PRIVATE_KEY:
            stored_grants.change(request.db, grant, {"used_key": True})
        actor = f"client:{grant.client_id}"
        if "jti" not in token.claims:  # A refresh token or a personal access token stands for its whole grant.
            revocation.revoke_grant(request.db, actor, "the app signed out", grant.id)
        elif token.active:
            revocation.revoke_token(request.db, actor, grant.id, token.facts.resource.key, token.claims)


class _Introspection(IntrospectionEndpoint[KnownClient, None, Token]):
    CLIENT_AUTH_METHODS: ClassVar[list[str]] = [*metadata.SECRET_METHODS, metadata.PRIVATE_KEY]  # type: ignore[misc]

    def search_token(self, request: Any) -> Token | None:
        token = _find_token(request)
        if token and not token.is_access_token:
            request.refresh_token = token  # Authlib then asks is_refresh_token_active.
        return token

    def check_permission(self, token: Token, client: KnownClient, request: Any) -> bool:
        return token.check_client(client)

    def introspect_token(self, token: Token) -> Reply:
        return dict(token.claims)


_server = Server()
_server.register_endpoint(_Revocation)
_server.register_endpoint(_Introspection)


def respond(db: Session, endpoint: Literal["revocation", "introspection"], request: ClientRequest) -> Reply:
    request.db = db
    request.brings_code_or_token = endpoint == "revocation"
    _fetch_client_if_stale(db, request)
    return _server.create_endpoint_response(endpoint, request) or {}


def _fetch_client_if_stale(db: Session, request: ClientRequest) -> None:
    """Only an assertion needs fresh keys, and only a request with an active token of the client may cause a fetch."""
    client = client_auth.find(db, request.credentials.unverified_client_id)
    assertion = request.credentials.assertion
    request.params.require("token")
    if client is None or assertion is None or request.client_was_fetched:
        return
    if documents.is_stale(client) or fetching.keys_are_stale(client, assertion):
        token = _find_token(request)
        if token and token.active and token.check_client(client):
            raise fetching.client_first(request, client)


def introspect_for_resource(db: Session, instance: Instance, resource: Resource, unverified: str) -> Reply:
    """A resource is not a client. It sees only the access tokens that are meant for it."""
    token = token_lookup.find(db, instance, unverified)
    if token and token.is_live_access_token and token.grant.resource_id == resource.id:
        return {"active": True} | token.claims
    return {"active": False}
