"""authsrv resource"""

from typing import TYPE_CHECKING, Annotated

import typer

from authsrv.cli import shared

if TYPE_CHECKING:
    from authsrv.core.models import Resource

app = shared.group("MCP servers that tokens are issued for.")


def _record(resource: "Resource") -> dict[str, object]:
    scopes = {"scopes": resource.scopes, "default_scopes": resource.default_scopes}
    return {"url": resource.url} | scopes | {"default": resource.is_default}


@app.command()
def add(
    context: typer.Context,
    url: str,
    scope: Annotated[list[str] | None, typer.Option(metavar="NAME[=TEXT]", help="A scope, and its words.")] = None,
    default_scope: Annotated[list[str] | None, typer.Option(help="Ticked when a client names no scope.")] = None,
    default: Annotated[bool, typer.Option("--default", help="Use it when a client names no resource.")] = False,
    json: shared.Json = False,
) -> None:
    """Register an MCP server by the URL that clients connect to."""
    from authsrv.manage import resources

    described = dict(item.partition("=")[::2] for item in scope or ())
    with shared.transaction(context) as db:
        resource, secret = resources.add(db, shared.ACTOR, url, described, default_scope or (), is_default=default)
    shared.show(_record(resource) | {"secret": secret}, json, "The secret is shown once. The guard works without it.")


@app.command("list")
def list_(context: typer.Context, json: shared.Json = False) -> None:
    """List resources."""
    from authsrv.manage import resources

    with shared.snapshot(context) as db:
        records = [_record(resource) for resource in resources.every(db)]
    shared.show_list(records, json, "No resources yet. Add one with `authsrv resource add URL`.")


@app.command()
def remove(context: typer.Context, url: str) -> None:
    """Remove a resource, and end its grants."""
    from authsrv.manage import resources

    with shared.transaction(context) as db:
        ended = resources.remove(db, shared.ACTOR, url)
    print(f"Removed. Ended {shared.ended(ended)}.")
