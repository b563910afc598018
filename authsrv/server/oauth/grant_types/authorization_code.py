"""The authorization code grant (RFC 6749 §4.1.3). `authorize.consent` made the grant and its code."""

from functools import partial

from sqlalchemy import update
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import secret
from authsrv.protocol.oauth import grant_types, pkce
from authsrv.server.access import grant_kinds
from authsrv.server.access.facts import Facts
from authsrv.server.core.db.models import Code
from authsrv.server.core.records import attempts
from authsrv.server.oauth.client_auth import KnownClient
from authsrv.server.oauth.grant_types.base import GrantType, Redemption, invalid_grant, revoke_after_replay
from authsrv.server.oauth.token import stored_grants
from authsrv.server.oauth.token.stored_grants import Columns, StoredGrant


class AuthorizationCode(GrantType):
    GRANT_TYPE = grant_types.CODE
    ALWAYS_ADVERTISED = True

    async def prepare(self) -> None:
        # `client_auth` then also accepts a client assertion that is addressed to the token endpoint.
        self.request.brings_code_or_token = True

    def find_grant(self, db: Session, client: KnownClient) -> Redemption:
        params = self.request.params
        grant_kinds.require_grant_type(client.grant_types, self.GRANT_TYPE)
        code = db.get(Code, secret.digest(params.require("code")))
        grant = stored_grants.find(db, code.grant_id, lock=True) if code else None
        if code is None or grant is None or grant.client_id != client.id:
            raise invalid_grant(
                "The code is unknown, or was issued to another client.",
                reason="unknown code",
                remedy="The client may have registered again halfway through. Connect again.",
            )
        facts = grant.read_facts(db)
        stored_grants.note_attempt(grant, facts)

        pkce.verify(code.challenge, params.get("code_verifier"))
        _check_redirect_uri(params.get("redirect_uri"), grant, code)
        # A used code goes on to `_spend` however old it is, so that its replay revokes the grant.
        if code.used_at is None and code.expires_at <= clock.now():
            raise invalid_grant(
                "The code has expired. Sign in again.",
                reason="expired code",
                remedy="The client must redeem a code within 5 minutes. Connect again.",
            )
        spend = partial(_spend, db, code, grant, facts)
        return Redemption(grant, facts, grant.scopes, spend, binds_dpop_key=True, nonce=code.nonce)


def _check_redirect_uri(sent: str | None, grant: StoredGrant, code: Code) -> None:
    """OAuth 2.1 lets a client leave it out, because PKCE does its job. A client excused from PKCE must send it."""
    may_be_left_out = code.challenge is not None
    if sent == grant.redirect_uri or (sent is None and may_be_left_out):
        return
    raise invalid_grant(
        "The redirect_uri differs from the one in the authorization request.",
        reason="redirect mismatch",
        remedy="The client must send the same redirect_uri in both requests.",
        sent=sent or "",
        expected=grant.redirect_uri,
    )


def _spend(db: Session, code: Code, grant: StoredGrant, facts: Facts) -> Columns:
    """Mark the code used. Of any concurrent callers exactly one succeeds. Any other revokes the grant (§4.1.2)."""
    unspent = update(Code).where(Code.digest == code.digest, Code.used_at.is_(None))
    if db.scalar(unspent.values(used_at=clock.now()).returning(Code.digest)) is None:
        remedy = "The client sent the code twice, or someone else had it too. Connect again."
        raise revoke_after_replay(db, grant, facts, "code", reason="code reuse", remedy=remedy)
    attempts.passed("token")  # A step of the timeline.
    return {}  # No column of the grant changes.
