"""The events that tell an operator that something needs them."""

import json

import pytest

from authsrv.protocol.mcp.health import ServerState
from authsrv.server.core.db.models import Delivery, Resource, Webhook
from authsrv.server.core.records import alerts, events
from authsrv.server.jobs import schedule, server_alerts, webhooks
from authsrv.server.tools import call_alerts, enforcement, health
from tests.support.approvals import Agent, decide
from tests.support.console import post
from tests.support.guarded import bearer
from tests.support.tools import ToolServer, add_rule
from tests.support.world import RESOURCE

URL = "https://hooks.test/a"
pytestmark = pytest.mark.sql


async def listen(world, *events):
    """Add a webhook. The function returns the messages that it has been sent since the last time."""
    world.hosts.serve(URL, b"", 204)
    await post(world.api(), "webhooks", url=URL, events=events)

    async def received():
        world.hosts.requests.clear()
        await schedule.send_alerts(world.instance)
        while world.rows(Delivery):
            await webhooks.deliver_due(world.instance)
        return [json.loads(request.content) for request in world.hosts.requests]

    return received


async def test_a_wild_agent_sends_one_message_and_the_next_counts_the_rest(world, learned, token, client, alice, time):
    received = await listen(world, "call.*")
    rule = add_rule(world, "*", per_minute=1)

    async def run_wild(token, calls):
        for number in range(calls):
            await learned.runs(token, f"tool_{number}")
            if number % 40 == 0:
                await learned.settle()
        await learned.settle()

    await learned.settle()
    await run_wild(token, 101)
    [first] = await received()
    time.advance(alerts.QUIET_FOR + 1)
    await run_wild((await client.connect(alice))["access_token"], 2)
    [second] = await received()

    assert (first["type"], first["data"]["caller"], first["data"]["rule"]) == ("call.limited", "alice", rule)
    assert "limit * to 1 a minute" in first["text"]
    assert first["data"]["count"] + second["data"]["merged"] == 100


async def test_a_crowd_at_its_limits_shares_a_message(world, learned, client, monkeypatch):
    monkeypatch.setattr(call_alerts, "MAX_CALLERS", 2)
    received = await listen(world, "call.limited")
    add_rule(world, "*", per_minute=1)
    await learned.settle()

    for name in "abcde":
        token = (await client.connect(world.add_user(name)))["access_token"]
        assert [await learned.runs(token, "read_note") for _ in range(2)] == [True, False]
        await learned.settle()

    assert sorted(message["data"]["caller"] for message in await received()) == ["a", "b", "c"]


async def test_a_server_that_flaps_is_announced_once_and_again_if_it_stays_down(world, api, time):
    world.hosts.fail("https://up.test/mcp")
    url = (await post(api, "resources", url="wiki", upstream="https://up.test/mcp"))["id"]
    received = await listen(world, "server.*")

    async def after(state):
        await world.instance.database.write(health.store_report, "worker", "", {url: ServerState(state, why="Down.")})
        return [(message["type"], message["data"]["short_name"]) for message in await received()]

    assert await after("ready") == []
    assert await after("failing") == [("server.failing", "wiki")]
    assert await after("failing") == []
    assert await after("ready") == [("server.recovered", "wiki")]
    assert [await after(state) for state in ("failing", "ready", "failing")] == [[], [], []]
    time.advance(server_alerts.FLAPPING_WITHIN + 1)
    assert await after("failing") == [("server.failing", "wiki")]


async def test_a_silent_guard_is_announced_but_not_just_after_our_own_outage(world, learned, time):
    await learned.guard.aclose()
    await schedule.beat(world.instance)
    time.advance(enforcement.SILENT_AFTER + 1)
    world.instance.uptime.interrupted = True
    await schedule.beat(world.instance)
    received = await listen(world)
    assert await received() == []

    time.advance(enforcement.SILENT_AFTER + 1)
    [message] = await received()
    assert (message["type"], message["data"]["resource"]) == ("server.failing", RESOURCE)


async def test_a_decision_is_announced_without_the_arguments(world, learned, token, alice):
    received = await listen(world, "approval.decided")
    add_rule(world, "delete_note", "ask")
    await learned.settle()
    link = await Agent(learned, token).asks(arguments={"text": "my diary"})

    await decide(alice, link, "deny")

    [message] = await received()
    assert [message["data"][name] for name in ("decision", "decided_by", "url")] == ["denied", "alice", link]
    assert "diary" not in json.dumps(message)


async def test_dropped_calls_are_announced_once(world):
    received = await listen(world, "log.dropped")
    for first in (0, 7):
        batch = {"sender": "a" * 24, "first": first, "sent_at": 0, "dropped": 7, "dropped_by": {"ivan": 7}, "calls": []}
        assert (await world.http.post("/calls", json=batch, headers=bearer(world.resource_secret))).status_code == 200

    [message] = await received()
    assert (message["data"]["count"], message["data"]["users"]) == (7, ["ivan"])


async def test_a_full_log_is_announced_once(start):
    world = await start(call_max_rows=2)
    received = await listen(world, "log.dropped")
    server = ToolServer(world)
    token = (await (await world.register()).connect(world.person("alice")))["access_token"]

    async def overflow():
        for _ in range(4):
            await server.runs(token, "read_note")
        await server.settle()
        return await received()

    assert ["AUTHSRV_CALL_MAX_ROWS" in message["text"] for message in await overflow()] == [True]
    assert await overflow() == []


def test_a_filter_that_matches_no_event_is_refused_and_can_be_lifted(cli):
    assert "Did you mean server.failing?" in cli.fails("webhook", "add", URL, "--event", "server.failed")
    added = cli("webhook", "add", URL, "--event", " Server.* ", "--event", "tool.new,log.dropped", "--json")
    assert cli("webhook", "list", "--json")[0]["events"] == ["log.dropped", "server.*", "tool.new"]

    cli("webhook", "set", added["id"], "--event", "")
    assert cli("webhook", "list", "--json")[0]["events"] == []


async def test_the_path_of_a_failing_server_is_not_sent(world):
    received = await listen(world, "server.failing")
    state = ServerState("failing", why="Cannot connect to https://mcp.vendor.test/s/KEY/mcp: refused.")
    [resource] = [one for one in world.rows(Resource) if one.url == RESOURCE]

    await world.instance.database.write(server_alerts.announce, resource, state)

    [message, *_] = await received()
    assert message["data"]["why"] == "Cannot connect to https://mcp.vendor.test: refused."
    assert "KEY" not in json.dumps(message)


async def test_a_flood_for_one_webhook_pushes_out_nothing_of_another(world, api, time, monkeypatch):
    monkeypatch.setattr(events, "MAX_DELIVERIES", 3)
    await post(api, "webhooks", url="https://a.test/x", events=["token.reused"])
    await post(api, "webhooks", url="https://b.test/x", events=["approval.*"])

    for event in ["token.reused"] + ["approval.waiting"] * 5:
        await world.instance.database.write(events.notify, event, "Something happened.")
        time.advance(1)

    queued = sorted(json.loads(delivery.body)["type"] for delivery in world.rows(Delivery))
    assert queued == ["approval.waiting"] * 3 + ["token.reused"]


async def test_a_late_410_from_the_old_url_does_not_stop_the_new_one(world, api, monkeypatch):
    world.hosts.serve("https://hooks.test/old", b"", 410)
    webhook_id = (await post(api, "webhooks", url="https://hooks.test/old"))["id"]
    await post(api, "webhooks/test", id=webhook_id)
    send = world.instance.fetcher.post

    async def change_and_send(*arguments, **options):
        await post(api, "webhooks/change", id=webhook_id, url="https://hooks.test/new")
        return await send(*arguments, **options)

    monkeypatch.setattr(world.instance.fetcher, "post", change_and_send)
    await webhooks.deliver_due(world.instance)

    assert [webhook.is_gone for webhook in world.rows(Webhook)] == [False]
    assert len(world.rows(Delivery)) == 1
