"""Limits that several guard processes keep together."""

import asyncio

import pytest

from authsrv.server.accounts import users
from authsrv.server.manage.servers import tool_rules
from tests.support.approvals import Agent, decide
from tests.support.guarded import bearer, call
from tests.support.tools import ToolServer

pytestmark = pytest.mark.sql
DAY = 86400


async def another_process(world, token):
    return Agent(ToolServer(world), token)


async def exchange_counts(*agents):
    for agent in agents:
        await agent.server.guard.link.tool_rules.minute_counts.sending.flush()
    for agent in agents:
        await agent.server.settle()


async def test_a_minutes_calls_count_in_every_process_and_in_a_new_one(world, agent, rule, client, time):
    await rule("pay", per_minute=5)
    second = await another_process(world, agent.token)
    assert [await agent.runs("pay") for _ in range(3)] == [True] * 3

    await exchange_counts(agent, second)
    assert [await second.runs("pay") for _ in range(3)] == [True, True, False]
    await exchange_counts(agent, second)

    assert "limit of 5 a minute" in await agent.says("pay")
    assert not await (await another_process(world, agent.token)).runs("pay")
    bobs_token = (await client.connect(world.add_user("bob")))["access_token"]
    assert await Agent(second.server, bobs_token).runs("pay")
    time.advance(61)
    assert [await second.runs("pay") for _ in range(5)] == [True] * 5


async def test_a_call_that_was_held_up_counts_everywhere_for_a_minute_after_it_ran(
    world, agent, rule, time, monkeypatch
):
    await rule("pay", per_minute=1, per_day=10)
    second = await another_process(world, agent.token)
    issuer = agent.server.guard.link.client
    post_for = issuer.post_for

    async def answer_late(*arguments, **options):
        time.advance(10)
        return await post_for(*arguments, **options)

    monkeypatch.setattr(issuer, "post_for", answer_late)
    assert await agent.runs("pay")
    await exchange_counts(agent, second)

    time.advance(52)
    assert "limit of 1 a minute" in await second.says("pay")
    assert "limit of 1 a minute" in await agent.says("pay")
    time.advance(9)
    assert await second.runs("pay")


async def test_a_report_that_is_sent_twice_counts_once(world, agent, rule):
    rule_id = await rule("pay", per_minute=3)
    subject = world.manage(lambda op: users.require(op.db, "alice").id)
    report = {"id": "a" * 24, "sender": "b" * 24, "counts": [[subject, rule_id, 2]]}
    for _ in range(2):
        await world.http.post("/calls/minute-counts", json=report, headers=bearer(world.resource_secret))

    await agent.server.settle()

    assert [await agent.runs("pay") for _ in range(2)] == [True, False]


async def test_another_resources_secret_counts_nothing_here(world, agent, rule):
    rule_id = await rule("pay", per_minute=1, per_day=1)
    subject = world.manage(lambda op: users.require(op.db, "alice").id)
    others = bearer(world.add_resource("https://other.test/mcp"))
    report = {"id": "a" * 24, "sender": "b" * 24, "counts": [[subject, rule_id, 5]]}
    await world.http.post("/calls/minute-counts", json=report, headers=others)
    await world.http.post("/calls/daily-counts", json={"subject": subject, "calls": {rule_id: 1}}, headers=others)
    await agent.server.settle()

    assert await agent.runs("pay")
    for path in ("/calls/minute-counts", "/calls/counts-of-others", "/calls/daily-counts"):
        assert (await world.http.post(path, json={})).status_code == 401


async def test_a_daily_limit_is_exact_across_processes_and_starts_afresh_at_midnight(
    world, agent, rule, client, alice, time
):
    time.advance(DAY - time.time() % DAY + 60)
    token = (await client.connect(alice))["access_token"]
    await rule("pay", per_day=7)
    agents = [await another_process(world, token) for _ in range(3)]

    await asyncio.gather(*(one.send("pay") for one in agents for _ in range(6)))

    assert sum(len(one.server.ran) for one in agents) == 7
    assert "limit of 7 a day" in await (await another_process(world, token)).says("pay")
    time.advance(DAY)
    assert await Agent(agent.server, (await client.connect(alice))["access_token"]).runs("pay")


async def test_a_call_that_one_daily_limit_refuses_counts_against_no_other(server, agent, rule):
    await rule("pay", per_day=1)
    await rule("*", per_day=3)
    assert [await agent.runs("pay") for _ in range(4)] == [True, False, False, False]

    await server.call(agent.token, [call("checkout") | {"id": number} for number in range(3)])

    assert [await agent.runs("checkout") for _ in range(3)] == [True, True, False]


async def test_waiting_for_an_approval_uses_up_nothing_and_nobody_is_asked_past_the_limit(agent, rule, alice):
    await rule("pay", "ask", per_day=1)
    for _ in range(3):
        link = await agent.asks("pay")
    await decide(alice, link)

    assert await agent.runs("pay")
    assert "limit of 1 a day" in await agent.says("pay")


async def test_a_limit_with_a_condition_counts_only_the_calls_that_may_meet_it(agent, rule):
    await rule("pay", per_day=2, when=["amount > 500"])

    ran = [await agent.runs("pay", {"amount": amount}) for amount in (5, 501, 5, "5", 501, 5)]

    assert ran == [True, True, True, True, False, True]


async def test_while_authsrv_is_down_a_daily_limit_refuses_and_a_minutes_counts_alone(server, agent, rule):
    await rule("pay", per_day=100)
    await rule("checkout", per_minute=1)

    server.issuer_is_down = True

    assert "cannot be used just now" in await agent.says("pay")
    assert [await agent.runs("checkout") for _ in range(2)] == [True, False]


async def test_a_days_count_outlasts_a_rule_that_is_replaced_by_one_with_another_number(world, agent, rule):
    first = await rule("pay", per_day=3)
    assert await agent.runs("pay")
    await rule("pay", per_day=2)
    assert await agent.runs("pay")

    world.manage(tool_rules.remove, first)
    await agent.server.settle()

    assert "limit of 2 a day" in await agent.says("pay")
