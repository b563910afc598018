"""Calls through the proxy, when tokens expire, grants end, scopes are lacking and registrations are forgotten."""

import asyncio
import re

import pytest

from authsrv.protocol import secret
from authsrv.server.connections import upkeep
from authsrv.server.core.db.models import Connection
from tests.support import agents
from tests.support.approvals import OPENS_LINKS, Agent, text_of
from tests.support.apps import refusal
from tests.support.console import post
from tests.support.guarded import bearer, call, challenge, rpc
from tests.support.services import submit_link
from tests.support.vendor import LOGIN, MCP, Proxied, Vendor, answer
from tests.support.world import RESOURCE, World

ACCEPTED = {"authsrv_connection_tracker": {"action": "accept"}}


@pytest.fixture
def says(proxied, tokens):
    async def send(message, token=tokens["access_token"]):
        response = await proxied.call(token, message)
        assert response.status_code == 200, response.text
        return text_of(response.json())

    return send


def link_in(text):
    return re.search(r"https://auth.test/connect/\w+", text)[0]


async def follow(vendor, person, link):
    assert "is connected" in (await person.get(vendor.approve((await submit_link(person, link)).location))).text


def methods(vendor):
    return [method for method, _ in vendor.received]


def refreshes(vendor):
    return sum(form["grant_type"] == "refresh_token" for form in vendor.token_requests)


def end_grants(vendor):
    vendor.access_tokens.clear()
    vendor.refresh_tokens.clear()


async def test_each_user_reaches_the_upstream_as_themselves_and_it_learns_nothing_else(world, tracker, client, says):
    bob = await tracker.connect(client, world.add_user("bob"), "bob-there")

    assert await says(call("whoami")) == "alice-there"
    assert await says(call("whoami"), bob["access_token"]) == "bob-there"
    assert not [name for _, headers in tracker.received for name in headers if "authsrv" in name.lower()]


async def test_identity_headers_are_sent_if_they_are_asked_for(world, tracker, tokens, monkeypatch):
    await Proxied(world, tracker, monkeypatch, identity_headers=True).call(tokens["access_token"], call("whoami"))

    assert tracker.received[0][1]["x-authsrv-username"] == "alice"


@pytest.mark.sql
async def test_a_401_refreshes_once_and_repeats_anything_but_a_call(tracker, says):
    tracker.access_tokens.clear()
    assert await asyncio.gather(*(says(rpc("tools/list")) for _ in range(5))) == ["alice-there"] * 5
    assert refreshes(tracker) == 1

    tracker.access_tokens.clear()
    tracker.received.clear()
    assert "since it may have run: check before you repeat it. It has been renewed" in await says(call("whoami"))
    assert methods(tracker) == ["tools/call"]
    assert await says(call("whoami")) == "alice-there"
    assert refreshes(tracker) == 2


async def test_a_second_401_is_an_error_and_keeps_the_connection(world, tracker, says):
    class Forgetful(dict):
        def get(self, token):
            return None

    tracker.access_tokens = Forgetful()

    assert "refused your credential" in await says(rpc("tools/list"))
    assert (len(tracker.received), refreshes(tracker), len(world.rows(Connection))) == (2, 1, 1)


async def test_an_outage_at_refresh_is_an_error_and_ends_nothing(world, tracker, says, time):
    tracker.access_tokens.clear()
    working = tracker.answers[f"{LOGIN}/token"]
    world.hosts.fail(f"{LOGIN}/token")
    assert "Tracker cannot be reached just now" in await says(rpc("tools/list"))

    tracker.answers[f"{LOGIN}/token"] = working
    time.advance(6)
    assert await says(rpc("tools/list")) == "alice-there"


@pytest.mark.parametrize("has_refresh_token", [True, False])
async def test_an_ended_connection_gives_a_call_the_link(proxied, tracker, client, alice, has_refresh_token):
    tracker.issues_refresh_tokens = has_refresh_token
    agent = Agent(proxied, (await tracker.connect(client, alice))["access_token"], OPENS_LINKS)
    end_grants(tracker)

    first = text_of(await agent.send("whoami"))  # No elicitation, after which the client would repeat it unasked.
    assert "may have run" in first
    elicited = (await agent.send("whoami"))["result"]["inputRequests"]["authsrv_connection_tracker"]
    assert elicited["params"]["url"] == link_in(first)
    assert methods(tracker) == ["tools/call"]
    await follow(tracker, alice, link_in(first))
    assert text_of(await agent.send("whoami")) == "alice-there"


@pytest.mark.parametrize("method", ["initialize", "tools/list"])
async def test_an_ended_connection_makes_a_starting_client_sign_in_again(
    proxied, tracker, tokens, client, alice, method
):
    end_grants(tracker)

    response = await proxied.call(tokens["access_token"], rpc(method))
    assert (response.status_code, challenge(response)["error"]) == (401, "invalid_token")
    assert refusal(await client.refresh(tokens)) == (400, "invalid_grant")
    renewed = await tracker.connect(client, alice)
    assert text_of((await proxied.call(renewed["access_token"], rpc(method))).json()) == "alice-there"


async def test_a_personal_token_gets_the_link_and_is_not_revoked(world, tracker, proxied, alice):
    token = await agents.personal_token(world, alice)

    error = (await proxied.call(token, rpc("tools/list"))).json()["error"]
    assert tracker.received == []
    await follow(tracker, alice, link_in(error["message"]))
    assert text_of((await proxied.call(token, rpc("tools/list"))).json()) == "alice-there"


async def test_a_demand_for_scopes_asks_the_user_again(tracker, alice, says):
    said = await says(call("write"))
    assert "Tracker has not granted write" in said
    assert await says(call("whoami")) == "alice-there"

    await follow(tracker, alice, link_in(said))
    assert tracker.asked["scope"] == "read write"
    assert await says(call("write")) == "alice-there"


async def test_a_retry_waits_for_the_demanded_scopes_before_it_is_sent(proxied, tracker, tokens, alice):
    agent = Agent(proxied, tokens["access_token"], OPENS_LINKS)
    elicited = (await agent.send("write"))["result"]["inputRequests"]["authsrv_connection_tracker"]
    retry = asyncio.create_task(agent.send("write", inputResponses=ACCEPTED))
    await asyncio.sleep(0.3)
    await follow(tracker, alice, elicited["params"]["url"])

    assert text_of(await retry) == "alice-there"
    assert methods(tracker) == ["tools/call"] * 2


@pytest.mark.sql
async def test_a_forgotten_registration_is_made_again_once(world, tracker, client, alice, says):
    others = [(await tracker.connect(client, world.add_user(name)))["access_token"] for name in ("bob", "carol")]
    tracker.clients.clear()
    end_grants(tracker)

    said = await asyncio.gather(says(call("whoami")), *(says(call("whoami"), token) for token in others))
    assert len(tracker.registrations) == 2
    assert tracker.registrations[0] == tracker.registrations[1]
    await follow(tracker, alice, link_in(said[0]))
    assert await says(call("whoami")) == "alice-there"


@pytest.mark.sql
async def test_a_new_user_is_not_sent_to_a_server_that_has_forgotten_us(world, tracker, client):
    tracker.clients.clear()

    assert all(await asyncio.gather(*(tracker.connect(client, world.add_user(name)) for name in ("bob", "carol"))))
    assert len(tracker.registrations) == 2


@pytest.mark.parametrize("during", ["refresh", "consent"])
async def test_one_invalid_client_does_not_make_it_register_again(world, tracker, client, says, during):
    token = tracker.answers[f"{LOGIN}/token"]
    hiccups = [answer(401, {"error": "invalid_client"})]
    tracker.answers[f"{LOGIN}/token"] = lambda request: hiccups.pop() if hiccups else token(request)

    if during == "refresh":
        tracker.access_tokens.clear()
        assert "cannot be used" in await says(rpc("tools/list"))
    else:
        await tracker.connect(client, world.add_user("bob"))
    assert (hiccups, len(tracker.registrations)) == ([], 1)
    assert world.rows(Connection)


async def test_a_server_that_refuses_every_client_ends_no_connection(world, tracker, tokens, client):
    tracker.answers[f"{LOGIN}/token"] = lambda _: answer(401, {"error": "invalid_client"})
    bob = world.add_user("bob")

    for _ in range(3):
        assert (await bob.decide(await bob.open(client.authorization_url()))).status == 502
    assert len(world.rows(Connection)) == 1
    assert len(tracker.registrations) == 2


async def test_a_registration_that_was_made_under_another_issuer_is_replaced(start, stack):
    before_first_start = await start(issuer="http://localhost:9000")
    vendor = Vendor(before_first_start)
    await post(before_first_start.api(), "services", name="tracker", mcp=MCP, resources=[RESOURCE])
    world = await World.start(stack, **before_first_start.settings | {"issuer": "https://auth.test"})
    world.hosts.answers = vendor.answers

    assert await vendor.connect(await world.register(), world.person("alice"))
    assert vendor.registrations[1]["redirect_uris"] == ["https://auth.test/services/tracker/callback"]


async def test_a_late_report_of_a_replaced_token_refreshes_nothing(world, tracker, tokens):
    [first] = tracker.access_tokens
    form = {"service": "tracker", "token": tokens["access_token"], "refused": secret.digest(first)}

    answers = [await world.http.post("/connections", data=form, headers=bearer(world.resource_secret)) for _ in "12"]
    assert answers[0].json() == answers[1].json()
    assert refreshes(tracker) == 1


async def test_a_server_that_answers_a_made_up_code_with_500_can_be_connected(tracker, client, alice):
    token = tracker.answers[f"{LOGIN}/token"]
    crash = answer(500, {"error": "server_error"})
    tracker.answers[f"{LOGIN}/token"] = lambda request: token(request) if tracker.codes else crash

    assert await tracker.connect(client, alice)


async def test_one_user_cannot_use_up_the_vendors_rate_limit(tracker, client, alice):
    page = await alice.open(client.authorization_url())
    for _ in range(upkeep.MAX_CHECKS + 3):
        assert (await alice.decide(page)).location.startswith(LOGIN)

    assert len(tracker.token_requests) == upkeep.MAX_CHECKS


async def test_a_server_that_refuses_its_own_new_tokens_causes_no_loop_of_sign_ins(proxied, tracker, client, alice):
    tracker.issues_refresh_tokens = False
    token = (await tracker.connect(client, alice))["access_token"]
    end_grants(tracker)

    response = await proxied.call(token, rpc("initialize"))
    assert "refused a token that it had just issued" in text_of(response.json())


async def test_consent_replaces_a_connection_that_cannot_be_refreshed(tracker, client, alice, says):
    token = tracker.answers[f"{LOGIN}/token"]
    refused = answer(400, {"error": "invalid_target"})
    tracker.answers[f"{LOGIN}/token"] = lambda request: (
        refused if b"=refresh_token" in request.content else token(request)
    )
    tracker.access_tokens.clear()
    assert "cannot be used" in await says(rpc("tools/list"))

    await tracker.connect(client, alice)
    assert await says(rpc("tools/list")) == "alice-there"
