"""authsrv key"""

import typer

from authsrv.cli import shared

app = shared.group("The keys that sign tokens.")


@app.command("list")
def list_(context: typer.Context, json: shared.Json = False) -> None:
    """List the published keys."""
    shared.show_listing(context, "signing-keys", json, "")


@app.command()
def rotate(context: typer.Context, json: shared.Json = False) -> None:
    """Publish a new key, which signs from 15 minutes on. No valid token fails."""
    from authsrv.manage import keys

    with shared.instance(context) as instance, instance.database.transaction() as db:
        kid = keys.rotate(db, shared.ACTOR, instance.keys)
    shared.show({"kid": kid}, json, "It is published now, and signs from 15 minutes on.")


@app.command()
def revoke(context: typer.Context, kid: str) -> None:
    """Withdraw a leaked key. Guards refuse its tokens within 2 seconds, and clients refresh."""
    from authsrv.manage import keys

    with shared.instance(context) as instance, instance.database.transaction() as db:
        keys.revoke(db, shared.ACTOR, instance.keys, kid)
    print("Revoked.")
