"""Managing signing keys and the secret key."""

from dataclasses import dataclass

from sqlalchemy import delete
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.access import revocation
from authsrv.core import keys, root_key
from authsrv.core.db import state
from authsrv.core.db.models import SigningKey
from authsrv.core.instance import Instance
from authsrv.core.keys import Keys
from authsrv.core.records import events
from authsrv.jobs import key_rotation
from authsrv.protocol.errors import InputError, NotFoundError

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
    def state_of(row: SigningKey) -> str:
        return (
            "signing"
            if row is keys.current(db, row.algorithm)
            else "next"
            if row.signs_from > clock.now()
            else "retiring"
        )

    return [KeyInfo(row.kid, row.algorithm, state_of(row), row.signs_from, row.expires_at) for row in keys.every(db)]


def rotate(db: Session, actor: str, vault: Keys) -> str:
    """Every algorithm that is in use. Returns the id of the default one's new key."""
    algorithms = sorted({row.algorithm for row in keys.every(db)} | {keys.DEFAULT_ALGORITHM})
    return {one: key_rotation.rotate(db, actor, vault, one) for one in algorithms}[keys.DEFAULT_ALGORITHM]


def revoke(db: Session, actor: str, vault: Keys, kid: str) -> None:
    """For a key that has leaked. Its tokens fail at once; clients refresh, and nobody is signed out."""
    key_rotation.take_turn(db)
    row = db.get(SigningKey, kid.strip())
    if row is None:
        raise NotFoundError(f"there is no key {kid!r}; `authsrv key list` shows them")
    is_signing = row is keys.current(db, row.algorithm)
    if is_signing or row.expires_at is None:
        key_rotation.rotate(db, actor, vault, row.algorithm, 0 if is_signing else key_rotation.PUBLISHED_AHEAD)
    db.execute(delete(SigningKey).where(SigningKey.kid == row.kid))
    revocation.publish(db, [(row.kid, clock.now() + _LISTED_FOR)])
    events.audit(db, actor, "key.revoke", row.kid)


def accept_secret_keys(instance: Instance, actor: str, *secret_keys: str) -> None:
    """Only the wrapping of the root key changes, so running servers and every token go on."""
    with instance.database.transaction() as db:
        state.put(db, root_key.STATE, root_key.wrap(instance.keys.root, *secret_keys))
        events.audit(db, actor, "secret_key.accept", " ".join(map(root_key.fingerprint, secret_keys)))


def rotate_generated_secret_key(instance: Instance, actor: str) -> None:
    """In three steps, after each of which the file's key opens the database, whenever a crash may come."""
    if instance.settings.secret_key is not None:
        raise InputError("you supply the secret key, so make a new one yourself and pass it with --new-key-file")
    old, new = root_key.secret_key(instance.settings), root_key.new_secret_key()
    accept_secret_keys(instance, actor, old, new)
    root_key.save(root_key.key_file(instance.settings), new, replace=True)
    accept_secret_keys(instance, actor, new)
