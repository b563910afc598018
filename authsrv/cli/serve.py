"""authsrv serve"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from authsrv.cli import shared

if TYPE_CHECKING:
    from authsrv.proxy.plan import PlanSource
    from authsrv.proxy.upstream import Upstream
    from authsrv.server.core.instance import Instance
    from authsrv.server.manage.base.effects import Outcome
    from authsrv.server.manage.servers.built_in import Served


def serve(
    context: typer.Context,
    host: Annotated[str | None, typer.Option(help="The address to listen on; 127.0.0.1 by default.")] = None,
    port: Annotated[int | None, typer.Option(help="The port to listen on; 9000 by default.")] = None,
    workers: Annotated[int | None, typer.Option(help="The number of processes.")] = None,
    issuer: Annotated[str | None, typer.Option(help="The public URL.")] = None,
    data_dir: Annotated[Path | None, typer.Option(help="The data folder.")] = None,
    config: shared.ConfigOption = None,
    proxy: Annotated[
        Path | None, typer.Option(help="Also serve the upstreams in this TOML or JSON file, and follow its changes.")
    ] = None,
) -> None:
    """Migrate the database, then serve."""
    context.obj.config = config or context.obj.config
    flags = {"host": host, "port": port, "workers": workers, "issuer": issuer, "data_dir": data_dir}
    if proxy is None:
        return run(context, flags)
    from authsrv.proxy.plan import PlanSource

    run(context, flags, PlanSource(proxy))


def run(context: typer.Context, flags: dict[str, Any], proxy: "PlanSource | None" = None) -> None:
    from authsrv.cli import front
    from authsrv.server.web import server

    options: shared.GlobalFlags = context.obj
    options.flags |= shared.without_absent(flags)
    file = None
    upstreams: list[Upstream] = []
    if proxy:
        from authsrv.cli import live_file

        with shared.settings(context) as settings:
            file = live_file.ServedFile(
                replace(proxy, base_url=settings.issuer, server_config=options.config), settings
            )
            upstreams = live_file.check(file.plan, settings)
    with shared.instance(context) as instance:
        _check_start(instance)
        notes = live_file.register(instance, upstreams) if file else register(instance, [])
        _announce(instance, [*(note for upstream in upstreams for note in upstream.notes), *notes], upstreams)
        server.run(
            instance, options.flags, options.config, partial(front.mount, file), reloads=bool(proxy and proxy.path)
        )


def _check_start(instance: "Instance") -> None:
    """Make the last checks, before the start is recorded."""
    settings = instance.settings
    if settings.fetch_ca_file or settings.fetch_proxy:
        _ = instance.fetcher.transport  # These are checked now, not at the first sign-in.
    shared.require_free(settings.host, settings.port)


def register(instance: "Instance", served: "Sequence[Served]") -> list[str]:
    """Record this start, and what it serves. Return what the operator should know."""
    from authsrv.server.core.db import state
    from authsrv.server.manage.base import operation
    from authsrv.server.manage.servers import built_in

    def work(op: operation.Operation) -> "Outcome":
        outcome = built_in.register(op, served, last_issuer=state.get(op.db, shared.SERVED_AS))
        state.put(op.db, shared.SERVED_AS, instance.settings.issuer)
        return outcome

    return operation.perform_now(instance, shared.ACTOR, work).effect.notes


def _announce(instance: "Instance", notes: list[str], upstreams: "Sequence[Upstream]") -> None:
    from authsrv.server.accounts import first_admin
    from authsrv.server.resources import portal, stored

    settings = instance.settings
    with instance.database.transaction() as db:
        token = first_admin.setup_token(db, instance)
        served = [(row.resource, row.destination.url.partition("?")[0]) for row in stored.read_all(db, instance)]
        portal_url = row.url if (row := portal.find(db)) else None
    print(f"Issuer: {settings.issuer}  (listening on {settings.host}:{settings.port})", flush=True)
    if settings.issuer_url.is_loopback and settings.host not in ("127.0.0.1", "::1", "localhost"):
        print("Other machines cannot use this issuer: set AUTHSRV_ISSUER to the public https URL.", flush=True)
    if token:
        print(f"Create the first admin (works once): {settings.issuer}/setup?token={token}", flush=True)
    if portal_url:
        print(f"Give clients this URL, for all servers at once: {portal_url}", flush=True)
    for url, behind in [*((upstream.resource, upstream.behind) for upstream in upstreams), *served]:
        advice = "Or this one, for a single server" if portal_url else "Give clients this URL"
        print(f"{advice}: {url}  (behind it: {behind})", flush=True)
    for note in notes:
        print(f"Note: {note}", flush=True)
