"""MACs, encryption and signing keys."""

import functools
import json
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache, cachedmethod
from joserfc import jws
from joserfc.jwk import ECKey, RSAKey
from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import jsontext, secret
from authsrv.protocol.oauth import jwt
from authsrv.server.core import root_key
from authsrv.server.core.db import prepared
from authsrv.server.core.db.models import SigningKey
from authsrv.server.core.settings import Settings

DEFAULT_ALGORITHM = "ES256"

_CURRENT_KID = (
    select(SigningKey.kid)
    .where(SigningKey.algorithm == bindparam("algorithm"), SigningKey.signs_from <= bindparam("now"))
    .order_by(SigningKey.signs_from.desc())
    .limit(1)
)


@functools.lru_cache(32)
def _header(token_type: str, algorithm: str, kid: str | None) -> str:
    return secret.encode(jsontext.dumps({"typ": token_type, "alg": algorithm, "kid": kid}))


@dataclass(frozen=True)
class Signer:
    key: jwt.Key
    algorithm: Any

    def sign(self, token_type: str, claims: jwt.Claims) -> str:
        """joserfc makes the signature. Its JWT layer is skipped, as it would check our own header anew each time."""
        signed = f"{_header(token_type, self.algorithm.name, self.key.kid)}.{secret.encode(jsontext.dumps(claims))}"
        return f"{signed}.{secret.encode(self.algorithm.sign(signed.encode(), self.key))}"


class Keys:
    def __init__(self, db: Session, settings: Settings) -> None:
        """Open the stored keys, making them if the database is new."""
        self.root, self.are_new = root_key.open_or_create(db, settings)
        self._mac_key = root_key.derive(self.root, "mac")
        self._encryption_key = root_key.derive(self.root, "encryption")
        self._signers: LRUCache[str, Signer] = LRUCache(16)
        self._lock = threading.Lock()
        if self.are_new:
            self.add_signing_key(db)

    def encrypt(self, plain: bytes, place: str) -> str:
        return root_key.encrypt(self._encryption_key, plain, place)

    def decrypt(self, encrypted: str, place: str) -> bytes:
        return root_key.decrypt(self._encryption_key, encrypted, place)

    def mac(self, purpose: str, *parts: str) -> str:
        """Needs both the database and the secret key, so that neither alone can forge a token."""
        return secret.mac(self._mac_key, purpose, *parts)

    def add_signing_key(self, db: Session, algorithm: str = DEFAULT_ALGORITHM, delay: float = 0) -> SigningKey:
        kid = secret.new_id()
        members: Any = {"kid": kid, "alg": algorithm, "use": "sig"}
        key = RSAKey.generate_key(2048, members) if algorithm == "RS256" else ECKey.generate_key("P-256", members)
        row = SigningKey(
            kid=kid,
            algorithm=algorithm,
            public=key.as_dict(private=False),
            private_encrypted=self.encrypt(json.dumps(key.as_dict(private=True)).encode(), f"signing key {kid}"),
            signs_from=clock.now() + delay,
        )
        db.add(row)
        db.flush()
        return row

    def find_signer(self, db: Session, algorithm: str) -> Signer | None:
        """The key that signs now, if the algorithm has one. It writes nothing."""
        rows = prepared.run(db, _CURRENT_KID, algorithm=algorithm, now=clock.now())
        return self._load(db, rows[0][0]) if rows else None

    def signer(self, db: Session, algorithm: str = DEFAULT_ALGORITHM) -> Signer:
        """The key that signs now. The first token under an algorithm makes its key."""
        if signer := self.find_signer(db, algorithm):
            return signer
        row = current(db, algorithm) or self.add_signing_key(db, algorithm)
        return self._load(db, row.kid)

    @cachedmethod(lambda self: self._signers, key=lambda _, db, kid: kid, lock=lambda self: self._lock)
    def _load(self, db: Session, kid: str) -> Signer:
        row = db.get_one(SigningKey, kid)
        key = jwt.import_key(json.loads(self.decrypt(row.private_encrypted, f"signing key {kid}")))
        return Signer(key, jws.JWSRegistry(algorithms=[row.algorithm]).get_alg(row.algorithm))


def every(db: Session) -> Sequence[SigningKey]:
    return db.scalars(select(SigningKey).order_by(SigningKey.signs_from.desc())).all()


def current(db: Session, algorithm: str) -> SigningKey | None:
    """The newest key whose time has come, or else the one whose time comes first."""
    rows = [row for row in every(db) if row.algorithm == algorithm]
    return next((row for row in rows if row.signs_from <= clock.now()), rows[-1] if rows else None)


def published(db: Session) -> list[dict[str, Any]]:
    return [row.public for row in every(db)]
