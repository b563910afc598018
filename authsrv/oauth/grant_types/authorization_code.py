"""The authorization code grant (RFC 6749 §4.1.3)."""

from functools import partial

from sqlalchemy import update
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.core.db.models import Client, Code, Grant
from authsrv.core.records import attempts
from authsrv.oauth.call import Call
from authsrv.oauth.grant_types.redemption import Redemption, invalid_grant, replayed
from authsrv.protocol import pkce, secret


def find(db: Session, call: Call, client: Client) -> Redemption:
    code = db.get(Code, secret.digest(call.params.require("code")))
    grant = db.get(Grant, code.grant_id, with_for_update=True) if code else None
    if code is None or grant is None or grant.client_id != client.id:
        raise invalid_grant(
            "The code is unknown, or was issued to another client.",
            reason="unknown code",
            remedy="The client may have registered again halfway through. Connect again.",
        )
    attempts.about_grant(grant)
    pkce.verify(code.challenge, call.params.get("code_verifier"))
    # OAuth 2.1 drops redirect_uri here because PKCE does its job; so a client excused from PKCE must still send it.
    sent = call.params.get("redirect_uri")
    if sent != grant.redirect_uri and (sent is not None or code.challenge is None):
        raise invalid_grant(
            "The redirect_uri differs from the one in the authorization request.",
            reason="redirect mismatch",
            remedy="The client must send the same redirect_uri in both requests.",
            sent=sent or "",
            expected=grant.redirect_uri,
        )
    if code.used_at is None and code.expires_at <= clock.now():
        raise invalid_grant(
            "The code has expired. Sign in again.",
            reason="expired code",
            remedy="The client must redeem a code within 5 minutes. Connect again.",
        )
    return Redemption(grant, grant.scopes, partial(_spend, db, code, grant), nonce=code.nonce)


def _spend(db: Session, code: Code, grant: Grant) -> None:
    """Of any concurrent callers, exactly one returns."""
    unspent = update(Code).where(Code.digest == code.digest, Code.used_at.is_(None))
    if db.scalar(unspent.values(used_at=clock.now()).returning(Code.digest)) is None:
        remedy = "The client sent the code twice, or someone else had it too. Connect again."
        raise replayed(db, grant, "code", reason="code reuse", remedy=remedy)
    attempts.passed("token")
