"""From any token of ours to its grant, and whether the token is still active."""

from dataclasses import dataclass
from typing import Any

from authlib.oauth2.rfc6749 import TokenMixin
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol.errors import Refusal
from authsrv.protocol.oauth import jwt
from authsrv.server.access import entitlement, revocation
from authsrv.server.access.facts import Facts
from authsrv.server.core.instance import Instance
from authsrv.server.oauth.token import stored_grants, tokens
from authsrv.server.oauth.token.stored_grants import StoredGrant


@dataclass(frozen=True)
class Token(TokenMixin):
    """An access, refresh or personal access token. Authlib calls the methods of TokenMixin."""

    grant: StoredGrant
    facts: Facts
    claims: jwt.Claims
    active: bool
    is_access_token: bool

    @property
    def is_live_access_token(self) -> bool:
        return self.is_access_token and self.active and not self.is_expired()

    def check_client(self, client: Any) -> bool:
        return bool(self.grant.client_id == client.id)

    def is_expired(self) -> bool:
        return self.is_access_token and self.claims["exp"] <= clock.now()

    def is_revoked(self) -> bool:
        return not self.active

    def is_refresh_token_active(self) -> bool:
        return self.active


def find(db: Session, instance: Instance, unverified: str) -> Token | None:
    return (
        _find_refresh_token(db, instance, unverified)
        or _find_personal_token(db, instance, unverified)
        or _find_access_token(db, instance, unverified)
    )


def _find_refresh_token(db: Session, instance: Instance, unverified: str) -> Token | None:
    token = tokens.read_refresh_token(db, instance, unverified, lock=False)
    if token is None:
        return None
    grant = token.grant
    facts = grant.read_facts(db)
    claims: jwt.Claims = {
        "iss": instance.settings.issuer,
        "aud": facts.resource.url,
        "sub": grant.user_id,
        "client_id": grant.client_id,
        "username": facts.user.name if facts.user else None,
        "scope": " ".join(grant.scopes),
    }
    is_newest = token.generation >= grant.generation
    return Token(grant, facts, claims, is_newest and _may_go_on(grant, facts), is_access_token=False)


def _find_personal_token(db: Session, instance: Instance, unverified: str) -> Token | None:
    grant = tokens.read_personal_token(db, instance, unverified, lock=False)
    if grant is None:
        return None
    facts = grant.read_facts(db)
    claims = tokens.access_claims(instance.settings.issuer, grant, facts, grant.scopes)
    claims |= {"exp": int(grant.ends_at or 0), "token_type": "Bearer"}
    return Token(grant, facts, claims, _may_go_on(grant, facts), is_access_token=True)


def _find_access_token(db: Session, instance: Instance, unverified: str) -> Token | None:
    # With leeway, since a guard still takes a token that has only just expired, and it must be revocable until then.
    claims = tokens.read_access_token(db, instance, unverified, leeway=jwt.LEEWAY)
    grant = stored_grants.find_by_public_id(db, claims["gid"]) if claims else None
    if claims is None or grant is None:
        return None
    facts = grant.read_facts(db)
    active = _may_go_on(grant, facts) and not revocation.is_listed(db, claims["jti"])
    claims["token_type"] = "DPoP" if "cnf" in claims else "Bearer"
    return Token(grant, facts, claims, active, is_access_token=True)


def _may_go_on(grant: StoredGrant, facts: Facts) -> bool:
    try:
        entitlement.judge(facts)
    except Refusal:
        return False
    return grant.is_live
