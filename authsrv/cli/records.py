"""authsrv grant, and authsrv audit"""

from typing import Annotated

import typer

from authsrv.cli import shared

grant_app = shared.group("Users' approvals of clients.")
audit_app = shared.group("Who changed, approved or revoked what.")


@grant_app.command("list")
def list_grants(
    context: typer.Context,
    user: str | None = None,
    client: str | None = None,
    resource: str | None = None,
    json: shared.Json = False,
) -> None:
    """List live grants."""
    from authsrv.manage import grants

    with shared.snapshot(context) as db:
        records = [
            {
                "id": grant.id,
                "user": grant.user.name,
                "client_id": grant.client_id,
                "resource": grant.resource.url,
                "scopes": grant.scopes,
                "created_at": shared.moment(grant.created_at),
                "last_used_at": shared.moment(grant.last_used_at),
            }
            for grant in grants.every(db, grants.Which(None, user, client, resource))
        ]
    shared.show_list(records, json, "No grants. One is made each time that a user allows an app.")


@grant_app.command()
def revoke(
    context: typer.Context,
    grant_id: Annotated[str | None, typer.Argument()] = None,
    user: str | None = None,
    client: str | None = None,
    resource: str | None = None,
    dry_run: shared.DryRun = False,
    json: shared.Json = False,
) -> None:
    """End one grant, or all that match the options."""
    from authsrv.manage import grants

    with shared.transaction(context, dry_run) as db:
        effect = grants.revoke(db, shared.ACTOR, grants.Which(grant_id, user, client, resource))
    shared.show_effect("Revoking", effect, dry_run, json)


@audit_app.command("list")
def list_audit(
    context: typer.Context,
    actor: Annotated[str | None, typer.Option(help="Such as cli or user:alice.")] = None,
    action: Annotated[str | None, typer.Option(help="Such as rule.add.")] = None,
    target: str | None = None,
    limit: Annotated[int, typer.Option(min=1, max=1_000_000)] = 50,
    json: shared.Json = False,
) -> None:
    """List the newest entries."""
    from authsrv.manage import audit

    with shared.snapshot(context) as db:
        records = [
            {
                "at": shared.moment(one.at),
                "actor": one.actor,
                "action": one.action,
                "target": one.target,
                "details": one.details,
            }
            for one in audit.newest(db, limit, actor, action, target)
        ]
    shared.show_list(records, json, "No entries.")
