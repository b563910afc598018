"""Verifying JWTs. joserfc checks the signature; the rules around it are here."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from joserfc import jwk, jws
from joserfc.errors import JoseError
from joserfc.util import urlsafe_b64decode

from authsrv.protocol import jsontext, secret
from authsrv.protocol.errors import InputError

ALGORITHMS = ("ES256", "ES384", "ES512", "RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "Ed25519")
# A Kubernetes API server offers its keys only as the first of these.
KEY_SET_TYPES = "application/jwk-set+json, application/json"
LEEWAY = 30
OVERTIME = 3600
"""For this many seconds after its token has expired or been renewed, a call that a guard admitted may go on."""
MAX_LENGTH = 8192
MAX_KEYS = 32
MAX_KEYS_TRIED = 3
ACCESS_TOKEN_TYPE = "at+jwt"
_COMPACT = re.compile(r"([\w-]+)\.([\w-]+)\.[\w-]+", re.ASCII)
_PUBLIC_MEMBERS = ("kty", "kid", "alg", "use", "crv", "x", "y", "n", "e")
_PRIVATE_MEMBERS = frozenset(("d", "p", "q", "dp", "dq", "qi", "k"))
_REGISTRY = jws.JWSRegistry(algorithms=ALGORITHMS)

Claims = dict[str, Any]
Key = jwk.Key


@dataclass(frozen=True)
class Unverified:
    """A parsed JWT whose signature has not been checked."""

    token: str
    header: dict[str, Any]
    unverified_claims: Claims

    @property
    def kid(self) -> str | None:
        kid: str | None = self.header.get("kid")
        return kid

    @property
    def type(self) -> str:
        return str(self.header.get("typ", "")).lower().removeprefix("application/")


def parse(token: str, limit: int = MAX_LENGTH) -> Unverified:
    if len(token) > limit:
        raise InputError(f"it is longer than {limit} characters")
    match = _COMPACT.fullmatch(token)
    if not match:
        raise InputError("it is not a signed JWT")
    try:
        header, claims = (jsontext.load_object(secret.decode(part)) for part in match.groups())
    except ValueError:
        raise InputError("it is not a signed JWT") from None
    if header.get("alg") not in ALGORITHMS:
        raise InputError(f"its algorithm is not one of {', '.join(ALGORITHMS)}")
    if "crit" in header or "b64" in header or not isinstance(header.get("kid", ""), str):
        raise InputError("its header asks for an extension, or has a kid that is not a string")
    return Unverified(token, header, claims)


def verify(jwt: Unverified, keys: Sequence[Key]) -> Claims:
    """Check the signature against `keys` and return the claims. The claims themselves are not checked.

    The `jwk`, `jku` and `x5u` headers are never read, because the sender controls them.
    """
    candidates = [key for key in keys if jwt.kid is None or key.kid in (jwt.kid, None)]
    signed, _, signature = jwt.token.encode().rpartition(b".")
    for key in candidates[:MAX_KEYS_TRIED]:
        with suppress(JoseError, ValueError, TypeError):
            # `parse` has read and checked the header, so joserfc's algorithm is called without its JWS layer.
            algorithm = _REGISTRY.get_alg(jwt.header["alg"])
            algorithm.check_key(key)
            if algorithm.verify(signed, urlsafe_b64decode(signature), key):
                return jwt.unverified_claims
    raise InputError("no known key matches its signature")


def check_times(claims: Claims, now: float, leeway: float = LEEWAY) -> None:
    """Check `exp`, which is required, and `nbf` and `iat` if present. `leeway` applies to `exp` only."""
    for name in ("exp", "nbf", "iat"):
        value: Any = claims.get(name, None if name == "exp" else 0)
        if type(value) not in (int, float) or not abs(value) < 2**53:
            raise InputError(f"its {name} claim is missing or is not a time")
    if claims["exp"] + leeway <= now:
        raise InputError("it has expired")
    if max(claims.get("nbf", 0), claims.get("iat", 0)) > now + LEEWAY:
        raise InputError("it is not valid yet; check both machines' clocks")


def require_strings(claims: Claims, *names: str) -> None:
    for name in names:
        if not isinstance(claims.get(name), str) or not claims[name]:
            raise InputError(f"its {name} claim is missing")


def require_subject(claims: Claims) -> None:
    """Require a `sub` claim that is safe to store and display."""
    require_strings(claims, "sub")
    if len(claims["sub"]) > 512 or not claims["sub"].isprintable():
        raise InputError("its sub claim is too long, or has control characters")


def lookup(claims: object, path: str) -> object:
    """Return the claim at a dotted path, or None. A name may itself contain dots, as `kubernetes.io` and URLs do."""
    if not isinstance(claims, dict):
        return None
    if path in claims:
        return claims[path]
    for index, char in enumerate(path):
        if char == "." and path[:index] in claims:
            return lookup(claims[path[:index]], path[index + 1 :])
    return None


def bound_key(claims: Claims) -> str | None:
    """Return the thumbprint of the DPoP key that a token is bound to, or None for a bearer token."""
    if "cnf" not in claims:
        return None
    # A token that is bound by some other method has no `jkt`. It gets the string "None", which matches no key.
    return str(lookup(claims["cnf"], "jkt"))


def audiences(claims: Claims) -> list[Any]:
    audience = claims.get("aud")
    return audience if isinstance(audience, list) else [audience]


def verify_access_token(jwt: Unverified, keys: Sequence[Key], issuer: str, now: float, leeway: float) -> Claims:
    """Validate an access token as RFC 9068 §4 requires, except for its audience, which the caller must check."""
    claims = verify(jwt, keys)
    if jwt.type != ACCESS_TOKEN_TYPE:
        raise InputError("it is not an access token")
    if claims.get("iss") != issuer:
        raise InputError(f"it comes from another issuer, {str(claims.get('iss'))[:200]}, and not from {issuer}")
    require_strings(claims, "sub", "client_id", "jti")
    check_times(claims, now, leeway)
    return claims


def public_keys(jwks: object) -> list[dict[str, str]]:
    """Return a key set's usable signing keys and skip the others. Refuse the whole set if it holds a private key."""
    members = jwks.get("keys") if isinstance(jwks, dict) else None
    if not isinstance(members, list) or len(members) > MAX_KEYS:
        raise InputError(f"the key set must be an object whose keys member lists at most {MAX_KEYS} keys")
    usable = []
    for member in members:
        if not isinstance(member, dict):
            continue
        if not _PRIVATE_MEMBERS.isdisjoint(member):
            raise InputError("the key set holds a private or shared key")
        key = {name: member[name] for name in _PUBLIC_MEMBERS if isinstance(member.get(name), str)}
        if key.get("use") == "jwt-svid":  # SPIFFE's word for a key that signs tokens.
            del key["use"]
        with suppress(JoseError, ValueError, TypeError, KeyError):
            if (
                key.get("use", "sig") == "sig"
                and "".join(key.values()).isprintable()
                and _has_allowed_type_and_size(key)
            ):
                import_key(key)
                usable.append(key)
    return usable


def _has_allowed_type_and_size(key: Mapping[str, str]) -> bool:
    if key["kty"] != "RSA":
        return key["kty"] in ("EC", "OKP")
    # A huge modulus or exponent would let the key's owner choose how long each check takes us.
    modulus_bits = int.from_bytes(secret.decode(key["n"])).bit_length()
    exponent_bits = int.from_bytes(secret.decode(key["e"])).bit_length()
    return 2048 <= modulus_bits <= 8192 and exponent_bits <= 32


def import_key(key: Mapping[str, Any]) -> Key:
    return jwk.import_key(dict(key))
