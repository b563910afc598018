"""The `grant`, `audit` and `attempt` lists, which have filters of their own."""

from typing import Annotated

import typer

from authsrv.cli import shared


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
        found = grants.every(db, grants.Which(None, user, client, resource))
        records = [grants.GrantView.record(grant) for grant in found]
    shared.show_list(records, json, grants.KIND.listing.when_empty)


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

    shared.show_listing(
        context, audit.KIND.listing, json, limit, actor=actor or "", action=action or "", target=target or ""
    )


def list_attempts(
    context: typer.Context,
    search: Annotated[str, typer.Argument(help="A reference, user, client, resource or cause.")] = "",
    outcome: Annotated[str, typer.Option(help="connected, refused or unfinished.")] = "",
    limit: Annotated[int, typer.Option(min=1, max=1_000_000)] = 50,
    json: shared.Json = False,
) -> None:
    """List the latest attempts. With --json, each has its steps."""
    from authsrv.manage import attempts

    with shared.snapshot(context) as db:
        found = attempts.KIND.listing.read_all(db, limit, q=search, outcome=outcome)
        shown = [attempts.detail(db, attempt.id) for attempt in found] if json else found
    records = [attempt.model_dump(mode="json", exclude=None if json else {"step", "reason"}) for attempt in shown]
    shared.show_list(records, json, attempts.KIND.listing.when_empty)


def show_attempt(context: typer.Context, reference: str, json: shared.Json = False) -> None:
    """Explain one attempt, given its id or the reference from an error page."""
    from authsrv.manage import attempts

    with shared.snapshot(context) as db:
        record = attempts.detail(db, reference).model_dump(mode="json")
    steps = [] if json else record.pop("steps")
    shared.show(record, json)
    for step in steps:
        print()
        shared.show({step["name"]: step["at"], "refused": step["reason"], **step["facts"]}, as_json=False)
