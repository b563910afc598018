"""How a thing's settings changed. Previews, dry runs, the API and the audit log all show this one account of it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic_core import to_jsonable_python

SecretChange = Literal["set", "replaced", "removed"]
_SIGNS = {"added": "+", "changed": "~", "removed": "-"}


@dataclass(frozen=True)
class FieldChange:
    """Of a secret, `before` is null and `after` is only the word "set", "replaced" or "removed"."""

    field: str
    before: Any
    after: Any
    secret: bool = False

    def __str__(self) -> str:
        if self.secret:
            return f"{self.field}: {self.after}"
        return f"{self.field}: {self.before!r} → {self.after!r}"


@dataclass(frozen=True)
class Difference:
    kind: str
    name: str
    change: Literal["added", "changed", "removed"]
    fields: list[FieldChange]

    @property
    def is_empty(self) -> bool:
        return self.change == "changed" and not self.fields

    def for_audit(self) -> list[dict[str, Any]]:
        return [dataclasses.asdict(field) for field in self.fields]

    def __str__(self) -> str:
        heading = f"{_SIGNS[self.change]} {self.kind} {self.name}".rstrip()
        return f"{heading}: {'; '.join(map(str, self.fields))}" if self.change == "changed" else heading


def between(
    kind: str, name: str, before: object, after: object, secrets: Mapping[str, SecretChange] | None = None
) -> Difference:
    """Compare two dataclasses or mappings, which must hold no secret.

    `before` is None for a thing that is added, and `after` for one that is removed.
    """
    old = _settings(before)
    new = _settings(after)
    changes = [FieldChange(field, old.get(field), new.get(field)) for field in old | new]
    if before is None or after is None:
        changes = [change for change in changes if _is_worth_saying(change, before or after)]
    else:
        changes = [change for change in changes if change.before != change.after]
    changes += [FieldChange(field, None, word, secret=True) for field, word in (secrets or {}).items()]
    change: Literal["added", "changed", "removed"] = "changed"
    if before is None:
        change = "added"
    elif after is None:
        change = "removed"
    return Difference(kind, name, change, changes)


def of_secret(kind: str, name: str, field: str, change: SecretChange = "replaced") -> Difference:
    """The difference where only a secret has changed."""
    return between(kind, name, {}, {}, {field: change})


def _settings(thing: object) -> dict[str, Any]:
    settings: dict[str, Any] = to_jsonable_python(thing or {})
    return settings


def _is_worth_saying(change: FieldChange, thing: object) -> bool:
    """Of a thing that comes or goes whole, an empty field is left out, unless it is a switch that is usually on."""
    usual = getattr(type(thing), "__dataclass_fields__", {}).get(change.field)
    return bool(change.before or change.after) or (usual is not None and usual.default is True)


def describe_value(value: object) -> str:
    """Put a setting's value in words."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if value in (None, "", [], (), {}):
        return "none"
    if isinstance(value, Mapping):
        return "; ".join(f"{name} = {describe_value(member)}" if member else name for name, member in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(describe_value, value))
    return str(value)
