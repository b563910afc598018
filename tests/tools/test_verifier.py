"""A Verifier never sees a call, so it cannot enforce tool rules."""

import httpx
import pytest
from fastmcp import FastMCP
from mcp.server import MCPServer
from mcp.server.transport_security import TransportSecuritySettings

from authsrv.guard import Verifier
from authsrv.server.core.db.models import Resource, ToolRuleRow
from tests.support.console import do, open_form
from tests.support.guarded import bearer
from tests.support.stdio import eventually
from tests.support.tools import ToolServer, add_rule
from tests.support.world import RESOURCE

ADD_RULE = ("tool", "rule", "add", RESOURCE, "delete_note", "--verdict", "deny")


@pytest.fixture
def verifier(world):
    made = Verifier(issuer=world.issuer, resource=RESOURCE)
    made.tokens.issuer.transport = httpx.ASGITransport(world.app)
    world.stack.push_async_callback(made.aclose)
    return made


@pytest.fixture
async def in_use(world, verifier, token):
    assert await verifier.verify_token(token)
    await eventually(lambda: world.rows(Resource)[0].verifier_heard_at)


@pytest.mark.parametrize("sdk", ["mcp", "fastmcp"])
@pytest.mark.parametrize("verdict", ["deny", "ask"])
async def test_it_serves_nothing_while_there_are_rules_and_says_why(world, verifier, token, caplog, sdk, verdict):
    add_rule(world, "delete_note", verdict)
    if sdk == "mcp":
        server = MCPServer("notes", token_verifier=verifier, auth=verifier.auth_settings())
        app = server.streamable_http_app(transport_security=TransportSecuritySettings())
    else:
        app = FastMCP("notes", auth=verifier.fastmcp_auth()).http_app()

    async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
        response = await http.post(RESOURCE, json={}, headers=bearer(token))

    assert response.status_code == 400  # Not 401, which would send the client to sign in again.
    assert "its Verifier cannot enforce" in response.text
    assert "its Verifier cannot enforce" in caplog.text


async def test_it_serves_again_once_the_rules_are_gone(world, cli, verifier, token, time):
    rule_id = add_rule(world, "delete_note", "deny")
    with pytest.raises(Exception, match="cannot enforce"):
        await verifier.verify_token(token)

    cli("tool", "rule", "remove", rule_id)
    time.advance(2)

    assert await verifier.verify_token(token)


@pytest.mark.usefixtures("in_use")
@pytest.mark.parametrize(
    "command",
    [ADD_RULE, ("tool", "default", RESOURCE, "ask"), ("resource", "set", RESOURCE, "--tool-changes", "review")],
)
async def test_a_command_that_would_stop_the_server_names_it_and_needs_confirming(cli, command):
    before = cli("export")

    assert f"This stops {RESOURCE}" in cli.fails(*command)
    assert f"This stops {RESOURCE}" in cli(*command, "--dry-run")
    assert cli("export") == before
    cli(*command, "--confirm")
    assert cli("export") != before
    assert "has a Verifier" in cli("tool", "rule", "list")


@pytest.mark.usefixtures("in_use")
async def test_the_api_and_a_file_need_confirming_too(world, api, cli, tmp_path):
    rule = {"url": RESOURCE, "pattern": "*", "verdict": "deny"}
    file = tmp_path / "config.toml"
    file.write_text(f'[[tool_rule]]\nurl = "{RESOURCE}"\npattern = "*"\nverdict = "deny"')

    assert "--confirm" in cli.fails("apply", file)
    assert "confirm=true" in (await api.post("/tool-rules", json=rule)).json()["error_description"]
    assert (await api.post("/tool-rules?dry_run=true", json=rule)).json()["needs_confirming"]
    assert world.rows(ToolRuleRow) == []
    assert (await api.post("/tool-rules?confirm=true", json=rule)).status_code == 200


@pytest.mark.usefixtures("in_use")
async def test_the_console_names_the_server_in_its_preview(world, root):
    rule = {"url": RESOURCE, "pattern": "*", "verdict": "deny"}
    unpreviewed = await root.submit(await open_form(root, "tool-rules"), "tool-rules", step="confirm", **rule)

    assert unpreviewed.status == 400
    assert f"This stops {RESOURCE}" in (await do(root, "tool-rules", confirm=False, **rule)).text
    await do(root, "tool-rules", **rule)
    assert len(world.rows(ToolRuleRow)) == 1


async def test_nobody_can_make_a_rule_wait_at_a_guarded_server(world, cli, token):
    await ToolServer(world).settle()

    assert (await world.http.post("/verifiers", headers=bearer("made up"))).status_code == 401
    assert (await world.http.post("/verifiers", headers=bearer(token))).status_code == 200

    cli(*ADD_RULE)
