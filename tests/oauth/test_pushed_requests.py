"""The device grant and pushed authorization requests."""

import asyncio
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest

from authsrv.protocol.oauth import grant_types
from authsrv.server.core.db.models import PushedRequest
from authsrv.server.oauth.authorize import pushed_requests
from tests.support.agents import poll, start_device, type_code
from tests.support.apps import refusal


@pytest.fixture
def terminal(world):
    return world.add_client(public=True, grants=["device_code"])


@pytest.mark.parametrize(
    "typed", [str, str.lower, lambda code: code.replace("-", ""), lambda code: code.replace("-", " \u2013 ")]
)
@pytest.mark.sql
async def test_a_device_gets_tokens_once_its_user_has_typed_the_code_and_agreed(world, terminal, alice, typed):
    started = (await start_device(terminal)).json()
    assert refusal(await poll(terminal, started)) == (400, "authorization_pending")

    page = await type_code(alice, typed(started["user_code"]))
    assert "If someone sent you the code" in page.text
    assert "Device connected" in (await alice.decide(page)).text

    replies = await asyncio.gather(*(poll(terminal, started) for _ in range(5)))
    [tokens] = [reply.json() for reply in replies if reply.is_success]
    assert (await terminal.refresh(tokens)).status_code == 200
    assert (await type_code(alice, started["user_code"])).status == 400
    assert started["device_code"] not in world.dump()
    assert "Wiki" in (await alice.get("/account")).text


async def test_a_device_is_told_to_slow_down_and_of_a_denial_or_expiry(world, terminal, alice, client, time):
    denied, forgotten = [(await start_device(terminal)).json() for _ in range(2)]
    errors = []
    for wait in (0, 0, 6, 15):
        time.advance(wait)
        errors.append((await poll(terminal, denied)).json()["error"])
    assert errors == ["authorization_pending", "slow_down", "slow_down", "authorization_pending"]
    assert [step for step in await world.steps() if step["reason"]] == []

    bob = world.add_user("bob")
    bobs_page = await type_code(bob, denied["user_code"])
    alices_page = await type_code(alice, denied["user_code"])
    assert "Request denied" in (await alice.decide(alices_page, "deny")).text
    assert (await bob.decide(bobs_page)).status == 400
    assert refusal(await poll(terminal, denied)) == (400, "access_denied")
    assert refusal(await poll(client, forgotten)) == (400, "invalid_grant")
    time.advance(600)
    assert refusal(await poll(terminal, forgotten)) == (400, "expired_token")
    assert (await type_code(alice, forgotten["user_code"])).status == 400


async def test_guesses_at_a_user_code_are_throttled_and_a_right_one_forgives_none(terminal, alice, time):
    time.freeze()
    right_code = (await start_device(terminal)).json()["user_code"]
    statuses = [
        (await type_code(alice, code)).status for code in ["BBBB-BBBB"] * 9 + [right_code, "BBBB-BBBB", right_code]
    ]

    assert statuses == [400] * 9 + [200, 400, 429]


async def test_the_device_grant_is_off_until_a_rule_allows_it_and_fetches_only_for_a_user(world, cli, alice):
    tv = world.publish(grant_types=[grant_types.DEVICE], redirect_uris=None)
    other = world.publish("https://app.test/other.json")
    registered = await world.register(grant_types=["authorization_code", grant_types.DEVICE])
    for client in (tv, registered, world.add_client()):
        assert refusal(await start_device(client)) == (400, "unauthorized_client")

    rule = cli("policy", "add", "app.test", "--verdict", "allow", "--grant", "device", "--json")
    started = (await start_device(tv)).json()
    assert refusal(await poll(tv, started)) == (400, "authorization_pending")
    assert world.hosts.requests == []
    await alice.decide(await type_code(alice, started["user_code"]))
    tokens = (await poll(tv, started)).json()
    other_code = (await start_device(other)).json()["user_code"]
    assert "may not use the grant type" in (await type_code(alice, other_code)).text

    cli("policy", "remove", rule["id"])
    assert not (await world.introspect(tokens["access_token"]))["active"]


async def push(client, **changes):
    return await client.post("/par", **dict(parse_qsl(urlsplit(client.authorization_url()).query)) | changes)


def url_of(client, pushed, **more):
    params = {"client_id": client.id, "request_uri": pushed.json()["request_uri"]} | more
    return f"{client.issuer}/authorize?{urlencode(params)}"


async def test_a_pushed_request_causes_no_anonymous_fetch_and_cannot_be_changed_or_used_again(world, alice, time):
    client = world.publish()
    pushed = await push(client, prompt="login")
    url = url_of(client, pushed, scope="notes:write", state="changed")
    assert pushed.status_code == 201
    assert (await alice.get(url)).has_form("/sign-in")
    assert world.hosts.lookups == []

    time.advance(300)
    answer = await alice.decide(await alice.open(url))

    assert answer.returned["state"] == "xyz"
    assert (await client.redeem(answer.returned["code"])).json()["scope"] == "notes:read"
    assert (await alice.get(url)).status == 400
    assert [step["name"] for step in await world.steps()][:2] == ["request", "sign-in"]


async def test_a_pushed_request_is_checked_at_once_and_works_only_for_its_client(world, client, alice, time, cli):
    wiki = world.add_client()
    assert refusal(await push(wiki, client_secret="wrong")) == (401, "invalid_client")
    for changes in (
        {"redirect_uri": "https://evil.test/"},
        {"code_challenge": None},
        {"request_uri": "x"},
        {"state": "x" * 9000},
    ):
        assert refusal(await push(wiki, **changes)) == (400, "invalid_request")
    assert refusal(await push(wiki, resource="https://unknown.test")) == (400, "invalid_target")

    pushed = await push(wiki)
    assert (await alice.get(url_of(client, pushed))).status == 400
    assert wiki.secret not in world.dump()
    time.advance(91)
    assert (await alice.get(url_of(wiki, pushed))).status == 400
    cli("policy", "set", "pushed-requests", "off")
    assert (await push(wiki)).status_code == 400


async def test_one_networks_pushed_requests_evict_only_its_own(world, client, monkeypatch):
    monkeypatch.setattr(pushed_requests, "MAX_PER_NETWORK", 3)
    await push(client, via=world.connection("203.0.113.9"))
    for _ in range(6):
        await push(client)

    assert sorted(row.network for row in world.rows(PushedRequest)) == ["198.51.100.1"] * 3 + ["203.0.113.9"]
