"""authsrv backup, and authsrv restore"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import typer

from authsrv.cli import shared


@contextmanager
def _progress(doing: str) -> Iterator[Callable[[int, int], None]]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    with Progress(
        *Progress.get_default_columns()[:2], MofNCompleteColumn(), "rows", console=Console(stderr=True)
    ) as bar:
        task = bar.add_task(doing, visible=False)
        yield lambda done, total: bar.update(task, completed=done, total=total, visible=True)


def backup(context: typer.Context, file: Path) -> None:
    """Write a consistent copy of the database. The server may be running."""
    from authsrv.core import root_key
    from authsrv.manage import backup

    with shared.instance(context) as instance, _progress("Backing up") as progress:
        backup.back_up(instance, file, progress)
        fingerprint = root_key.fingerprint(root_key.secret_key(instance.settings))
        where = "AUTHSRV_SECRET_KEY" if instance.settings.secret_key else root_key.key_file(instance.settings)
    print(f"Wrote {file}.\nKeep the secret key too ({where}, fingerprint {fingerprint}): it is not in the backup,")
    print("and the backup cannot be restored without it.")


def restore(context: typer.Context, file: Path) -> None:
    """Load a backup into an empty SQLite or PostgreSQL database. Needs the secret key that it was made with."""
    from authsrv.manage import backup

    with shared.settings(context) as settings, _progress("Restoring") as progress:
        backup.restore(settings, file, progress)
    print("Restored. Whatever was changed or revoked after the backup is undone.")
    print("Repeat those changes, replace again any secret that was replaced, and have apps resend their revocations.")
    print("Restart guards and proxies, which remember what was revoked since.")
