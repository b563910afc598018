"""Daily limits beside approvals, other limits and `apply`; and values that only look harmless."""

import pytest

from tests.support.approvals import decide
from tests.support.guarded import bearer
from tests.support.tools import add_rule


@pytest.mark.parametrize(("remember", "later_steps_run"), [("", True), ("yes", False)])
async def test_the_steps_of_a_call_count_once_unless_they_could_be_repeated(
    server, agent, rule, alice, remember, later_steps_run
):
    await rule("pay", "ask", per_day=1, remember="1h")
    agent.capabilities = {}
    await decide(alice, await agent.asks("pay"), remember=remember)
    server.answer = {"result": {"resultType": "input_required", "requestState": "theirs"}}
    state = (await agent.send("pay"))["result"]["requestState"]

    assert await agent.runs("pay", requestState=state) == later_steps_run
    assert "limit of 1 a day" in await agent.says("pay")


async def test_a_call_past_its_daily_limit_does_not_count_for_the_minute(agent, rule):
    await rule("pay", per_day=1)
    await rule("*", per_minute=2)

    assert [await agent.runs(name) for name in ("pay", "pay", "pay", "checkout")] == [True, False, False, True]


async def test_no_call_goes_uncounted_while_a_daily_limit_is_replaced(cli, agent, rule, tmp_path, time):
    await rule("pay", per_day=1)
    assert await agent.runs("pay")
    (tmp_path / "all.toml").write_text(cli("export").replace("per_day = 1", "per_day = 2"))

    cli("apply", tmp_path / "all.toml", "--prune")

    assert sum([await agent.runs("pay") for _ in range(5)]) == 1


@pytest.mark.parametrize("condition", ["base_branch = main", "base_branch like ma*"])
async def test_an_empty_value_is_in_doubt_as_a_missing_one_is(agent, rule, condition):
    await rule("create_branch", "deny", when=[condition])

    assert "is empty" in await agent.says("create_branch", {"base_branch": ""})
    assert await agent.runs("create_branch", {"base_branch": "other"})


async def test_a_star_does_not_allow_a_list_of_values(agent, rule):
    await rule("pay", "deny", unless=["to like *@example.com"])

    assert await agent.runs("pay", {"to": "bob@example.com"})
    for separator in ",;":
        assert not await agent.runs("pay", {"to": f"eve@other.test{separator}bob@example.com"})


async def test_the_model_is_told_what_keeps_a_path_from_being_plain(agent, rule):
    await rule("read_file", "deny", unless=["path under /public"])

    assert "expand or resolve its '$s'" in await agent.says("read_file", {"path": "/public/$slug.tsx"})


async def test_a_guard_that_knows_no_prefixes_is_sent_rules_that_mean_the_same_or_less(world):
    for pattern, verdict in (
        ("tool:pay*", "deny"),
        ("tool:class:read", "ask"),
        ("prompt:a", "allow"),
        ("prompt:b", "deny"),
    ):
        add_rule(world, pattern, verdict)

    sent = (await world.http.post("/tool-rules", headers=bearer(world.resource_secret))).json()["rules"]

    assert {rule["pattern"] for rule in sent} == {"pay*", "class?read", "prompt:b"}
