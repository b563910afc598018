"""DPoP at this server's own endpoints (RFC 9449 §5)."""

from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol.errors import InputError
from authsrv.protocol.oauth import dpop
from authsrv.server.core import single_use
from authsrv.server.core.instance import Instance


def read(instance: Instance, sent: list[str], method: str, path: str, token: str | None = None) -> dpop.Proof | None:
    """Verify the request's DPoP headers, if it has any. `token` is the access token that they come with."""
    if not sent:
        return None
    status = 400 if token is None else 401
    try:
        if len(sent) > 1:
            raise InputError("the header was sent more than once")
        proof = dpop.verify(sent[0], method, [instance.settings.issuer + path], clock.now(), token)
    except InputError as error:
        raise dpop.refused(error, status) from None
    if instance.settings.dpop_nonces:
        current, previous = dpop.nonces(instance.keys.mac, clock.now())
        if proof.nonce not in (current, previous):
            raise dpop.needs_nonce(current, status)
    return proof


def spend(db: Session, proof: dpop.Proof, status: int = 400) -> None:
    if not single_use.use(db, "dpop", proof.jkt, proof.jti, until=proof.good_until):
        raise dpop.refused("its jti has been used before", status)
