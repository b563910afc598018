"""Random identifiers and secrets, and the digests that are stored in their place."""

import base64
import hashlib
import hmac
import re
import secrets

SHAPE = re.compile(r"[A-Za-z0-9_-]{43}")
"""Matches 32 bytes in base64url: a digest, a MAC, or a secret without its prefix."""


def encode(raw: bytes) -> str:
    """Encode as base64url without padding."""
    return base64.urlsafe_b64encode(raw).rstrip(b"=").decode()


def decode(text: str) -> bytes:
    return base64.urlsafe_b64decode(text + "=" * (-len(text) % 4))


def new_id() -> str:
    """Return 96 random bits in hex. Base64url could start with a dash, which a command would read as a flag."""
    return secrets.token_hex(12)


def new(prefix: str = "") -> str:
    """Return a new secret of 256 random bits."""
    return prefix + secrets.token_urlsafe(32)


def digest(value: str) -> str:
    """Return the SHA-256 in base64url. It is unsalted and fast, so it protects only values too random to guess."""
    return encode(hashlib.sha256(_bytes(value)).digest())


def mac(key: bytes, *parts: str) -> str:
    """Return an HMAC of the parts. Each is prefixed with its length, so that no two lists give the same message."""
    message = "".join(f"{len(part)}:{part}" for part in parts)
    return encode(hmac.digest(key, _bytes(message), "sha256"))


def same(left: str, right: str) -> bool:
    """Compare two strings in constant time."""
    return hmac.compare_digest(_bytes(left), _bytes(right))


def _bytes(value: str) -> bytes:
    return value.encode(errors="surrogatepass")
