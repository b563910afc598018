"""The token endpoint. It owns every step that grant types share, so that none of them can forget one."""

import threading
from contextlib import suppress
from typing import Any, ClassVar

from authlib.oauth2.rfc6749 import BaseGrant, JsonResponse, OAuth2Request, TokenEndpointMixin
from sqlalchemy.orm import Session

from authsrv import clock, resources
from authsrv.access import entitlement, revocation
from authsrv.clients import credentials, lookup, metadata
from authsrv.core.db.models import Client, Grant
from authsrv.oauth import dpop_proofs
from authsrv.oauth.adapter import Party, Server
from authsrv.oauth.call import Call
from authsrv.oauth.grant_types import token_exchange
from authsrv.oauth.grant_types.redemption import Redemption, invalid_grant
from authsrv.oauth.grant_types.registry import GRANT_TYPES
from authsrv.oauth.token import tokens
from authsrv.protocol import grant_types
from authsrv.protocol.errors import Refusal


class _AnyGrant(BaseGrant[Party, None], TokenEndpointMixin[Party, None]):
    TOKEN_ENDPOINT_AUTH_METHODS: ClassVar[list[str]] = list(metadata.AUTH_METHODS)  # type: ignore[misc]
    server: Server

    @classmethod
    def check_token_endpoint(cls, request: OAuth2Request[Any, Any]) -> bool:
        return request.payload.grant_type in GRANT_TYPES

    def validate_token_request(self) -> None:
        try:
            self.request.client = self.authenticate_token_endpoint_client()
        except Refusal:
            _join_attempt(self.server.db, self.server.call)
            raise

    def create_token_response(self) -> JsonResponse:
        return JsonResponse({"permit": _issue(self.server.db, self.server.call, self.request.client.row)})


class _PerThread(threading.local):
    """Building a server costs a tenth of a refresh."""

    def __init__(self) -> None:
        self.server = Server()
        self.server.register_grant(_AnyGrant)


_per_thread = _PerThread()


def respond(db: Session, call: Call) -> tokens.Permit:
    if call.params.require("grant_type") == grant_types.EXCHANGE:
        return _issue(db, call, token_exchange.authenticate(db, call))
    with _per_thread.server.serving(db, call) as server:
        permit: tokens.Permit = server.create_token_response()["permit"]
    return permit


def _join_attempt(db: Session, call: Call) -> None:
    """A client with the wrong secret may still bring a real code, which says whose attempt has failed."""
    client = lookup.find(db, call.credentials.unverified_client_id)
    if client and call.params.get("grant_type") in (grant_types.CODE, grant_types.REFRESH, grant_types.DEVICE):
        with suppress(Refusal):
            GRANT_TYPES[call.params.require("grant_type")](db, call, client)


def _issue(db: Session, call: Call, client: Client) -> tokens.Permit:
    claim, scopes = examine(db, call, client)
    require_same_proof(call, claim.grant)
    grant, jkt = claim.grant, dpop_proofs.bind(db, call, claim)
    claim.spend()
    if grant.standing:  # It records every scope that a live token may have, so that losing any one ends those tokens.
        grant.scopes = list(dict.fromkeys(grant.scopes + scopes))
    permit = tokens.permit(db, call.instance, grant, scopes, nonce=claim.nonce, until=claim.until, jkt=jkt)
    claim.save()
    return permit


def examine(db: Session, call: Call, client: Client) -> tuple[Redemption, list[str]]:
    """Every check that needs no proof of the client. Changes nothing."""
    grant_type = call.params.require("grant_type")
    # The other grant types are given in other ways, which the issuing check knows.
    if grant_type in (grant_types.CODE, grant_types.REFRESH) and grant_type not in client.grant_types:
        raise entitlement.not_given(grant_type, "Add a static client with that --grant.")
    claim = GRANT_TYPES[grant_type](db, call, client)
    grant = claim.grant
    _require_live(grant)
    _require_same_resource(call, grant)
    try:
        return claim, entitlement.check_grant(db, grant, claim.scopes)
    except Refusal as refusal:
        refusal.error, refusal.status = claim.denied_as, 400
        raise


def _require_live(grant: Grant) -> None:
    if not revocation.is_live(grant):
        why = (
            "it reached its maximum age"
            if grant.ends_at and grant.ends_at <= clock.now()
            else "it went unused for 30 days"
        )
        raise invalid_grant(
            f"The grant has ended: {grant.revoked_why or why}. Sign in again.",
            reason="grant revoked" if grant.revoked_at else "grant expired",
            remedy="The user must connect again.",
        )


def _require_same_resource(call: Call, grant: Grant) -> None:
    key = resources.requested_key(call.params.all("resource"))
    if key not in (None, grant.resource.key):
        raise Refusal(
            "invalid_target",
            f"This grant is for {grant.resource.url}. Sign in again for another MCP server.",
            reason="resource outside the grant",
            remedy="The client must keep one grant for each MCP server.",
            sent=key or "",
            expected=grant.resource.url,
        )


def require_same_proof(call: Call, grant: Grant) -> None:
    """A client may list both its key and `none`; a thief must not get to choose."""
    if call.credentials.method == metadata.PRIVATE_KEY:
        grant.used_key = True
    elif grant.used_key and call.credentials.method == metadata.NONE:
        raise credentials.unauthenticated(
            "This grant has been used with private_key_jwt, and now needs it every time.",
            reason="wrong authentication method",
            remedy="The client must send its assertion, or connect again.",
            sent=metadata.NONE,
            expected=metadata.PRIVATE_KEY,
        )
