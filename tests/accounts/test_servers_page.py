"""The list of servers that a user may use."""

import base64
import json
from urllib.parse import parse_qs, unquote, urlsplit

from tests.support.console import post
from tests.support.world import RESOURCE


async def test_a_user_lands_on_the_servers_that_they_may_use_and_sees_no_others(world, client):
    api = world.api()
    await post(api, "resources/set", url=RESOURCE, name="<b>Notes</b>", description="Shared notes")
    world.add_resource("https://code.test/mcp", name="Code", groups=["eng"])
    world.add_resource("https://ledger.test/mcp", name="Ledger", groups=["finance"])
    world.add_resource("https://pay.test/mcp", {"pay": ""}, scope_groups={"pay": ["finance"]})
    world.add_resource("https://closed.test/mcp", default_verdict="deny")
    bob = world.add_user("bob", groups=["eng"])

    page = await bob.get((await bob.open("/")).location)

    assert page.response.url.path == "/servers"
    assert "<b>Notes</b> Not connected Shared notes" in page.text
    assert "https://code.test/mcp" in page.text
    for hidden in ("Ledger", "ledger.test", "pay.test", "closed.test"):
        assert hidden not in page.response.text + (await bob.get("/servers?q=test")).response.text

    await client.connect(bob)
    await post(api, "rules", pattern="app.test", verdict="allow", resources=["https://closed.test/mcp"], groups=["eng"])
    text = (await bob.get("/servers")).text
    assert "<b>Notes</b> Connected" in text
    assert "Code Not connected" in text
    assert "closed.test" in text
    assert "closed.test" not in (await world.person("alice").open("/servers")).text


async def test_a_stranger_must_sign_in_and_an_admin_lands_in_the_console(world):
    page = await world.person("").get("/servers")

    assert page.has_form("/sign-in")
    assert RESOURCE not in page.text
    assert (await world.add_user("root", role="admin").open("/")).location.endswith("/admin")


async def test_an_install_link_holds_the_url_and_no_command(alice):
    page = await alice.open("/servers")

    links = {urlsplit(found["href"]).scheme: urlsplit(found["href"]) for tag, found in page.tags if tag == "a"}
    assert json.loads(base64.b64decode(parse_qs(links["cursor"].query)["config"][0])) == {"url": RESOURCE}
    assert json.loads(unquote(links["vscode"].query)) == {"name": "notes", "type": "http", "url": RESOURCE}
    assert f"claude mcp add --transport http --scope user notes {RESOURCE}" in page.text


async def test_many_servers_are_paged_and_searched(world, alice):
    for number in range(60):
        world.add_resource(f"https://r{number}.test/mcp", name=f"Server {number:02}")

    first = await alice.open("/servers")
    second = await alice.get(f"/servers{first.attribute('more', 'href')}")

    assert first.text.count("Not connected") == 50
    assert second.text.count("Not connected") == 11
    assert (await alice.get("/servers?q=server 07")).text.count("Not connected") == 1
