"""A user's personal access tokens."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv import clock, resources
from authsrv.access import entitlement, revocation
from authsrv.accounts import sign_in_methods
from authsrv.core.db.locks import hold_off_revocations
from authsrv.core.db.models import BrowserSession, Client, Grant, Resource, User
from authsrv.core.instance import Instance
from authsrv.core.records import events
from authsrv.manage import grants
from authsrv.oauth.grant_types import personal_token
from authsrv.oauth.token import tokens
from authsrv.protocol import secret, text
from authsrv.protocol.errors import InputError, Refusal
from authsrv.protocol.grant_types import Kind

MAX_LIFETIME = 365 * 86400
MAX_PER_USER = 50


def of(db: Session, user: User) -> list[Grant]:
    return [grant for grant in grants.every(db, grants.Which(user=user.name)) if grant.kind == Kind.PERSONAL]


def offers(db: Session, session: BrowserSession) -> list[tuple[Resource, list[str]]]:
    """The resources for which this user could make one, with the scopes that they may have."""
    client = db.get(Client, personal_token.CLIENT_ID) or Client(
        id=personal_token.CLIENT_ID, kind="static", redirect_uris=[]
    )
    found, strong = [], replace(session.sign_in, methods="mfa")  # A second factor can be asked for on the way.
    for resource in db.scalars(select(Resource).where(Resource.personal_tokens).order_by(Resource.key)):
        with suppress(Refusal):
            found.append(
                (
                    resource,
                    entitlement.check(
                        db, session.user, client, resource, "", list(resource.scopes), strong, Kind.PERSONAL
                    ),
                )
            )
    return found


def add(
    db: Session, instance: Instance, session: BrowserSession, label: str, url: str, scopes: Sequence[str], expires: str
) -> tuple[Grant, str]:
    """Returns the token, which is not stored."""
    user = sign_in_methods.recheck(db, session)
    hold_off_revocations(db)
    resource, now, how = resources.named(db, url), clock.now(), session.sign_in
    ends_at = text.parse_expiry(expires, now)
    if not now < ends_at <= now + MAX_LIFETIME + 1:
        raise InputError("a token must expire within a year")
    if len(of(db, user)) >= MAX_PER_USER:
        raise InputError(f"you may have at most {MAX_PER_USER} tokens; revoke one first")
    if resource.scopes and not set(scopes) & set(resource.scopes):
        raise InputError("tick at least one permission")
    # A user whom the provider must keep confirming is bound by that. For any other, its sign-in is the only bound.
    if how.ends_at and user.confirmed_until is None:
        ends_at = min(ends_at, how.ends_at)
    client, wanted = personal_token.client(db), [name for name in resource.scopes if name in scopes]
    grant = Grant(
        kind=Kind.PERSONAL,
        label=text.clean(label, 60) or "Token",
        attempt_id=secret.new_id()[:16],
        user=user,
        client=client,
        resource=resource,
        redirect_uri="",
        scopes=entitlement.check(db, user, client, resource, "", wanted, how, Kind.PERSONAL),
        asked_scopes=[],
        sign_in=replace(how, ends_at=ends_at),
        expires_at=ends_at,
    )
    db.add(grant)
    db.flush()
    events.audit(db, events.actor(user), "personal_token.add", grant.id, resource=resource.url, scopes=grant.scopes)
    return grant, tokens.personal_token(instance, grant)


def revoke(db: Session, user: User, grant_id: str) -> None:
    revocation.revoke_grants(
        db, events.actor(user), "the user revoked it", Grant.user_id == user.id, Grant.id == grant_id
    )
