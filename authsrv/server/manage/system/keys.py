"""Signing keys, and the secret key."""

from pathlib import Path
from typing import Literal

from sqlalchemy import delete
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol.errors import InputError, NotFoundError
from authsrv.server.access import revocation
from authsrv.server.core import keys, root_key
from authsrv.server.core.db import state
from authsrv.server.core.db.models import SigningKey
from authsrv.server.core.instance import Instance
from authsrv.server.core.records import events
from authsrv.server.jobs import key_rotation
from authsrv.server.manage.base import listing
from authsrv.server.manage.base.effects import Outcome
from authsrv.server.manage.base.inputs import ById, Nothing
from authsrv.server.manage.base.kind import Kind
from authsrv.server.manage.base.listing import Listing, Moment, Page, Search, View
from authsrv.server.manage.base.operation import Operation

# Whoever has a leaked key chooses their tokens' expiry, so a revoked key stays on the list for good.
_LISTED_FOR = 10 * 365 * 86400


class SigningKeyView(View):
    kid: str
    algorithm: str
    state: Literal["next", "signing", "retiring"]
    signs_from: Moment
    expires_at: Moment | None


def every(db: Session) -> list[SigningKeyView]:
    def state_of(key: SigningKey) -> Literal["next", "signing", "retiring"]:
        if key is keys.current(db, key.algorithm):
            return "signing"
        return "next" if key.signs_from > clock.now() else "retiring"

    return [
        SigningKeyView(
            kid=key.kid,
            algorithm=key.algorithm,
            state=state_of(key),
            signs_from=key.signs_from,
            expires_at=key.expires_at,
        )
        for key in keys.every(db)
    ]


def _search(db: Session, search: Search) -> Page[SigningKeyView]:
    return listing.page_in_memory(SigningKeyView, every(db), search)


KIND = Kind("signing-keys", "The keys that sign tokens, and the secret key.", Listing(SigningKeyView, _search, ""))


@KIND.action("rotate", "Rotate the signing key")
def rotate(op: Operation, given: Nothing) -> Outcome:
    """Publish a new key, which signs from 15 minutes on. No valid token fails."""
    in_use = sorted({key.algorithm for key in keys.every(op.db)} | {keys.DEFAULT_ALGORITHM})
    new_kids = {algorithm: key_rotation.rotate(op.db, op.actor, op.instance.keys, algorithm) for algorithm in in_use}
    kid = new_kids[keys.DEFAULT_ALGORITHM]
    doing = "Publishing a new key, which signs from 15 minutes on, fails no token and"
    return Outcome(doing, id=kid, record={"kid": kid}, advice="It is published now, and signs from 15 minutes on.")


@KIND.action_on(
    ById,
    "revoke",
    "Revoke the signing key",
    "Revoking the key voids every access token that it signed, so that clients refresh, and",
)
def revoke(op: Operation, kid: str) -> None:
    """Withdraw a leaked key. Guards refuse its tokens within 2 seconds, and clients refresh."""
    key_rotation.lock(op.db)
    key = op.db.get(SigningKey, kid.strip())
    if key is None:
        raise NotFoundError(f"there is no key {kid!r}; `authsrv key list` shows them")
    if key is keys.current(op.db, key.algorithm):
        key_rotation.rotate(op.db, op.actor, op.instance.keys, key.algorithm, 0)
    elif key.expires_at is None:  # It was to be the next one.
        key_rotation.rotate(op.db, op.actor, op.instance.keys, key.algorithm)
    op.db.execute(delete(SigningKey).where(SigningKey.kid == key.kid))
    revocation.publish(op.db, key.kid, clock.now() + _LISTED_FOR)
    op.audit("key.revoke", key.kid)


def accept_secret_keys(instance: Instance, actor: str, *secret_keys: str) -> None:
    """Make these the secret keys that open the database. Running servers and every token go on working."""
    with instance.database.transaction() as db:
        state.put(db, root_key.STATE, root_key.wrap(instance.keys.root, *secret_keys))
        events.audit(db, actor, "secret_key.accept", " ".join(map(root_key.fingerprint, secret_keys)))


def rotate_generated_secret_key(instance: Instance, actor: str) -> Path:
    """Replace the key file, and return where the old key is kept for earlier backups.

    After each step the file's key opens the database, so a crash is safe.
    """
    if instance.settings.secret_key is not None:
        raise InputError("you supply the secret key, so make a new one yourself and pass it with --new-key-file")
    old = root_key.secret_key(instance.settings)
    new = root_key.new_secret_key()
    key_file = root_key.key_file(instance.settings)
    kept = key_file.with_name(f"{key_file.name}.{root_key.fingerprint(old)}")
    root_key.save(kept, old, replace=True)
    accept_secret_keys(instance, actor, old, new)
    root_key.save(key_file, new, replace=True)
    accept_secret_keys(instance, actor, new)
    return kept
