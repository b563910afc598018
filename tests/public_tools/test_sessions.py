"""A session that begins without a token, and is claimed by the first."""

import asyncio

import pytest
from starlette.datastructures import Headers

from tests.public_tools.conftest import Shop
from tests.support.guarded import call, rpc
from tests.support.world import DAY

SEARCH = call("search")


@pytest.fixture
async def bobs_token(world, client):
    return (await client.connect(world.add_user("bob")))["access_token"]


async def status(shop, session, token=None):
    authorization = {"authorization": f"Bearer {token}"} if token else {}
    response = await shop.anonymous(SEARCH, mcp_session_id=session, **authorization)
    assert response.headers.get("mcp-session-id", session) == session
    return response.status_code


@pytest.mark.parametrize("has_secret", [True, False])
async def test_the_first_token_claims_a_session_for_good(world, alice, token, bobs_token, client, has_secret):
    shop = Shop(world, secret=world.resource_secret if has_secret else None)
    session, other = await shop.open_session(), await shop.open_session()
    assert await status(shop, session) == 200

    assert await status(shop, session, token) == 200

    plain_ids = [Headers(scope=scope)["mcp-session-id"] for scope in shop.scopes_seen[-2:]]
    assert plain_ids == [session.partition(".")[0]] * 2
    of_another_app = (await (await world.register()).connect(alice))["access_token"]
    later = (await client.connect(alice))["access_token"]
    assert [await status(shop, session, one) for one in (None, bobs_token, of_another_app, later)] == [
        401,
        404,
        404,
        200,
    ]
    for method in ("GET", "DELETE"):
        assert (await shop.http.request(method, "/mcp", headers={"mcp-session-id": session})).status_code == 401
    assert await status(shop, other) == 200


async def test_a_stranger_cannot_use_a_users_session_or_forge_one(shop, token):
    alices = (await shop.call(token, rpc("initialize"))).headers["mcp-session-id"]
    own = await shop.open_session()
    plain, ends_at, tag, suffix = own.split(".")
    shop.bodies.clear()

    assert await status(shop, alices) == 401
    for forged in (
        f"{alices.partition('.')[0]}.{ends_at}.{tag}.{suffix}",
        f"{plain}.9{ends_at}.{tag}.{suffix}",
        f".{suffix}",
    ):
        assert [await status(shop, forged, one) for one in (None, token)] == [404, 404]
    assert shop.bodies == []


@pytest.mark.sql
async def test_a_claim_holds_at_every_worker_and_after_a_restart(world, token, bobs_token, time):
    first, second = Shop(world), Shop(world)
    session = await first.open_session()
    assert await status(second, session) == 200

    assert await status(first, session, token) == 200

    assert await status(second, session, bobs_token) == 404
    time.advance(2)
    for worker in (second, Shop(world)):
        assert [await status(worker, session, one) for one in (None, bobs_token, token)] == [401, 404, 200]


@pytest.mark.sql
async def test_of_two_claims_at_once_one_wins(world, token, bobs_token):
    first, second = Shop(world), Shop(world)
    for _ in range(5):
        session = await first.open_session()
        statuses = await asyncio.gather(status(first, session, token), status(second, session, bobs_token))
        assert sorted(statuses) == [200, 404]


async def test_many_first_requests_of_one_owner_make_one_claim(shop, token):
    session = await shop.open_session()
    shop.slow_paths.add("/calls/session-claims")

    replies = await asyncio.gather(*(shop.call(token, SEARCH, mcp_session_id=session) for _ in range(35)))

    assert {reply.status_code for reply in replies} == {200}
    assert shop.asked.count("/calls/session-claims") == 1


async def test_without_the_secret_a_session_works_only_where_its_claim_is_known(world):
    first, second = (Shop(world, secret=None, seal_key="the same for both workers") for _ in range(2))

    assert await status(second, await first.open_session()) == 404


async def test_a_session_ends_before_its_claim_is_forgotten(world, token, time):
    shop = Shop(world)
    session = await shop.open_session()
    await status(shop, session, token)

    time.advance(DAY - 60)
    assert [await status(worker, session) for worker in (shop, Shop(world))] == [401, 401]
    time.advance(DAY)
    assert [await status(worker, session) for worker in (shop, Shop(world))] == [404, 404]


async def test_no_claim_is_made_while_authsrv_is_down(shop, token):
    session = await shop.open_session()
    await shop.call(token)
    shop.issuer_is_down = True

    assert await status(shop, session, token) == 503
    shop.issuer_is_down = False
    assert await status(shop, session, token) == 200


async def test_a_claim_needs_the_secret_and_cannot_revoke_a_token(world):
    def claim(secret, session):
        body = {"session": session, "owner": "x"}
        return world.http.post("/calls/session-claims", json=body, headers={"authorization": f"Bearer {secret}"})

    assert (await claim("authsrv_rs_wrong", "a" * 32)).status_code == 401
    assert (await claim(world.resource_secret, "a" * 24)).status_code == 400
    assert (await claim(world.resource_secret, "a" * 32)).json() == {"is_owner": True}
