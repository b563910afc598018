"""authsrv proxy"""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from authsrv.cli import shared
from authsrv.protocol.errors import InputError


def parse_tools(items: list[str]) -> dict[str, list[str]]:
    tools: dict[str, list[str]] = {}
    for item in items:
        name, equals, scopes = item.partition("=")
        if not equals:
            raise InputError(f"write --tool as NAME=SCOPE, not {item!r}")
        tools.setdefault(name.strip(), []).extend(scopes.replace(",", " ").split())
    return tools


def proxy(
    context: typer.Context,
    upstream_url: Annotated[str | None, typer.Argument(help="The MCP server's own URL.")] = None,
    issuer: Annotated[str | None, typer.Option(help="authsrv's URL.")] = None,
    resource: Annotated[
        str | None, typer.Option(help="The public URL, as registered. With JSON, the start of each.")
    ] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="The port to listen on.")] = None,
    host: Annotated[str | None, typer.Option(help="The address to listen on; 127.0.0.1 by default.")] = None,
    scope: Annotated[list[str] | None, typer.Option(help="A scope that every request needs.")] = None,
    tool: Annotated[list[str] | None, typer.Option(metavar="NAME=SCOPE", help="A scope that a tool needs.")] = None,
    unlisted: Annotated[str | None, typer.Option(help="deny refuses every tool without a --tool.")] = None,
    public_tool: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A tool that anyone may call without signing in.")
    ] = None,
    credential_env: Annotated[
        str | None, typer.Option(help="The variable that holds the upstream's credential.")
    ] = None,
    timeout: Annotated[str | None, typer.Option(help="How long the upstream may take to answer; 120s.")] = None,
    require_dpop: Annotated[bool | None, typer.Option(help="Refuse bearer tokens.")] = None,
    connect_to: Annotated[str | None, typer.Option(help="An internal URL at which to reach authsrv.")] = None,
    identity_headers: Annotated[
        bool | None,
        typer.Option(help="Tell the upstream who is calling, in X-Authsrv-* headers. On, except for an MCP service."),
    ] = None,
    nested_metadata: Annotated[
        bool | None, typer.Option(help="Name metadata beneath the resource, for a front that routes only its prefix.")
    ] = None,
    workers: Annotated[int | None, typer.Option(min=1, max=256, help="The number of processes.")] = None,
    keep_alive: Annotated[str | None, typer.Option(help="How long an idle connection stays open; 130s.")] = None,
    max_requests: Annotated[
        int | None, typer.Option(min=1, help="The most calls and streams open in each process; 10,000.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help="A TOML or mcpServers JSON file, for several upstreams, commands and more.")
    ] = None,
) -> None:
    """Put the guard in front of any MCP server."""
    from authsrv.proxy import app, plan, server

    described = [name.partition("=")[0] for name in scope or () if "=" in name]
    if described:
        raise InputError(f"give --scope only the name, {described[0]}; its words belong to `resource add`")
    flags: dict[str, Any] = {"url": upstream_url, "issuer": issuer, "resource": resource, "scopes": scope}
    flags |= {
        "tools": tool and parse_tools(tool),
        "unlisted": unlisted,
        "public_tools": public_tool or None,
        "credential_env": credential_env,
        "timeout": timeout,
        "require_dpop": require_dpop,
        "connect_to": connect_to,
        "identity_headers": identity_headers,
        "nested_metadata": nested_metadata,
    }
    given = shared.without_absent(flags)
    if not config and not (upstream_url and issuer and resource):
        raise InputError("give the upstream's URL, --issuer and --resource; or a file, as in `proxy --config FILE`")
    if os.environ.get("AUTHSRV_RESOURCE_SECRET") and not config:
        given["secret_env"] = "AUTHSRV_RESOURCE_SECRET"
    own = {"host": host, "port": port, "workers": workers, "keep_alive": keep_alive, "max_requests": max_requests}
    source = plan.PlanSource(
        config, given, shared.without_absent(own | context.obj.flags), server_config=context.obj.config
    )
    planned = source.read()
    settings = planned.settings
    # A mistake is reported here, and not by each worker.
    upstreams = app.Proxy(planned.upstreams, settings, private_paths=planned.private_paths).upstreams
    if not settings.port:
        raise InputError("give a port to listen on: --port, or `port =` at the top of the file")
    shared.require_free(settings.host, settings.port)
    address = f"{settings.host}:{settings.port}"
    for upstream in upstreams:
        print(f"Guarding {upstream.behind} as {upstream.resource}  (listening on {address})", flush=True)
        for note in upstream.notes:
            print(f"Note: {note}", flush=True)
    server.run(source, settings)
