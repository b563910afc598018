"""The lists of records, which have filters of their own, and following the two logs."""

import asyncio
import sys
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any

import typer

from authsrv.cli import shared
from authsrv.protocol import jsontext
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp import calls

if TYPE_CHECKING:
    from authsrv.server.core.instance import Instance
    from authsrv.server.manage.records.feeds import Feed

Cursor = Annotated[str, typer.Option(help="Go on after the line that had this cursor.")]
Wait = Annotated[bool, typer.Option(help="At the end of the log, wait for more.")]
_POLL_EVERY = 1
_DAYS_OF_DROPS = 30


def list_grants(
    context: typer.Context,
    user: str | None = None,
    client: str | None = None,
    resource: str | None = None,
    limit: shared.Limit = None,
    json: shared.Json = False,
) -> None:
    """List live grants."""
    from authsrv.server.manage.records import grants

    which = grants.Which(None, user, client, resource)
    with shared.snapshot(context) as db, grants.every(db, which) as found:
        records = map(grants.GrantView.record, islice(found, limit))
        shared.show_list(records, json, grants.KIND.listing.when_empty)


def report_access(
    context: typer.Context,
    user: str = "",
    group: Annotated[str, typer.Option(help="Only its members.")] = "",
    resource: Annotated[str, typer.Option(help="Its URL or short name.")] = "",
    unused: Annotated[bool, typer.Option("--unused", help="Only access that has gone unused for 90 days.")] = False,
    refused: Annotated[bool, typer.Option("--refused", help="Also what they cannot reach, and why not.")] = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    limit: shared.Limit = None,
    json: shared.Json = False,
) -> None:
    """Say who can reach which MCP server, why, what they may call there, and when they last did."""
    from authsrv.server.manage.records.access import KIND

    if csv and json:
        raise InputError("give --csv or --json, and not both")
    with shared.snapshot(context) as db:
        found = KIND.listing.read_all(db, user=user, group=group, resource=resource, unused=unused, refused=refused)
        found = islice(found, limit)
        if csv:
            return shared.show_csv(KIND.listing.view, found)
        records = (item.model_dump(mode="json") for item in found)
        shared.show_list(records if json else map(_with_tools_counted, records), json, KIND.listing.when_empty)


def _with_tools_counted(record: dict[str, Any]) -> dict[str, object]:
    counts = {name: len(record[f"tools_{name}"]) for name in ("allowed", "asked", "denied", "conditional")}
    return {
        "name": record["name"],
        "server": record["server"],
        "tools": ", ".join(f"{count} {name}" for name, count in counts.items() if count),
        "last_used": f"{(record['last_used_at'] or 'none known')[:10]}{' (unused)' if record['unused'] else ''}",
        "scopes": record["scopes"],
        "reason": record["reason"] if record["can_reach"] else f"No access. {record['reason']}",
    }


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
    from authsrv.server.manage.records import audit

    filters = {"actor": actor or "", "action": action or "", "target": target or "", "since": since, "until": until}
    with shared.snapshot(context) as db:
        found = islice(audit.KIND.listing.read_all(db, **filters), limit)
        if json:
            records = (entry.model_dump(mode="json") for entry in found)
        else:
            records = (entry.model_dump(mode="json") | {"details": audit.in_one_line(entry)} for entry in found)
        shared.show_list(records, json, audit.KIND.listing.when_empty)


def _in_one_line(arguments: dict[str, object] | None) -> str | None:
    return jsontext.encode_message(arguments).decode() if arguments else None


def list_calls(
    context: typer.Context,
    search: Annotated[str, typer.Argument(help="A reference, user, tool, client id or resource.")] = "",
    user: str = "",
    resource: str = "",
    tool: str = "",
    client: Annotated[str, typer.Option(help="A client's id.")] = "",
    outcome: Annotated[str, typer.Option(help=f"One of {', '.join(calls.OUTCOMES)}.")] = "",
    since: shared.Since = "",
    until: shared.Until = "",
    limit: shared.Limit = 50,
    json: shared.Json = False,
) -> None:
    """List the newest tool calls."""
    from authsrv.server.manage.records.calls import KIND
    from authsrv.server.tools import call_tallies, rulebooks

    filters = {"q": search, "user": user, "resource": resource, "tool": tool, "client": client, "outcome": outcome}
    hidden = None if json else {"subject", "grant_id", "trace_id"}
    with shared.snapshot(context) as db:
        found = KIND.listing.read_all(db, **filters, since=since, until=until)
        records = (call.model_dump(mode="json", exclude=hidden) for call in islice(found, limit))
        if not json:
            records = (
                record
                | {"rule": rulebooks.describe_rule(db, record["rule"]), "arguments": _in_one_line(record["arguments"])}
                for record in records
            )
        shared.show_list(records, json, KIND.listing.when_empty)
        if next(found, None):
            print(f"These are the newest {limit:,}. Raise --limit for more.", file=sys.stderr)
        for loss in call_tallies.losses(db, _DAYS_OF_DROPS):
            print(loss, file=sys.stderr)


def follow_calls(context: typer.Context, cursor: Cursor = "", wait: Wait = True) -> None:
    """Print the call log as JSON lines, oldest first, and then each new call."""
    from authsrv.server.manage.records import feeds

    with shared.instance(context) as instance:
        asyncio.run(_follow(instance, feeds.CALLS, cursor, wait))


def follow_audit(context: typer.Context, cursor: Cursor = "", wait: Wait = True) -> None:
    """Print the audit log as JSON lines, oldest first, and then each new entry."""
    from authsrv.server.manage.records import feeds

    with shared.instance(context) as instance:
        asyncio.run(_follow(instance, feeds.AUDIT, cursor, wait))


async def _follow(instance: "Instance", feed: "Feed", cursor: str, wait: bool) -> None:
    from authsrv.server.manage.records import feeds

    while True:
        page = await feeds.read(instance, feed, feeds.Following(cursor=cursor[:100]))
        if page.missed:
            print(f"{page.missed:,} were deleted, by age or number, before they could be read.", file=sys.stderr)
        for item in page.items:
            print(jsontext.dumps(item.model_dump(mode="json")).decode())
        sys.stdout.flush()
        is_at_end = page.cursor == cursor
        cursor = page.cursor
        if is_at_end and not wait:
            return
        if is_at_end:
            await asyncio.sleep(_POLL_EVERY)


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
    from authsrv.server.manage.records import attempts

    with shared.snapshot(context) as db:
        found = islice(attempts.KIND.listing.read_all(db, q=search, outcome=outcome, since=since, until=until), limit)
        if json:
            records = (attempts.detail(db, attempt.id).model_dump(mode="json") for attempt in found)
        else:
            records = (attempt.model_dump(mode="json", exclude={"step", "reason", "is_check"}) for attempt in found)
        shared.show_list(records, json, attempts.KIND.listing.when_empty)


def show_attempt(context: typer.Context, reference: str, json: shared.Json = False) -> None:
    """Explain one attempt, given its id or the reference from an error page."""
    from authsrv.server.manage.records import attempts

    with shared.snapshot(context) as db:
        record = attempts.detail(db, reference).model_dump(mode="json")
    steps = [] if json else record.pop("steps")
    shared.show(record, json)
    for step in steps:
        print()
        shared.show({step["name"]: step["at"], "refused": step["reason"], **step["facts"]}, as_json=False)
