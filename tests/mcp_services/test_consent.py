"""Allow leads on to the service, and then back to the client."""

import re

import pytest

from authsrv.server.core.db.models import Connection, Grant
from tests.support import agents
from tests.support.apps import CALLBACK, claims_of
from tests.support.console import post
from tests.support.own_login import Shop
from tests.support.vendor import LOGIN, MCP
from tests.support.world import DOCUMENT, RESOURCE, SCOPES

OTHER = "https://other.test/mcp"


@pytest.fixture
async def consent_page(tracker, client, alice):
    return await alice.open(client.authorization_url())


async def test_one_trip_connects_the_service_and_gives_the_client_what_was_chosen(
    world, tracker, client, alice, consent_page
):
    assert "Which will use your account at Tracker" in consent_page.text
    assert "After Allow, you sign in at Tracker" in consent_page.text
    allowed = await alice.decide(consent_page, scope=["notes:write"], read_only="yes")
    assert allowed.location.startswith(f"{LOGIN}/authorize?")
    assert world.rows(Grant) == []

    back = await alice.get(tracker.approve(allowed.location))
    assert back.location.startswith(CALLBACK)
    assert back.returned["state"] == "xyz"
    claims = claims_of((await client.redeem(back.returned["code"])).json()["access_token"])
    assert (claims["scope"], claims["read_only"]) == ("notes:write", True)

    again = await alice.open(client.authorization_url(state="again"))
    assert "Tracker" not in again.text
    assert (await alice.decide(again)).location.startswith(CALLBACK)


async def test_the_timeline_says_that_a_user_never_came_back_from_the_service(api, alice, consent_page):
    await alice.decide(consent_page)

    [attempt] = (await api.get("/attempts", params={"outcome": "unfinished"})).json()["items"]
    assert attempt["summary"] == "Sent to a service, never came back"


async def test_nothing_goes_to_the_service_without_a_usable_allow(world, tracker, alice, consent_page):
    world.hosts.requests.clear()

    assert "Tick at least one permission" in (await alice.decide(consent_page, scope=[])).text
    assert (await alice.decide(consent_page, "deny")).returned["error"] == "access_denied"
    assert (await alice.decide(consent_page)).returned["error"] == "access_denied"
    assert world.hosts.requests == []


async def test_a_user_who_cancels_there_is_told_and_can_try_again_or_give_up(
    world, tracker, client, alice, consent_page
):
    allowed = await alice.decide(consent_page, scope=["notes:write"])
    cancelled = await alice.get(tracker.approve(allowed.location, code=None, error="access_denied"))
    assert "Tracker did not connect your account" in cancelled.text
    assert world.rows(Grant) == []

    back = await alice.get(tracker.approve((await alice.decide(cancelled)).location))
    assert (await client.redeem(back.returned["code"])).json()["scope"] == "notes:write"

    bob = world.add_user("bob")
    allowed = await bob.decide(await bob.open(client.authorization_url()))
    cancelled = await bob.get(tracker.approve(allowed.location, code=None, error="access_denied"))
    assert (await bob.decide(cancelled, "deny")).returned["error"] == "access_denied"


@pytest.mark.parametrize("url", [MCP, f"{LOGIN}/.well-known/oauth-authorization-server", f"{LOGIN}/token"])
async def test_a_user_is_told_that_the_service_is_down_and_can_try_again(world, tracker, alice, consent_page, url):
    working = tracker.answers[url]
    world.hosts.fail(url)
    page = await alice.decide(consent_page)
    assert page.status == 503
    assert "Tracker cannot be reached just now" in page.text

    tracker.answers[url] = working
    assert (await alice.get(tracker.approve((await alice.decide(page)).location))).returned["code"]
    assert len(tracker.registrations) == 1


@pytest.mark.parametrize("iss", [None, "https://evil.test"])
async def test_an_answer_from_another_issuer_is_not_redeemed(world, tracker, alice, consent_page, iss):
    callback = tracker.approve((await alice.decide(consent_page)).location, iss=iss)

    assert (await alice.get(callback)).status == 502
    assert (len(tracker.codes), world.rows(Connection)) == (1, [])


async def test_the_callback_works_once_for_the_same_browser_and_user(world, tracker, alice, consent_page):
    bob = world.add_user("bob")
    await bob.open("/account")
    first, second = [tracker.approve((await alice.decide(consent_page)).location) for _ in range(2)]
    assert (await bob.get(first)).status == 400

    alices_session = alice.http.cookies["__Host-authsrv_session"]
    alice.http.cookies.set("__Host-authsrv_session", bob.http.cookies["__Host-authsrv_session"], "auth.test")
    assert (await alice.get(first)).status == 400
    assert (world.rows(Connection), len(tracker.codes)) == ([], 2)
    alice.http.cookies.set("__Host-authsrv_session", alices_session, "auth.test")
    assert (await alice.get(second)).returned["code"]
    assert (await alice.get(second)).status == 400


async def test_a_no_in_another_tab_stands(world, tracker, alice, consent_page):
    callback = tracker.approve((await alice.decide(consent_page)).location)
    await alice.decide(consent_page, "deny")

    assert (await alice.get(callback)).returned["error"] == "access_denied"
    assert (world.rows(Connection), world.rows(Grant)) == ([], [])


async def test_policy_is_asked_again_when_the_user_is_back(world, tracker, client, alice, consent_page):
    callback = tracker.approve((await alice.decide(consent_page)).location)
    world.add_rule(client.id, "deny")

    assert (await alice.get(callback)).status >= 400
    assert (world.rows(Connection), world.rows(Grant)) == ([], [])


async def test_a_code_is_not_sent_to_a_service_that_was_changed_meanwhile(api, tracker, alice, consent_page):
    callback = tracker.approve((await alice.decide(consent_page)).location)
    await post(api, "services/set", name="tracker", client_id="other")
    tracker.token_requests.clear()

    assert (await alice.get(callback)).status == 400
    assert tracker.token_requests == []


async def test_remembered_consent_does_not_skip_a_missing_connection(world, tracker, alice):
    trusted = world.publish(redirect_uris=["https://app.test/cb"])
    world.add_rule(DOCUMENT, "trust")
    await tracker.connect(trusted, alice)
    assert (await alice.get(trusted.authorization_url(state="2"))).returned["code"]

    await alice.submit(await alice.get("/account"), "/connections/remove")
    assert "you sign in at Tracker" in (await alice.get(trusted.authorization_url(state="3"))).text
    assert (await alice.get(trusted.authorization_url(prompt="none"))).returned["error"] == "consent_required"


async def test_a_second_resource_needs_the_users_yes_and_no_second_trip(world, api, tokens, client, alice):
    world.add_resource(OTHER, SCOPES)
    await post(api, "services/set", name="tracker", resources=[RESOURCE, OTHER])

    page = await alice.open(client.authorization_url(resource=OTHER))
    assert "will use your account" in page.text
    assert "you sign in at" not in page.text
    assert len(world.rows(Connection)[0].resource_ids) == 1
    assert (await alice.decide(page)).returned["code"]
    assert len(world.rows(Connection)[0].resource_ids) == 2


async def test_two_services_are_visited_in_turn(world, add, tracker, client, alice):
    await add(name="wiki")
    step = await alice.decide(await alice.open(client.authorization_url()))
    for name in ("tracker", "wiki"):
        step = await alice.get(tracker.approve(step.location))
        assert f"/services/{name}/callback" in tracker.asked["redirect_uri"]

    assert step.returned["code"]


async def test_a_device_gets_its_tokens_once_the_service_is_connected(world, tracker, alice, time):
    terminal = world.add_client(public=True, grants=["device_code"])
    started = (await agents.start_device(terminal)).json()
    allowed = await alice.decide(await agents.type_code(alice, started["user_code"]))
    assert (await agents.poll(terminal, started)).json()["error"] == "authorization_pending"

    assert "Device connected" in (await alice.get(tracker.approve(allowed.location))).text
    time.advance(6)
    assert (await agents.poll(terminal, started)).status_code == 200


async def test_an_apps_user_connects_for_the_chosen_organization(world, vendor, add, client, root):
    shop = Shop(world)
    await add(resources=[shop.resource])
    await root.open("/account")  # The browser keeps this session, so the app's user has none with us.
    allowed = await root.decide(await shop.open(root, shop.authorization_url(client)), organization="2")

    assert (await root.get(vendor.approve(allowed.location))).returned["code"]
    [connection] = world.rows(Connection)
    [grant] = world.rows(Grant)
    assert (connection.user_id, connection.organization_name) == (grant.user_id, "Globex")


async def test_a_reload_of_not_connected_keeps_its_button_and_redeems_nothing(world, tracker, alice, consent_page):
    allowed = await alice.decide(consent_page)
    with_code = tracker.approve(allowed.location)
    cancelled = re.sub("code=[^&]*", "error=access_denied", with_code)
    first = await alice.get(cancelled)

    reloaded = await alice.get(cancelled)

    assert (reloaded.status, reloaded.text) == (first.status, first.text)
    assert (await alice.get(with_code)).text == first.text
    assert world.rows(Connection) == []
    assert not (await world.person("alice").get(cancelled)).has_form("/consent")
    back = await alice.get(tracker.approve((await alice.decide(reloaded)).location))
    assert back.location.startswith(CALLBACK)
