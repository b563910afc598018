"""The only place where tokens are made, and the reading of them."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from sqlalchemy.orm import Session

from authsrv import clock, resources
from authsrv.clients import metadata
from authsrv.core import keys
from authsrv.core.db.models import Grant, User
from authsrv.core.instance import Instance
from authsrv.oauth.token import grant_rows
from authsrv.protocol import grant_types, jwt, secret
from authsrv.protocol.errors import InputError
from authsrv.protocol.grant_types import Kind
from authsrv.protocol.scopes import OPENID

GRANT_IDLE_LIFETIME = 30 * 86400
ID_TOKEN_TYPE = "JWT"
_REFRESH_TOKEN = re.compile(r"authsrv_rt_([0-9a-f]{24})\.([0-9]{1,15})\.[\w-]{43}", re.ASCII)
_PERSONAL_TOKEN = re.compile(grant_types.PERSONAL_PREFIX + r"([0-9a-f]{24})\.[\w-]{43}", re.ASCII)


@dataclass(frozen=True)
class RefreshToken:
    grant: Grant
    generation: int


@dataclass(frozen=True)
class Permit:
    """Leave to mint, given once every check has passed. Minting needs no database, and so no lock."""

    signer: keys.Signer
    claims: jwt.Claims
    more: dict[str, str]
    """The reply's other members."""

    def mint(self) -> dict[str, Any]:
        claims: jwt.Claims = self.claims | {"jti": secret.new_id()}
        reply = {"access_token": self.signer.sign(jwt.ACCESS_TOKEN_TYPE, claims), **self.more}
        return reply | _present({"expires_in": claims["exp"] - claims["iat"], "scope": claims.get("scope")})


def _present(members: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in members.items() if value}


def access_claims(instance: Instance, grant: Grant, scopes: list[str]) -> jwt.Claims:
    issuer, user, resource = instance.settings.issuer, grant.user, grant.resource
    claims: jwt.Claims = {
        "iss": issuer,
        "aud": f"{issuer}/userinfo" if resource.id == resources.OPENID else resource.url,
        "sub": user.id if user else grant.subject or grant.client_id,  # No user has a client's or a workload's id.
        "client_id": grant.client_id,
        "gid": grant.public_id,
        "scope": " ".join(scopes),
    }
    if user and resource.id != resources.OPENID:
        claims |= {"username": user.name, "groups": user.groups}
    for actor in reversed((grant.actors or "").split()):  # RFC 8693 §4.1: the latest actor is outermost.
        claims["act"] = _present({"sub": actor, "act": claims.get("act")})
    return _present(claims)


def permit(
    db: Session,
    instance: Instance,
    grant: Grant,
    scopes: list[str],
    *,
    nonce: str | None = None,
    until: float | None = None,
    jkt: str | None = None,
) -> Permit:
    now, user, kind = int(clock.now()), grant.user, grant.kind
    ends = (now + instance.settings.access_token_ttl, until, grant.ends_at, user.confirmed_until if user else None)
    expires_at = max(now + 1, int(min(filter(None, ends))))
    refreshable = kind in (Kind.CONSENT, Kind.DEVICE) and grant_types.REFRESH in grant.client.grant_types
    grant.tokens_expire_at = max(grant.tokens_expire_at, expires_at + 1)
    grant.last_used_at = now
    idle = now + GRANT_IDLE_LIFETIME if refreshable else math.inf if kind == Kind.PERSONAL else 0
    # A grant outlives its tokens' leeway, so that there is always something to revoke.
    grant.expires_at = max(min(idle, grant.ends_at or math.inf), grant.tokens_expire_at + 2 * jwt.LEEWAY)
    more = {"token_type": "DPoP" if jkt else "Bearer"}
    if refreshable:
        more["refresh_token"] = refresh_token(instance, grant, grant.generation)
    if kind == Kind.EXCHANGE:
        more["issued_token_type"] = grant_types.ACCESS_TOKEN
    if user and OPENID in scopes:
        more["id_token"] = _id_token(db, instance, grant, user_claims(user, scopes) | {"nonce": nonce}, expires_at)
    claims = (
        access_claims(instance, grant, scopes)
        | {"iat": now, "exp": expires_at}
        | ({"cnf": {"jkt": jkt}} if jkt else {})
    )
    return Permit(instance.keys.signer(db, grant.resource.algorithm), claims, more)


def user_claims(user: User, scopes: Collection[str]) -> jwt.Claims:
    """Users cannot set their own address: an admin did, or an identity provider verified it."""
    by_scope: dict[str, jwt.Claims] = {
        "profile": {"name": user.name, "preferred_username": user.name},
        "email": {"email": user.email, "email_verified": True} if user.email else {},
        "groups": {"groups": user.groups},
    }
    return {"sub": user.id} | {name: value for scope in scopes for name, value in by_scope.get(scope, {}).items()}


def _id_token(db: Session, instance: Instance, grant: Grant, about: jwt.Claims, expires_at: int) -> str:
    now = int(clock.now())
    claims = {"iss": instance.settings.issuer, "aud": grant.client_id, "iat": now, "exp": expires_at}
    claims |= _present({"auth_time": int(grant.signed_in_at), "amr": grant.methods.split()})
    claims |= {name: value for name, value in about.items() if value is not None}
    algorithm = grant.client.details.get(metadata.ID_TOKEN_ALGORITHM, "RS256")
    return instance.keys.signer(db, algorithm).sign(ID_TOKEN_TYPE, claims)


def refresh_token(instance: Instance, grant: Grant, generation: int) -> str:
    """Derived, never stored: a grant is one row however often it is refreshed."""
    proof = instance.keys.mac("refresh token", grant.id, str(generation), grant.salt)
    return f"authsrv_rt_{grant.id}.{generation}.{proof}"


def read_refresh_token(db: Session, instance: Instance, unverified: str, *, lock: bool) -> RefreshToken | None:
    """A token that we made, of any generation, whether or not its grant lives. It is read once a transaction."""
    if (unverified, lock) not in db.info:
        match = _REFRESH_TOKEN.fullmatch(unverified)
        grant = grant_rows.read(db, match[1], lock=lock) if match else None
        genuine = match and grant and secret.same(unverified, refresh_token(instance, grant, int(match[2])))
        db.info[unverified, lock] = RefreshToken(grant, int(match[2])) if genuine and match and grant else None
    found: RefreshToken | None = db.info[unverified, lock]
    return found


def personal_token(instance: Instance, grant: Grant) -> str:
    return f"{grant_types.PERSONAL_PREFIX}{grant.id}.{instance.keys.mac('personal access token', grant.id, grant.salt)}"


def read_personal_token(db: Session, instance: Instance, unverified: str, *, lock: bool = False) -> Grant | None:
    match = _PERSONAL_TOKEN.fullmatch(unverified)
    grant = grant_rows.read(db, match[1], lock=lock) if match else None
    return grant if grant and secret.same(unverified, personal_token(instance, grant)) else None


def read_access_token(db: Session, instance: Instance, unverified: str, *, leeway: float) -> jwt.Claims | None:
    """An unexpired token that we signed, whether or not it was revoked."""
    try:
        token = jwt.parse(unverified)
        return jwt.verify_access_token(token, _signers(db, token), instance.settings.issuer, clock.now(), leeway)
    except InputError:
        return None


def read_id_token(db: Session, instance: Instance, unverified: str) -> jwt.Claims | None:
    """One that we signed, however long ago."""
    try:
        token = jwt.parse(unverified)
        claims = jwt.verify(token, _signers(db, token))
    except InputError:
        return None
    return claims if token.type == ID_TOKEN_TYPE.lower() and claims["iss"] == instance.settings.issuer else None


def _signers(db: Session, token: jwt.Unverified) -> list[jwt.Key]:
    return [jwt.import_key(key) for key in keys.published(db) if key["kid"] == token.kid]
