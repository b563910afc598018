"""A subscription whose events go to a callback is out of the guard's reach."""

import json

import pytest

from authsrv.server.core.db.models import LoggedCall
from tests.support.approvals import decide, link_in, text_of
from tests.support.guarded import rpc
from tests.support.tools import ToolServer, add_rule

# As the TypeScript SDK 2.6 sends it.
SUBSCRIPTION = {
    "name": "note.added",
    "delivery": {"mode": "webhook", "url": "https://hooks.test/a", "secret": "whsec_"},
}
NAMED = {"events/subscribe": []}


@pytest.fixture
async def tokens(client, alice):
    return await client.connect(alice)


@pytest.mark.parametrize("method", ["events/subscribe", "Events/Subscribe"])
@pytest.mark.parametrize("has_secret", [True, False])
async def test_it_is_refused_by_default(world, tokens, method, has_secret):
    server = ToolServer(world, secret=world.resource_secret if has_secret else None)

    response = await server.call(tokens["access_token"], rpc(method, **SUBSCRIPTION))
    await server.guard.link.call_log.flush()

    assert server.bodies == []
    assert "methods=" in response.json()["error"]["message"]
    assert [call.cause for call in world.rows(LoggedCall)] == ["callback"] * has_secret
    assert await server.reaches(tokens["access_token"], "events/unsubscribe", **SUBSCRIPTION)


@pytest.mark.parametrize(
    "asked", [{}, {"ttlMs": None}, {"ttlMs": 0}, {"ttlMs": 10**9}, {"ttl_ms": 10**9}, {"ttlMs": 1e9}]
)
async def test_where_it_is_named_it_is_logged_and_ends_with_the_token(world, tokens, time, asked):
    server = ToolServer(world, methods=NAMED)
    time.advance(100)

    assert await server.reaches(tokens["access_token"], "events/subscribe", **SUBSCRIPTION, **asked)
    await server.settle()

    params = json.loads(server.bodies[0])["params"]
    assert tokens["expires_in"] - 160 < params.pop("ttlMs") / 1000 <= tokens["expires_in"] - 100
    assert params == SUBSCRIPTION
    assert [(call.tool, call.outcome) for call in world.rows(LoggedCall)] == [("method:events/subscribe", "ok")]


async def test_a_shorter_lifetime_is_kept(world, tokens):
    server = ToolServer(world, methods=NAMED)

    await server.reaches(tokens["access_token"], "events/subscribe", **SUBSCRIPTION, ttlMs=60_000)

    assert json.loads(server.bodies[0])["params"]["ttlMs"] == 60_000


async def test_it_can_be_approved_though_its_lifetime_shrinks_meanwhile(world, tokens, alice, time):
    add_rule(world, "method:events/*", "ask")
    server = ToolServer(world, methods=NAMED)
    asked = await server.call(tokens["access_token"], rpc("events/subscribe", **SUBSCRIPTION))

    await decide(alice, link_in(text_of(asked.json())))
    time.advance(5)

    assert await server.reaches(tokens["access_token"], "events/subscribe", **SUBSCRIPTION)
