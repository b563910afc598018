"""Groups whose members may use only some resources."""

import pytest

from tests.support import agents
from tests.support.apps import refusal
from tests.support.console import post
from tests.support.scim import Directory
from tests.support.upstream import CLIENT_ID, SECRET, Upstream
from tests.support.world import RESOURCE

pytestmark = pytest.mark.sql
WIKI = "https://wiki.test/mcp"
FILES = "https://files.test/mcp"


@pytest.fixture(autouse=True)
def guests(world, cli):
    world.add_resource(WIKI)
    world.add_resource(FILES)
    cli("user", "join", "alice", "contractors")


async def usable(client, person):
    pages = {url: await person.open(client.authorization_url(resource=url)) for url in (RESOURCE, WIKI, FILES)}
    return [url for url, page in pages.items() if page.has_form("/consent")]


async def test_a_guest_gets_only_what_their_groups_list_and_loses_the_rest_at_once(world, cli, client, alice):
    tokens = await client.connect(alice)

    assert cli("group", "set", "contractors", "--only", "wiki", "--json")["grants_ended"] == 1

    assert refusal(await client.refresh(tokens)) == (400, "invalid_grant")
    assert await usable(client, alice) == [WIKI]
    assert "files.test" not in (await alice.open("/servers")).text
    assert len(await usable(client, world.add_user("bob"))) == 3
    cli("user", "join", "alice", "staff")
    assert await usable(client, alice) == [WIKI]
    cli("group", "set", "staff", "--only", "files")
    assert await usable(client, alice) == [WIKI, FILES]


async def test_the_list_grants_nothing(cli, client, alice):
    cli("group", "set", "contractors", "--only", "wiki")
    cli("resource", "set", "wiki", "--group", "staff")

    assert await usable(client, alice) == []


async def test_an_emptied_list_allows_nothing_here_or_in_an_export(world, cli, api, client, alice):
    cli("group", "set", "contractors", "--only", "wiki")

    assert "can use nothing" in cli("resource", "remove", "wiki")
    world.add_resource(WIKI)
    cli("group", "set", "contractors", "--description", "From outside")
    cli("group", "add", "contractors")
    await post(api, "configuration/apply", toml=cli("export"))

    assert await usable(client, alice) == []
    omitting = await api.post("/configuration/apply", json={"toml": '[[group]]\nname = "contractors"'})
    assert "would loosen a protection" in omitting.text
    cli("group", "set", "contractors", "--only", "")
    assert len(await usable(client, alice)) == 3


async def test_the_list_follows_a_move_and_takes_only_what_exists(cli, client, alice):
    cli("group", "set", "contractors", "--only", "wiki")
    cli("resource", "remove", "files")

    cli("resource", "move", "wiki", FILES)

    assert await usable(client, alice) == [FILES]
    assert "there is no resource" in cli.fails("group", "set", "contractors", "--only", "https://wiky.test/mcp")
    assert "--only is empty" in cli.fails("group", "add", "others", "--only", "")
    assert "This widens access" in cli("group", "remove", "contractors", "--dry-run")


async def test_a_guest_cannot_reach_another_server_by_token_exchange(world, cli, client, alice):
    secret = world.add_resource(agents.FRONT, exchanges={RESOURCE: ["notes:read"]})
    token = (await client.connect(alice, resource=agents.FRONT))["access_token"]
    assert (await agents.exchange(world, secret, token)).status_code == 200

    cli("group", "set", "contractors", "--only", agents.FRONT)

    assert (await agents.exchange(world, secret, token)).status_code == 400


async def test_a_directorys_group_that_is_pushed_again_is_still_for_guests(world, cli, stack):
    client = {"client_id": CLIENT_ID, "client_secret": SECRET}
    await post(world.api(), "providers", name="corp", issuer=Upstream(stack).issuer, allow_private=True, **client)
    directory = await Directory.of(world, "corp")
    first = await directory.add_group("Guests")
    cli("group", "set", "corp/guests", "--only", "wiki")
    assert 'name = "corp/guests"' in cli("export")

    await directory.http.delete(f"/Groups/{first}")
    await directory.add_group("Guests")

    provisioned = [group for group in cli("group", "list", "--json") if group["name"].startswith("corp/")]
    assert [group["only"] for group in provisioned] == [[WIKI], [WIKI]]
