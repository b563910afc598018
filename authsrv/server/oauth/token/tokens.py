"""The formats of our tokens: making each kind, and reading it back."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import secret
from authsrv.protocol.errors import InputError
from authsrv.protocol.oauth import grant_types, jwt
from authsrv.server import resources
from authsrv.server.access import entitlement
from authsrv.server.access.facts import Facts, UserFacts
from authsrv.server.core import keys
from authsrv.server.core.instance import Instance
from authsrv.server.oauth.token import stored_grants
from authsrv.server.oauth.token.stored_grants import StoredGrant

ID_TOKEN_TYPE = "JWT"
_REFRESH_TOKEN = re.compile(r"authsrv_rt_(?P<grant>[0-9a-f]{24})\.(?P<generation>[0-9]{1,15})\.[\w-]{43}", re.ASCII)
_PERSONAL_TOKEN = re.compile(grant_types.PERSONAL_PREFIX + r"(?P<grant>[0-9a-f]{24})\.[\w-]{43}", re.ASCII)


def _without_empty(members: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in members.items() if value}


# Access tokens (RFC 9068)


def access_claims(issuer: str, grant: StoredGrant, facts: Facts, scopes: Sequence[str]) -> jwt.Claims:
    """The claims that say whom a token is for, and what it allows."""
    user = facts.user
    is_sign_in_only = facts.resource.id == resources.OPENID
    claims: jwt.Claims = {
        "iss": issuer,
        "aud": f"{issuer}/userinfo" if is_sign_in_only else facts.resource.url,
        "sub": user.id if user else grant.subject or grant.client_id,  # No user has a client's or a workload's id.
        "client_id": grant.client_id,
        "gid": grant.public_id,
        "scope": " ".join(scopes),
        "read_only": grant.read_only,
    }
    if user and not is_sign_in_only:
        claims["username"] = user.name
    if user and not is_sign_in_only and facts.resource.id != resources.PORTAL:
        claims["groups"] = entitlement.groups_to_claim(user, facts.resource)
        claims["groups_truncated"] = len(claims["groups"]) < len(user.groups)
        claims["email"] = user.email if entitlement.passes_email(user, facts.resource) else None
        claims["app"] = user.app
        claims["external_id"] = user.external_id
        claims["org_id"] = grant.organization_id
        claims["ext"] = _passed_claims(grant, facts)
    for actor in reversed(grant.actors.split()):  # RFC 8693 §4.1: the latest actor is outermost.
        claims["act"] = _without_empty({"sub": actor, "act": claims.get("act")})
    return _without_empty(claims)


def _passed_claims(grant: StoredGrant, facts: Facts) -> jwt.Claims:
    """The claims that were kept from the sign-in, as far as its provider's settings still pass them."""
    if not grant.passed_claims or facts.provider is None:
        return {}
    kept: jwt.Claims = json.loads(grant.passed_claims)
    if facts.user and facts.user.app:  # An app sends only what it wants passed.
        return kept
    return {name: value for name, value in kept.items() if name in facts.provider.pass_claims}


def read_access_token(db: Session, instance: Instance, unverified: str, *, leeway: float) -> jwt.Claims | None:
    """The claims of an unexpired token that we signed, whether or not it has been revoked."""
    try:
        token = jwt.parse(unverified)
        return jwt.verify_access_token(token, _public_keys(db, token), instance.settings.issuer, clock.now(), leeway)
    except InputError:
        return None


def _public_keys(db: Session, token: jwt.Unverified) -> list[jwt.Key]:
    return [jwt.import_key(key) for key in keys.published(db) if key["kid"] == token.kid]


# ID tokens (OpenID Connect Core §2)


def user_claims(user: UserFacts, scopes: Collection[str]) -> jwt.Claims:
    claims: jwt.Claims = {"sub": user.id}
    if "profile" in scopes:
        claims |= {"name": user.display_name or user.name, "preferred_username": user.name}
    if "email" in scopes and user.email:
        # Users cannot set their own address: an admin did, or an identity provider verified it.
        claims |= {"email": user.email, "email_verified": True}
    if "groups" in scopes:
        claims["groups"] = list(user.groups)
    return claims


def id_claims(issuer: str, grant: StoredGrant, user: UserFacts, scopes: Sequence[str], nonce: str | None) -> jwt.Claims:
    sign_in = _without_empty({"auth_time": int(grant.signed_in_at), "amr": grant.methods.split(), "nonce": nonce})
    return {"iss": issuer, "aud": grant.client_id} | sign_in | user_claims(user, scopes)


def read_id_token(db: Session, instance: Instance, unverified: str) -> jwt.Claims | None:
    """The claims of an ID token that we signed, however long ago."""
    try:
        token = jwt.parse(unverified)
        claims = jwt.verify(token, _public_keys(db, token))
    except InputError:
        return None
    return claims if token.type == ID_TOKEN_TYPE.lower() and claims["iss"] == instance.settings.issuer else None


# Refresh tokens and personal access tokens are a grant's id and a MAC. They are derived, and never stored.


@dataclass(frozen=True)
class RefreshToken:
    grant: StoredGrant
    generation: int
    """How many times the grant had been refreshed when this token was made."""


def refresh_token(instance: Instance, grant_id: str, salt: str, generation: int) -> str:
    mac = instance.keys.mac("refresh token", grant_id, str(generation), salt)
    return f"authsrv_rt_{grant_id}.{generation}.{mac}"


def read_refresh_token(db: Session, instance: Instance, unverified: str, *, lock: bool) -> RefreshToken | None:
    """A token that we made, of any generation, whether or not its grant is live."""
    match = _REFRESH_TOKEN.fullmatch(unverified)
    if match is None:
        return None
    grant = stored_grants.find(db, match["grant"], lock=lock)
    generation = int(match["generation"])
    if grant and secret.same(unverified, refresh_token(instance, grant.id, grant.salt, generation)):
        return RefreshToken(grant, generation)
    return None


def personal_token(instance: Instance, grant_id: str, salt: str) -> str:
    mac = instance.keys.mac("personal access token", grant_id, salt)
    return f"{grant_types.PERSONAL_PREFIX}{grant_id}.{mac}"


def read_personal_token(db: Session, instance: Instance, unverified: str, *, lock: bool) -> StoredGrant | None:
    match = _PERSONAL_TOKEN.fullmatch(unverified)
    grant = stored_grants.find(db, match["grant"], lock=lock) if match else None
    return grant if grant and secret.same(unverified, personal_token(instance, grant.id, grant.salt)) else None
