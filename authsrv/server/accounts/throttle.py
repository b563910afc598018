"""Throttling guesses at passwords and codes.

Each try is counted in the database before it is checked, so parallel tries cannot get past the limit.
"""

import math
from dataclasses import dataclass
from typing import Literal

from sqlalchemy import delete, update
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import text
from authsrv.protocol.errors import Refusal
from authsrv.server.core.db.models import Throttle
from authsrv.server.core.db.statements import dialect_insert
from authsrv.server.core.keys import Keys

FAMILIAR_FOR = 90 * 86400
"""For this many seconds after a user signs in from a network, it is a familiar network for that user."""


@dataclass(frozen=True)
class Counter:
    """The limits for one row of the throttle table. Times are in seconds."""

    key: str
    free_tries: int
    """After this many tries, each try must wait twice as long as the one before, up to `longest_wait`."""
    longest_wait: int
    forgiven_per_hour: int = 0
    """The count falls by this much each hour."""
    forgotten_after: int = 3600
    """The count returns to zero after this long without a try."""


@dataclass(frozen=True)
class PasswordCounters:
    network: Counter
    account_and_network: Counter
    account: Counter
    familiar_key: str
    """The key of the row that records that this user has signed in from this network."""


def password_counters(keys: Keys, name_key: str, network: str) -> PasswordCounters:
    # The keys are MACs because people type passwords into the name field. The account's counter has the shortest wait,
    # so that a stranger who guesses at an account mostly delays themselves and not its owner.
    return PasswordCounters(
        network=Counter(keys.mac("throttle address", network), free_tries=100, longest_wait=60, forgiven_per_hour=30),
        account_and_network=Counter(keys.mac("throttle pair", name_key, network), free_tries=10, longest_wait=900),
        account=Counter(keys.mac("throttle account", name_key), free_tries=30, longest_wait=30),
        familiar_key=keys.mac("throttle familiar", name_key, network),
    )


def count_password_try(db: Session, counters: PasswordCounters) -> None:
    familiar = db.get(Throttle, counters.familiar_key)
    if familiar and familiar.expires_at > clock.now():
        # Strangers' guesses at an account do not delay its owner on a network where they have signed in before.
        count(db, "password", counters.network, counters.account_and_network)
    else:
        count(db, "password", counters.network, counters.account_and_network, counters.account)


def count(db: Session, guessed: Literal["password", "code"], *counters: Counter) -> None:
    """Add one try to each counter, or refuse if any of them still demands a wait.

    The refusal rolls the transaction back, so trying too early never lengthens the wait.
    """
    now = clock.now()
    for counter in counters:
        row = _lock_row(db, counter, now)
        tries = _current_tries(row, counter, now)
        if tries >= counter.free_tries:
            wait = row.last_try_at + _backoff(counter, tries) - now
            if wait > 0:
                raise Refusal(
                    "temporarily_unavailable",
                    f"Too many wrong {guessed}s. Try again in {text.describe_duration(wait)}.",
                    reason="password throttled" if guessed == "password" else "code throttled",
                    remedy="The wait ends by itself. If the user did not try, someone is guessing.",
                    status=429,
                    retry_after=math.ceil(wait),
                )
        row.tries = tries + 1
        row.last_try_at = now
        row.expires_at = now + counter.forgotten_after


def _lock_row(db: Session, counter: Counter, now: float) -> Throttle:
    """Return the counter's row, locked. Create it if there is none."""
    insert = dialect_insert(db, Throttle).values(key=counter.key, tries=0, last_try_at=now, expires_at=now)
    # The update changes nothing. It is there to lock and return a row that already exists.
    insert_or_lock = insert.on_conflict_do_update(index_elements=[Throttle.key], set_={"key": counter.key})
    return db.scalars(insert_or_lock.returning(Throttle)).one()


def _current_tries(row: Throttle, counter: Counter, now: float) -> float:
    if row.expires_at <= now:
        return 0
    forgiven = counter.forgiven_per_hour * (now - row.last_try_at) / 3600
    return max(0, row.tries - forgiven)


def _backoff(counter: Counter, tries: float) -> float:
    """Return the seconds that must pass between two tries: 4 once the free tries are used, then 8, and so on."""
    exponent = min(tries - counter.free_tries + 2, 20)
    return min(2**exponent, counter.longest_wait)


def refund(db: Session, *counters: Counter) -> None:
    """Take back the try that was just counted."""
    counted = update(Throttle).where(Throttle.key.in_([counter.key for counter in counters]), Throttle.tries > 0)
    db.execute(counted.values(tries=Throttle.tries - 1))


def reset(db: Session, *counters: Counter) -> None:
    db.execute(delete(Throttle).where(Throttle.key.in_([counter.key for counter in counters])))


def record_right_password(db: Session, counters: PasswordCounters) -> None:
    """Reset the account's counters, and remember the network as familiar."""
    # The network gets only this try back. Otherwise, signing in to one account would erase guesses at the others.
    refund(db, counters.network)
    reset(db, counters.account_and_network, counters.account)
    expires_at = clock.now() + FAMILIAR_FOR
    insert = dialect_insert(db, Throttle).values(
        key=counters.familiar_key, tries=0, last_try_at=0, expires_at=expires_at
    )
    db.execute(insert.on_conflict_do_update(index_elements=[Throttle.key], set_={"expires_at": expires_at}))
