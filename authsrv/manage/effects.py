"""What a change does to those who are connected. A dry run makes the change, reads this, and rolls back."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field, computed_field
from sqlalchemy import ColumnElement, or_, select
from sqlalchemy.orm import Session

from authsrv.access import revocation
from authsrv.access.reconcile import reconcile
from authsrv.clients import rulebook
from authsrv.core.db.models import Client, Grant, Resource, ReviewRequest
from authsrv.protocol import text
from authsrv.protocol.policy import Subject, Verdict

_BATCH = 500


@dataclass(frozen=True)
class VerdictChange:
    client_id: str
    name: str
    resource: str | None
    before: Verdict
    after: Verdict


@dataclass
class Effect:
    grants_ended: int = 0
    grants_narrowed: int = 0
    users_cut_off: int = 0
    clients: list[VerdictChange] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._users: set[str] = set()

    @classmethod
    def of(cls, ended: Sequence[Grant], narrowed: Sequence[Grant] = ()) -> "Effect":
        effect = cls(len(ended), len(narrowed))
        effect._users = {grant.user_id for grant in ended if grant.user_id}
        effect.users_cut_off = len(effect._users)
        return effect

    def add(self, other: "Effect") -> None:
        self._users |= other._users
        self.users_cut_off = len(self._users)
        self.grants_ended += other.grants_ended
        self.grants_narrowed += other.grants_narrowed
        self.clients += other.clients
        self.notes += other.notes

    def __str__(self) -> str:
        ends = f"ends {text.count(self.grants_ended, 'grant')} of {text.count(self.users_cut_off, 'user')}"
        narrows = f", and takes scopes from {text.count(self.grants_narrowed, 'grant')}"
        return (ends if self.grants_ended else "ends no grant") + (narrows if self.grants_narrowed else "")


@dataclass
class Outcome:
    """What an action did or, in a dry run, would do."""

    doing: Annotated[str, Field(exclude=True)]
    effect: Effect = field(default_factory=Effect)
    id: str | None = None
    secrets: dict[str, str] = field(default_factory=dict)
    """Shown this once."""
    changes: list[str] = field(default_factory=list)
    dry_run: bool = False

    @computed_field  # type: ignore[prop-decorator]
    @property
    def summary(self) -> str:
        return f"{self.doing} {self.effect}."


_Judged = dict[tuple[str, str | None], tuple[Verdict, object]]


def _judge_all(db: Session, subjects: Sequence[Subject]) -> _Judged:
    book = rulebook.load(db)
    resources: Sequence[Resource | None] = db.scalars(select(Resource)).all() or [None]
    judged: _Judged = {}
    for resource in resources:
        limits = (
            (
                list(resource.groups),
                dict(resource.scope_groups),
                list(resource.scopes),
                resource.second_factor,
                resource.personal_tokens,
                resource.require_dpop,
            )
            if resource
            else None
        )
        options = book.options
        factors = (options.second_factor_admins, list(options.second_factor_groups))
        switches = (options.same_origin_redirects, options.refuse_loopback_only, factors)
        for subject in subjects:
            decision = book.decide(subject, resource)
            judged[subject.id, resource.url if resource else None] = (
                decision.verdict,
                (decision.binding, limits, switches),
            )
    return judged


@contextmanager
def changing_policy(db: Session, actor: str) -> Iterator[Effect]:
    """Around any change to rules, options or a resource's limits. The effect is filled in on the way out."""

    def subjects() -> list[Subject]:
        # Not registrations that no user has ever used: strangers decide how many of those there are.
        known = or_(
            Client.kind != "registered", Client.expires_at.is_(None), Client.id.in_(select(ReviewRequest.client_id))
        )
        columns = select(Client.kind, Client.id, Client.redirect_uris, Client.changed)
        return [Subject(*row) for row in db.execute(columns.where(known))]

    rulebook.mark_changed(db)  # Locks the version's row, so changes to policy take turns.
    before, effect = _judge_all(db, subjects()), Effect()
    yield effect
    rulebook.mark_changed(db)
    changed = {key: now for key, now in _judge_all(db, subjects()).items() if key in before and before[key] != now}
    names = dict(db.execute(select(Client.id, Client.name)).all())
    effect.clients = [
        VerdictChange(client_id, names[client_id], resource, before[client_id, resource][0], verdict)
        for (client_id, resource), (verdict, _) in changed.items()
        if verdict != before[client_id, resource][0]
    ]
    affected = sorted({client_id for client_id, _ in changed})
    for start in range(0, len(affected), _BATCH):
        cut = reconcile(db, actor, Grant.client_id.in_(affected[start : start + _BATCH]))
        effect.add(Effect.of(cut.ended, cut.narrowed))


def after_replacing(db: Session, actor: str, what: str, got_with_it: ColumnElement[bool], *, revoke: bool) -> Effect:
    """Replacing a secret or key is usually routine, so it ends grants only if the admin says that it leaked."""
    if revoke:
        return Effect.of(revocation.revoke_grants(db, actor, f"its {what} was replaced", got_with_it))
    note = (
        f"Tokens that were issued with the old {what} keep working. "
        "If it leaked, revoke them too: tick the box, or give `--revoke`."
    )
    return Effect(notes=[note])
