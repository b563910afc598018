"""A user can let an app use only tools that read."""

import httpx
import pytest

from authsrv.guard import Verifier
from tests.support.agents import FRONT, exchange
from tests.support.apps import claims_of, refusal
from tests.support.guarded import bearer, call
from tests.support.tools import ToolServer
from tests.support.world import RESOURCE

pytestmark = pytest.mark.sql


async def connect_read_only(client, person, **changes):
    code = await person.approve(client.authorization_url(**changes), read_only="read_only")
    return (await client.redeem(code)).json()


async def test_it_is_offered_only_where_tools_are_known_and_a_guard_enforces(world, server, client, alice, token):
    async def is_offered():
        return "read_only" in (await alice.open(client.authorization_url(state="new"))).checkboxes

    await server.settle()
    assert not await is_offered()
    await server.listed(token)
    await server.settle()
    assert await is_offered()

    await world.http.post("/activity", json={"events": []}, headers=bearer(world.resource_secret))  # As 0.1.0 does.
    assert not await is_offered()


async def test_the_choice_stays_with_the_grant_and_shows_on_the_account_page(learned, client, alice):
    tokens = await connect_read_only(client, alice, state="read")
    read_only = (await client.refresh(tokens)).json()["access_token"]

    assert await learned.listed(read_only) == ["read_note"]
    assert await learned.runs(read_only, "read_note")
    for name in ("add_note", "never_seen"):
        assert "only tools that read" in await learned.refusal(read_only, name)
    assert "Only tools that read To change that" in (await alice.get("/account")).text


async def test_the_choice_binds_that_users_earlier_grants_of_that_client_and_no_others(world, learned, client, alice):
    earlier = await client.connect(alice, state="all")
    of_another_user = await client.connect(world.add_user("bob"))
    of_another_client = await (await world.register()).connect(alice)
    assert "also limits its earlier sign-ins" in (await alice.open(client.authorization_url(state="read"))).text

    await connect_read_only(client, alice, state="read")
    await learned.settle()

    assert (await learned.call(earlier["access_token"], call("add_note"))).status_code == 401
    refreshed = (await client.refresh(earlier)).json()["access_token"]
    assert "only tools that read" in await learned.refusal(refreshed, "add_note")
    assert await learned.runs(refreshed, "read_note")
    for tokens in (of_another_user, of_another_client):
        assert await learned.runs(tokens["access_token"], "add_note")


async def test_the_next_consent_page_keeps_it_ticked(learned, client, alice):
    await connect_read_only(client, alice, state="read")

    page = await alice.open(client.authorization_url(state="more", scope="notes:write"))
    assert page.checkboxes["read_only"]
    assert not (await alice.decide(page, scope=[], read_only=[])).checkboxes["read_only"]

    code = (await alice.decide(page, read_only=[])).returned["code"]
    assert await learned.runs((await client.redeem(code)).json()["access_token"], "add_note")


async def test_remembered_consent_is_read_only_too(world, learned, alice):
    trusted = world.add_client("https://wiki.test/callback")
    await connect_read_only(trusted, alice)

    code = (await alice.get(trusted.authorization_url(state="again"))).returned["code"]

    assert claims_of((await trusted.redeem(code)).json()["access_token"])["read_only"] is True


async def test_an_exchanged_token_inherits_it_or_is_refused(world, cli, server, client, alice, token):
    front = world.add_resource(FRONT, exchanges={RESOURCE: ["notes:read"]})
    at_front = (await connect_read_only(client, alice, resource=FRONT))["access_token"]
    assert refusal(await exchange(world, front, at_front)) == (400, "invalid_target")

    await server.listed(token)
    await server.settle()
    exchanged = (await exchange(world, front, at_front)).json()["access_token"]
    assert await server.listed(exchanged) == ["read_note"]

    cli("resource", "rotate-secret", RESOURCE)
    assert refusal(await exchange(world, front, at_front)) == (400, "invalid_target")


async def test_whatever_cannot_enforce_it_refuses_the_token(world, learned, client, alice):
    read_only = (await connect_read_only(client, alice, state="read"))["access_token"]
    verifier = Verifier(issuer=world.issuer, resource=RESOURCE)
    verifier.tokens.issuer.transport = httpx.ASGITransport(world.app)
    world.stack.push_async_callback(verifier.aclose)

    assert await verifier.verify_token(read_only) is None
    assert (await ToolServer(world, secret=None).call(read_only, call("add_note"))).status_code == 503
