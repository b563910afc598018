"""Slowing guesses. Tries are counted in the database, before they are checked, so parallel ones cannot slip by."""

import math
from dataclasses import dataclass
from typing import Literal

from sqlalchemy import delete, update
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.core.db.models import Throttle
from authsrv.core.db.statements import upsert
from authsrv.core.keys import Keys
from authsrv.protocol import text
from authsrv.protocol.errors import Refusal

FAMILIAR_FOR = 90 * 86400


@dataclass(frozen=True)
class Counter:
    key: str
    free_tries: int
    longest_wait: int
    forgiven_per_hour: int = 0
    forgotten_after: int = 3600


@dataclass(frozen=True)
class Counters:
    address: Counter
    pair: Counter
    account: Counter
    familiar: str
    """The key of a row that says: this user has signed in from this network."""


def counters(keys: Keys, name_key: str, network: str) -> Counters:
    # Keyed by MAC because people type passwords into the name field. The account's own wait is the shortest, so that
    # a stranger who guesses at it mostly delays themselves.
    return Counters(
        address=Counter(keys.mac("throttle address", network), free_tries=100, longest_wait=60, forgiven_per_hour=30),
        pair=Counter(keys.mac("throttle pair", name_key, network), free_tries=10, longest_wait=900),
        account=Counter(keys.mac("throttle account", name_key), free_tries=30, longest_wait=30),
        familiar=keys.mac("throttle familiar", name_key, network),
    )


def count_try(db: Session, counters: Counters) -> None:
    # Strangers' guesses at an account do not delay its owner at a place where they have signed in before.
    familiar = db.get(Throttle, counters.familiar)
    is_familiar = familiar and familiar.expires_at > clock.now()
    count(db, "password", counters.address, counters.pair, *([] if is_familiar else [counters.account]))


def count(db: Session, guessed: Literal["password", "code"], *counters: Counter) -> None:
    """A refusal rolls the counts back, so trying too early never lengthens the wait."""
    now = clock.now()
    for counter in counters:
        insert = upsert(db, Throttle).values(key=counter.key, tries=0, last_try_at=now, expires_at=now)
        locked = insert.on_conflict_do_update(index_elements=[Throttle.key], set_={"key": counter.key})
        row = db.scalars(locked.returning(Throttle)).one()
        tries = (
            max(0, row.tries - counter.forgiven_per_hour * (now - row.last_try_at) / 3600)
            if row.expires_at > now
            else 0
        )
        if tries >= counter.free_tries:
            wait = row.last_try_at + min(2 ** min(tries - counter.free_tries + 2, 20), counter.longest_wait) - now
            if wait > 0:
                raise Refusal(
                    "temporarily_unavailable",
                    f"Too many wrong {guessed}s. Try again in {text.span(wait)}.",
                    reason="password throttled" if guessed == "password" else "code throttled",
                    remedy="The wait ends by itself. If the user did not try, someone is guessing.",
                    status=429,
                    retry_after=math.ceil(wait),
                )
        row.tries, row.last_try_at, row.expires_at = tries + 1, now, now + counter.forgotten_after


def refund(db: Session, *counters: Counter) -> None:
    """Take back the try that was just counted."""
    mine = update(Throttle).where(Throttle.key.in_([counter.key for counter in counters]), Throttle.tries > 0)
    db.execute(mine.values(tries=Throttle.tries - 1))


def forget(db: Session, *counters: Counter) -> None:
    db.execute(delete(Throttle).where(Throttle.key.in_([counter.key for counter in counters])))


def forgive(db: Session, counters: Counters) -> None:
    """The address gets only this try back: one good account must not pay for guesses at the others."""
    refund(db, counters.address)
    forget(db, counters.pair, counters.account)
    until = {"expires_at": clock.now() + FAMILIAR_FOR}
    insert = upsert(db, Throttle).values(key=counters.familiar, tries=0, last_try_at=0, **until)
    db.execute(insert.on_conflict_do_update(index_elements=[Throttle.key], set_=until))
