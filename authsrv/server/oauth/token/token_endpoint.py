"""The token endpoint (RFC 6749 §3.2). It runs the steps that all grant types share, so that none can forget one."""

from contextlib import suppress

from authlib.oauth2 import OAuth2Error
from sqlalchemy.orm import Session

from authsrv.protocol.oauth import dpop
from authsrv.server.access.entitlement import Entitlement
from authsrv.server.clients import metadata
from authsrv.server.oauth import client_auth, dpop_proofs
from authsrv.server.oauth.adapter import Server
from authsrv.server.oauth.client_request import ClientRequest, Reply
from authsrv.server.oauth.grant_types.base import GrantType, Redemption, invalid_grant
from authsrv.server.oauth.grant_types.registry import GRANT_TYPES
from authsrv.server.oauth.token import issuing
from authsrv.server.oauth.token.stored_grants import Columns

_server = Server()
for _grant_type in GRANT_TYPES:
    _server.register_grant(_grant_type)


async def serve(request: ClientRequest, dpop_headers: list[str]) -> Reply:
    instance = request.instance
    grant_type = _dispatch(request)
    instance.limits.tokens.take(grant_type.rate_limit_key())
    request.proof = dpop_proofs.read(instance, dpop_headers, "POST", "/token")
    await grant_type.prepare()
    if grant_type.may_need_no_write():
        with suppress(issuing.NeedsWriteError):
            return await instance.database.read_together(_respond, grant_type, may_write=False)
    return await instance.database.write_together(_respond, grant_type, may_write=True)


def _dispatch(request: ClientRequest) -> GrantType:
    """Authlib picks the first registered class that claims the request, and makes an instance of it."""
    try:
        grant_type = _server.get_token_grant(request)
    except OAuth2Error as error:
        request.instance.limits.tokens.take(request.source.network)
        request.params.require("grant_type")
        _server.handle_error_response(request, error)
    assert isinstance(grant_type, GrantType)  # noqa: S101
    return grant_type


def _respond(db: Session, grant_type: GrantType, *, may_write: bool) -> Reply:
    request = grant_type.request
    grant_type.may_write = may_write

    client = grant_type.authenticate(db)
    redemption, entitled = grant_type.examine(db, client)
    client_auth.refuse_step_down(request, redemption.grant.used_key)
    _check_dpop_proof(db, request, redemption, entitled)
    # Spending comes last, so that a request which is wrong in any other way is never taken for a replay.
    columns = redemption.spend() | _bindings(request, redemption)

    return issuing.issue(db, request, client, redemption, entitled, columns, may_write=may_write)


def _check_dpop_proof(db: Session, request: ClientRequest, redemption: Redemption, entitled: Entitlement) -> None:
    """RFC 9449 §5. The proof itself has been verified; this checks that it is the one that is needed."""
    bound_to = redemption.grant.jkt
    if request.proof is None:
        if bound_to or entitled.needs_dpop:
            raise dpop.refused("there is none, and this grant, client or MCP server needs one")
        return
    if bound_to not in (None, request.proof.jkt):
        raise invalid_grant(
            "The grant is bound to another DPoP key.",
            reason="wrong DPoP key",
            remedy="The client must keep its DPoP key for as long as its refresh token. Connect again.",
        )
    dpop_proofs.spend(db, request.proof)


def _bindings(request: ClientRequest, redemption: Redemption) -> Columns:
    """The keys that this request ties the grant to from now on."""
    columns: Columns = {}
    method = request.credentials.method
    if method == metadata.PRIVATE_KEY and not redemption.grant.used_key:
        columns["used_key"] = True
    if request.proof and redemption.binds_dpop_key:
        # A client that authenticates has its refresh token bound by that, and so may change its DPoP key.
        columns["jkt"] = request.proof.jkt if method == metadata.NONE else None
    return columns
