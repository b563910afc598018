"""The client credentials grant (RFC 6749 §4.4): a machine acts as itself, within what an admin gave it."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv import clock, resources
from authsrv.core import attempts
from authsrv.core.db import hold_off_revocations
from authsrv.core.models import Client, Grant, Resource
from authsrv.oauth import issuing, revocation
from authsrv.oauth.call import Call
from authsrv.oauth.grants.claim import Claim
from authsrv.protocol import scopes, secret
from authsrv.protocol.errors import Refusal


def find(db: Session, call: Call, client: Client) -> Claim:
    hold_off_revocations(db)
    db.refresh(client, with_for_update={"key_share": True})  # So that replicas make one standing grant between them.
    sent, given = call.params.all("resource"), client.only_resources or []
    resource = resources.require(db, sent or (given if len(given) == 1 else []))
    attempts.about(client_id=client.id, resource=resource.url)
    held = _held(db, client, resource)
    asked = [name for name in scopes.split(call.params.get("scope")) if name in resource.scopes]
    wanted = [name for name in held if name in asked or not asked]
    if resource.scopes and not wanted:
        raise Refusal(
            "invalid_scope",
            "This client has been given none of the scopes that it asks for.",
            reason="no scope allowed",
            remedy="Add the scopes to those that the client may have.",
            sent=" ".join(asked),
            expected=" ".join(held),
        )
    # Its tokens share one standing grant, so that they can be revoked together and cost no row each.
    theirs = (Grant.client_id == client.id, Grant.user_id.is_(None), Grant.resource_id == resource.id)
    grant = db.scalar(select(Grant).where(revocation.live(), *theirs).with_for_update()) or _new_grant(client, resource)
    attempts.about_grant(grant)

    def spend() -> None:
        if grant not in db:
            attempts.passed("token", "client credentials")
        grant.scopes = held
        db.add(grant)

    return Claim(grant, wanted, spend)


def _held(db: Session, client: Client, resource: Resource) -> list[str]:
    """A machine has no user to limit it, so it gets nothing that an admin has not named."""
    if resource.key not in (client.only_resources or []):
        raise issuing.resource_not_given(client, resource)
    try:
        return issuing.check(
            db, None, client, resource, "", [one for one in client.only_scopes or [] if one in resource.scopes]
        )
    except Refusal as refusal:
        refusal.error, refusal.status = "unauthorized_client", 400
        raise


def _new_grant(client: Client, resource: Resource) -> Grant:
    grant_id = secret.new_id()
    return Grant(
        id=grant_id,
        public_id=secret.new_id(),
        attempt_id=grant_id[:16],
        client=client,
        client_id=client.id,
        resource=resource,
        redirect_uri="",
        scopes=[],
        asked_scopes=[],
        tokens_expire_at=0,
        expires_at=clock.now() + 60,
    )
