"""MCP's server scenarios: a server that passes them directly passes them behind each of our ways to it."""

import json
import sys

import pytest

from tests.conformance import suite
from tests.conformance.relay import MEMBER, relay_to
from tests.support.processes import ROOT, free_port
from tests.support.stdio import LEGACY, MODERN, token_of

MODULE = "tests.servers.conformance"

# docs/specifications.md gives the reason for each.
FORBIDDEN_BY_US = {
    ("stdio", MODERN): {"input-required-result-basic-list-roots", "input-required-result-multiple-input-requests"},
}


def as_toml(item):
    return f"{item[0]} = {json.dumps(item[1])}"


def serve_portal(live):
    """It needs a second member, which Alice cannot tick."""
    upstream = {"url": live.serve_app(MODULE), "everyone": True}
    (live.folder / "servers.json").write_text(json.dumps({"mcpServers": {MEMBER: upstream, "other": upstream}}))
    issuer = live.serve("--proxy", "servers.json")
    live.cli("resource", "set", "other", "--second-factor")
    return f"{issuer}/all/mcp"


def serve(live, way):
    """Return the URL of the MCP endpoint."""
    port = free_port()
    url = f"http://localhost:{port}/mcp"
    if way == "direct":
        return live.serve_app(MODULE)
    live.add_user("alice")
    if way == "portal":
        return serve_portal(live)
    secret = live.add_resource(url)
    issuer = live.serve()
    if way == "guard":
        return live.serve_app(MODULE, port=port, SECRET=secret)
    upstream = {"issuer": issuer, "resource": url, "secret_env": "SECRET", "port": port}
    if way == "proxy":
        table = {"url": live.serve_app(MODULE)}
    else:
        table = {"command": [sys.executable, str(ROOT / "tests/servers/conformance.py")]}
    lines = [*map(as_toml, upstream.items()), "[[upstream]]", *map(as_toml, table.items())]
    (live.folder / "proxy.toml").write_text("\n".join(lines))
    live.spawn([*live.authsrv, "proxy", "--config", "proxy.toml"], port, SECRET=secret)
    return url


@pytest.mark.parametrize("revision", [LEGACY, MODERN])
@pytest.mark.parametrize("way", ["direct", "guard", "proxy", "stdio", "portal"])
async def test_every_required_scenario_passes(live, http, way, revision):
    live.issuer = ""
    url = serve(live, way)
    headers = {} if way == "direct" else await token_of(live, http, url)

    async with relay_to(url, headers, is_portal=way == "portal") as relayed:
        results = await suite.run("server", "--url", relayed, "--requirements", revision)

    required = suite.required_scenarios("server", revision)
    failed = {name: found for name in required if (found := suite.failures(results[name]))}
    print(f"{way}, {revision}: {len(required) - len(failed)} of {len(required)} scenarios pass")
    assert len(required) >= 30
    assert failed.keys() == FORBIDDEN_BY_US.get((way, revision), set()), json.dumps(failed, indent=2)
