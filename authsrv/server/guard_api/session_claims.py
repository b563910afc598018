"""Settling whose a session is, when it began without a token and several processes guard its resource."""

from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol.mcp.anonymous import SESSION_LIFETIME, SessionClaim
from authsrv.server.access import revocation
from authsrv.server.core import single_use
from authsrv.server.core.db.models import Resource


def is_owner(db: Session, resource: Resource, claim: SessionClaim) -> bool:
    """The first claim wins. It puts the session on the revocation list, so that no guard serves it anonymously."""
    session_ends_by = clock.now() + SESSION_LIFETIME
    until = session_ends_by + revocation.REVOCABLE_PAST_EXPIRY
    session = ("session", resource.id, claim.session)
    if not single_use.use(db, *session, until=until):
        return single_use.was_used(db, *session, claim.owner)
    single_use.use(db, *session, claim.owner, until=until)
    revocation.publish(db, claim.session, session_ends_by, resource.key)
    return True
