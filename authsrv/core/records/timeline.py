"""Storing attempts. They are buffered, bounded and expire, and a stranger's can never push out a user's."""

from collections import Counter, deque
from typing import Any

from sqlalchemy import ColumnElement, delete, select, update
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.core.db.models import Attempt, Step, Tally
from authsrv.core.db.statements import insert_new, upsert
from authsrv.core.records.attempts import Trail

LIFETIME, ANONYMOUS_LIFETIME = 30 * 86400, 86400
MAX_ATTEMPTS, MAX_PER_USER, MAX_ANONYMOUS, MAX_STEPS = 50_000, 200, 1000, 30
_BUFFERED, _ANONYMOUS_BUFFERED = 2000, 30
CONNECTED = "connected"


class Buffer:
    """For the event loop's thread only."""

    def __init__(self) -> None:
        self._known: deque[Trail] = deque(maxlen=_BUFFERED)
        self._anonymous: dict[str, Trail] = {}

    def add(self, trail: Trail) -> None:
        if trail.user:
            self._known.append(trail)
        elif same := self._anonymous.get(trail.steps[-1].reference):
            same.steps[-1].times += 1
        elif len(self._anonymous) < _ANONYMOUS_BUFFERED * (
            2 if trail.steps[-1].reason else 1
        ):  # Refusals have room kept.
            self._anonymous[trail.steps[-1].reference] = trail

    def take(self) -> list[Trail]:
        trails = [*self._anonymous.values(), *self._known]
        self._known.clear()
        self._anonymous.clear()
        return trails


def store(db: Session, trails: list[Trail]) -> None:
    by_attempt: dict[str, list[Trail]] = {}
    for trail in trails:
        by_attempt.setdefault(trail.attempt_id or "", []).append(trail)
    counts: Counter[str] = Counter()
    # Registrations first, so that an attempt in the same batch can take theirs over.
    for attempt_id in sorted(by_attempt, key=lambda one: (by_attempt[one][0].steps[0].name != "registration", one)):
        _store_attempt(db, attempt_id, by_attempt[attempt_id], counts)
    today = int(clock.now() // 86400)
    for kind, count in sorted(counts.items()):
        row = upsert(db, Tally).values(
            key=f"{today} {kind}", day=today, kind=kind, count=count, expires_at=(today + 90) * 86400
        )
        db.execute(row.on_conflict_do_update(index_elements=[Tally.key], set_={"count": Tally.count + count}))
    for user in {trail.user for trail in trails}:
        if user:
            trim(db, MAX_PER_USER, Attempt.user == user)
        else:  # Apart, since anyone can start any number of attempts and leave them.
            for refused in (Attempt.reason.is_not(None), Attempt.reason.is_(None)):
                trim(db, MAX_ANONYMOUS // 2, Attempt.user.is_(None), refused)


def trim(db: Session, keep: int, *which: ColumnElement[bool]) -> None:
    surplus = select(Attempt.id).where(*which).order_by(Attempt.updated_at.desc()).offset(keep)
    db.execute(delete(Attempt).where(Attempt.id.in_(surplus)))


def _store_attempt(db: Session, attempt_id: str, trails: list[Trail], counts: Counter[str]) -> None:
    now = clock.now()
    is_new = insert_new(db, Attempt, id=attempt_id, outcome="unfinished", step="", updated_at=now, expires_at=now)
    attempt = db.get_one(Attempt, attempt_id, with_for_update=True)
    for trail in trails:
        if attempt.user and not trail.user:
            continue  # Anyone who has seen the URL can send it again.
        for name in ("user", "client_id", "resource"):
            setattr(attempt, name, getattr(trail, name) or getattr(attempt, name))
    registration = trails[0].id_for("registration", attempt.client_id or "")
    if is_new and registration != attempt_id and any(noted.name == "request" for noted in trails[0].steps):
        db.execute(update(Step).where(Step.attempt_id == registration).values(attempt_id=attempt_id))
        db.execute(delete(Attempt).where(Attempt.id == registration))
    steps = {step.reference: step for step in db.scalars(select(Step).where(Step.attempt_id == attempt_id))}
    for noted in (noted for trail in trails for noted in trail.steps):
        step = steps.get(noted.reference)
        if step is None:
            known: dict[str, Any] = {"name": noted.name, "reference": noted.reference, "reason": noted.reason}
            step = steps[noted.reference] = Step(attempt_id=attempt_id, first_at=noted.at, at=0, times=0, **known)
            db.add(step)
            # Counted once for each attempt, so that a client which retries all night does not drown the chart.
            if noted.reason or noted.name == "token":
                counts[noted.reason or CONNECTED] += 1
        step.times, step.at, step.facts = step.times + noted.times, max(step.at, noted.at), noted.facts
    db.flush()
    ordered = sorted(steps.values(), key=lambda step: step.at)
    for surplus in [step for step in ordered if step.reason][:-MAX_STEPS]:
        db.delete(surplus)
    last = ordered[-1]
    connected = any(step.name in ("token", "tool call") and not step.reason for step in ordered)
    attempt.outcome = "refused" if last.reason else CONNECTED if connected else "unfinished"
    attempt.step, attempt.reason, attempt.updated_at = last.name, last.reason, last.at
    attempt.expires_at = last.at + (LIFETIME if attempt.user else ANONYMOUS_LIFETIME)
