"""Tokens issued without consent share one standing grant, so that they are revoked together and cost no row each."""

from functools import partial
from typing import Any

from sqlalchemy.orm import Session

from authsrv import clock, resources
from authsrv.access import entitlement
from authsrv.core.db.locks import take_turns
from authsrv.core.db.models import Client, Grant, Resource, User
from authsrv.core.records import attempts, events
from authsrv.oauth.call import Call
from authsrv.oauth.grant_types.redemption import Redemption
from authsrv.oauth.token import grant_rows
from authsrv.protocol import secret


def key_for(*parts: str) -> str:
    """From the grant type, the client, the resource, and whatever else tells one subject from another."""
    return secret.digest(repr(parts))


def find(db: Session, key: str) -> Grant | None:
    """When there is none, the caller may make it: until it commits, no revocation and no other replica can act."""
    if grant := grant_rows.read_standing(db, key):
        return grant
    take_turns(db, "standing grant", key)
    db.expire_all()  # What was read before the wait may have changed during it.
    return grant_rows.read_standing(db, key)


def new(key: str, kind: str, client: Client, resource: Resource, user: User | None = None, **more: Any) -> Grant:
    """In no session, so that a request which is then refused leaves nothing behind."""
    grant_id = secret.new_id()
    ids = {"client_id": client.id, "resource_id": resource.id, "user_id": user and user.id}
    blank = {"redirect_uri": "", "scopes": [], "asked_scopes": [], "tokens_expire_at": 0}
    times = {"expires_at": clock.now() + 60}
    grant = Grant(id=grant_id, public_id=secret.new_id(), attempt_id=grant_id[:16], standing=key, kind=kind, **more)
    for name, value in (ids | blank | times).items():
        setattr(grant, name, value)
    vars(grant).update(client=client, resource=resource, user=user)
    return grant


def for_machine(db: Session, call: Call, client: Client, kind: str, *subject: str) -> Grant:
    given = client.only_resources or []
    sent = call.params.all("resource") or (given if len(given) == 1 else [])
    key = key_for(kind, client.id, resources.requested_key(sent) or resources.require(db, []).key, *subject)
    grant = find(db, key) or new(key, kind, client, resources.require(db, sent), subject=next(iter(subject), None))
    attempts.about(client_id=client.id, resource=grant.resource.url)
    if client.kind == "static" and grant.resource.key not in (grant.client.only_resources or []):
        raise entitlement.resource_not_given(client, grant.resource)
    return grant


def claim(db: Session, grant: Grant, wanted: list[str], **more: Any) -> Redemption:
    attempts.about_grant(grant)
    save = partial(_insert, db, grant) if grant.last_used_at is None else partial(grant_rows.write, db, grant, "scopes")
    return Redemption(grant, wanted, save=save, binds=False, **more)


def _insert(db: Session, grant: Grant) -> None:
    columns = {name: value for name, value in vars(grant).items() if name in Grant.__table__.columns}
    db.add(Grant(**columns))
    facts = {"user": grant.user_name, "resource": grant.resource.url, "kind": grant.kind}
    events.audit(db, f"client:{grant.client_id}", "grant.add", grant.id, **facts)
    attempts.passed("token", grant.kind)
