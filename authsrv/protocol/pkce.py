"""PKCE (RFC 7636), S256 only."""

import re

from authsrv.protocol import secret
from authsrv.protocol.errors import Refusal
from authsrv.protocol.params import Params

_SHAPE = re.compile(r"[A-Za-z0-9._~-]{43,128}")


def require_s256(params: Params) -> str:
    challenge, method = params.get("code_challenge"), params.get("code_challenge_method")
    if challenge is None or method != "S256" or not _SHAPE.fullmatch(challenge):
        raise Refusal(
            "invalid_request",
            "PKCE is required: send code_challenge_method=S256 and a code_challenge of 43 to 128 unreserved "
            "characters, without padding.",
            reason="no usable PKCE",
            remedy="Update the client. If it cannot do PKCE, add it with `authsrv client add --unsafe-without-pkce`.",
            sent=f"method {method or 'absent'}, challenge of {len(challenge or '')} characters",
            expected="method S256, challenge of 43 characters",
        )
    return challenge


def verify(challenge: str | None, verifier: str | None) -> None:
    # RFC 9700 §4.8.2: a verifier for a code that had no challenge means that someone stripped the challenge.
    if challenge is None and verifier is None:
        return
    if verifier is None or not _SHAPE.fullmatch(verifier):
        raise Refusal(
            "invalid_request",
            "Send the code_verifier: 43 to 128 unreserved characters.",
            reason="no usable verifier",
            remedy="The client must send the verifier from which it made the code_challenge.",
        )
    if challenge is None or not secret.same(secret.digest(verifier), challenge):
        raise Refusal(
            "invalid_grant",
            "The code_verifier does not match the code_challenge.",
            reason="wrong verifier",
            remedy="Usually two sign-ins ran at once and the client mixed them up. Close the others and connect again.",
        )
