"""`authsrv token --user`, which prints a user's token for whoever holds the database."""

import pytest

from authsrv.protocol.oauth.grant_types import COMMAND_LINE_CLIENT_ID, PERSONAL
from authsrv.server.manage.servers import resources
from tests.support import agents
from tests.support.apps import claims_of
from tests.support.portal import open_portal
from tests.support.tools import ToolServer, add_rule
from tests.support.world import RESOURCE

pytestmark = pytest.mark.sql


def token_of(cli, *options, url=RESOURCE):
    return cli("token", url, "--user", " Alice", *options).strip()


async def test_it_is_the_users_token_under_a_client_of_its_own_and_under_the_rules(world, cli):
    server = ToolServer(world)
    add_rule(world, "delete_note", "deny", users=["alice"])

    reply = cli("token", "notes", "--user", "alice", "--scope", "notes:write notes:read", "--json")

    assert reply.keys() == {"access_token", "token_type", "expires_in", "scope", "client_id"}
    expected = {"username": "alice", "client_id": COMMAND_LINE_CLIENT_ID, "scope": "notes:read notes:write"}
    assert claims_of(reply["access_token"]).items() >= expected.items()
    assert claims_of(token_of(cli))["scope"] == "notes:read"
    assert cli("token", "notes", "--user", "alice", "--scope", "notes:write", "--json")["scope"] == "notes:write"
    assert [await server.runs(reply["access_token"], name) for name in ("read_note", "delete_note")] == [True, False]
    entry = cli("audit", "list", "--action", "grant.add", "--json")[0]
    assert (entry["actor"], entry["details"]["user"], entry["details"]["kind"]) == ("cli", "alice", "command line")


async def test_the_user_sees_it_and_can_revoke_it(world, cli, alice):
    token = token_of(cli)
    assert (await world.introspect(token))["active"]

    page = await alice.open("/account")
    assert "An admin made this token for your account" in page.text
    await alice.submit(page, "/account/revoke")

    assert not (await world.introspect(token))["active"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"groups": ["eng"]}, "not in a group"),
        ({"admins_only": True}, "only for admins"),
        ({"second_factor": True}, "has no second factor"),
        ({"require_dpop": True}, "bound by DPoP"),
    ],
)
async def test_what_would_refuse_one_also_ends_those_that_were_printed(world, cli, settings, message):
    token = token_of(cli)

    world.manage(resources.change, RESOURCE, **settings)

    assert message in cli.fails("token", RESOURCE, "--user", "alice")
    assert claims_of(token)["gid"] in (await world.http.get("/revocations")).text


async def test_mistakes_are_named(world, cli):
    world.add_resource(agents.FRONT)
    portal = open_portal(world, RESOURCE, agents.FRONT)

    assert "no user 'bob'" in cli.fails("token", RESOURCE, "--user", "bob")
    assert "no user ''" in cli.fails("token", RESOURCE, "--user", "")
    assert "no resource" in cli.fails("token", "https://other.test/mcp", "--user", "alice")
    assert "Did you mean notes:write?" in cli.fails("token", RESOURCE, "--user", "alice", "--scope", "notes:wirte")
    assert "portal" in cli.fails("token", portal, "--user", "alice")
    assert "leave out --device" in cli.fails("token", RESOURCE, "--user", "alice", "--device")


async def test_it_gets_no_connection_even_after_an_exchange(world, cli):
    front_secret = world.add_resource(agents.FRONT, exchanges={RESOURCE: ["notes:read"]})
    cli("service", "add", "weather", "--api-key", "--resource", RESOURCE)
    exchanged = await agents.exchange(world, front_secret, token_of(cli, url=agents.FRONT))

    for token in (token_of(cli), exchanged.json()["access_token"]):
        headers = {"authorization": f"Bearer {world.resource_secret}"}
        response = await world.http.post("/connections", data={"token": token, "service": "weather"}, headers=headers)
        assert "the user did not make it" in response.json()["error_description"]


async def test_its_client_gets_no_token_over_http(world, cli, alice):
    token = token_of(cli)
    client = world.client(COMMAND_LINE_CLIENT_ID)

    for grant_type in ("client_credentials", "refresh_token", PERSONAL):
        response = await client.post("/token", grant_type=grant_type, refresh_token=token, token=token)
        assert response.status_code in (400, 401)
    assert (await alice.get(client.authorization_url())).status == 400
    assert (await agents.start_device(client)).status_code == 400
