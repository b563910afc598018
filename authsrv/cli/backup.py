"""authsrv backup, and authsrv restore"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from authsrv import clock
from authsrv.cli import shared
from authsrv.protocol import text

if TYPE_CHECKING:
    from authsrv.server.manage.system.backup import Progress
    from authsrv.server.manage.system.backup_folders import Contents

DatabaseOnly = Annotated[bool, typer.Option("--database-only", help="Leave out users' folders.")]
_FIRST_PROGRESS_AFTER = 1
_PROGRESS_EVERY_ON_TERMINAL = 0.2
_PROGRESS_EVERY_IN_LOG = 5


def _amounts(contents: "Contents") -> str:
    from rich import filesize

    rows = text.count(contents.rows, "row")
    if not (contents.files or contents.folders):
        return rows
    return f"{rows}, and {text.count(contents.files, 'file')} ({filesize.decimal(contents.size)})"


@contextmanager
def _progress() -> Iterator["Progress"]:
    """One line that changes, on a terminal. Elsewhere, a new line now and then."""
    from rich.console import Console

    console = Console(stderr=True)
    due_at = clock.ticks() + (0 if console.is_terminal else _FIRST_PROGRESS_AFTER)

    def show(doing: str, contents: "Contents") -> None:
        nonlocal due_at
        if clock.ticks() < due_at:
            return
        line = f"{doing}: {_amounts(contents)} so far"
        if console.is_terminal:
            status.update(line)
            due_at = clock.ticks() + _PROGRESS_EVERY_ON_TERMINAL
        else:
            print(line, file=sys.stderr, flush=True)
            due_at = clock.ticks() + _PROGRESS_EVERY_IN_LOG

    with console.status("Starting") as status:
        yield show


def _show(done: str, contents: "Contents") -> None:
    where = (
        f" in {text.count(contents.folders, 'folder')} of users" if contents.folders else ", and no folders of users"
    )
    print(f"{done}: {_amounts(contents)}{where}.")
    for warning in contents.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    if contents.unlisted_warnings:
        print(f"Warning: there are {contents.unlisted_warnings:,} more such files.", file=sys.stderr)


def backup(context: typer.Context, file: Path, database_only: DatabaseOnly = False) -> None:
    """Write an encrypted copy of the database and of users' folders. The server may be running."""
    from authsrv.server.core import root_key
    from authsrv.server.manage.system import backup

    with shared.instance(context) as instance, _progress() as progress:
        contents = backup.back_up(instance, file, progress, with_folders=not database_only)
        fingerprint = root_key.fingerprint(root_key.secret_key(instance.settings))
        where = "AUTHSRV_SECRET_KEY" if instance.settings.secret_key else root_key.key_file(instance.settings)
    _show(f"Wrote {file}", contents)
    print(f"Keep the secret key too ({where}, fingerprint {fingerprint}): it is not in the backup,")
    print("and the backup cannot be restored without it.")


def restore(context: typer.Context, file: Path, database_only: DatabaseOnly = False) -> None:
    """Load a backup into an empty SQLite or PostgreSQL database. Needs the secret key that it was made with."""
    from authsrv.server.manage.system import backup

    with shared.settings(context) as settings, _progress() as progress:
        contents = backup.restore(settings, file, progress, with_folders=not database_only)
    _show(f"Restored {file}", contents)
    print("Whatever was changed or revoked after the backup is undone.")
    print("Repeat those changes, replace again any secret that was replaced, and have apps resend their revocations.")
    print("Restart guards and proxies, which remember what was revoked since.")
