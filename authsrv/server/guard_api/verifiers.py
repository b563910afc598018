"""A Verifier's word that it is in use. It may have no secret, so it shows the token of one of its callers."""

from sqlalchemy import update
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.server.clients import credentials
from authsrv.server.core.db.models import Resource
from authsrv.server.core.instance import Instance
from authsrv.server.oauth.token import token_lookup


def resource_id_of(db: Session, instance: Instance, unverified_token: str) -> str:
    token = token_lookup.find(db, instance, unverified_token)
    if token is None or not token.is_live_access_token:
        raise credentials.unauthenticated(
            "The access token is not active.", reason="wrong resource secret", remedy="None: a Verifier tries again."
        )
    return token.grant.resource_id


def note(db: Session, resource_id: str) -> None:
    db.execute(update(Resource).where(Resource.id == resource_id).values(verifier_heard_at=clock.now()))
