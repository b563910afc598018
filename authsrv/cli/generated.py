"""The commands of each managed kind, made from the same declarations as the console's forms and the API."""

import asyncio
import dataclasses
import inspect
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from pydantic.fields import FieldInfo

from authsrv import files
from authsrv.cli import keys, policy, records, shared, tools, users
from authsrv.protocol import text
from authsrv.protocol.errors import InputError
from authsrv.server.manage import kinds
from authsrv.server.manage.base import inputs, operation
from authsrv.server.manage.base.effects import Outcome
from authsrv.server.manage.base.inputs import Flag
from authsrv.server.manage.base.kind import Action, Kind
from authsrv.server.manage.base.operation import Operation

# Commands that need more than a declaration can say, such as a password prompt or their own filters.
# None leaves a generated one out.
_WRITTEN_BY_HAND: dict[str, dict[str, Callable[..., None] | None]] = {
    "access": {"list": None, "report": records.report_access},
    "user": {"add": users.add, "passwd": users.passwd},
    "policy": {"list": policy.list_rules, "test": policy.explain},
    "key": {"rotate-secret": keys.rotate_secret},
    "grant": {"list": records.list_grants},
    "audit": {"list": records.list_audit, "follow": records.follow_audit},
    "call": {"list": records.list_calls, "follow": records.follow_calls},
    "tool": {"list": tools.list_tools, "show": tools.show_tool, "test": tools.explain},
    "tool rule": {"list": tools.list_rules},
    "attempt": {"list": records.list_attempts, "show": records.show_attempt},
}
_READS_CLIENT_SECRET = "Read the client secret from standard input."
_HOW_SET_WORKS = "Each option that is given replaces its whole list; '' empties it."


def group(name: str) -> typer.Typer:
    kind = kinds.load(name)
    app = shared.plain_typer(name=name.split()[-1], help=kind.help, no_args_is_help=True)
    commands: dict[str, Callable[..., None] | None] = {"list": _list_command(kind)}
    commands |= {action.command: _action_command(action) for action in kind.actions if action.has_command}
    commands |= _WRITTEN_BY_HAND.get(name, {})
    for command, function in sorted(commands.items()):
        if function:
            app.command(command)(function)
    for inner in kinds.MODULES:
        if inner.startswith(f"{name} "):
            app.add_typer(group(inner))
    return app


def _list_command(kind: Kind) -> Callable[..., None]:
    def command(context: typer.Context, limit: shared.Limit = None, json: shared.Json = False) -> None:
        shared.show_listing(context, kind.listing, json, limit)

    command.__doc__ = f"List the {kind.path.replace('-', ' ').replace('api', 'API')}."
    return command


@dataclasses.dataclass(frozen=True)
class _Field:
    """One field of an action's input, as the command line sees it."""

    name: str
    type: Any
    info: FieldInfo
    flag: Flag
    is_required: bool

    @property
    def is_secret(self) -> bool:
        """It is read from standard input. A field with an option of its own is not."""
        extra = self.info.json_schema_extra
        return isinstance(extra, dict) and extra.get("x-form") == "password" and not self.flag.name

    @property
    def is_repeated(self) -> bool:
        return typing.get_origin(self.type) in (Sequence, Mapping)

    @property
    def choices(self) -> tuple[str, ...]:
        return typing.get_args(self.type) if typing.get_origin(self.type) is Literal else ()

    @property
    def help(self) -> str:
        sentences = [f"{self.info.title}.", self.info.description]
        if self.choices:
            sentences.append(f"One of {', '.join(filter(None, self.choices))}.")
        return self.flag.help or " ".join(filter(None, sentences))

    def parse(self, typed: Any, action: Action) -> Any:
        if self.is_secret:
            return _read_secret(str(self.info.title))
        if self.flag.from_file:
            return _read_file(typed)
        if self.is_repeated:
            items = [item for item in typed if item]
            # An empty list often means "no limit", so an unset shell variable must not make one by accident.
            needs_value = self.flag.never_empty or self.flag.name in ("--resource", "--grant")
            if len(items) < len(typed) and not action.current and needs_value:
                raise InputError(f"{self.flag.name} is empty; give it a value, or leave it out")
            return self.flag.parse(items) if self.flag.parse else items
        return self._choice(typed) if self.choices else typed

    def _choice(self, typed: str) -> str:
        choice = inputs.find_choice(typed, self.choices)
        if choice is not None:
            return choice
        raise InputError(f"the {self.name} must be one of {', '.join(filter(None, self.choices))}, not {typed!r}")


def _fields(input_type: Any) -> list[_Field]:
    annotations = typing.get_type_hints(input_type, include_extras=True)
    found = []
    for declared in dataclasses.fields(input_type):
        value_type, *metadata = typing.get_args(annotations[declared.name])
        found.append(
            _Field(
                name=declared.name,
                type=value_type,
                info=next(item for item in metadata if isinstance(item, FieldInfo)),
                flag=next((item for item in metadata if isinstance(item, Flag)), Flag()),
                is_required=declared.default is declared.default_factory is dataclasses.MISSING,
            )
        )
    return found


def _action_command(action: Action) -> Callable[..., None]:
    every_field = {field.name: field for field in _fields(action.input)}
    positional = list(every_field)[:1] if action.arguments is None else action.arguments
    arguments = [every_field[name] for name in positional]
    options = [field for field in every_field.values() if field.name not in positional and not field.flag.omitted]
    options = [field for field in options if field.flag.only_in in ("", action.command)]

    def command(context: typer.Context, dry_run: bool, json: bool, confirm: bool = False, **typed: Any) -> None:
        given = {name: every_field[name].parse(value, action) for name, value in typed.items() if value is not None}
        _run(context, action, given, dry_run=dry_run, confirmed=confirm, as_json=json)

    # Typer reads a command's parameters from its signature.
    parameters = [
        _parameter("context", typer.Context),
        *(_argument(field, action) for field in arguments),
        *(_option(field, action) for field in options),
        _parameter("dry_run", shared.DryRun, default=False),
        *([_parameter("confirm", shared.Confirm, default=False)] if action.may_need_confirming else []),
        _parameter("json", shared.Json, default=False),
    ]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command.__doc__ = f"{action.help} {_HOW_SET_WORKS}" if action.current else action.help
    return command


def _parameter(name: str, annotation: Any, default: Any = inspect.Parameter.empty) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def _argument(field: _Field, action: Action) -> inspect.Parameter:
    declared = typer.Argument(help=field.help, metavar=field.flag.metavar)
    value_type = list[str] if field.is_repeated else str
    if field.is_required or action.current:
        return _parameter(field.name, Annotated[value_type, declared])
    return _parameter(field.name, Annotated[value_type | None, declared], default=None)


def _option(field: _Field, action: Action) -> inspect.Parameter:
    """An option that is left out is None. The field then keeps its default, or under `set` its present value."""
    if field.is_secret:
        from_stdin = typer.Option(field.flag.from_stdin, help=field.flag.help or _READS_CLIENT_SECRET)
        return _parameter(field.name, Annotated[bool | None, from_stdin], default=None)
    spelling = field.flag.spelling(field.name)
    value_type: Any = str
    if field.type is bool:
        value_type = bool
        if field.flag.has_negation and (action.current or action.command == "add"):
            spelling += f"/--no-{spelling.removeprefix('--')}"
    elif field.is_repeated:
        value_type = list[str]
    elif field.flag.from_file:
        value_type = Path
    declared = typer.Option(spelling, help=field.help, metavar=field.flag.metavar)
    if field.is_required and not action.current:
        return _parameter(field.name, Annotated[value_type, declared])
    return _parameter(field.name, Annotated[value_type | None, declared], default=None)


def _read_secret(title: str) -> str:
    if sys.stdin.isatty():
        return str(typer.prompt(title, hide_input=True, err=True))
    secret = text.decode_file(sys.stdin.buffer.read(8192)).strip()
    if not secret:
        raise InputError("standard input holds no secret")
    return secret


def _read_file(path: Path) -> str:
    content = text.decode_file(files.read(path))
    if not content.strip():
        raise InputError(f"{path} is empty")
    return content


def _run(
    context: typer.Context, action: Action, given: dict[str, Any], *, dry_run: bool, confirmed: bool, as_json: bool
) -> None:
    def work(op: Operation) -> Outcome:
        return action.run(op, action.input_from(op.db, given))

    with shared.instance(context) as instance:
        outcome = operation.perform_now(instance, shared.ACTOR, work, dry_run=dry_run, confirmed=confirmed)
        if action.afterwards and not dry_run:
            asyncio.run(action.afterwards(instance, action.input(**given)))
    if action.previewed or dry_run or not outcome.record:
        shared.show_outcome(outcome, as_json)
    else:
        shared.show_added(outcome, as_json)
