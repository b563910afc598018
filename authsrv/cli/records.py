"""authsrv grant, audit and attempt"""

from typing import Annotated

import typer

from authsrv.cli import shared

grant_app = shared.group("Users' approvals of clients.")
attempt_app = shared.group("Tries at connecting, and why they failed.")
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
    from authsrv.manage import grants, views

    with shared.snapshot(context) as db:
        found = grants.every(db, grants.Which(None, user, client, resource))
        records = [views.GrantView.model_validate(grant).model_dump(mode="json") for grant in found]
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
    filters = {"actor": actor or "", "action": action or "", "target": target or ""}
    shared.show_listing(context, "audit", json, "No entries.", limit, **filters)


@attempt_app.command("list")
def list_attempts(
    context: typer.Context,
    search: Annotated[str, typer.Argument(help="A reference, user, client, resource or cause.")] = "",
    outcome: Annotated[str, typer.Option(help="connected, refused or unfinished.")] = "",
    limit: Annotated[int, typer.Option(min=1, max=1_000_000)] = 50,
    json: shared.Json = False,
) -> None:
    """List the latest attempts. With --json, each has its steps."""
    from authsrv.manage import overview
    from authsrv.manage.listings import LISTINGS

    with shared.snapshot(context) as db:
        found = LISTINGS["attempts"].all(db, limit, q=search, outcome=outcome)
        shown = [overview.attempt(db, one.id) for one in found] if json else found
    records = [one.model_dump(mode="json", exclude=None if json else {"step", "reason"}) for one in shown]
    shared.show_list(records, json, "No attempts match.")


@attempt_app.command("show")
def show_attempt(context: typer.Context, reference: str, json: shared.Json = False) -> None:
    """Explain one attempt, given its id or the reference from an error page."""
    from authsrv.manage import overview

    with shared.snapshot(context) as db:
        record = overview.attempt(db, reference).model_dump(mode="json")
    steps = [] if json else record.pop("steps")
    shared.show(record, json)
    for step in steps:
        print()
        shared.show({step["name"]: step["at"], "refused": step["reason"], **step["facts"]}, as_json=False)
