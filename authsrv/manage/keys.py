"""Managing signing keys."""

from dataclasses import dataclass

from sqlalchemy import delete, update
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.core import events, keys, state
from authsrv.core.keys import Keys
from authsrv.core.models import SigningKey
from authsrv.core.settings import MAX_TOKEN_TTL
from authsrv.oauth import revocation
from authsrv.protocol import jwt
from authsrv.protocol.errors import NotFoundError

# Verifiers other than the guard cache the key set, commonly for 5 or 10 minutes.
PUBLISHED_AHEAD = 900
# Whoever has a leaked key chooses their tokens' expiry, so it stays listed.
_LISTED_FOR = 10 * 365 * 86400


@dataclass(frozen=True)
class KeyInfo:
    kid: str
    algorithm: str
    state: str
    signs_from: float
    expires_at: float | None


def every(db: Session) -> list[KeyInfo]:
    current = keys.signer(db)

    def state_of(row: SigningKey) -> str:
        return "signing" if row is current else "next" if row.signs_from > current.signs_from else "retiring"

    return [
        KeyInfo(row.kid, row.public["alg"], state_of(row), row.signs_from, row.expires_at) for row in keys.every(db)
    ]


def rotate(db: Session, actor: str, vault: Keys, delay: float = PUBLISHED_AHEAD) -> str:
    """Publish, then sign, then retire, so that no valid token ever fails."""
    state.advance(db, "key_changes")  # Its lock makes changes to keys take turns.
    # A key that is still waiting has signed nothing, and must not take over from this one later.
    db.execute(delete(SigningKey).where(SigningKey.signs_from > max(clock.now(), keys.signer(db).signs_from)))
    retired_by = clock.now() + PUBLISHED_AHEAD + MAX_TOKEN_TTL + 2 * jwt.LEEWAY
    db.execute(update(SigningKey).where(SigningKey.expires_at.is_(None)).values(expires_at=retired_by))
    kid = vault.add_signing_key(db, delay).kid
    events.audit(db, actor, "key.rotate", kid)
    return kid


def revoke(db: Session, actor: str, vault: Keys, kid: str) -> None:
    """For a key that has leaked. Its tokens fail at once; clients refresh, and nobody is signed out."""
    state.advance(db, "key_changes")
    row = db.get(SigningKey, kid.strip())
    if row is None:
        raise NotFoundError(f"there is no key {kid!r}; `authsrv key list` shows them")
    is_signing = row is keys.signer(db)
    if is_signing or row.expires_at is None:
        rotate(db, actor, vault, 0 if is_signing else PUBLISHED_AHEAD)
    db.execute(delete(SigningKey).where(SigningKey.kid == row.kid))
    revocation.publish(db, [(row.kid, clock.now() + _LISTED_FOR)])
    events.audit(db, actor, "key.revoke", row.kid)
