"""The `grant`, `audit` and `attempt` lists, which have filters of their own."""

from itertools import islice
from typing import Annotated

import typer

from authsrv.cli import shared


def list_grants(
    context: typer.Context,
    user: str | None = None,
    client: str | None = None,
    resource: str | None = None,
    limit: shared.Limit = None,
    json: shared.Json = False,
) -> None:
    """List live grants."""
    from authsrv.manage import grants

    which = grants.Which(None, user, client, resource)
    with shared.snapshot(context) as db, grants.every(db, which) as found:
        records = map(grants.GrantView.record, islice(found, limit))
        shared.show_list(records, json, grants.KIND.listing.when_empty)


def list_audit(
    context: typer.Context,
    actor: Annotated[str | None, typer.Option(help="Such as cli or user:alice.")] = None,
    action: Annotated[str | None, typer.Option(help="Such as rule.add.")] = None,
    target: str | None = None,
    since: shared.Since = "",
    until: shared.Until = "",
    limit: shared.Limit = 50,
    json: shared.Json = False,
) -> None:
    """List the newest entries."""
    from authsrv.manage import audit

    filters = {"actor": actor or "", "action": action or "", "target": target or "", "since": since, "until": until}
    with shared.snapshot(context) as db:
        found = islice(audit.KIND.listing.read_all(db, **filters), limit)
        if json:
            records = (entry.model_dump(mode="json") for entry in found)
        else:
            records = (entry.model_dump(mode="json") | {"details": audit.in_one_line(entry)} for entry in found)
        shared.show_list(records, json, audit.KIND.listing.when_empty)


def list_attempts(
    context: typer.Context,
    search: Annotated[str, typer.Argument(help="A reference, user, client, resource or cause.")] = "",
    outcome: Annotated[str, typer.Option(help="connected, refused or unfinished.")] = "",
    since: shared.Since = "",
    until: shared.Until = "",
    limit: shared.Limit = 50,
    json: shared.Json = False,
) -> None:
    """List the latest attempts. With --json, each has its steps."""
    from authsrv.manage import attempts

    with shared.snapshot(context) as db:
        found = islice(attempts.KIND.listing.read_all(db, q=search, outcome=outcome, since=since, until=until), limit)
        if json:
            records = (attempts.detail(db, attempt.id).model_dump(mode="json") for attempt in found)
        else:
            records = (attempt.model_dump(mode="json", exclude={"step", "reason"}) for attempt in found)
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
