"""A change to users, clients, resources, providers or rules, and what it does to current grants.

    with changing(db, actor) as change:
        user.disabled = True

A Change notices the rows that the ORM is about to write, and keeps their facts from before. When it ends, `reconcile`
judges the grants that those rows can affect. So the code that makes a change never decides what to revoke.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from sqlalchemy import ColumnElement, event, select, update
from sqlalchemy.orm import Session

from authsrv.server.access import facts, portal_members, reconcile, revocation
from authsrv.server.access.diff import GRANT_COLUMNS, Diff, GrantRow
from authsrv.server.clients import rulebook
from authsrv.server.core.db.locks import hold_off_new_grants
from authsrv.server.core.db.models import Client, Grant, Resource, User
from authsrv.server.core.db.statements import among
from authsrv.server.core.records import events, last_uses
from authsrv.server.tools import approvals, rulebooks

_GRANT_OWNERS = {User: Grant.user_id, Client: Grant.client_id, Resource: Grant.resource_id}


class Change:
    def __init__(self, db: Session, actor: str) -> None:
        self.db = db
        self.actor = actor
        self.diff = Diff()
        self._to_delete: list[tuple[User | Client | Resource, Callable[[], None]]] = []

    def audit(self, action: str, target: str, **details: object) -> None:
        events.audit(self.db, self.actor, action, target, **details)

    def watch(self, model: Any, *which: ColumnElement[bool]) -> None:
        """Lock these rows and keep their facts. Call it before changing them by SQL, which the ORM does not see."""
        locked = select(model.id).where(*which).order_by(model.id).with_for_update(key_share=True)
        known = self.diff.before[model]
        ids = [row_id for row_id in self.db.connection().scalars(locked) if row_id not in known]
        if ids:
            known.update(facts.read_all(self.db, model, among(self.db, model.id, ids)))

    def watch_rules(self) -> rulebook.PolicyRules:
        """Lock the rules and keep them. Call it before changing a rule or an option. Returns the rules as they were."""
        if self.diff.rules_before is None:
            rulebook.lock(self.db)
            self.diff.rules_before = rulebook.load(self.db)
        return self.diff.rules_before

    def revoke(self, why: str, *which: ColumnElement[bool]) -> None:
        """End these grants whatever they are entitled to, because somebody asked for exactly that."""
        self.diff.revoked.append((why, which))

    def renew(self, *which: ColumnElement[bool]) -> None:
        """Revoke these grants' tokens, because they were issued on evidence that is not kept and may no longer do."""
        self.diff.renewed.append(which)

    def delete(self, row: User | Client | Resource, why: str, action: str, target: str, **details: object) -> None:
        """Delete the row, and audit that, once its grants are revoked. Sooner, they would vanish with it unlisted."""
        self.revoke(why, _GRANT_OWNERS[type(row)] == row.id)
        self._to_delete.append((row, partial(self.audit, action, target, **details)))

    def update_grants(self, values: dict[str, Any], *which: ColumnElement[bool]) -> None:
        """Change live grants themselves, and have them judged as they then are."""
        self.db.flush()
        hold_off_new_grants(self.db)
        updating = update(Grant).where(revocation.live(), *which).values(values)
        for row in self.db.connection().execute(updating.returning(*GRANT_COLUMNS)):
            self.diff.updated_grants[row.id] = GrantRow(*row)

    def finish(self) -> reconcile.Reconciliation:
        """Revoke what the change calls for, in the same transaction."""
        if self.diff.may_affect_grants():
            hold_off_new_grants(self.db)
        result = reconcile.plan(self.db, self.diff)
        revocation.carry_out(self.db, self.actor, result.plan)
        self.db.flush()
        if users := self.diff.changed(User):
            approvals.void_those_allowed_by(self.db, users)
        for row, audit in self._to_delete:
            audit()
            if isinstance(row, User):
                approvals.void_those_allowed_by(self.db, [row.id], even_if_they_may_decide=True)
            if isinstance(row, Client):
                last_uses.keep_for_grants(self.db, Grant.client_id == row.id)
            self.db.delete(row)
        if self.diff.changed(Resource):
            rulebooks.mark_summaries_changed(self.db)
        if self.diff.rules_before or self.diff.changed(Resource):
            self.db.flush()
            portal_members.admit_all_reviewed(self.db)
        return result

    def _watch_dirty_rows(self, *_: object) -> None:
        dirty = self.db.dirty
        for model, known in self.diff.before.items():
            ids = [row.id for row in dirty if isinstance(row, model) and row.id not in known]
            if ids:
                self.watch(model, among(self.db, model.id, ids))

    def _read_facts_after(self) -> None:
        for model, before in self.diff.before.items():
            if before:
                self.diff.after[model] = facts.read_all(self.db, model, among(self.db, model.id, before))
        if self.diff.rules_before is not None:
            rulebook.mark_changed(self.db)
            self.diff.rules_after = rulebook.load(self.db)


@contextmanager
def recording(db: Session, actor: str) -> Iterator[Change]:
    """Record a change and revoke nothing. Afterwards call `finish`, or else roll back and preview its `diff`."""
    change = Change(db, actor)
    listener = change._watch_dirty_rows
    event.listen(db, "before_flush", listener)
    try:
        yield change
        db.flush()
    finally:
        event.remove(db, "before_flush", listener)
    change._read_facts_after()


@contextmanager
def changing(db: Session, actor: str) -> Iterator[Change]:
    """Record a change, and then revoke what it calls for."""
    with recording(db, actor) as change:
        yield change
    change.finish()
