"""DPoP at this server's own endpoints (RFC 9449 §5)."""

from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.clients import metadata
from authsrv.core import single_use
from authsrv.core.instance import Instance
from authsrv.oauth.call import Call
from authsrv.oauth.grant_types.redemption import Redemption, invalid_grant
from authsrv.protocol import dpop
from authsrv.protocol.errors import InputError
from authsrv.protocol.grant_types import Kind


def read(instance: Instance, sent: list[str], method: str, path: str, token: str | None = None) -> dpop.Proof | None:
    """`sent` is the DPoP headers, and `token` the access token that they come with, if any."""
    if not sent:
        return None
    status = 400 if token is None else 401
    try:
        if len(sent) > 1:
            raise InputError("the header was sent more than once")
        proof = dpop.verify(sent[0], method, [instance.settings.issuer + path], clock.now(), token)
    except InputError as error:
        raise dpop.refused(error, status) from None
    if instance.settings.dpop_nonces and proof.nonce not in (nonces := dpop.nonces(instance.keys.mac, clock.now())):
        raise dpop.needs_nonce(nonces[0], status)
    return proof


def spend(db: Session, proof: dpop.Proof, status: int = 400) -> None:
    if not single_use.use(db, "dpop", proof.jkt, proof.jti, until=proof.good_until):
        raise dpop.refused("its jti has been used before", status)


def bind(db: Session, call: Call, claim: Redemption) -> str | None:
    """The key that the new access token is bound to."""
    grant, proof = claim.grant, call.proof
    needed = claim.jkt or grant.jkt
    if proof is None:
        # In an exchange it is not the client that holds the new token.
        if needed or grant.resource.require_dpop or (grant.client.require_dpop and grant.kind != Kind.EXCHANGE):
            raise dpop.refused("there is none, and this grant, client or MCP server needs one")
        return None
    if needed not in (None, proof.jkt):
        remedy = "The client must keep its DPoP key for as long as its refresh token. Connect again."
        raise invalid_grant("The grant is bound to another DPoP key.", reason="wrong DPoP key", remedy=remedy)
    spend(db, proof)
    # A client that authenticates has its refresh token bound by that, and so may change its key.
    if claim.binds:
        grant.jkt = proof.jkt if call.credentials.method == metadata.NONE else None
    return proof.jkt
