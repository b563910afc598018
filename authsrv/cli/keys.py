"""`authsrv key rotate-secret`, which also writes a file. The other `key` commands are generated."""

from pathlib import Path
from typing import Annotated

import typer

from authsrv.cli import shared


def rotate_secret(
    context: typer.Context,
    new_key_file: Annotated[Path | None, typer.Option(help="Accept this key as well as the current one.")] = None,
    finish: Annotated[bool, typer.Option("--finish", help="Accept only the current key from now on.")] = False,
) -> None:
    """Replace the secret key. Nobody is signed out, and servers may keep running."""
    from authsrv.server.core import root_key
    from authsrv.server.manage.system import keys

    with shared.instance(context) as instance:
        current = root_key.secret_key(instance.settings)
        if new_key_file:
            keys.accept_secret_keys(instance, shared.ACTOR, current, root_key.read(new_key_file))
            print("Both keys now work. Give every replica the new one, then run this with it and --finish.")
        elif finish:
            keys.accept_secret_keys(instance, shared.ACTOR, current)
            print("Only the current key works now.")
        else:
            kept = keys.rotate_generated_secret_key(instance, shared.ACTOR)
            print(f"Replaced {root_key.key_file(instance.settings)}. Keep a copy elsewhere, and take a new backup.")
            print(f"Earlier backups need the old key, which is now {kept}. Delete it when you delete those.")
