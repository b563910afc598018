"""The secret key, which stays outside the database, and the keys that it protects there."""

import json
import os
import secrets
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cachetools import LRUCache, cachedmethod
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from joserfc import jwt as jose
from joserfc.jwk import ECKey
from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv import clock, files
from authsrv.core import state
from authsrv.core.db import insert_new
from authsrv.core.models import SigningKey, State
from authsrv.core.settings import Settings
from authsrv.protocol import jwt, secret, text
from authsrv.protocol.errors import InputError

_MAC_KEY = "mac_key"


class Keys:
    def __init__(self, db: Session, settings: Settings) -> None:
        """Open the stored keys, making them if the database is new."""
        secret_key = _secret_key(settings, may_create=state.get(db, _MAC_KEY) is None)
        self._cipher = AESGCM(HKDF(SHA256(), 32, salt=None, info=b"authsrv encryption").derive(secret_key.encode()))
        self._imported: LRUCache[str, jwt.Key] = LRUCache(16)
        self._lock = threading.Lock()
        if insert_new(db, State, name=_MAC_KEY, value=self.encrypt(secrets.token_bytes(32), _MAC_KEY)):
            self.add_signing_key(db)
        try:
            self._mac_key = self.decrypt(state.get(db, _MAC_KEY) or "", _MAC_KEY)
        except InvalidTag:
            raise InputError("the secret key is not the one that this database was made with; restore it") from None

    def encrypt(self, plain: bytes, place: str) -> str:
        """`place` names where the result is stored, so that it cannot be moved to another row."""
        nonce = secrets.token_bytes(12)
        return secret.encode(nonce + self._cipher.encrypt(nonce, plain, place.encode()))

    def decrypt(self, encrypted: str, place: str) -> bytes:
        raw = secret.decode(encrypted)
        return self._cipher.decrypt(raw[:12], raw[12:], place.encode())

    def mac(self, purpose: str, *parts: str) -> str:
        """Needs both the database and the secret key, so that neither alone can forge a token."""
        return secret.mac(self._mac_key, purpose, *parts)

    def add_signing_key(self, db: Session, delay: float = 0) -> SigningKey:
        kid = secret.new_id()
        key = ECKey.generate_key("P-256", {"kid": kid, "alg": "ES256", "use": "sig"})
        private = self.encrypt(json.dumps(key.as_dict(private=True)).encode(), f"signing key {kid}")
        row = SigningKey(
            kid=kid, public=key.as_dict(private=False), private_encrypted=private, signs_from=clock.now() + delay
        )
        db.add(row)
        return row

    def sign(self, db: Session, token_type: str, claims: jwt.Claims) -> str:
        row = signer(db)
        header = {"typ": token_type, "alg": row.public["alg"], "kid": row.kid}
        return jose.encode(header, claims, self._private(row), algorithms=jwt.ALGORITHMS)

    @cachedmethod(lambda self: self._imported, key=lambda _, row: row.kid, lock=lambda self: self._lock)
    def _private(self, row: SigningKey) -> jwt.Key:
        return jwt.import_key(json.loads(self.decrypt(row.private_encrypted, f"signing key {row.kid}")))


def every(db: Session) -> Sequence[SigningKey]:
    return db.scalars(select(SigningKey).order_by(SigningKey.signs_from.desc())).all()


def signer(db: Session) -> SigningKey:
    rows = every(db)
    return next((row for row in rows if row.signs_from <= clock.now()), rows[-1])


def published(db: Session) -> list[dict[str, Any]]:
    return [row.public for row in every(db)]


def _secret_key(settings: Settings, *, may_create: bool) -> str:
    if settings.secret_key is not None:
        return settings.secret_key.get_secret_value().strip()
    path = settings.data_dir / "secret.key"
    if not path.exists():
        if not may_create:
            raise InputError(f"the database has data but {path} is missing; restore it, or set AUTHSRV_SECRET_KEY")
        _create(path)
    key = text.decode_file(files.read(path)).strip()
    if len(key) < 32:
        raise InputError(f"{path} is too short to be a secret key; restore it")
    return key


def _create(path: Path) -> None:
    """Linked into place whole and with mode 0600; of processes that race, the first one's key stands."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            draft.write(secrets.token_hex(32) + "\n")
            draft.flush()
            os.fsync(draft.fileno())
            os.link(draft.name, path)
    except FileExistsError:
        pass
    except OSError as error:
        raise InputError(f"cannot create {path}: {error.strerror}") from None
