"""The last step of a token request that has passed every check: record the token on its grant, and sign it."""

import math

from sqlalchemy import update
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import secret
from authsrv.protocol.oauth import jwt, scopes
from authsrv.server import resources
from authsrv.server.access import entitlement, grant_kinds, revocation
from authsrv.server.access.entitlement import Entitlement
from authsrv.server.clients import metadata
from authsrv.server.core.db.models import Client, Grant
from authsrv.server.core.instance import Instance
from authsrv.server.core.keys import Signer
from authsrv.server.core.records import attempts, events
from authsrv.server.oauth.client_auth import KnownClient
from authsrv.server.oauth.client_request import ClientRequest, Reply
from authsrv.server.oauth.grant_types.base import Redemption
from authsrv.server.oauth.token import stored_grants, tokens
from authsrv.server.oauth.token.stored_grants import Columns

GRANT_IDLE_LIFETIME = 30 * 86400
SHARED_GRANT_HEADROOM = 60
"""A shared grant is recorded as covering tokens for this much longer than it must, so most requests write nothing."""


class NeedsWriteError(Exception):
    """A request that was tried in a reading transaction has something to write after all."""


def issue(
    db: Session,
    request: ClientRequest,
    client: KnownClient,
    redemption: Redemption,
    entitled: Entitlement,
    columns: Columns,
    *,
    may_write: bool,
) -> Reply:
    """`columns` is what the earlier steps want stored on the grant."""
    instance = request.instance
    issuer = instance.settings.issuer
    grant = redemption.grant
    facts = redemption.facts
    now = int(clock.now())
    deadline = entitlement.deadline(grant.ends_at, facts.user) or math.inf
    expires_at = int(min(now + instance.settings.access_token_ttl, deadline, redemption.not_after))
    expires_at = max(expires_at, now + 1)

    if columns or not _already_covers(redemption, entitled, expires_at):
        if not may_write:
            raise NeedsWriteError
        _save(db, redemption, columns | _covering(redemption, entitled, now, expires_at, deadline))

    times = {"iat": now, "exp": expires_at}
    claims = tokens.access_claims(issuer, grant, facts, entitled.scopes) | times | {"jti": secret.new_id()}
    if request.proof:
        claims["cnf"] = {"jkt": request.proof.jkt}
    reply: Reply = {
        "access_token": _signer(db, instance, facts.resource.algorithm, may_write).sign(jwt.ACCESS_TOKEN_TYPE, claims),
        "token_type": "DPoP" if request.proof else "Bearer",
        "expires_in": expires_at - now,
        **redemption.reply_members,
    }
    if entitled.scopes:
        reply["scope"] = " ".join(entitled.scopes)
    if entitled.refreshable:
        generation = columns.get("generation", grant.generation)
        reply["refresh_token"] = tokens.refresh_token(instance, grant.id, grant.salt, generation)
    if facts.user and scopes.OPENID in entitled.scopes:
        id_claims = tokens.id_claims(issuer, grant, facts.user, entitled.scopes, redemption.nonce) | times
        algorithm = client.details.get(metadata.ID_TOKEN_ALGORITHM, "RS256")
        reply["id_token"] = _signer(db, instance, algorithm, may_write).sign(tokens.ID_TOKEN_TYPE, id_claims)
    return reply


def _already_covers(redemption: Redemption, entitled: Entitlement, expires_at: int) -> bool:
    """Whether revoking or narrowing the grant, as it is stored, would revoke this token too."""
    grant = redemption.grant
    return (
        grant.shared_key is not None
        and grant.tokens_expire_at > expires_at
        and set(entitled.scopes) <= set(grant.scopes)
    )


def _covering(redemption: Redemption, entitled: Entitlement, now: int, expires_at: int, deadline: float) -> Columns:
    """The columns that make the grant cover a token which expires then."""
    grant = redemption.grant
    columns: Columns = {"last_used_at": now}
    covered_until: float = expires_at
    if grant.shared_key:
        covered_until = max(expires_at, min(expires_at + SHARED_GRANT_HEADROOM, deadline))
        # It records every scope that a live token may have, so that losing any one of them revokes those tokens.
        columns["scopes"] = list(dict.fromkeys([*grant.scopes, *entitled.scopes]))
    columns["tokens_expire_at"] = max(grant.tokens_expire_at, covered_until + 1)

    usable_until = 0 if redemption.is_new else grant.expires_at  # An approval may need it to stay revocable.
    if entitled.refreshable:
        usable_until = min(now + GRANT_IDLE_LIFETIME, grant.ends_at or math.inf)
    elif grant_kinds.BY_NAME[grant.kind].lasts_until_its_end:
        usable_until = grant.ends_at or 0
    # A grant outlives every use of its tokens, so that there is always something to revoke.
    columns["expires_at"] = max(usable_until, columns["tokens_expire_at"] + revocation.REVOCABLE_PAST_EXPIRY)
    return columns


def _save(db: Session, redemption: Redemption, columns: Columns) -> None:
    grant = redemption.grant
    if not redemption.is_new:
        stored_grants.change(db, grant, columns)
        if grant.resource_id == resources.PORTAL:  # The grants of its members last as long as it does.
            of_members = update(Grant).where(Grant.parent_id == grant.id, Grant.revoked_at.is_(None))
            db.connection().execute(of_members.values(expires_at=columns["expires_at"]))
        return
    stored_grants.add(db, grant, columns)
    # A client that has never had a grant expires, and would take this one along.
    db.execute(
        update(Client).where(Client.id == grant.client_id, Client.expires_at.is_not(None)).values(expires_at=None)
    )
    user = redemption.facts.user
    events.audit(
        db,
        f"client:{grant.client_id}",
        "grant.add",
        grant.id,
        user=user.name if user else None,
        resource=redemption.facts.resource.url,
        kind=grant.kind,
    )
    attempts.passed("token", grant.kind)


def _signer(db: Session, instance: Instance, algorithm: str, may_write: bool) -> Signer:
    if may_write:
        return instance.keys.signer(db, algorithm)
    signer = instance.keys.find_signer(db, algorithm)
    if signer is None:
        raise NeedsWriteError  # The first token under an algorithm makes its key.
    return signer
