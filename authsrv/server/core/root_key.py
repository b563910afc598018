"""The root key, from which the server derives its encryption and MAC keys.

The database stores the root key wrapped (encrypted) by the secret key. The secret key is kept outside the database.
"""

import json
import os
import secrets
import tempfile
from pathlib import Path

from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from sqlalchemy.orm import Session

from authsrv import files
from authsrv.protocol import secret, text
from authsrv.protocol.errors import InputError
from authsrv.server.core.db import state
from authsrv.server.core.db.models import State
from authsrv.server.core.db.statements import insert_new
from authsrv.server.core.settings import Settings

STATE = "root_key"
"""The name of the state row that maps each accepted secret key's fingerprint to the root key wrapped by it.

It has two entries while the secret key is being rotated.
"""


def derive(key: bytes, purpose: str) -> bytes:
    return HKDF(SHA256(), 32, salt=None, info=f"authsrv {purpose}".encode()).derive(key)


def fingerprint(secret_key: str) -> str:
    return derive(secret_key.encode(), "fingerprint").hex()[:16]


def encrypt(key: bytes, plain: bytes, place: str) -> str:
    """Encrypt with AES-GCM. `place` names where the result is stored, so that a copy elsewhere will not decrypt."""
    nonce = secrets.token_bytes(12)
    return secret.encode(nonce + AESGCM(key).encrypt(nonce, plain, place.encode()))


def decrypt(key: bytes, encrypted: str, place: str) -> bytes:
    raw = secret.decode(encrypted)
    return AESGCM(key).decrypt(raw[:12], raw[12:], place.encode())


def _wrapping_key(secret_key: str) -> bytes:
    return derive(secret_key.encode(), "wrapping")


def wrap(root: bytes, *secret_keys: str) -> str:
    """Encrypt the root key under each secret key, and return the value to store."""
    return json.dumps({fingerprint(key): encrypt(_wrapping_key(key), root, STATE) for key in secret_keys})


def unwrap(wrapped: str, secret_key: str, holder: str = "database") -> bytes:
    """Decrypt the root key. `holder` says, for the error message, where `wrapped` came from."""
    by_fingerprint = json.loads(wrapped)
    key_fingerprint = fingerprint(secret_key)
    if key_fingerprint not in by_fingerprint:
        raise InputError(
            f"the secret key (fingerprint {key_fingerprint}) is not the one that this {holder} was made with "
            f"({' or '.join(by_fingerprint)}); restore that one"
        )
    return decrypt(_wrapping_key(secret_key), by_fingerprint[key_fingerprint], STATE)


def open_or_create(db: Session, settings: Settings) -> tuple[bytes, bool]:
    """Return the root key, and whether this call created it.

    A secret key is generated only for a new database, since a new one could not decrypt existing data.
    """
    is_new = state.get(db, STATE) is None
    if is_new and settings.secret_key is None and not key_file(settings).exists():
        save(key_file(settings), new_secret_key(), replace=False)
    key = secret_key(settings)
    created = False
    if is_new:
        # Another process may insert its root key first, so the stored one is always read back.
        created = insert_new(db, State, name=STATE, value=wrap(secrets.token_bytes(32), key))
    return unwrap(state.get(db, STATE) or "", key), created


def key_file(settings: Settings) -> Path:
    return settings.data_dir / "secret.key"


def new_secret_key() -> str:
    return secrets.token_hex(32)


def secret_key(settings: Settings) -> str:
    if settings.secret_key is not None:
        return settings.secret_key.get_secret_value().strip()
    if not key_file(settings).exists():
        raise InputError(f"the secret key {key_file(settings)} is missing; restore it, or set AUTHSRV_SECRET_KEY")
    return read(key_file(settings))


def read(path: Path) -> str:
    key = text.decode_file(files.read(path)).strip()
    if len(key) < 32:
        raise InputError(f"{path} is too short to be a secret key, which has 32 characters or more")
    return key


def save(path: Path, key: str, *, replace: bool) -> None:
    """Write a key file atomically and durably, with mode 0600. Without `replace`, an existing file is kept."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, "key")
            with open(os.open(draft, os.O_CREAT | os.O_WRONLY, 0o600), "w") as file:
                file.write(key + "\n")
                file.flush()
                os.fsync(file.fileno())
            if replace:
                os.replace(draft, path)
            else:
                os.link(draft, path)  # This fails if the file exists, so the first of several processes wins.
        files.sync_folder(path.parent)
    except FileExistsError:
        pass
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
