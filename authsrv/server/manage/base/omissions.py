"""What is left out of a file, or of a `change` request, returns to its default, unless that loosens a protection."""

import dataclasses
from collections.abc import Collection
from typing import Any, get_args, get_type_hints

from sqlalchemy.orm import Session

from authsrv.protocol import jsontext
from authsrv.protocol.errors import InputError
from authsrv.server.core.protections import Protects


def refuse_loosening(db: Session, stored: Any, wanted: Any, given_keys: Collection[str]) -> None:
    """`stored` and `wanted` are inputs of one kind. Raises InputError, naming each field that must be written out."""
    annotations = get_type_hints(type(stored), include_extras=True)
    problems = []
    for field in dataclasses.fields(stored):
        protects = next((item for item in get_args(annotations[field.name]) if isinstance(item, Protects)), None)
        if protects is None:
            continue
        replacements = [other for other in protects.unless_given if getattr(wanted, other)]
        if field.name in given_keys:
            if replacements and getattr(wanted, field.name):
                raise InputError(f"{field.name} and {replacements[0]} contradict each other; give one of them")
            continue
        present = getattr(stored, field.name)
        default = getattr(wanted, field.name)
        is_at_default = present == default or not (present or default)
        if not is_at_default and not replacements and protects.when(db, stored):
            problems.append(
                f"{field.name} (now {_shown(present)}; its default is {_shown(default or _empty(present))})"
            )
    if problems:
        raise InputError(
            f"leaving out {' and '.join(problems)} would loosen a protection; write the value that you mean"
        )


def _empty(like: object) -> object:
    """TOML has no null, so an optional text is emptied by ""."""
    return None if type(like) is int else type(like)()


def _shown(value: object) -> str:
    return jsontext.encode_message(value).decode()
