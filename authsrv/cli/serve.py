"""authsrv serve"""

from pathlib import Path
from typing import Annotated

import typer

from authsrv.cli import shared


def serve(
    context: typer.Context,
    host: Annotated[str | None, typer.Option(help="The address to listen on; 127.0.0.1 by default.")] = None,
    port: Annotated[int | None, typer.Option(help="The port to listen on; 9000 by default.")] = None,
    workers: Annotated[int | None, typer.Option(help="The number of processes.")] = None,
    issuer: Annotated[str | None, typer.Option(help="The public URL.")] = None,
    data_dir: Annotated[Path | None, typer.Option(help="The data folder.")] = None,
    config: shared.ConfigOption = None,
) -> None:
    """Migrate the database, then serve."""
    from authsrv.accounts import first_admin
    from authsrv.core.db import state
    from authsrv.web import server

    options: shared.Options = context.obj
    given = {"host": host, "port": port, "workers": workers, "issuer": issuer, "data_dir": data_dir}
    options.flags |= {name: value for name, value in given.items() if value is not None}
    options.config = config or options.config
    with shared.instance(context) as instance:
        settings = instance.settings
        if settings.fetch_ca_file or settings.fetch_proxy:
            _ = instance.fetcher.transport  # These are checked now, not at the first sign-in.
        shared.require_free(settings.host, settings.port)
        with instance.database.transaction() as db:
            state.put(db, shared.SERVED_AS, settings.issuer)
            token = first_admin.setup_token(db, instance)
        print(f"Issuer: {settings.issuer}  (listening on {settings.host}:{settings.port})", flush=True)
        if settings.issuer_url.is_loopback and settings.host not in ("127.0.0.1", "::1", "localhost"):
            print("Other machines cannot use this issuer: set AUTHSRV_ISSUER to the public https URL.", flush=True)
        if token:
            print(f"Create the first admin (works once): {settings.issuer}/setup?token={token}", flush=True)
        server.run(instance, options.flags, options.config)
