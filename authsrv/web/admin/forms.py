"""The console's forms, made from the same declarations as the API's schema."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic import TypeAdapter, ValidationError

from authsrv.manage.base import inputs
from authsrv.protocol.errors import InputError


@dataclass(frozen=True)
class Field:
    name: str
    title: str
    hint: str
    widget: str
    """text, password, document, lines, pairs, lists, checkbox, select or target."""
    choices: list[str]
    required: bool
    value: str


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _widget(schema: Mapping[str, Any]) -> str:
    if "x-form" in schema:
        return str(schema["x-form"])
    if "enum" in schema or "examples" in schema:
        return "select"
    if schema.get("type") == "object":
        return "lists" if schema["additionalProperties"].get("type") == "array" else "pairs"
    return {"boolean": "checkbox", "array": "lines"}.get(schema.get("type", ""), "text")


@functools.cache
def blank(kind: Any) -> list[Field]:
    """The fields of an input, each with its default."""
    schema = _adapter(kind).json_schema()
    fields = []
    for name, declared in schema.get("properties", {}).items():
        is_optional = "anyOf" in declared  # The first alternative is the type, and the second is null.
        described = declared["anyOf"][0] | declared if is_optional else declared
        choices = described.get("enum", described.get("examples", []))
        fields.append(
            Field(
                name=name,
                title=described["title"],
                hint=described.get("description", ""),
                widget=_widget(described),
                choices=["", *choices] if is_optional else choices,
                required=name in schema.get("required", ()),
                value=_as_text(described.get("default")),
            )
        )
    return fields


def filled(kind: Any, values: Mapping[str, object]) -> list[Field]:
    return [
        replace(field, value=_as_text(values[field.name])) if field.name in values else field for field in blank(kind)
    ]


def _as_text(value: object) -> str:
    if isinstance(value, Mapping):
        return "\n".join(_pair_as_text(name, member) for name, member in value.items())
    if isinstance(value, list | tuple):
        return "\n".join(value)
    return "yes" if value is True else str(value or "")


def _pair_as_text(name: str, value: str | list[str]) -> str:
    if not isinstance(value, str):
        return f"{name} = {', '.join(value)}"
    return f"{name} = {value}" if value or "=" in name else name


def parse(kind: Any, fields: list[Field]) -> Any:
    values: dict[str, object] = {}
    for field in fields:
        lines = [line.strip() for line in field.value.splitlines() if line.strip()]
        if field.widget == "checkbox":
            values[field.name] = bool(lines)
        elif field.widget == "lines":
            values[field.name] = lines
        elif field.widget == "pairs":
            values[field.name] = dict(map(_parse_pair, lines))
        elif field.widget == "lists":
            if not all("=" in line for line in lines):
                raise InputError(f"write each line of “{field.title}” as NAME = VALUE")
            values[field.name] = {name: [value] for name, value in map(_parse_pair, lines)}
        elif lines:  # An empty text field is left at its default.
            values[field.name] = field.value
    try:
        return _adapter(kind).validate_python(values)
    except ValidationError as error:
        raise inputs.explain(error, []) from None


def _parse_pair(line: str) -> tuple[str, str]:
    """Split at an equals sign with spaces around it if there is one, since a name may itself hold an equals sign."""
    padded = f"{line} "
    name, _, value = padded.partition(" = " if " = " in padded else "=")
    return name.strip(), value.strip()
