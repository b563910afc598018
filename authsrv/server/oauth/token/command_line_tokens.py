"""The access tokens that `authsrv token --user` prints, for tests and development. No endpoint gives one out."""

from collections.abc import Sequence

from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import secret, text
from authsrv.protocol.errors import InputError, Refusal
from authsrv.protocol.oauth import grant_types, jwt
from authsrv.server import resources
from authsrv.server.access import entitlement, revocation
from authsrv.server.access.grant_kinds import COMMAND_LINE
from authsrv.server.access.refusals import NeedsSecondFactor
from authsrv.server.accounts import users
from authsrv.server.clients import metadata
from authsrv.server.core.db.locks import hold_off_revocations
from authsrv.server.core.db.models import Client, Resource
from authsrv.server.core.db.statements import insert_new
from authsrv.server.core.instance import Instance
from authsrv.server.core.records import events
from authsrv.server.oauth.client_request import Reply
from authsrv.server.oauth.token import stored_grants, tokens
from authsrv.server.oauth.token.stored_grants import StoredGrant

CLIENT_ID = grant_types.COMMAND_LINE_CLIENT_ID


def issue(
    db: Session, instance: Instance, actor: str, resource_name: str, user_name: str, asked: Sequence[str]
) -> Reply:
    """It has the scopes that are asked for, or else the resource's defaults, as far as the user may have them."""
    hold_off_revocations(db)
    resource = resources.require_typed(db, resource_name)
    user = users.require(db, user_name)
    _ensure_client(db)
    now = int(clock.now())
    grant = StoredGrant(COMMAND_LINE.name, CLIENT_ID, resource.id, expires_at=now, user_id=user.id, signed_in_at=now)
    facts = grant.read_facts(db, _wanted_scopes(resource, asked))
    try:
        scopes = entitlement.judge(facts).scopes
    except NeedsSecondFactor as refusal:
        raise InputError(
            f"such a token has no second factor, and {refusal.detail}. Leave out --user, and sign in"
        ) from None
    except Refusal as refusal:
        raise InputError(f"{user.name} gets no token. They would be told: “{refusal}” {refusal.remedy}") from None

    lasts_until = now + instance.settings.access_token_ttl
    expires_at = int(min(lasts_until, entitlement.deadline(None, facts.user) or lasts_until))
    columns = {"scopes": scopes, "last_used_at": now, "tokens_expire_at": expires_at + 1}
    stored_grants.add(db, grant, columns | {"expires_at": expires_at + 1 + revocation.REVOCABLE_PAST_EXPIRY})
    events.audit(
        db, actor, "grant.add", grant.id, user=user.name, resource=resource.url, kind=grant.kind, scopes=scopes
    )

    claims = tokens.access_claims(instance.settings.issuer, grant, facts, scopes)
    claims |= {"iat": now, "exp": expires_at, "jti": secret.new_id()}
    return {
        "access_token": instance.keys.signer(db, resource.algorithm).sign(jwt.ACCESS_TOKEN_TYPE, claims),
        "token_type": "Bearer",
        "expires_in": expires_at - now,
        "scope": " ".join(scopes),
        "client_id": CLIENT_ID,
    }


def _wanted_scopes(resource: Resource, asked: Sequence[str]) -> Sequence[str]:
    for name in asked:
        if name not in resource.scopes:
            raise InputError(f"{resource.url} has no scope {name!r}.{text.did_you_mean(name, resource.scopes)}")
    return resources.known_or_default_scopes(asked, resource.scopes, resource.default_scopes)


def _ensure_client(db: Session) -> None:
    no_way_to_a_token: dict[str, list[str]] = {"redirect_uris": [], "grant_types": [], "auth_methods": [metadata.NONE]}
    insert_new(db, Client, id=CLIENT_ID, kind="static", name="authsrv token", built_in=True, **no_way_to_a_token)
