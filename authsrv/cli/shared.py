"""What commands share: opening the data, and printing. Slow imports wait until a command needs them."""

import json
import socket
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from authsrv.protocol import text
from authsrv.protocol.errors import InputError

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from authsrv.server.core.instance import Instance
    from authsrv.server.core.records.differences import Difference
    from authsrv.server.core.settings import Settings
    from authsrv.server.manage.base.effects import Outcome
    from authsrv.server.manage.base.listing import Listing, View
    from authsrv.server.manage.base.operation import Work

ACTOR = "cli"
SERVED_AS = "served_as"
_ROWS_THAT_SET_WIDTHS = 500
_ROWS_AT_ONCE = 500
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Limit = Annotated[int | None, typer.Option("--limit", min=1, max=10**9, help="List at most this many.")]
Since = Annotated[str, typer.Option(metavar="TIME", help="From this date, ISO time, or age such as 1h.")]
Until = Annotated[str, typer.Option(metavar="TIME", help="Up to and including this day, minute or second.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would happen, and change nothing.")]
Confirm = Annotated[bool, typer.Option("--confirm", help="Go ahead even if this stops a server or widens access.")]
ConfigOption = Annotated[Path | None, typer.Option("--config", help="A settings file other than ./authsrv.toml.")]


@dataclass
class GlobalFlags:
    config: Path | None
    flags: dict[str, Any]


def without_absent(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


@contextmanager
def settings(context: typer.Context) -> Iterator["Settings"]:
    from sqlalchemy.exc import DBAPIError

    from authsrv.server.core.settings import load

    try:
        yield load(context.obj.flags, context.obj.config)
    except DBAPIError as error:
        raise InputError(f"cannot use the database: {error.orig}") from None


@contextmanager
def instance(context: typer.Context) -> Iterator["Instance"]:
    from authsrv.server.core.instance import open_instance

    serves = context.info_name in ("serve", "share")
    with settings(context) as loaded:
        may_create = serves or (loaded.is_data_dir_given and context.info_name != "backup")
        if not may_create:
            _require_existing_database(loaded)
        if context.params.get("dry_run") or context.info_name == "backup":
            _refuse_to_upgrade(loaded)
        with open_instance(loaded) as opened:
            if opened.keys.are_new and loaded.database_url is None:
                print(f"Created a new database in {loaded.data_dir.resolve()}.", file=sys.stderr)
            yield opened if serves else _as_last_served(opened)


def _require_existing_database(loaded: "Settings") -> None:
    """A command that is run in the wrong folder, as by cron, must not succeed on a new and empty database."""
    if loaded.database_url is None and not loaded.sqlite_file.exists():
        raise InputError(
            f"there is no database at {loaded.sqlite_file.resolve()}. Run this in the server's folder, or name its "
            "data with --data-dir or AUTHSRV_DATABASE_URL. To begin a new one, run `authsrv serve`"
        )


def _refuse_to_upgrade(loaded: "Settings") -> None:
    """For a command that an operator runs in order to change nothing."""
    from authsrv.server.core.db import engine, migrate

    if migrate.stored_revision(engine.locate(loaded)) in migrate.revisions()[:-1]:
        raise InputError(
            "the database is of an earlier release, and this would upgrade it for good. Back it up with that release, "
            "stop it, and start this one; then run this again"
        )


def _as_last_served(opened: "Instance") -> "Instance":
    """A command that is given no issuer prints links under the one that the server was given."""
    from authsrv.server.core.db import state
    from authsrv.server.core.settings import DEFAULT_ISSUER

    with opened.database.snapshot() as db:
        served = state.get(db, SERVED_AS)
    if served and opened.settings.issuer == DEFAULT_ISSUER:
        return replace(opened, settings=opened.settings.model_copy(update={"issuer": served}))
    return opened


def perform(context: typer.Context, work: "Work", *, dry_run: bool = False, confirmed: bool = False) -> "Outcome":
    from authsrv.server.manage.base import operation

    with instance(context) as opened:
        return operation.perform_now(opened, ACTOR, work, dry_run=dry_run, confirmed=confirmed)


@contextmanager
def snapshot(context: typer.Context) -> Iterator["Session"]:
    with instance(context) as opened, opened.database.snapshot() as db:
        yield db


def mcp_url(context: typer.Context, typed: str) -> str:
    """For a command that takes any MCP server's URL, and so needs no database unless it is given a short name."""
    from authsrv.outbound import survey
    from authsrv.protocol import short_names

    if short_names.as_typed(typed) in (None, "localhost"):
        return survey.parse_target(typed)
    from authsrv.server import resources

    with snapshot(context) as db:
        return resources.require_typed(db, typed).url


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Mapping):
        return ", ".join(f"{name}={_cell(item)}" if item else name for name, item in value.items())
    if isinstance(value, list | tuple):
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


def show_list(records: Iterable[Mapping[str, object]], as_json: bool, when_empty: str) -> None:
    """Print the records as they come, so that a list of any length takes little memory."""
    remaining = iter(records)
    first = list(islice(remaining, _ROWS_THAT_SET_WIDTHS))
    if not first:
        print("[]" if as_json else when_empty)
    elif as_json:
        separator = "[\n"
        for record in chain(first, remaining):
            print(separator + textwrap.indent(json.dumps(record, indent=2), "  "), end="")
            separator = ",\n"
        print("\n]")
    else:
        _show_table(first, remaining)


def show_csv(view: "type[View]", items: Iterator["View"]) -> None:
    from authsrv.server.manage.base import spreadsheets

    rows = spreadsheets.rows(islice(items, _ROWS_AT_ONCE))  # Before the heading, so that a mistake prints nothing.
    sys.stdout.buffer.write((spreadsheets.MARK + spreadsheets.heading(view)).encode())
    while rows:
        sys.stdout.buffer.write(rows.encode())
        rows = spreadsheets.rows(islice(items, _ROWS_AT_ONCE))


def _show_table(first: Sequence[Mapping[str, object]], remaining: Iterable[Mapping[str, object]]) -> None:
    """A row is never wrapped or cut, so that an id can be copied and a row can be found with grep."""
    from rich.cells import cell_len

    def cells(record: Mapping[str, object]) -> list[str]:
        return [_cell(value) for value in record.values()]

    first_rows = [list(first[0]), *map(cells, first)]
    widths = [max(map(cell_len, column)) for column in zip(*first_rows, strict=True)]
    for row in chain(first_rows, map(cells, remaining)):
        padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        print("  ".join(padded).rstrip())


def show_outcome(outcome: "Outcome", as_json: bool) -> None:
    """Print what an action did to those who are connected."""
    effect = outcome.effect
    if as_json:
        diff = [asdict(difference) for difference in outcome.diff]
        about_change = asdict(effect) | {"diff": diff, "dry_run": outcome.dry_run}
        show(outcome.record | outcome.secrets | _found_upstreams(outcome) | about_change, as_json)
        return
    if outcome.secrets:
        show(outcome.record | outcome.secrets, as_json)
        print()
    for difference in outcome.diff:
        _show_difference(difference)
    _show_upstreams(outcome)
    print(text.clean(outcome.summary, 2000))
    if effect.clients:
        print("\nThese clients change verdict:")
        show_list([asdict(change) for change in effect.clients], as_json, "")
        if effect.verdicts_changed > len(effect.clients):
            print(f"and {effect.verdicts_changed - len(effect.clients):,} more")
    for note in effect.notes:
        print(f"\nNote: {note}")
    if outcome.dry_run:
        print("\nThis was a dry run: nothing changed.")
    else:
        print(" ".join(filter(None, ("Done.", outcome.advice, outcome.next_step))))


def _found_upstreams(outcome: "Outcome") -> dict[str, object]:
    return {"upstreams": [asdict(findings) for findings in outcome.upstreams]} if outcome.upstreams else {}


def _show_upstreams(outcome: "Outcome") -> None:
    for findings in outcome.upstreams:
        print(text.clean(str(findings), 2000))
        if findings.tools and len(outcome.upstreams) == 1:
            show_list(({"tool": name, "class": tool_class} for name, tool_class in findings.tools.items()), False, "")
        print()


def _show_difference(difference: "Difference") -> None:
    print(text.clean(str(difference), 4000))
    if difference.change != "changed":  # Otherwise that line has the fields.
        for field in difference.fields:
            print(f"    {field.field}: {_cell(field.before or field.after or False)}")


def show_added(outcome: "Outcome", as_json: bool) -> None:
    """Print the thing that an action made."""
    effect = outcome.effect
    remarks = [outcome.summary if effect.touches_grants else "", *effect.notes, outcome.advice, outcome.next_step]
    if not as_json:
        _show_upstreams(outcome)
    found = _found_upstreams(outcome) if as_json else {}
    show(outcome.record | outcome.secrets | found, as_json, " ".join(filter(None, remarks)))
    if as_json:
        for note in effect.notes:
            print(f"Note: {note}", file=sys.stderr)


def require_free(host: str, port: int) -> None:
    """Refuse a port that is in use.

    This binds as the server will, but does not listen: a script that waits for the port would take that for the server.
    """
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            if probe.family == socket.AF_INET6:
                probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
            if sys.platform != "win32":  # There the option would let the probe share a port that is in use.
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        raise InputError(f"cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port") from None


def show_listing(
    context: typer.Context, listing: "Listing", as_json: bool, limit: int | None = None, **filters: Any
) -> None:
    with snapshot(context) as db:
        items = islice(listing.read_all(db, **filters), limit)
        show_list((item.model_dump(mode="json") for item in items), as_json, listing.when_empty)


def plain_typer(**options: Any) -> typer.Typer:
    """One whose help is plain text. Typer's tables cut long options short in a terminal of 80 columns."""
    return typer.Typer(add_completion=False, rich_markup_mode=None, **options)
