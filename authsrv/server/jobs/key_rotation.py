"""Rotating signing keys.

A new key is published before it starts to sign, and the old key stays published until its tokens have expired. So no
valid token fails to verify during a rotation.
"""

from sqlalchemy import delete, update
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol.oauth import jwt
from authsrv.server.core import keys
from authsrv.server.core.db import state
from authsrv.server.core.db.models import SigningKey
from authsrv.server.core.instance import Instance
from authsrv.server.core.keys import Keys
from authsrv.server.core.records import events
from authsrv.server.core.settings import MAX_TOKEN_TTL

# Verifiers other than the guard cache the key set, commonly for 5 or 10 minutes.
PUBLISHED_AHEAD = 900


def lock(db: Session) -> None:
    """Take a lock that is held until commit, so that replicas change keys one at a time."""
    state.advance(db, "key_changes")


def rotate(db: Session, actor: str, instance_keys: Keys, algorithm: str, delay: float = PUBLISHED_AHEAD) -> str:
    """Add a key that starts to sign after `delay` seconds, and return its kid. The older keys are set to expire."""
    lock(db)
    now = clock.now()
    current = keys.current(db, algorithm)
    current_signs_from = current.signs_from if current else 0
    same_algorithm = SigningKey.algorithm == algorithm
    # A key that is still waiting has signed nothing, and must not take over from the new key later.
    db.execute(delete(SigningKey).where(same_algorithm, SigningKey.signs_from > max(now, current_signs_from)))
    expires_at = now + PUBLISHED_AHEAD + MAX_TOKEN_TTL + 2 * jwt.LEEWAY
    db.execute(update(SigningKey).where(same_algorithm, SigningKey.expires_at.is_(None)).values(expires_at=expires_at))
    kid = instance_keys.add_signing_key(db, algorithm, delay).kid
    events.audit(db, actor, "key.rotate", kid)
    return kid


def rotate_if_due(db: Session, instance: Instance, now: float) -> None:
    interval = instance.settings.key_rotation
    if not interval or not _algorithms_due(db, now - interval):
        return
    lock(db)
    # Read the keys again, since another replica may have rotated them while we waited for the lock.
    db.expire_all()
    for algorithm in _algorithms_due(db, now - interval):
        rotate(db, events.SERVER, instance.keys, algorithm)


def _algorithms_due(db: Session, cutoff: float) -> set[str]:
    """Return the algorithms whose newest key has been signing since `cutoff` or earlier."""
    newest_keys = [key for key in keys.every(db) if key.expires_at is None]
    return {key.algorithm for key in newest_keys if key.signs_from <= cutoff}
