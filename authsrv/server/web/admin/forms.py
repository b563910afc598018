"""The console's forms, made from the same declarations as the API's schema."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args, get_type_hints

from pydantic import TypeAdapter, ValidationError

from authsrv.protocol import text
from authsrv.protocol.errors import InputError
from authsrv.protocol.oauth.params import Params
from authsrv.server.manage.base.inputs import Flag, Form

_SEPARATOR = " = "
_QUOTED_NAME = re.compile(r'(?P<name>"(?:[^"\\]|\\["\\])*") *=(?P<value>.*)')
_FLAG_OR_COMMAND = re.compile(r"`authsrv [^`]*`|(?<![\w'\"/-])(?:--[a-z][a-z-]*|[a-z]+(?:_[a-z]+)+)(?![\w'\"/])")
_FLAG_ASIDE = re.compile(r" \(--[a-z-]+\)")
"""A flag for which the form has no field."""
_CAUSES = {"int_parsing": "write a whole number, in digits alone"}


@dataclass(frozen=True)
class Option:
    value: str
    label: str
    detail: str = ""
    heading: str = ""
    ticked: bool = False


@dataclass(frozen=True)
class Field:
    name: str
    title: str
    hint: str
    widget: str
    """text, password, document, lines, pairs, lists, checkbox, select or target."""
    choices: list[str]
    required: bool
    layout: Form
    default: str
    value: str
    options: Sequence[Option] = ()
    """What a picker offers."""
    encrypted: str = ""
    """A secret that was typed on an earlier page."""
    flag: str = ""
    """What the command line calls it."""
    is_blamed: bool = False
    """The form's error names it."""

    @property
    def takes_lines(self) -> bool:
        return self.widget in ("lines", "pairs", "lists")

    @property
    def lines(self) -> list[str]:
        return [line.strip() for line in self.value.splitlines() if line.strip()]

    @property
    def items(self) -> list[str]:
        """Its single values. In a field of lists, each is a name with one member, as in `notes:write = editors`."""
        if self.widget != "lists":
            return list(dict.fromkeys(self.lines))
        items = []
        for name, members in map(parse_pair, self.lines):
            items += [_pair_as_text(name, [member.strip()]).strip() for member in members.split(",")]
        return list(dict.fromkeys(items))

    @property
    def is_set(self) -> bool:
        return self.value not in ("", self.default) or (self.widget == "checkbox" and self.value != self.default)

    @property
    def must_show(self) -> bool:
        """Such a field is never folded away or hidden."""
        return self.is_set or self.is_blamed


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
    for name, annotation in get_type_hints(kind, include_extras=True).items():
        declared = schema["properties"][name]
        is_nullable = "anyOf" in declared  # The first alternative is the type, and the second is null.
        described = declared["anyOf"][0] | declared if is_nullable else declared
        choices = described.get("enum", described.get("examples", []))
        is_required = name in schema.get("required", ())
        flag = next((item for item in get_args(annotation) if isinstance(item, Flag)), Flag())
        is_secret = _widget(described) == "password" and not flag.name
        fields.append(
            Field(
                name=name,
                title=described["title"],
                hint=described.get("description", ""),
                widget=_widget(described),
                choices=["", *choices] if is_nullable or is_required else choices,
                required=is_required,
                layout=next((item for item in get_args(annotation) if isinstance(item, Form)), Form()),
                default=_as_text(described.get("default")),
                value=_as_text(described.get("default")),
                flag=flag.from_stdin if is_secret else flag.spelling(name),
            )
        )
    return [field for field in fields if not field.layout.omitted]


def filled(kind: Any, values: Mapping[str, object]) -> list[Field]:
    return [
        replace(field, value=_as_text(values[field.name])) if field.name in values else field for field in blank(kind)
    ]


def posted(kind: Any, form: Params) -> list[Field]:
    """An unticked checkbox is not sent, so here a missing field is empty rather than at its default."""
    values = {}
    for field in blank(kind):
        # A picker sends a value for each tick, and one for whatever was typed beside them.
        values[field.name] = form.all(field.name) if field.takes_lines else form.get(field.name)
        if field.layout.picks == "conditions":
            values[field.name] = [*form.all(field.name), _picked_condition(field.name, form)]
    return filled(kind, values)


def _picked_condition(name: str, form: Params) -> str:
    """Empty if none is picked. One that lacks a part is kept, so that it is refused and not lost."""
    paths = "|".join(form.all(f"{name}_argument"))
    value = form.get(f"{name}_value") or ""
    return f"{paths} {form.get(f'{name}_operator') or '='} {value}" if paths or value.strip() else ""


def merged(
    kind: Any, *, original: Mapping[str, object], current: Mapping[str, object], sent: list[Field]
) -> list[Field]:
    """Apply to the current values the edits that were made in a form which began with the original values."""
    fields = []
    for before, now, edited in zip(filled(kind, original), filled(kind, current), sent, strict=True):
        removed = set(before.items) - set(edited.items)
        added = [item for item in edited.items if item not in before.items]
        if now.takes_lines:
            kept = [item for item in now.items if item not in removed]
            fields.append(replace(now, value=_as_text(kept + added)))
        else:
            fields.append(edited if removed or added else now)
    return fields


def _as_text(value: object) -> str:
    if isinstance(value, Mapping):
        return "\n".join(_pair_as_text(name, member) for name, member in value.items())
    if isinstance(value, list | tuple):
        return "\n".join(value)
    return "yes" if value is True else str(value or "")


def _pair_as_text(name: str, value: str | list[str]) -> str:
    if not isinstance(value, str):
        members = ", ".join(value)
        needs_quotes = name.startswith('"') or _SEPARATOR in f" {name} " or _SEPARATOR in f" {members} "
        return f"{json.dumps(name, ensure_ascii=False) if needs_quotes else name} = {members}"
    return f"{name} = {value}" if value or "=" in name else name


def parse(kind: Any, fields: list[Field]) -> Any:
    values: dict[str, object] = {}
    for field in fields:
        lines = field.lines
        if field.widget == "checkbox":
            values[field.name] = bool(lines)
        elif field.widget == "lines":
            values[field.name] = list(dict.fromkeys(lines))
        elif field.widget == "pairs":
            values[field.name] = dict(map(parse_pair, lines))
        elif field.widget == "lists":
            values[field.name] = _parse_lists(field)
        elif lines:
            values[field.name] = field.value
        elif field.required and field.widget != "target":
            raise InputError(f"“{field.title}” is needed")
    try:
        return _adapter(kind).validate_python(values)
    except ValidationError as error:
        raise InputError(_explain(error, fields)) from None


def _explain(error: ValidationError, fields: list[Field]) -> str:
    titles = {field.name: field.title for field in fields}
    said = []
    for problem in error.errors():
        name = str(problem["loc"][0]) if problem["loc"] else ""
        cause = _CAUSES.get(problem["type"]) or problem["msg"].removeprefix("Value error, ")
        said.append(f"“{titles[name]}”: {cause}" if name in titles else cause)
    return "; ".join(said)


def in_own_words(message: str, fields: Sequence[Field]) -> str:
    """Put each field's label in place of its flag. A whole command, in backticks, stays as it is."""
    titles = {spelling: field.title for field in fields for spelling in (field.flag, field.name)}

    def label(match: re.Match[str]) -> str:
        return f"“{titles[match[0]]}”" if match[0] in titles else match[0]

    return _FLAG_ASIDE.sub("", _FLAG_OR_COMMAND.sub(label, message))


def blamed_by(problem: str, fields: list[Field]) -> list[Field]:
    return [replace(field, is_blamed=f"“{field.title}”" in problem) for field in fields]


def _parse_lists(field: Field) -> dict[str, list[str]]:
    if not all("=" in line for line in field.lines):
        raise InputError(f"write each line of “{field.title}” as NAME = VALUE")
    if unclear := next((line for line in field.lines if line.count(_SEPARATOR) > 1 and line[0] != '"'), None):
        raise InputError(f'in “{field.title}”, put the name in quotes, as in "a = b" = c: {text.clean(unclear, 80)}')
    lists: dict[str, list[str]] = {}
    for name, value in map(parse_pair, field.lines):
        lists.setdefault(name, []).append(value)
    return lists


def parse_pair(line: str) -> tuple[str, str]:
    """Split at an equals sign with spaces around it if there is one, since a name may itself hold an equals sign.

    A name that holds one with spaces is written as a JSON string.
    """
    if quoted := _QUOTED_NAME.fullmatch(line):
        return json.loads(quoted["name"], strict=False), quoted["value"].strip()
    padded = f"{line} "
    name, _, value = padded.partition(_SEPARATOR if _SEPARATOR in padded else "=")
    return name.strip(), value.strip()
