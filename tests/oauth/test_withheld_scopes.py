"""Consent that ends the matter: it says what is withheld, and can start with everything else ticked."""

import re

from authsrv.guard.issuer import reporter
from tests.support.console import post
from tests.support.guarded import call
from tests.support.world import RESOURCE

WEB_CALLBACK = "https://wiki.test/cb"


async def test_consent_says_what_is_withheld_and_why(world, client, alice):
    api = world.api()
    names = {"name": "Notes", "description": "Shared notes"}
    await post(api, "resources/set", url=RESOURCE, scope_groups={"notes:write": ["editors"]}, **names)

    page = await alice.open(client.authorization_url())

    assert re.search(f"Notes ?Shared notes ?{RESOURCE}", page.text)
    assert "It will not be able to Change your notes notes:writeOnly for the group editors." in page.text
    assert page.checkboxes == {"notes:read": True}

    editor = world.add_user("bob", groups=["editors"])
    assert "will not be able" not in (await editor.open(client.authorization_url())).text
    world.add_rule("loopback", "allow", scopes=["notes:read"])
    assert "Your admin does not allow it for this app" in (await editor.open(client.authorization_url(state="2"))).text


async def test_a_step_up_that_cannot_succeed_shows_the_page_and_the_timeline_names_the_group(
    world, alice, guarded, monkeypatch
):
    await post(world.api(), "resources/set", url=RESOURCE, scope_groups={"notes:write": ["editors"]})
    wiki = world.add_client(WEB_CALLBACK)
    token = (await wiki.connect(alice))["access_token"]
    monkeypatch.setattr(reporter, "GATHER_FOR", 0)
    site = guarded(secret=world.resource_secret, tools={"delete": ["notes:write"]})

    refused = await site.call(token, call("delete"))
    await site.guard.link.reporter.sending.wait()
    step_up = await alice.open(wiki.authorization_url(scope="notes:read notes:write", state="2"))

    assert "only your admin can help" in refused.text
    assert "Only for the group editors" in step_up.text
    remedies = [step["facts"]["remedy"] for step in await world.steps() if step["reason"] == "missing scope"]
    assert remedies == ["notes:write is only for the group editors. Add the user to it, and have them connect again."]
    assert (await alice.open(wiki.authorization_url(scope="notes:read", state="3"))).status == 303


async def test_with_tick_all_consent_starts_with_every_scope_that_the_user_may_have(world, cli, alice):
    wiki = world.add_client(WEB_CALLBACK)
    scopes = ["--scope", "notes:read", "--scope", "notes:write", "--scope", "notes:admin"]
    cli("resource", "set", RESOURCE, *scopes, "--scope-group", "notes:admin=admins")
    assert (await alice.open(wiki.authorization_url())).checkboxes == {"notes:read": True, "notes:write": False}

    cli("resource", "set", RESOURCE, "--tick-all")

    page = await alice.open(wiki.authorization_url(scope="notes:read", state="2"))
    assert page.checkboxes == {"notes:read": True, "notes:write": True}
    await alice.decide(page)
    remembered = await alice.get(wiki.authorization_url(scope="notes:read", state="3"))
    assert (await wiki.redeem(remembered.returned["code"])).json()["scope"] == "notes:read notes:write"


async def test_enter_presses_allow(client, alice):
    page = await alice.open(client.authorization_url())

    assert [found["value"] for _, found in page.tags if found.get("name") == "decision"] == ["allow", "deny"]
