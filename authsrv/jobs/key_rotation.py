"""Replacing signing keys: publish, then sign, then retire, so that no valid token ever fails."""

from sqlalchemy import delete, update
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.core import keys
from authsrv.core.db import state
from authsrv.core.db.models import SigningKey
from authsrv.core.instance import Instance
from authsrv.core.keys import Keys
from authsrv.core.records import events
from authsrv.core.settings import MAX_TOKEN_TTL
from authsrv.protocol import jwt

# Verifiers other than the guard cache the key set, commonly for 5 or 10 minutes.
PUBLISHED_AHEAD = 900


def take_turn(db: Session) -> None:
    """Holds a lock until commit, so that replicas change keys one at a time."""
    state.advance(db, "key_changes")


def rotate(db: Session, actor: str, vault: Keys, algorithm: str, delay: float = PUBLISHED_AHEAD) -> str:
    take_turn(db)
    now, signing, alike = clock.now(), keys.current(db, algorithm), SigningKey.algorithm == algorithm
    # A key that is still waiting has signed nothing, and must not take over from this one later.
    db.execute(delete(SigningKey).where(alike, SigningKey.signs_from > max(now, signing.signs_from if signing else 0)))
    retired_by = now + PUBLISHED_AHEAD + MAX_TOKEN_TTL + 2 * jwt.LEEWAY
    db.execute(update(SigningKey).where(alike, SigningKey.expires_at.is_(None)).values(expires_at=retired_by))
    kid = vault.add_signing_key(db, algorithm, delay).kid
    events.audit(db, actor, "key.rotate", kid)
    return kid


def rotate_if_due(db: Session, instance: Instance) -> None:
    def due() -> set[str]:
        newest = (row for row in keys.every(db) if row.expires_at is None)
        return {row.algorithm for row in newest if row.signs_from + instance.settings.key_rotation <= clock.now()}

    if instance.settings.key_rotation and due():
        take_turn(db)
        db.expire_all()
        for algorithm in due():
            rotate(db, events.SERVER, instance.keys, algorithm)
