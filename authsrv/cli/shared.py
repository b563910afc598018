"""What commands share: opening the data, and printing."""

import json
import socket
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from authsrv.protocol import text
from authsrv.protocol.errors import InputError

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from authsrv.core.instance import Instance
    from authsrv.core.settings import Settings
    from authsrv.manage.effects import Effect

ACTOR = "cli"
SERVED_AS = "served_as"
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would happen, and change nothing.")]
Revoke = Annotated[bool, typer.Option("--revoke", help="Also revoke what was issued with the old one.")]
ConfigOption = Annotated[Path | None, typer.Option("--config", help="A settings file other than ./authsrv.toml.")]


@dataclass
class Options:
    config: Path | None
    flags: dict[str, Any]


def group(description: str) -> typer.Typer:
    return typer.Typer(help=description, no_args_is_help=True)


@contextmanager
def settings(context: typer.Context) -> Iterator["Settings"]:
    from sqlalchemy.exc import DBAPIError

    from authsrv.core.settings import load

    try:
        yield load(context.obj.flags, context.obj.config)
    except DBAPIError as error:
        raise InputError(f"cannot use the database: {error.orig}") from None


@contextmanager
def instance(context: typer.Context) -> Iterator["Instance"]:
    from authsrv.core.instance import open_instance

    with settings(context) as loaded, open_instance(loaded) as opened:
        if opened.keys.are_new and loaded.database_url is None:  # It may be a slip of the current folder.
            print(f"Created a new database in {loaded.data_dir.resolve()}.", file=sys.stderr)
        yield opened if context.info_name == "serve" else _as_last_served(opened)


def _as_last_served(opened: "Instance") -> "Instance":
    """A command that is given no issuer prints links under the one that the server was given."""
    from authsrv.core.db import state
    from authsrv.core.settings import DEFAULT_ISSUER

    with opened.database.snapshot() as db:
        served = state.get(db, SERVED_AS)
    if served and opened.settings.issuer == DEFAULT_ISSUER:
        return replace(opened, settings=opened.settings.model_copy(update={"issuer": served}))
    return opened


@contextmanager
def working(context: typer.Context, dry_run: bool = False) -> Iterator[tuple["Instance", "Session"]]:
    with instance(context) as opened, opened.database.transaction() as db:
        yield opened, db
        if dry_run:
            db.rollback()


@contextmanager
def transaction(context: typer.Context, dry_run: bool = False) -> Iterator["Session"]:
    with working(context, dry_run) as (_, db):
        yield db


@contextmanager
def snapshot(context: typer.Context) -> Iterator["Session"]:
    with instance(context) as opened, opened.database.snapshot() as db:
        yield db


def moment(seconds: float | None) -> str | None:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}" if seconds else None


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Mapping):
        return ", ".join(f"{name}={_cell(item)}" if item else name for name, item in value.items())
    if isinstance(value, list):
        return ", ".join(map(_cell, value))
    return "" if value is None else text.clean(str(value), 2000)


def show(record: Mapping[str, object], as_json: bool, note: str = "") -> None:
    if as_json:
        print(json.dumps(record, indent=2))
        return
    width = max(map(len, record))
    for name, value in record.items():
        if _cell(value):
            print(f"{name:<{width}}  {_cell(value)}")
    if note:
        print(f"\n{note}")


def show_list(records: Sequence[Mapping[str, object]], as_json: bool, when_empty: str) -> None:
    if as_json:
        print(json.dumps(records, indent=2))
    elif not records:
        print(when_empty)
    else:
        from rich.console import Console
        from rich.table import Table
        from rich.text import Text

        table = Table(*records[0], box=None, pad_edge=False)
        for record in records:
            table.add_row(*(Text(_cell(value)) for value in record.values()))
        # Never wrapped or cut, so that an id can be copied and a row can be found with grep.
        Console(width=10_000).print(table)


def show_effect(
    doing: str, effect: "Effect", dry_run: bool, as_json: bool, record: Mapping[str, object] | None = None
) -> None:
    if as_json:
        show({**(record or {}), **asdict(effect), "dry_run": dry_run}, as_json)
        return
    print(text.clean(f"{doing} {effect}.", 2000))
    if effect.clients:
        print("\nThese clients change verdict:")
        show_list([asdict(change) for change in effect.clients], as_json, "")
    for note in effect.notes:
        print(f"\nNote: {note}")
    print("\nThis was a dry run: nothing changed." if dry_run else "Done.")


def require_free(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise InputError(f"cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port") from None


def show_listing(
    context: typer.Context, name: str, as_json: bool, when_empty: str, limit: int | None = None, **filters: Any
) -> None:
    from authsrv.manage.listings import LISTINGS

    with snapshot(context) as db:
        items = LISTINGS[name].all(db, limit, **filters)
    show_list([item.model_dump(mode="json") for item in items], as_json, when_empty)
