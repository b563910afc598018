"""What a request offers as proof of its client, and the check of a signed assertion."""

from collections.abc import Sequence
from dataclasses import dataclass

from authlib.oauth2.rfc6749.util import extract_basic_authorization
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol.errors import InputError, Refusal, malformed
from authsrv.protocol.oauth import jwt
from authsrv.protocol.oauth.params import Params
from authsrv.protocol.reasons import Reason
from authsrv.server.clients import metadata
from authsrv.server.core import single_use

ASSERTION_TYPE = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"
MAX_ASSERTION_LIFE = 3600


@dataclass(frozen=True)
class Credentials:
    unverified_client_id: str
    method: str
    assertion: jwt.Unverified | None = None


def parse(params: Params, authorization: str | None) -> Credentials:
    """RFC 6749 §2.3: a request may use only one method. Wherever it names a client, it must name the same one."""
    basic_id, basic_secret = extract_basic_authorization({"Authorization": authorization or ""})
    assertion = _parse_assertion(params)
    offered = {
        "client_secret_basic": basic_secret,
        "client_secret_post": params.get("client_secret"),
        metadata.PRIVATE_KEY: assertion,
    }
    methods = [method for method, proof in offered.items() if proof]
    if len(methods) > 1:
        raise malformed(f"The client authenticated in two ways, {' and '.join(methods)}; use one.")
    ids = {basic_id, params.get("client_id"), assertion.unverified_claims["sub"] if assertion else None}
    named = [client_id for client_id in ids if client_id]
    if len(named) != 1 or not named[0].isprintable():
        raise unauthenticated(
            "The request names two different clients." if len(named) > 1 else "The request has no usable client_id.",
            reason="no client id",
            remedy="The client must send one client_id, in the body or by HTTP Basic.",
        )
    return Credentials(named[0], methods[0] if methods else metadata.NONE, assertion)


def unauthenticated(description: str, *, reason: Reason, remedy: str, sent: str = "", expected: str = "") -> Refusal:
    return Refusal(
        "invalid_client", description, reason=reason, remedy=remedy, sent=sent, expected=expected, status=401
    )


def _bad_assertion(error: InputError) -> Refusal:
    return unauthenticated(
        f"The client_assertion was refused: {error}.",
        reason="bad client assertion",
        remedy="Pass the description on to the client's makers.",
    )


def _parse_assertion(params: Params) -> jwt.Unverified | None:
    token = params.get("client_assertion")
    if token is None:
        return None
    try:
        if params.get("client_assertion_type") != ASSERTION_TYPE:
            raise InputError(f"client_assertion_type must be {ASSERTION_TYPE}")
        assertion = jwt.parse(token)
        jwt.require_strings(assertion.unverified_claims, "sub")
    except InputError as error:
        raise _bad_assertion(error) from None
    return assertion


def verify_assertion(
    db: Session, client_id: str, keys: Sequence[dict[str, str]], assertion: jwt.Unverified, audiences: list[str]
) -> None:
    """RFC 7523 §3. Authlib's class for this is not used: it accepts any audience in a list, and reads another clock."""
    now = clock.now()
    try:
        claims = jwt.verify(assertion, [jwt.import_key(key) for key in keys])
        jwt.check_times(claims, now)
        jwt.require_strings(claims, "jti")
        if not claims.get("iss") == claims["sub"] == client_id:
            raise InputError("its iss and sub must both be the client_id")
        # With a second audience, that other server could replay the assertion here.
        if jwt.audiences(claims) not in [[audience] for audience in audiences]:
            raise InputError(f"its aud must be {audiences[0]} alone")
        if claims["exp"] > now + MAX_ASSERTION_LIFE + jwt.LEEWAY:
            raise InputError("it must expire within an hour")
        if not single_use.use(db, "client assertion", client_id, claims["jti"], until=claims["exp"] + jwt.LEEWAY):
            raise InputError("its jti has been used before")
    except InputError as error:
        raise _bad_assertion(error) from None
