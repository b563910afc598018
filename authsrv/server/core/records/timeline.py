"""Storing attempts and their steps.

Attempts are buffered in memory, written in batches, limited in number, and expire. Anonymous attempts have quotas of
their own, so that they can never push out a user's.
"""

from collections import Counter, deque

from sqlalchemy import ColumnElement, delete, select, update
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.server.core.db.models import Attempt, AttemptStep, Tally
from authsrv.server.core.db.statements import among, dialect_insert, insert_new
from authsrv.server.core.records.attempts import RecordedStep, Trail

LIFETIME = 30 * 86400
ANONYMOUS_LIFETIME = 86400
TALLY_LIFETIME_DAYS = 90
MAX_ATTEMPTS = 50_000
MAX_PER_USER = 200
MAX_ANONYMOUS = 1000
MAX_REFUSED_STEPS = 30
_MAX_BUFFERED = 2000
_MAX_BUFFERED_ANONYMOUS = 30
CONNECTED = "connected"


class Buffer:
    """Holds trails until the next batch is written. Use it only on the event loop's thread."""

    def __init__(self) -> None:
        self._with_user: deque[Trail] = deque(maxlen=_MAX_BUFFERED)
        self._anonymous: dict[str, Trail] = {}

    def add(self, trail: Trail) -> None:
        if trail.user:
            self._with_user.append(trail)
            return
        last_step = trail.steps[-1]
        if earlier := self._anonymous.get(last_step.reference):
            earlier.steps[-1].times += 1
            return
        capacity = _MAX_BUFFERED_ANONYMOUS
        if last_step.reason:
            capacity *= 2  # Refusals get extra room, so that successful requests cannot crowd them out.
        if len(self._anonymous) < capacity:
            self._anonymous[last_step.reference] = trail

    def take(self) -> list[Trail]:
        """Empty the buffer, and return what it held."""
        trails = [*self._anonymous.values(), *self._with_user]
        self._with_user.clear()
        self._anonymous.clear()
        return trails


def store(db: Session, trails: list[Trail]) -> None:
    """Write a batch of trails, update the daily tallies and enforce the quotas."""
    by_attempt = _group_by_attempt(db, trails)

    def registrations_first(attempt_id: str) -> tuple[bool, str]:
        """A registration is stored first, so that a later attempt in the same batch can adopt its steps."""
        first_step = by_attempt[attempt_id][0].steps[0]
        return first_step.name != "registration", attempt_id

    counts: Counter[str] = Counter()
    for attempt_id in sorted(by_attempt, key=registrations_first):
        _store_attempt(db, attempt_id, by_attempt[attempt_id], counts)
    _add_to_tallies(db, counts)
    for user in {trail.user for trail in trails}:
        if user:
            trim(db, MAX_PER_USER, Attempt.user == user)
        else:
            # Refused attempts have their own quota, since anyone can start any number of attempts and abandon them.
            trim(db, MAX_ANONYMOUS // 2, Attempt.user.is_(None), Attempt.reason.is_not(None))
            trim(db, MAX_ANONYMOUS // 2, Attempt.user.is_(None), Attempt.reason.is_(None))


def _group_by_attempt(db: Session, trails: list[Trail]) -> dict[str, list[Trail]]:
    """An attempt is one user's. Whoever else opens the same URL, as after switching accounts, gets their own."""
    ids = {trail.attempt_id for trail in trails if trail.attempt_id}
    owners = dict(db.execute(select(Attempt.id, Attempt.user).where(among(db, Attempt.id, ids))).all())
    by_attempt: dict[str, list[Trail]] = {}
    for trail in trails:
        attempt_id = trail.attempt_id or ""
        owners[attempt_id] = owners.get(attempt_id) or trail.user
        if trail.user and trail.user != owners[attempt_id]:
            attempt_id = trail.id_for(attempt_id, trail.user)
        by_attempt.setdefault(attempt_id, []).append(trail)
    return by_attempt


def trim(db: Session, keep: int, *conditions: ColumnElement[bool]) -> None:
    """Delete all but the `keep` newest of the attempts that meet the conditions."""
    surplus = select(Attempt.id).where(*conditions).order_by(Attempt.updated_at.desc()).offset(keep)
    db.execute(delete(Attempt).where(Attempt.id.in_(surplus)))


def _add_to_tallies(db: Session, counts: Counter[str]) -> None:
    today = int(clock.now() // 86400)
    expires_at = (today + TALLY_LIFETIME_DAYS) * 86400
    for kind, count in sorted(counts.items()):
        insert = dialect_insert(db, Tally).values(
            key=f"{today} {kind}", day=today, kind=kind, count=count, expires_at=expires_at
        )
        db.execute(insert.on_conflict_do_update(index_elements=[Tally.key], set_={"count": Tally.count + count}))


def _store_attempt(db: Session, attempt_id: str, trails: list[Trail], counts: Counter[str]) -> None:
    now = clock.now()
    is_new = insert_new(db, Attempt, id=attempt_id, outcome="unfinished", step="", updated_at=now, expires_at=now)
    attempt = db.get_one(Attempt, attempt_id, with_for_update=True)
    for trail in trails:
        if attempt.user and not trail.user:
            continue  # Anyone who has seen the URL can send it again, and must not relabel a user's attempt.
        attempt.user = trail.user or attempt.user
        attempt.client_id = trail.client_id or attempt.client_id
        attempt.resource = trail.resource or attempt.resource
    if is_new:
        _adopt_registration(db, attempt, trails[0])
    recorded_steps = [step for trail in trails for step in trail.steps]
    is_check = all(trail.is_check for trail in trails)
    attempt.is_check = is_check and (is_new or attempt.is_check) and not attempt.user
    steps = _merge_steps(db, attempt_id, recorded_steps, Counter() if is_check else counts)
    refused_steps = [step for step in steps if step.reason]
    for surplus in refused_steps[:-MAX_REFUSED_STEPS]:
        db.delete(surplus)
    last = steps[-1]
    attempt.outcome = _outcome(steps)
    attempt.step = last.name
    attempt.reason = last.reason
    attempt.updated_at = last.at
    attempt.expires_at = last.at + (LIFETIME if attempt.user else ANONYMOUS_LIFETIME)


def _adopt_registration(db: Session, attempt: Attempt, first_trail: Trail) -> None:
    """Move the steps of a client's registration into the attempt that makes its first authorization request."""
    registration_id = first_trail.id_for("registration", attempt.client_id or "")
    if registration_id != attempt.id and any(step.name == "request" for step in first_trail.steps):
        db.execute(update(AttemptStep).where(AttemptStep.attempt_id == registration_id).values(attempt_id=attempt.id))
        db.execute(delete(Attempt).where(Attempt.id == registration_id))


def _merge_steps(
    db: Session, attempt_id: str, recorded_steps: list[RecordedStep], counts: Counter[str]
) -> list[AttemptStep]:
    """Merge new steps with the stored ones, and return them all, oldest first. New outcomes are added to `counts`."""
    steps = {
        step.reference: step for step in db.scalars(select(AttemptStep).where(AttemptStep.attempt_id == attempt_id))
    }
    for recorded in recorded_steps:
        step = steps.get(recorded.reference)
        if step is None:
            step = AttemptStep(
                attempt_id=attempt_id,
                name=recorded.name,
                reference=recorded.reference,
                reason=recorded.reason,
                first_at=recorded.at,
                at=0,
                times=0,
            )
            steps[recorded.reference] = step
            db.add(step)
            # Repeats are not counted, so that a client which retries all night does not dominate the chart.
            if recorded.reason or recorded.name == "token":
                counts[recorded.reason or CONNECTED] += 1
        step.times += recorded.times
        step.at = max(step.at, recorded.at)
        step.facts = recorded.facts
    db.flush()
    return sorted(steps.values(), key=lambda step: step.at)


def _outcome(steps: list[AttemptStep]) -> str:
    if steps[-1].reason:
        return "refused"
    if any(step.name in ("token", "tool call") and not step.reason for step in steps):
        return CONNECTED
    return "unfinished"
