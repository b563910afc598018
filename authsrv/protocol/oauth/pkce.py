"""PKCE (RFC 7636), S256 only."""

import re

from authsrv.protocol import secret
from authsrv.protocol.errors import Refusal
from authsrv.protocol.oauth.params import Params

_SYNTAX = re.compile(r"[A-Za-z0-9._~-]{43,128}")


def require_s256(params: Params) -> str:
    """Return the authorization request's `code_challenge`. Refuse unless it is well formed and uses S256."""
    challenge = params.get("code_challenge")
    method = params.get("code_challenge_method")
    if challenge is None or method != "S256" or not _SYNTAX.fullmatch(challenge):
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
    """Check a token request's `code_verifier`. `challenge` is None if the client is allowed to omit PKCE and did."""
    if challenge is None and verifier is None:
        return
    if verifier is None or not _SYNTAX.fullmatch(verifier):
        raise Refusal(
            "invalid_request",
            "Send the code_verifier: 43 to 128 unreserved characters.",
            reason="no usable verifier",
            remedy="The client must send the verifier from which it made the code_challenge.",
        )
    # RFC 9700 §4.8.2: a verifier for a code that had no challenge means that someone stripped the challenge.
    if challenge is None or not secret.same(secret.digest(verifier), challenge):
        raise Refusal(
            "invalid_grant",
            "The code_verifier does not match the code_challenge.",
            reason="wrong verifier",
            remedy="Usually two sign-ins ran at once and the client mixed them up. Close the others and connect again.",
        )
