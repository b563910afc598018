"""Replacing a secret or key. That is usually routine, so it ends grants only if the operator says that it leaked."""

from typing import Annotated

from sqlalchemy import ColumnElement

from authsrv.server.manage.base.inputs import ask
from authsrv.server.manage.base.operation import Operation

Revoke = Annotated[bool, ask("Also revoke what was issued with the old secret or key", "Do this if it has leaked.")]


def after_replacing(op: Operation, what: str, issued_with_it: ColumnElement[bool], *, revoke: bool) -> None:
    if revoke:
        op.change.revoke(f"its {what} was replaced", issued_with_it)
    else:
        op.notes.append(
            f"Tokens that were issued with the old {what} keep working. "
            "If it leaked, revoke them too: do it again with --revoke."
        )
