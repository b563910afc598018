"""Running an operator's action: for real, or as a dry run that says what it would do."""

from collections.abc import Callable
from dataclasses import dataclass, field

from sqlalchemy.orm import Session

from authsrv.access import reconcile
from authsrv.access.change import Change, recording
from authsrv.core.instance import Instance
from authsrv.manage.base.effects import Outcome, effect_of


@dataclass
class Operation:
    """One action under way, in one transaction. Grants are reconciled with whatever it changes when it ends."""

    instance: Instance
    change: Change
    notes: list[str] = field(default_factory=list)
    """What the operator should know, such as a likely mistake."""
    secrets: dict[str, str] = field(default_factory=dict)
    """New secrets, which are shown this once."""

    @property
    def db(self) -> Session:
        return self.change.db

    @property
    def actor(self) -> str:
        return self.change.actor

    def audit(self, action: str, target: str, **details: object) -> None:
        self.change.audit(action, target, **details)

    def set_fields(self, row: object, values: dict[str, object]) -> dict[str, object]:
        """Assign the values to the row, and return those that differ from what it had."""
        changed = {name: value for name, value in values.items() if getattr(row, name) != value}
        for name, value in changed.items():
            setattr(row, name, value)
        return changed


Work = Callable[[Operation], Outcome]


async def perform(instance: Instance, actor: str, work: Work, *, dry_run: bool) -> Outcome:
    """For the server."""
    if not dry_run:
        return await instance.database.write(_commit, instance, actor, work)
    op, outcome = await instance.database.write(_try_out, instance, actor, work)
    return await instance.database.read(_preview, op, outcome)


def perform_now(instance: Instance, actor: str, work: Work, *, dry_run: bool = False) -> Outcome:
    """For the command line: the same, on the calling thread."""
    if not dry_run:
        return instance.database.write_now(lambda db: _commit(db, instance, actor, work))
    op, outcome = instance.database.write_now(lambda db: _try_out(db, instance, actor, work))
    with instance.database.snapshot() as db:
        return _preview(db, op, outcome)


def _record(db: Session, instance: Instance, actor: str, work: Work) -> tuple[Operation, Outcome]:
    with recording(db, actor) as change:
        op = Operation(instance, change)
        return op, work(op)


def _commit(db: Session, instance: Instance, actor: str, work: Work) -> Outcome:
    op, outcome = _record(db, instance, actor, work)
    outcome.effect = effect_of(db, op.change.finish(), op.notes)
    outcome.secrets = op.secrets
    return outcome


def _try_out(db: Session, instance: Instance, actor: str, work: Work) -> tuple[Operation, Outcome]:
    """The first half of a dry run: make the change and roll it back. It judges no grant, so it is short."""
    recorded = _record(db, instance, actor, work)
    db.rollback()
    return recorded


def _preview(db: Session, op: Operation, outcome: Outcome) -> Outcome:
    """The second half, on a snapshot: judge the grants as if the change had been made."""
    outcome.effect = effect_of(db, reconcile.plan(db, op.change.diff), op.notes)
    outcome.dry_run = True
    return outcome
