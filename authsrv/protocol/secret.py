"""Random identifiers and secrets, and the digests that are stored in their place."""

import base64
import hashlib
import hmac
import re
import secrets

SHAPE = re.compile(r"[A-Za-z0-9_-]{43}")


def encode(raw: bytes) -> str:
    return base64.urlsafe_b64encode(raw).rstrip(b"=").decode()


def decode(text: str) -> bytes:
    return base64.urlsafe_b64decode(text + "=" * (-len(text) % 4))


def new_id() -> str:
    """96 random bits. In hex, so that it never starts with a dash and passes for a flag."""
    return secrets.token_hex(12)


def new(prefix: str = "") -> str:
    return prefix + secrets.token_urlsafe(32)


def digest(value: str) -> str:
    """Unsalted and fast, so only for values too random to guess."""
    return encode(hashlib.sha256(_bytes(value)).digest())


def mac(key: bytes, *parts: str) -> str:
    """An HMAC over the parts, each with its length so that no two lists of parts collide."""
    return encode(hmac.digest(key, _bytes("".join(f"{len(part)}:{part}" for part in parts)), "sha256"))


def same(one: str, other: str) -> bool:
    return hmac.compare_digest(_bytes(one), _bytes(other))


def _bytes(value: str) -> bytes:
    return value.encode(errors="surrogatepass")
