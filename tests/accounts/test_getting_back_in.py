"""Invitations, recovery, and the pages that a person meets when something interrupts them."""

import pytest

from authsrv.protocol import text
from authsrv.server.accounts import first_admin
from authsrv.server.manage.people import providers
from tests.support import agents
from tests.support.console import do, post, shown_once
from tests.support.factors import SoftwarePasskey
from tests.support.guarded import bearer
from tests.support.people import PASSWORD
from tests.support.services import Service, submit_link
from tests.support.upstream import BOB, CLIENT_ID, SECRET, Upstream, put, stranger
from tests.support.world import RESOURCE


@pytest.fixture
def corp(world):
    idp = Upstream(world.stack)
    options = {"join_domains": ["corp.test"], "group_map": {"Engineering": ["eng"]}, "allow_private": True}
    put(world, providers, providers.NewProvider("corp", CLIENT_ID, SECRET, issuer=idp.issuer, **options))
    return idp


@pytest.mark.parametrize("action", ["/invitation", "/setup"])
async def test_a_link_is_spent_only_once_there_is_another_way_in(world, action):
    if action == "/setup":
        link = f"/setup?token={await world.instance.database.read(first_admin.setup_token, world.instance)}"
    else:
        link = (await post(world.api(), "users", name="bob"))["secrets"]["link"]
    first, second = world.person("bob"), world.person("bob")
    page = await first.get(link)
    assert "used to sign in before" not in page.text
    await first.submit(page, action, username="bob", without_password="yes")

    page = await second.get(link)
    await second.submit(page, "/invitation", without_password="yes")

    assert "used to sign in before" in page.text
    assert (await first.get("/account")).has_form("/sign-in")
    assert (await SoftwarePasskey().register(second)).status == 303
    assert (await first.get(link)).status == 403


async def test_linking_a_provider_spends_the_invitation(world, corp):
    link = (await post(world.api(), "users", name="robert"))["secrets"]["link"]
    bob = stranger(world)
    await bob.submit(await bob.get(link), "/invitation", without_password="yes")

    await corp.link(bob, "corp", **BOB)

    assert (await stranger(world).get(link)).status == 403


async def test_a_disabled_users_password_is_not_reset(cli):
    cli("user", "disable", "alice")

    assert "alice is disabled" in cli.fails("user", "reset", "alice")


async def test_recovery_says_what_stays_live_and_can_end_it(world, cli, client, alice):
    tokens = [(await client.connect(alice))["access_token"], await agents.personal_token(world, alice)]

    assert "1 grant to apps, and 1 personal access token" in cli("user", "recover", "alice")
    assert [(await world.introspect(token))["active"] for token in tokens] == [True, True]
    assert "ends 2 grants of 1 user" in cli("user", "recover", "alice", "--revoke")
    assert [(await world.introspect(token))["active"] for token in tokens] == [False, False]


@pytest.mark.parametrize(
    ("action", "fields"),
    [
        ("/account/password", {"current_password": PASSWORD, "new_password": "another password"}),
        ("/account/link", {}),
        ("/account/remove", {}),
    ],
)
async def test_a_change_that_a_second_factor_interrupts_is_said_not_to_be_made(world, corp, action, fields):
    alice = stranger(world, "alice")
    await corp.link(alice, "corp", **BOB)
    put(world, providers, providers.NewProvider("other", CLIENT_ID, SECRET, issuer="https://other.test"))
    page = await alice.get("/account")
    passkey = SoftwarePasskey()
    await passkey.register(stranger(world, "alice"))

    step_up = await alice.get((await alice.submit(page, action, **fields)).location)
    back = await alice.get((await passkey.sign_in(alice, step_up)).location)

    assert "Your change was not made" in back.text
    assert back.has_form(action)


async def test_the_console_says_which_provider_sets_a_group(world, corp):
    await corp.sign_in(stranger(world), "corp", **BOB, groups=["Engineering"])
    root = world.add_user("root", role="admin")

    preview = await do(root, "users/change", confirm=False, at={"name": "bob"}, groups=[])

    assert "eng set by Corp" in (await root.get("/admin/users/show?name=bob")).text
    assert "Corp sets the group eng, which comes back" in preview.text


async def test_the_token_form_offers_only_lifetimes_that_it_can_give(world, corp):
    await post(world.api(), "resources/set", url=RESOURCE, personal_tokens=True)
    alice = stranger(world, "alice")
    await corp.link(alice, "corp", **BOB)
    by_provider = stranger(world)
    await corp.sign_in(by_provider, "corp", **BOB)
    url = f"/account/tokens?resource={RESOURCE}"

    limited = await by_provider.get(url)

    assert "365 days" in (await alice.get(url)).text
    assert "30 days" not in limited.text
    assert "7 days, the longest possible" in limited.text
    assert "cannot outlast your sign-in" in limited.text


async def test_cancelling_at_a_provider_leads_back_and_its_button_works_again(world, corp, client):
    bob = stranger(world)
    sign_in_page = await bob.get(client.authorization_url())
    callback = corp.approve(await corp.press_button(bob, sign_in_page, "corp"))

    cancelled = await bob.get(callback.replace("code=", "error=access_denied&x="))

    assert cancelled.text.startswith("The sign-in was not completed")
    assert cancelled.attribute("next", "href").startswith("/authorize?")
    assert (await bob.get(corp.approve(await corp.press_button(bob, sign_in_page, "corp"), dict(BOB)))).status == 303


async def test_cancelling_at_a_service_or_opening_anothers_link_leads_on(world, client):
    crm = Service(world.stack)
    await post(world.api(), "services", name="crm", resources=[RESOURCE], **crm.options)
    alice = stranger(world, "alice")
    await client.connect(alice)
    link = (await alice.submit(await alice.get("/account"), "/account/connections")).location
    callback = crm.approve((await submit_link(alice, link)).location)

    cancelled = await alice.get(callback.replace("code=", "error=access_denied&x="))
    foreign = await world.add_user("bob").open(link)

    assert cancelled.text.startswith("Nothing was connected")
    assert link.endswith(cancelled.attribute("next", "href"))
    switch_account = foreign.attribute("next", "href")
    assert switch_account.startswith("/logout?then=")
    assert switch_account.endswith(link.rpartition("/")[2])


async def test_the_account_page_says_that_a_server_without_scopes_is_wholly_open(world, client, alice):
    world.add_resource("https://open.test/mcp")

    await client.connect(alice, resource="https://open.test/mcp", scope="openid")

    assert "Whatever the server lets you do · Know who you are" in (await alice.get("/account")).text


@pytest.mark.parametrize(
    ("hours", "words"), [(36, "36 hours"), (24, "1 day"), (48, "2 days"), (1.5, "90 minutes"), (167.9, "7 days")]
)
def test_a_length_of_time_is_not_rounded_by_much(hours, words):
    assert text.describe_duration(hours * 3600) == words


async def test_recovering_a_stolen_admin_revokes_the_api_keys_that_they_made(world, cli, root):
    cli("api-key", "add", "deploy")
    cli("api-key", "add", "monitor")
    stolen = shown_once(await do(root, "api-keys", name="backdoor", role="admin"))
    await do(root, "api-keys/rotate", at={"name": "monitor"})
    made = await world.http.post("/admin/api/v1/api-keys", json={"name": "spare"}, headers=bearer(stolen))

    assert "keep working: backdoor, monitor, spare" in cli("user", "recover", "root")
    assert "removes the API keys that they made: backdoor, monitor, spare" in cli("user", "recover", "root", "--revoke")

    assert [key["name"] for key in cli("api-key", "list", "--json")] == ["deploy"]
    assert (
        await world.http.get("/admin/api/v1/users", headers=bearer(made.json()["secrets"]["key"]))
    ).status_code == 401
