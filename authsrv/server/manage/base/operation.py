"""Running an operator's action: for real, or as a dry run that says what it would do."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, TypeVar

from sqlalchemy.orm import Session

from authsrv.protocol import text
from authsrv.protocol.errors import InputError
from authsrv.server.access import reconcile
from authsrv.server.access.change import Change, recording
from authsrv.server.core.db.database import FetchFirst
from authsrv.server.core.db.locks import hold_off_other_admins
from authsrv.server.core.db.models import Client, Resource, User
from authsrv.server.core.instance import Instance
from authsrv.server.core.records import events
from authsrv.server.core.records.differences import Difference
from authsrv.server.manage.base.effects import Forecast, Outcome, UpstreamFindings, effect_of

T = TypeVar("T")
_MAX_SUMMARY = 1500  # The command line cuts an error at 2,000 characters.


@dataclass(frozen=True)
class Invocation:
    """What stays the same when an action's transaction is run again."""

    instance: Instance
    actor: str
    work: "Work"
    is_dry_run: bool
    is_confirmed: bool
    """The operator accepts whatever the action must have confirmed."""
    fetched: dict[Hashable, Any] = field(default_factory=dict)


@dataclass
class Operation:
    """One action under way, in one transaction. Grants are reconciled with whatever it changes when it ends."""

    invocation: Invocation
    change: Change
    notes: list[str] = field(default_factory=list)
    """What the operator should know, such as a likely mistake."""
    secrets: dict[str, str] = field(default_factory=dict)
    """New secrets, which are shown this once."""
    diff: list[Difference] = field(default_factory=list)
    upstreams: list[UpstreamFindings] = field(default_factory=list)
    lost_secret: str = ""
    """Why a stored secret has been erased with no new one given. The console asks for it; elsewhere this is a note."""
    to_confirm: list[str] = field(default_factory=list)
    may_be_repeat: bool = False
    """What it adds exists already, as when a form is sent again. The console asks first; elsewhere there is a note."""
    listed_in_file: set[tuple[str, Hashable]] = field(default_factory=set)
    """When a file is applied: the table and the key of each entry so far."""
    last_steps: dict[object, Callable[[], None]] = field(default_factory=dict)
    """Work to be done once for each key, however many of the action's changes call for it."""
    preview_notes: list[Callable[[Session], Forecast | None]] = field(default_factory=list)
    """Notes that only a dry run gives. They read much, so they are made on a snapshot, and hold up no token."""

    @property
    def instance(self) -> Instance:
        return self.invocation.instance

    @property
    def db(self) -> Session:
        return self.change.db

    @property
    def actor(self) -> str:
        return self.change.actor

    def audit(self, action: str, target: str, **details: object) -> None:
        self.change.audit(action, target, **details)

    def require_confirmation(self, consequence: str, *, is_gravest: bool = False) -> None:
        """Have the action refused, with these words, unless the operator has confirmed it.

        The gravest consequence is named first, since a refusal may lack the room for all.
        """
        self.to_confirm.insert(0 if is_gravest else len(self.to_confirm), consequence)
        self.notes.append(consequence)

    def note_repeat(self, what_exists: str) -> None:
        self.may_be_repeat = True
        self.notes.append(f"{what_exists} This adds a second one.")

    def changed(self, action: str, target: str, difference: Difference, /, **details: object) -> None:
        """Put a difference into the outcome and the audit log, unless it is empty."""
        self.show(difference)
        events.audit_change(self.db, self.actor, action, target, difference, **details)

    def show(self, difference: Difference) -> None:
        """Put a difference that is audited elsewhere into the outcome."""
        if not difference.is_empty:
            self.diff.append(difference)

    def delete(
        self, row: User | Client | Resource, why: str, target: str, removal: Difference, **details: object
    ) -> None:
        """Delete a row that has grants, once they are revoked."""
        self.show(removal)
        self.change.delete(row, why, f"{removal.kind}.remove", target, **details, changes=removal.for_audit())

    def fetch(self, key: Hashable, from_network: Callable[[], Awaitable[T]]) -> T:
        """Return what `from_network` gives, or raise its InputError. It runs once for each key, and must use no row.

        The first call leaves the transaction, and the whole action then runs again.
        """
        fetched = self.invocation.fetched

        async def fetch_and_keep() -> None:
            try:
                fetched[key] = await from_network()
            except InputError as error:
                fetched[key] = error

        if key not in fetched:
            raise FetchFirst(fetch_and_keep)
        if isinstance(fetched[key], InputError):
            raise fetched[key]
        result: T = fetched[key]
        return result

    def set_fields(self, row: object, values: dict[str, object]) -> dict[str, object]:
        """Assign the values to the row, and return those that differ from what it had."""
        changed = {name: value for name, value in values.items() if getattr(row, name) != value}
        for name, value in changed.items():
            setattr(row, name, value)
        return changed


Work = Callable[[Operation], Outcome]


async def perform(instance: Instance, actor: str, work: Work, *, dry_run: bool, confirmed: bool) -> Outcome:
    """For the server."""
    invocation = Invocation(instance, actor, work, dry_run, confirmed)
    if not dry_run:
        return await instance.database.write(_commit, invocation)
    op, outcome = await instance.database.write(_try_out, invocation)
    return await instance.database.read(_preview, op, outcome)


def perform_now(
    instance: Instance, actor: str, work: Work, *, dry_run: bool = False, confirmed: bool = False
) -> Outcome:
    """For the command line: the same, on the calling thread."""
    invocation = Invocation(instance, actor, work, dry_run, confirmed)
    if not dry_run:
        return _write_now(_commit, invocation)
    op, outcome = _write_now(_try_out, invocation)
    with instance.database.snapshot() as db:
        return _preview(db, op, outcome)


def _write_now(write: Callable[[Session, Invocation], T], invocation: Invocation) -> T:
    while True:
        try:
            return invocation.instance.database.write_now(lambda db: write(db, invocation))
        except FetchFirst as interruption:
            asyncio.run(interruption.run())


def _record(db: Session, invocation: Invocation) -> tuple[Operation, Outcome]:
    hold_off_other_admins(db)
    with recording(db, invocation.actor) as change:
        op = Operation(invocation, change)
        outcome = invocation.work(op)
        while op.last_steps:  # A step may add another.
            op.last_steps.pop(next(iter(op.last_steps)))()
        outcome.diff = op.diff
        outcome.upstreams = op.upstreams
        if op.lost_secret:
            op.notes.append(f"{op.lost_secret} It has none now.")
        return op, outcome


def _commit(db: Session, invocation: Invocation) -> Outcome:
    op, outcome = _record(db, invocation)
    if op.to_confirm and not invocation.is_confirmed:
        how = "To go ahead, confirm it: with --confirm, or in the API with ?confirm=true"
        raise InputError(f"nothing was changed. {_summarize(op.to_confirm)} {how}")
    outcome.effect = effect_of(db, op.change.finish(), op.notes)
    outcome.secrets = op.secrets
    return outcome


def _summarize(consequences: list[str]) -> str:
    """As many as fit in an error, and the number of the rest."""
    lengths = accumulate(len(consequence) + 1 for consequence in consequences)
    fitting = max(1, sum(length <= _MAX_SUMMARY for length in lengths))
    summary = text.clean(" ".join(consequences[:fitting]), _MAX_SUMMARY)
    if rest := len(consequences) - fitting:
        summary += f" A dry run lists these and {text.count(rest, 'more consequence')}."
    return summary


def _try_out(db: Session, invocation: Invocation) -> tuple[Operation, Outcome]:
    """The first half of a dry run: make the change and roll it back. It judges no grant, so it is short."""
    recorded = _record(db, invocation)
    db.rollback()
    return recorded


def _preview(db: Session, op: Operation, outcome: Outcome) -> Outcome:
    """The second half, on a snapshot: judge the grants as if the change had been made."""
    forecasts = list(filter(None, (make_note(db) for make_note in op.preview_notes)))
    notes = [*(forecast.words for forecast in forecasts), *op.notes]
    outcome.headlines = [forecast.words for forecast in forecasts if forecast.has_effect]
    outcome.effect = effect_of(db, reconcile.plan(db, op.change.diff), notes)
    outcome.dry_run = True
    outcome.needs_confirming = bool(op.to_confirm)
    return outcome
