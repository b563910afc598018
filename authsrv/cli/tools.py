"""The `authsrv tool` commands that only read. The others are generated."""

import sys
from itertools import islice
from typing import Annotated

import typer

from authsrv.cli import shared

Url = Annotated[str, typer.Argument(help="The resource's URL or short name.")]
AnyUrl = Annotated[str, typer.Argument(help="The resource's URL or short name. Leave it out for every one.")]
Name = Annotated[str, typer.Argument(help="The tool's name.")]
_SIGNS = {"same": " ", "added": "+", "removed": "-"}


def list_tools(
    context: typer.Context,
    url: AnyUrl = "",
    held: Annotated[bool, typer.Option("--held", help="Only those that wait for review.")] = False,
    limit: shared.Limit = None,
    json: shared.Json = False,
) -> None:
    """List the tools that guards have seen."""
    from authsrv.server.manage.servers import tools

    shared.show_listing(context, tools.KIND.listing, json, limit, url=url, held=held)


def show_tool(context: typer.Context, url: Url, name: Name, json: shared.Json = False) -> None:
    """Show a tool's definition, and how it last changed."""
    from authsrv.server.manage.servers import tools

    with shared.snapshot(context) as db:
        tool = tools.detail(db, url, name)
    shared.show(tool.model_dump(mode="json", exclude=None if json else {"lines", "has_changed"}), json)
    if not json:
        print()
        for line in tool.lines:
            print(_SIGNS[line.change], line.text)


def explain(
    context: typer.Context,
    url: Url,
    name: Annotated[str, typer.Argument(help="A tool's name, or resource:URI, prompt:NAME or method:NAME.")],
    user: Annotated[str, typer.Option(help="Who calls. Leave it out for a machine.")] = "",
    client: Annotated[str, typer.Option(help="The id of the client that calls.")] = "",
    arguments: Annotated[str, typer.Option(help="The call's arguments, as a JSON object.", metavar="JSON")] = "",
    organization: Annotated[str, typer.Option(help="The id of the caller's organization.")] = "",
    json: shared.Json = False,
) -> None:
    """Explain the verdict on one call."""
    from authsrv.server.manage.servers import tools

    call = tools.TestedCall(
        url=url, name=name, user=user, client=client, arguments=arguments, organization=organization
    )
    with shared.snapshot(context) as db:
        explanation = tools.explain(db, call)
    shared.show(explanation.model_dump(exclude=None if json else {"notes", "rule"}), json, "\n".join(explanation.notes))


def list_rules(context: typer.Context, url: AnyUrl = "", limit: shared.Limit = None, json: shared.Json = False) -> None:
    """List the tool rules, and say whether a guard enforces them."""
    from authsrv.server import resources
    from authsrv.server.manage.servers import tool_rules
    from authsrv.server.tools import doubts, enforcement, rulebooks

    listing = tool_rules.KIND.listing
    with shared.snapshot(context) as db:
        found = islice(listing.read_all(db, url=url), limit)
        if json:
            records = (rule.model_dump(mode="json") for rule in found)
        else:
            records = (
                {"id": rule.id, "resource": rule.resource, "rule": rulebooks.describe_rule(db, rule.id)}
                for rule in found
            )
        shared.show_list(records, json, listing.when_empty)
        is_for_one = url.strip().lower() not in ("", resources.ALL)
        for resource in [resources.require_typed(db, url)] if is_for_one else rulebooks.with_rules(db):
            advice = enforcement.status(resource).advice
            said = [
                f"\nThe default of {resource.url} is {resource.tool_default}. {advice}",
                *doubts.about(db, resource),
            ]
            print("\n".join(said), file=sys.stderr if json else sys.stdout)
