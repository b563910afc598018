"""DPoP proofs (RFC 9449). Replays are not detected here: the caller must refuse a `jti` that it has seen."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from authsrv.protocol import secret, urls
from authsrv.protocol.errors import InputError, Refusal
from authsrv.protocol.oauth import jwt

WINDOW = 300
NONCE_PERIOD = 300


@dataclass(frozen=True)
class Proof:
    jkt: str
    jti: str
    nonce: object
    good_until: float


def refused(cause: object, status: int = 400) -> Refusal:
    return Refusal(
        "invalid_dpop_proof",
        f"The DPoP proof was refused: {cause}.",
        reason="bad DPoP proof",
        remedy="The client must sign a new proof for each request, with the key that its token is bound to.",
        status=status,
    )


def verify(unverified: str, method: str, targets: Collection[str], now: float, token: str | None = None) -> Proof:
    """Check a proof as RFC 9449 §4.3 requires, except for its nonce and for replay.

    `targets` are this endpoint's URLs, normalised by `urls.resource_key`. `token` is the access token, if one was sent.
    """
    proof = jwt.parse(unverified)
    if proof.type != "dpop+jwt":
        raise InputError("its typ is not dpop+jwt")
    usable_keys = jwt.public_keys({"keys": [proof.header.get("jwk")]})
    if not usable_keys:
        raise InputError("its jwk header is not a usable public key")
    key = jwt.import_key({name: value for name, value in usable_keys[0].items() if name != "kid"})
    claims = jwt.verify(proof, [key])
    jwt.require_strings(claims, "jti", "htm", "htu")
    if claims["htm"] != method:
        raise InputError("its htm claim names another method")
    try:
        target = urls.resource_key(claims["htu"].partition("#")[0])
    except InputError:
        target = ""
    if target not in targets:
        raise InputError("its htu claim names another URL")
    issued_at = claims.get("iat")
    if not isinstance(issued_at, int | float) or not now - WINDOW < issued_at < now + WINDOW:
        raise InputError("its iat claim is not within 5 minutes of this server's clock")
    if token is not None and claims.get("ath") != secret.digest(token):
        raise InputError("its ath claim is not the digest of the token")
    return Proof(key.thumbprint(), claims["jti"], claims.get("nonce"), issued_at + WINDOW)


def nonces(mac: Callable[..., str], now: float) -> tuple[str, str]:
    """Return the current nonce and the previous one (RFC 9449 §8). Both derive from the time, so neither is stored."""
    period = int(now // NONCE_PERIOD)
    return mac("dpop nonce", str(period)), mac("dpop nonce", str(period - 1))


def needs_nonce(nonce: str, status: int) -> Refusal:
    description = "Send the proof again with the nonce from the DPoP-Nonce header."
    return Refusal("use_dpop_nonce", description, reason="", remedy="", status=status, headers={"dpop-nonce": nonce})
