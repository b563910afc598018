"""Add, change and remove, for a kind whose rows have a short name and are described whole by one input."""

from collections.abc import Callable
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.protocol import text
from authsrv.protocol.errors import InputError, NotFoundError
from authsrv.server.manage.base import inputs
from authsrv.server.manage.base.effects import Outcome
from authsrv.server.manage.base.kind import Kind, Section
from authsrv.server.manage.base.operation import Operation


def declare(
    kind: Kind,
    *,
    table: str,
    noun: str,
    model: Any,
    settings: Any,
    as_input: Callable[[Any], Any],
    put: Callable[[Operation, Any], Any],
    remove: Callable[[Operation, str], None],
    addresses: Callable[[str, Any], dict[str, str]] = lambda issuer, row: {},
    prune: Callable[[Operation, Any], None] | None = None,
) -> None:
    """Give the kind its three actions, and its `table` in the configuration file.

    `put` adds or changes the row that its input names, and returns it. `addresses` gives the URLs of ours that the
    operator must register at the other end. `prune` takes the place of `remove` for a row that a file leaves out.
    """
    a_noun = f"an {noun}" if noun[0] in "aeiou" else f"a {noun}"

    def stored(db: Session) -> dict[str, Any]:
        return {row.name: row for row in db.scalars(select(model).order_by(model.name))}

    def current(db: Session, name: str) -> Any:
        known = stored(db)
        if name.strip().lower() not in known:
            raise NotFoundError(f"there is no {noun} {text.clean(name, 60)!r}.{text.did_you_mean(name, known)}")
        return as_input(known[name.strip().lower()])

    def save(op: Operation, given: Any, doing: str) -> Outcome:
        row = put(op, given)
        record = {"name": row.name} | addresses(op.instance.settings.issuer, row)
        return Outcome(f"{doing} {given.name}", id=row.name, record=record)

    def add(op: Operation, given: Any) -> Outcome:
        if inputs.check_name(a_noun, given.name) in stored(op.db):
            raise InputError(f"there is already {a_noun} {given.name.strip()!r}")
        return save(op, given, "Adding")

    def change(op: Operation, given: Any) -> Outcome:
        current(op.db, given.name)
        return save(op, given, "Changing")

    add.__annotations__["given"] = settings
    change.__annotations__["given"] = settings
    kind.key = "name"
    kind.action("add", f"Add {a_noun}", previewed=False)(add)
    kind.action("change", f"Change the {noun}", current=current)(change)
    kind.action_on(inputs.ByName, "remove", f"Remove the {noun}", "Removing {}")(remove)
    kind.section = Section(
        table=table,
        input=settings,
        stored=stored,
        key=lambda db, wanted, unmatched: wanted.name.strip().lower(),
        as_input=as_input,
        label=lambda row: row.name,
        put=lambda op, wanted, row: put(op, wanted),
        remove=prune or (lambda op, row: remove(op, row.name)),
    )
