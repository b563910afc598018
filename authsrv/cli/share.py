"""authsrv share"""

import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from authsrv.cli import serve, shared
from authsrv.cli.proxy import parse_tools
from authsrv.protocol import urls
from authsrv.protocol.errors import InputError

PATH = "/mcp"
CONTEXT_SETTINGS = {"ignore_unknown_options": True}  # So that `_upstream` can say where they belong.


def _issuer(url: str) -> str:
    """People give the URL that clients will use as readily as the host's."""
    try:
        return urls.parse_issuer(url).removesuffix(PATH)
    except InputError as error:
        raise InputError(f"--url: {error}") from None


def _env(items: list[str]) -> dict[str, str]:
    pairs = (item.partition("=") for item in items)
    return {name: value if equals else f"${{{name}}}" for name, equals, value in pairs}


def _upstream(words: list[str], env: list[str]) -> dict[str, Any]:
    before_separator = words[:1] if "--" in sys.argv else words
    if options := [word for word in before_separator if word.startswith("-")]:
        raise InputError(f"share has no option {options[0]}. If it is the command's, put -- before the command")
    if re.fullmatch(r"[\w.-]+:\d+(/\S*)?", words[0]):
        raise InputError(f"{words[0]} is not a command. Did you mean http://{words[0]}?")
    if not words[0].lower().startswith(("http://", "https://")):
        return {"command": words if len(words) > 1 else words[0], "env": _env(env)}
    if len(words) > 1 or env:
        raise InputError("a server at a URL takes no arguments and no --env")
    return {"url": words[0]}


def share(
    context: typer.Context,
    command: Annotated[
        list[str],
        typer.Argument(help="After --, the command that starts a stdio server. Or the URL of an HTTP server."),
    ],
    url: Annotated[str | None, typer.Option(help="The public URL of your tunnel or TLS proxy.")] = None,
    port: Annotated[int | None, typer.Option(help="The port to listen on; 9000 by default.")] = None,
    host: Annotated[str | None, typer.Option(help="The address to listen on; 127.0.0.1 by default.")] = None,
    name: Annotated[str | None, typer.Option(help="What users see at consent, until an admin renames it.")] = None,
    env: Annotated[
        list[str] | None, typer.Option(metavar="NAME[=VALUE]", help="A variable for the command; NAME passes ours on.")
    ] = None,
    group: Annotated[list[str] | None, typer.Option(help="Only for users in these groups.")] = None,
    everyone: Annotated[bool, typer.Option("--everyone", help="For every user, as at a first start.")] = False,
    is_shared: Annotated[bool, typer.Option("--shared", help="Run one process for all users.")] = False,
    scope: Annotated[list[str] | None, typer.Option(help="A scope that every request needs.")] = None,
    tool: Annotated[list[str] | None, typer.Option(metavar="NAME=SCOPE", help="A scope that a tool needs.")] = None,
    public_tool: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A tool that anyone may call without signing in.")
    ] = None,
    writable: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="A folder, file or socket that all users may change.")
    ] = None,
    readable: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="A folder or file that all users may read.")
    ] = None,
    unconfined: Annotated[
        bool, typer.Option("--unconfined", help="Let the command reach all that authsrv can, the secret key too.")
    ] = False,
    timeout: Annotated[str | None, typer.Option(help="How long the server may take to answer; 120s.")] = None,
    idle_timeout: Annotated[str | None, typer.Option(help="When an unused process ends; 10m.")] = None,
    max_processes: Annotated[int | None, typer.Option(min=1, help="The most processes in all; 100.")] = None,
    max_processes_per_user: Annotated[int | None, typer.Option(min=1, help="The most for one user; 20.")] = None,
    data_dir: Annotated[Path | None, typer.Option(help="The data folder.")] = None,
) -> None:
    """Put one MCP server behind sign-in, on one port. It is served at /mcp."""
    from authsrv.proxy import plan

    options: dict[str, Any] = {"name": name, "shared": is_shared, "timeout": timeout, "idle_timeout": idle_timeout}
    options |= {"writable": writable or None, "readable": readable or None, "unconfined": unconfined or None}
    who: dict[str, Any] = {"groups": group or None, "everyone": everyone, "public_tools": public_tool or None}
    who |= {"scopes": scope or None, "tools": parse_tools(tool) if tool else None}
    upstream = _upstream(command, env or []) | shared.without_absent(options | who) | {"path": PATH}
    limits = {"max_processes": max_processes, "max_processes_per_user": max_processes_per_user}
    flags = {"issuer": url and _issuer(url), "host": host, "port": port, "data_dir": data_dir}
    serve.run(context, flags, plan.PlanSource(None, upstream, shared.without_absent(limits)))
