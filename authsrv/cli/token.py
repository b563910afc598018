"""`authsrv token`: sign in to an MCP server as a client would, or act for a user, and print the access token."""

import asyncio
import json as json_module
import sys
from typing import Annotated, Any

import typer

from authsrv.cli import shared
from authsrv.protocol.errors import InputError

McpUrl = Annotated[
    str, typer.Argument(help="The URL that clients connect to, or the short name of one of your resources.")
]
Scopes = Annotated[list[str] | None, typer.Option(help="A scope, beside those that the server asks for.")]
ClientId = Annotated[
    str, typer.Option(help="A public client with the redirect http://127.0.0.1/callback, in place of registering.")
]

_MAX_QR_LINK = 300  # The QR code of a longer link is too large for a terminal.


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _show_code(code: str, page: str, link: str) -> None:
    import segno

    if sys.stderr.isatty() and len(link) < _MAX_QR_LINK:
        segno.make(link, micro=False).terminal(sys.stderr, compact=True)
    say(f"Open {page} and type the code {code}")


def _sign_in(context: typer.Context, url: str, scopes: list[str], client_id: str, *, by_device: bool) -> dict[str, Any]:
    from authsrv.check.login import Login
    from authsrv.outbound import survey
    from authsrv.outbound.remote import Remote
    from authsrv.server.core.settings import load

    async def sign_in() -> dict[str, Any]:
        settings = load(context.obj.flags, context.obj.config)
        discovered = await survey.survey(await Remote.at(url, settings), url)
        login = Login.at(discovered, client_id)
        if by_device:
            tokens = await login.by_device("authsrv token", scopes, _show_code)
        else:
            tokens = await login.by_browser("authsrv token", scopes, say)
        return tokens | {"client_id": login.client_id}

    return asyncio.run(sign_in())


def _for_user(context: typer.Context, url: str, scopes: list[str], user: str) -> dict[str, Any]:
    from authsrv.server.oauth.token import command_line_tokens

    with shared.instance(context) as opened:
        return opened.database.write_now(
            lambda db: command_line_tokens.issue(db, opened, shared.ACTOR, url, user, scopes)
        )


def token(
    context: typer.Context,
    mcp_url: McpUrl,
    scope: Scopes = None,
    user: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Print this user's token from the database, with just the --scope given."),
    ] = None,
    device: Annotated[bool, typer.Option("--device", help="Sign in on another device, by a code.")] = False,
    client_id: ClientId = "",
    json: Annotated[bool, typer.Option("--json", help="Print the whole token reply.")] = False,
) -> None:
    """Sign in to an MCP server, and print an access token for curl or a script."""
    if user is not None and (device or client_id):
        raise InputError("with --user nobody signs in, so leave out --device and --client-id")
    url = shared.mcp_url(context, mcp_url)
    asked = [name for option in scope or () for name in option.split()]  # One --scope may hold several.
    if user is None:
        tokens = _sign_in(context, url, asked, client_id.strip(), by_device=device)
    else:
        tokens = _for_user(context, url, asked, user)
    granted = str(tokens["scope"]).split() if "scope" in tokens else asked
    if lacking := set(asked).difference(granted):
        say(f"The token lacks {', '.join(sorted(lacking))}: it was not allowed, or the resource has no such scope.")
    print(json_module.dumps(tokens, indent=2) if json else tokens["access_token"])
