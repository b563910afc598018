"""authsrv export, and authsrv apply"""

import json as json_module
import sys
from pathlib import Path
from typing import Annotated

import typer

from authsrv.cli import shared


def export(
    context: typer.Context,
    schema: Annotated[bool, typer.Option("--schema", help="Print the file's JSON Schema instead.")] = False,
) -> None:
    """Print the configuration as TOML, without secrets or users."""
    from authsrv.server.manage.system import configuration

    if schema:
        print(json_module.dumps(configuration.schema(), indent=2))
        return
    with shared.snapshot(context) as db:
        sys.stdout.buffer.write(configuration.export(db).encode())  # TOML is UTF-8 whatever the locale.


def apply(
    context: typer.Context,
    file: Path,
    prune: Annotated[bool, typer.Option("--prune", help="Also remove whatever the file leaves out.")] = False,
    dry_run: shared.DryRun = False,
    confirm: shared.Confirm = False,
    json: shared.Json = False,
) -> None:
    """Make the server match a file from `authsrv export`, in one transaction."""
    from authsrv import files
    from authsrv.server.manage.system import configuration

    wanted = configuration.parse(files.read(file), str(file))
    outcome = shared.perform(
        context, lambda op: configuration.apply(op, wanted, prune=prune), dry_run=dry_run, confirmed=confirm
    )
    # These secrets are named by what they belong to, so they are printed apart.
    secrets = outcome.secrets
    outcome.secrets = {}
    outcome.record = {"changes": outcome.changes, "secrets": secrets}
    if not json and not outcome.diff:
        print("No differences.")
    shared.show_outcome(outcome, json)
    if secrets and not json:
        print("\nNew secrets, shown once:")
        shared.show(secrets, as_json=False)
