"""What the two grant types that bring a JWT assertion share (RFC 7523 §2.1): `id_jag` and `workload`."""

from authsrv.protocol.errors import InputError, Refusal
from authsrv.protocol.oauth import grant_types, jwt
from authsrv.protocol.oauth.params import Params
from authsrv.server.federation import oidc
from authsrv.server.oauth.grant_types.base import invalid_grant

NAMES = (grant_types.JWT_BEARER, grant_types.JWT_DPOP)


def parse_assertion(params: Params) -> jwt.Unverified:
    try:
        return jwt.parse(params.require("assertion").strip(), oidc.MAX_TOKEN_BYTES)
    except InputError as error:
        raise bad_assertion(error) from None


def unverified_issuer(assertion: jwt.Unverified) -> str:
    """Its iss claim, in a form that is safe to look up in the database."""
    issuer = str(assertion.unverified_claims.get("iss"))
    return issuer if issuer.isprintable() else ascii(issuer)


def bad_assertion(cause: object, remedy: str = "", sent: object = "", expected: str = "") -> Refusal:
    return invalid_grant(
        f"The assertion was refused: {cause}.",
        reason="bad assertion",
        remedy=remedy or "Check how the assertion is requested from its issuer.",
        sent=str(sent or ""),
        expected=expected,
    )
