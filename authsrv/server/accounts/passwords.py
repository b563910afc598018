"""Password hashing with Argon2id."""

import asyncio
import functools
import string
import threading
import unicodedata
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from argon2 import PasswordHasher
from argon2.exceptions import VerificationError

from authsrv.protocol import secret
from authsrv.protocol.errors import InputError
from authsrv.server.core.limits import too_many_sign_ins

MIN_LENGTH = 8
MAX_LENGTH = 1024
T = TypeVar("T")

# These are the parameters that OWASP recommends.
_HASHER = PasswordHasher(time_cost=2, memory_cost=19 * 1024, parallelism=1)
# Only two hashes run at a time, so a flood of guesses costs 38 MiB and leaves the other threads free.
_THREADS = ThreadPoolExecutor(2, "argon2")
_QUEUE_SLOTS = threading.BoundedSemaphore(100)


def _normalize(password: str) -> bytes:
    """Apply NFKC, because keyboards on different systems compose the same accented letter differently."""
    return unicodedata.normalize("NFKC", password).encode(errors="surrogatepass")


def make_hash(password: str) -> str:
    """Hash a new password. Raise InputError if it is too short, too long or too easy to guess."""
    if not MIN_LENGTH <= len(password) <= MAX_LENGTH:
        raise InputError(f"a password needs {MIN_LENGTH} to {MAX_LENGTH:,} characters")
    if _is_common(password):
        raise InputError("that password is among the first that anyone would guess; a few unrelated words are better")
    return _HASHER.hash(_normalize(password))


def _is_common(password: str) -> bool:
    from zxcvbn.frequency_lists import FREQUENCY_LISTS  # Several MiB, and needed only when a password is set.

    common_passwords = FREQUENCY_LISTS["passwords"]  # 30,000 of them, the most common first.
    lowered = password.lower()
    if lowered in common_passwords:
        return True
    without_suffix = lowered.rstrip(string.digits + string.punctuation)
    if without_suffix in common_passwords[:300]:
        return True
    distinct_characters = len(set(lowered))
    return distinct_characters < 3


@functools.cache
def _decoy_hash() -> str:
    return _HASHER.hash(secret.new())


def matches(password_hash: str | None, password: str) -> bool:
    """Check a password. With no hash, check against a decoy and fail, so timing does not tell which users exist."""
    try:
        return _HASHER.verify(password_hash or _decoy_hash(), _normalize(password)) and password_hash is not None
    except VerificationError:
        return False


async def in_thread(work: Callable[..., T], *args: str | None) -> T:
    """Run `make_hash` or `matches` on a hashing thread. Refuse with 503 if too many calls are waiting."""
    if not _QUEUE_SLOTS.acquire(blocking=False):
        raise too_many_sign_ins()
    try:
        return await asyncio.get_running_loop().run_in_executor(_THREADS, work, *args)
    finally:
        _QUEUE_SLOTS.release()
