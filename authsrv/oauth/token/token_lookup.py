"""From a token of ours to its grant, and whether it still counts."""

from dataclasses import dataclass
from typing import Any

from authlib.oauth2.rfc6749 import TokenMixin
from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.access import entitlement, revocation
from authsrv.core.db.models import Grant
from authsrv.core.instance import Instance
from authsrv.oauth.token import tokens
from authsrv.protocol import jwt
from authsrv.protocol.errors import Refusal


@dataclass
class Token(TokenMixin):
    """One of our tokens, of either kind, as Authlib sees it."""

    grant: Grant
    claims: jwt.Claims
    active: bool
    is_access_token: bool

    def check_client(self, client: Any) -> bool:
        return bool(self.grant.client_id == client.row.id)

    def is_expired(self) -> bool:
        return self.is_access_token and self.claims["exp"] <= clock.now()

    @property
    def is_live_access_token(self) -> bool:
        return self.is_access_token and self.active and not self.is_expired()

    def is_revoked(self) -> bool:
        return not self.active

    def is_refresh_token_active(self) -> bool:
        return self.active


def find(db: Session, instance: Instance, unverified: str) -> Token | None:
    if refresh := tokens.read_refresh_token(db, instance, unverified, lock=False):
        grant = refresh.grant
        claims: jwt.Claims = {"iss": instance.settings.issuer, "aud": grant.resource.url, "sub": grant.user_id}
        claims |= {"client_id": grant.client_id, "username": grant.user_name, "scope": " ".join(grant.scopes)}
        current = refresh.generation >= grant.generation
        return Token(grant, claims, current and _stands(db, grant), is_access_token=False)
    if personal := tokens.read_personal_token(db, instance, unverified):
        about = tokens.access_claims(instance, personal, personal.scopes) | {"exp": int(personal.ends_at or 0)}
        return Token(personal, about | {"token_type": "Bearer"}, _stands(db, personal), is_access_token=True)
    # With leeway, since a guard still takes a token that has only just expired, and it must be revocable until then.
    access = tokens.read_access_token(db, instance, unverified, leeway=jwt.LEEWAY)
    owner = db.scalar(select(Grant).where(Grant.public_id == access["gid"])) if access else None
    if access is None or owner is None:
        return None
    active = _stands(db, owner) and not revocation.is_listed(db, access["jti"])
    return Token(owner, access | {"token_type": "DPoP" if "cnf" in access else "Bearer"}, active, is_access_token=True)


def _stands(db: Session, grant: Grant) -> bool:
    try:
        entitlement.check_grant(db, grant)
    except Refusal:
        return False
    return revocation.is_live(grant)
