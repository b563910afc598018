"""The only place where tokens are made, and the reading of them."""

import re
from dataclasses import dataclass
from typing import Any

from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.core import keys
from authsrv.core.instance import Instance
from authsrv.core.models import Grant
from authsrv.protocol import jwt, secret
from authsrv.protocol.errors import InputError

GRANT_IDLE_LIFETIME = 30 * 86400
_REFRESH_TOKEN = re.compile(r"authsrv_rt_([0-9a-f]{24})\.([0-9]{1,15})\.[\w-]{43}", re.ASCII)


@dataclass(frozen=True)
class RefreshToken:
    grant: Grant
    generation: int


def issue(db: Session, instance: Instance, grant: Grant, scopes: list[str], *, refreshable: bool) -> dict[str, Any]:
    now, lifetime = int(clock.now()), instance.settings.access_token_ttl
    claims = {
        "iss": instance.settings.issuer,
        "aud": grant.resource.url,
        "sub": grant.user_id,
        "client_id": grant.client_id,
        "iat": now,
        "exp": now + lifetime,
        "jti": secret.new_id(),
        "gid": grant.public_id,
        "username": grant.user.name,
    }
    optional = {"scope": " ".join(scopes), "groups": grant.user.groups}
    claims |= {name: value for name, value in optional.items() if value}
    grant.tokens_expire_at = max(grant.tokens_expire_at, now + lifetime)
    grant.last_used_at = now
    grant.expires_at = now + GRANT_IDLE_LIFETIME if refreshable else grant.tokens_expire_at
    reply = {
        "access_token": instance.keys.sign(db, jwt.ACCESS_TOKEN_TYPE, claims),
        "token_type": "Bearer",
        "expires_in": lifetime,
        "scope": " ".join(scopes),
        "refresh_token": _refresh_token(instance, grant, grant.generation) if refreshable else None,
    }
    return {name: value for name, value in reply.items() if value}


def _refresh_token(instance: Instance, grant: Grant, generation: int) -> str:
    """Derived, never stored: a grant is one row however often it is refreshed."""
    proof = instance.keys.mac("refresh token", grant.id, str(generation), grant.salt)
    return f"authsrv_rt_{grant.id}.{generation}.{proof}"


def read_refresh_token(db: Session, instance: Instance, unverified: str, *, lock: bool) -> RefreshToken | None:
    """A token that we made, of any generation, whether or not its grant lives."""
    match = _REFRESH_TOKEN.fullmatch(unverified)
    grant = db.get(Grant, match[1], with_for_update=lock or None) if match else None
    if match and grant and secret.same(unverified, _refresh_token(instance, grant, int(match[2]))):
        return RefreshToken(grant, int(match[2]))
    return None


def read_access_token(db: Session, instance: Instance, unverified: str, *, leeway: float) -> jwt.Claims | None:
    """An unexpired token that we signed, whether or not it was revoked."""
    try:
        token = jwt.parse(unverified)
        signers = [jwt.import_key(key) for key in keys.published(db) if key["kid"] == token.kid]
        return jwt.verify_access_token(token, signers, instance.settings.issuer, clock.now(), leeway)
    except InputError:
        return None
