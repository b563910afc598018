"""Whatever interrupts a person, they keep their place."""

import pyotp
from sqlalchemy import update

from authsrv import clock
from authsrv.server.accounts import sign_in_methods
from authsrv.server.core.db.models import User
from tests.support.approvals import Agent
from tests.support.console import post
from tests.support.factors import Phone, SoftwarePasskey
from tests.support.guarded import bearer
from tests.support.own_login import Shop
from tests.support.tools import ToolServer, add_rule
from tests.support.world import RESOURCE


def code_for(page):
    return pyotp.parse_uri(page.attribute("uri", "href")).at(int(clock.now()))


async def test_the_scanned_key_outlasts_a_fresh_sign_in(alice, time):
    await alice.open("/account")
    scanned = await alice.get("/account/authenticator")
    time.advance(sign_in_methods.FRESH_FOR + 1)

    interrupted = await alice.submit(scanned, "/authenticator", code=code_for(scanned))
    again = await alice.get((await alice.sign_in(interrupted)).location)

    assert again.attribute("uri", "href") == scanned.attribute("uri", "href")
    assert "recovery codes" in (await alice.submit(again, "/authenticator", code=code_for(scanned))).text


async def test_a_key_that_has_had_to_change_says_so(alice, time):
    await alice.open("/account")
    scanned = await alice.get("/account/authenticator")
    time.advance(3601)

    interrupted = await alice.submit(scanned, "/authenticator", code=code_for(scanned))
    again = await alice.get((await alice.sign_in(interrupted)).location)

    assert again.attribute("uri", "href") != scanned.attribute("uri", "href")
    assert "This is a new key" in again.text


async def test_no_key_is_given_twice_or_to_the_next_user_of_the_browser(world, alice):
    first = await Phone.enrol(alice)
    await alice.submit(await alice.get("/account"), "/account/remove", kind="authenticator")
    second = await alice.get("/account/authenticator")
    await alice.submit(await alice.get("/account"), "/sign-out")
    world.add_user("bob")
    alice.name = "bob"
    await alice.open("/account")

    keys = [
        pyotp.parse_uri(page.attribute("uri", "href")) for page in (second, await alice.get("/account/authenticator"))
    ]

    assert len({first.app.secret, *(key.secret for key in keys)}) == 3


async def test_new_recovery_codes_are_behind_a_question(alice):
    await Phone.enrol(alice)

    confirmation = (await alice.get("/account")).response.text.partition("New recovery codes…</summary>")[2]

    assert "will stop working" in confirmation.partition("</details>")[0]


async def test_a_recovery_link_lasts_until_a_user_with_a_passkey_is_in(world, api, alice):
    passkey = SoftwarePasskey()
    await passkey.register(alice)
    link = (await post(api, "users/recover", name="alice"))["secrets"]["link"]
    await passkey.sign_in(world.person("alice"))
    first = world.person("alice")

    await first.submit(await first.get(link), "/invitation", without_password="yes")
    assert (await world.person("alice").get(link)).status == 200

    await passkey.sign_in(world.person("alice"))
    assert (await world.person("alice").get(link)).status == 403


async def test_an_apps_customer_goes_back_to_their_apps_login(world, time):
    shop = Shop(world)
    ann = world.person("ann")
    await shop.open(ann, "/providers/shop/account")
    time.advance(3601)
    at_app = f"{world.issuer}/providers/shop/account"

    assert (await ann.get("/account")).location == at_app
    signed_out = await ann.submit(await shop.open(ann, at_app), "/sign-out")
    for url in (signed_out.location, "/account"):
        page = await ann.get(url)
        assert (page.attribute("app", "href"), page.has_form("/sign-in")) == ("/providers/shop/account", False)


async def test_staff_can_still_sign_in_with_that_browser(world, alice):
    await Shop(world).open(alice, "/providers/shop/account")
    await alice.submit(await alice.get("/account"), "/sign-out")

    await alice.open("/sign-in")
    await alice.submit(await alice.get("/account"), "/sign-out")

    assert (await alice.get("/account")).has_form("/sign-in")


async def test_switching_account_leads_back_to_the_link(world, api, client, alice):
    await post(api, "services", name="maps", resources=[RESOURCE], api_key=True)
    token = (await client.connect(alice))["access_token"]
    asked = await world.http.post(
        "/connections", data={"service": "maps", "token": token}, headers=bearer(world.resource_secret)
    )
    add_rule(world, "*", "ask")
    world.add_user("bob")

    for link, title in (
        (asked.json()["url"], "Connect"),
        (await Agent(ToolServer(world), token).asks(), "Allow this call?"),
    ):
        person = world.person("bob")
        refused = await person.open(link)
        signed_out = await person.submit(await person.get(refused.attribute("next", "href")), "/sign-out")
        person.name = "alice"
        assert (await person.open(signed_out.location)).text.startswith(title)


async def test_a_renamed_user_keeps_their_history_and_the_times_agree(world, api, client, alice, time):
    server = ToolServer(world)
    token = (await client.connect(alice))["access_token"]
    time.advance(300)
    await server.runs(token, "read_note")
    await server.settle()
    renaming = update(User).where(User.name == "alice").values(name="alicia", name_key="alicia")
    world.manage(lambda op: op.db.execute(renaming))

    text = (await alice.get("/account")).text

    assert "read_note" in text
    assert "First used 5 minutes ago, last used just now" in text
    [grant] = (await api.get("/grants")).json()["items"]
    assert grant["last_used_at"] == (await api.get("/calls")).json()["items"][0]["at"]


async def test_servers_with_names_in_another_script_get_commands_that_differ(world, alice):
    for name, path in (("天气", "a"), ("Погода", "b")):
        world.add_resource(f"http://localhost:8000/{path}/mcp", name=name)

    text = (await alice.open("/servers")).text

    for path in "ab":
        assert f"claude mcp add --transport http --scope user {path} http://localhost:8000/{path}/mcp" in text


async def test_a_key_that_was_shown_before_a_recovery_is_not_offered_after_it(api, alice):
    await alice.open("/account")
    shown = (await alice.get("/account/authenticator")).attribute("uri", "href")

    link = (await post(api, "users/recover", name="alice", remove_factors=True))["secrets"]["link"]
    await alice.submit(await alice.get(link), "/invitation", password="another long passphrase here")

    assert (await alice.get("/account/authenticator")).attribute("uri", "href") != shown
