"""The only place where tokens are made, and the reading of them."""

import re
from dataclasses import dataclass
from typing import Any

from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.core import keys
from authsrv.core.instance import Instance
from authsrv.core.models import Grant
from authsrv.oauth import grant_rows
from authsrv.protocol import jwt, secret
from authsrv.protocol.errors import InputError

GRANT_IDLE_LIFETIME = 30 * 86400
_REFRESH_TOKEN = re.compile(r"authsrv_rt_([0-9a-f]{24})\.([0-9]{1,15})\.[\w-]{43}", re.ASCII)


@dataclass(frozen=True)
class RefreshToken:
    grant: Grant
    generation: int


@dataclass(frozen=True)
class Permit:
    """Leave to mint, given once every check has passed. Minting needs no database, and so no lock."""

    signer: keys.Signer
    claims: jwt.Claims
    lifetime: int
    refresh_token: str | None

    def mint(self) -> dict[str, Any]:
        now = int(clock.now())
        claims = self.claims | {"iat": now, "exp": now + self.lifetime, "jti": secret.new_id()}
        reply = {"access_token": self.signer.sign(jwt.ACCESS_TOKEN_TYPE, claims), "token_type": "Bearer"}
        more = {"expires_in": self.lifetime, "scope": claims.get("scope"), "refresh_token": self.refresh_token}
        return reply | {name: value for name, value in more.items() if value}


def permit(db: Session, instance: Instance, grant: Grant, scopes: list[str], *, refreshable: bool) -> Permit:
    now, lifetime, user = int(clock.now()), instance.settings.access_token_ttl, grant.user
    claims = {
        "iss": instance.settings.issuer,
        "aud": grant.resource.url,
        "sub": user.id if user else grant.client_id,  # No user has a client's id.
        "client_id": grant.client_id,
        "gid": grant.public_id,
        "scope": " ".join(scopes),
        "username": user and user.name,
        "groups": user and user.groups,
    }
    grant.tokens_expire_at = max(grant.tokens_expire_at, now + lifetime + 1)
    grant.last_used_at = now
    # A grant outlives its tokens' leeway, so that there is always something to revoke.
    grant.expires_at = now + GRANT_IDLE_LIFETIME if refreshable else grant.tokens_expire_at + 2 * jwt.LEEWAY
    return Permit(
        signer=instance.keys.signer(db, grant.resource.algorithm),
        claims={name: value for name, value in claims.items() if value},
        lifetime=lifetime,
        refresh_token=refresh_token(instance, grant, grant.generation) if refreshable else None,
    )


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


def read_access_token(db: Session, instance: Instance, unverified: str, *, leeway: float) -> jwt.Claims | None:
    """An unexpired token that we signed, whether or not it was revoked."""
    try:
        token = jwt.parse(unverified)
        signers = [jwt.import_key(key) for key in keys.published(db) if key["kid"] == token.kid]
        return jwt.verify_access_token(token, signers, instance.settings.issuer, clock.now(), leeway)
    except InputError:
        return None
