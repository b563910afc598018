"""authsrv client"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from authsrv.cli import shared
from authsrv.protocol import text

if TYPE_CHECKING:
    from authsrv.core.db.models import Client

app = shared.group("MCP apps. Most need no entry: they publish a document or register themselves.")


def _record(client: "Client") -> dict[str, object]:
    from authsrv.manage import views

    return views.ClientView.model_validate(client).model_dump(mode="json")


@app.command()
def add(
    context: typer.Context,
    name: str,
    public: Annotated[bool, typer.Option("--public", help="The client cannot keep a secret.")] = False,
    redirect_uri: Annotated[list[str] | None, typer.Option(help="Where users return; may be repeated.")] = None,
    grant: Annotated[
        list[str] | None,
        typer.Option(help="authorization_code by default; or client_credentials, device_code, id_jag."),
    ] = None,
    resource: Annotated[list[str] | None, typer.Option(help="Allow only these resources.")] = None,
    scope: Annotated[list[str] | None, typer.Option(help="Allow only these scopes.")] = None,
    refresh: Annotated[bool, typer.Option(help="Give it refresh tokens.")] = True,
    unsafe_without_pkce: Annotated[
        bool, typer.Option("--unsafe-without-pkce", help="Waive PKCE, which leaves it open to code injection.")
    ] = False,
    jwks: Annotated[Path | None, typer.Option(help="A file of its public keys, in place of a secret.")] = None,
    jwks_uri: Annotated[str, typer.Option(help="The URL of its public keys, in place of a secret.")] = "",
    logout_uri: Annotated[list[str] | None, typer.Option(help="Where users may go after it signs them out.")] = None,
    require_dpop: Annotated[bool, typer.Option("--require-dpop", help="Give it only tokens bound to a key.")] = False,
    json: shared.Json = False,
) -> None:
    """Add a static client."""
    from authsrv import files
    from authsrv.manage import clients

    wanted = clients.StaticClient(
        name,
        public,
        redirect_uri or (),
        grant or (),
        resource or (),
        scope or (),
        refresh,
        unsafe_without_pkce,
        jwks_uri,
        text.decode_file(files.read(jwks)) if jwks else "",
        logout_uris=logout_uri or (),
        require_dpop=require_dpop,
    )
    with shared.transaction(context) as db:
        client, secret = clients.add(db, shared.ACTOR, wanted)
    shared.show(_record(client) | {"client_secret": secret}, json, "The secret is shown once." if secret else "")


@app.command("list")
def list_(context: typer.Context, json: shared.Json = False) -> None:
    """List clients of all three kinds."""
    shared.show_listing(context, "clients", json, "No clients yet. They appear here when they first connect.")


@app.command()
def rotate_secret(
    context: typer.Context,
    client_id: str,
    keep_old: Annotated[str, typer.Option(help="How long the present secret goes on working, such as 7d.")] = "",
    revoke: shared.Revoke = False,
    json: shared.Json = False,
) -> None:
    """Give a client a new secret."""
    from authsrv.manage import clients

    with shared.transaction(context) as db:
        secret, effect = clients.rotate_secret(db, shared.ACTOR, client_id, keep_old, revoke=revoke)
    shared.show(
        {"client_secret": secret}, json, " ".join([f"The secret is shown once. Replacing it {effect}.", *effect.notes])
    )


@app.command()
def retire_secret(context: typer.Context, client_id: str) -> None:
    """Stop a client's old secret now."""
    from authsrv.manage import clients

    with shared.transaction(context) as db:
        clients.retire_secret(db, shared.ACTOR, client_id)
    print("Only the newest secret works now.")


@app.command()
def pin(
    context: typer.Context,
    url: str,
    file: Annotated[Path | None, typer.Option(help="The document; by default, the copy last fetched.")] = None,
    json: shared.Json = False,
) -> None:
    """Use a fixed copy of a client's document, and never fetch it."""
    from authsrv import files
    from authsrv.manage import clients

    with shared.working(context) as (instance, db):
        client = clients.pin(db, shared.ACTOR, instance.settings.issuer, url, files.read(file) if file else None)
    shared.show(_record(client), json)


@app.command()
def unpin(context: typer.Context, url: str) -> None:
    """Fetch a pinned client's document again."""
    from authsrv.manage import clients

    with shared.transaction(context) as db:
        clients.unpin(db, shared.ACTOR, url)
    print("Unpinned. The document is fetched at its next use.")


@app.command()
def remove(context: typer.Context, client_id: str, dry_run: shared.DryRun = False, json: shared.Json = False) -> None:
    """Remove a client, and end its grants. A document or registered client can come back, unless a rule denies it."""
    from authsrv.manage import clients

    with shared.transaction(context, dry_run) as db:
        effect = clients.remove(db, shared.ACTOR, client_id)
    shared.show_effect("Removing the client", effect, dry_run, json)
