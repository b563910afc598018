"""authsrv check"""

import asyncio
import textwrap
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from authsrv.cli import shared
from authsrv.cli.token import ClientId, McpUrl, Scopes, say

if TYPE_CHECKING:
    from authsrv.check.report import Report

_MARKS = {"passed": "pass", "failed": "FAIL", "skipped": "skip"}


def _print(report: "Report", signed_in: bool) -> None:
    width = max(len(result.name) for result in report.checks)
    for result in report.checks:
        print(f"{_MARKS[result.status]}  {result.level:<6}  {result.name:<{width}}  {result.detail}".rstrip())
        if result.status == "failed":
            print(textwrap.indent(textwrap.fill(f"{result.remedy} ({result.source})", 100), " " * 14))
    caveat = "" if signed_in else " That is for discovery alone: no call was tried with a token."
    print(f"\nScore {report.score}, tier {report.tier}.{caveat}\n")
    shared.show_list([asdict(client) for client in report.clients], False, "")
    print("", *report.notes, sep="\n")


def check(
    context: typer.Context,
    mcp_url: McpUrl,
    login: Annotated[
        bool, typer.Option("--login", help="Also sign in, and test tokens, revocation and streams.")
    ] = False,
    scope: Scopes = None,
    client_id: ClientId = "",
    json: shared.Json = False,
) -> None:
    """Test any MCP server and its authorization server from outside. Exits with 1 if a MUST fails."""
    from authsrv.check import report
    from authsrv.outbound.remote import Remote
    from authsrv.server.core.settings import load

    url = shared.mcp_url(context, mcp_url)

    async def run() -> "Report":
        remote = await Remote.at(url, load(context.obj.flags, context.obj.config))
        return await report.run(remote, url, say if login else None, client_id.strip(), scope or ())

    found = asyncio.run(run())
    if json:
        shared.show(asdict(found), as_json=True)
    else:
        _print(found, login)
    raise typer.Exit(int(found.fails_a_must))
