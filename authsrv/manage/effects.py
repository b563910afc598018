"""What a change does to those who are connected. A dry run makes the change, reads this, and rolls back."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from sqlalchemy import or_, select
from sqlalchemy.orm import Session

from authsrv.clients import rulebook
from authsrv.core.models import Client, Grant, Resource, ReviewRequest
from authsrv.oauth.reconcile import Cut, reconcile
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

    @classmethod
    def of(cls, ended: Sequence[Grant], narrowed: Sequence[Grant] = ()) -> "Effect":
        return cls(len(ended), len(narrowed), len({grant.user_id for grant in ended}))

    def __str__(self) -> str:
        ends = f"ends {text.count(self.grants_ended, 'grant')} of {text.count(self.users_cut_off, 'user')}"
        narrows = f", and takes scopes from {text.count(self.grants_narrowed, 'grant')}"
        return (ends if self.grants_ended else "ends no grant") + (narrows if self.grants_narrowed else "")


_Judged = dict[tuple[str, str | None], tuple[Verdict, object]]


def _judge_all(db: Session, subjects: Sequence[Subject]) -> _Judged:
    book = rulebook.load(db)
    resources: Sequence[Resource | None] = db.scalars(select(Resource)).all() or [None]
    judged: _Judged = {}
    for resource in resources:
        limits = (list(resource.groups), dict(resource.scope_groups), list(resource.scopes)) if resource else None
        switches = (book.options.same_origin_redirects, book.options.refuse_loopback_only)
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
    affected, cut = sorted({client_id for client_id, _ in changed}), Cut()
    for start in range(0, len(affected), _BATCH):
        part = reconcile(db, actor, Grant.client_id.in_(affected[start : start + _BATCH]))
        cut = Cut(cut.ended + part.ended, cut.narrowed + part.narrowed)
    counted = Effect.of(cut.ended, cut.narrowed)
    effect.grants_ended, effect.grants_narrowed = counted.grants_ended, counted.grants_narrowed
    effect.users_cut_off = counted.users_cut_off
