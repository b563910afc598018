"""Tool rules that hold on every resource, and rules for single users."""

import pytest

from tests.support.console import do, post
from tests.support.guarded import bearer
from tests.support.tools import add_rule
from tests.support.world import RESOURCE

pytestmark = pytest.mark.sql


async def test_a_rule_for_all_holds_here_and_on_a_later_resource(cli, learned, token, intern):
    rule = cli("tool", "rule", "add", "ALL", "class:write", "--verdict", "deny", "--group", "interns", "--json")
    cli("resource", "add", "https://later.test/mcp")
    await learned.settle()

    assert await learned.listed(intern) == ["read_note"]
    assert await learned.runs(token, "delete_note")
    assert cli("tool", "test", "later", "wipe", "--user", "ivan", "--json")["verdict"] == "deny"
    assert [one["resource"] for one in cli("tool", "rule", "list", "later", "--json")] == ["all"]
    assert [one["short_name"] for one in cli("resource", "list", "--json")] == ["later", "notes"]
    cli("tool", "rule", "remove", rule["id"])
    await learned.settle()
    assert await learned.runs(intern, "delete_note")


async def test_joining_a_group_that_it_names_ends_the_tokens_of_a_later_resource(world, cli, client, alice, learned):
    cli("tool", "rule", "add", "all", "*", "--verdict", "deny", "--group", "interns")
    secret = world.add_resource("https://later.test/mcp")
    token = (await client.connect(alice, resource="https://later.test/mcp"))["access_token"]

    cli("user", "join", "alice", "interns")

    assert (await world.introspect(token, secret))["active"] is False


async def test_it_names_each_server_that_it_would_stop_and_needs_confirming(world, cli, learned, root):
    world.add_resource("https://silent.test/mcp")
    adding = ["tool", "rule", "add", "all", "wipe", "--verdict", "deny"]

    refused = cli.fails(*adding)

    assert "This stops https://silent.test/mcp" in refused
    assert RESOURCE not in refused
    assert cli("tool", "rule", "list", "--json") == []
    assert "All MCP servers" in (await do(root, "tool-rules", url="all", pattern="wipe", verdict="deny")).text
    cli(*adding[:4], "erase", "--verdict", "deny")


async def test_a_rule_for_a_user_follows_their_account(world, cli, api, learned, token, intern):
    cli("tool", "rule", "add", "notes", "delete_*", "--verdict", "deny", "--user", " Alice ")
    await learned.settle()

    assert await learned.runs(intern, "delete_note")
    assert not await learned.runs(token, "delete_note")
    assert await learned.runs(intern, "delete_note")
    assert "for the user alice" in cli("tool", "test", "notes", "delete_note", "--user", "alice")
    assert 'users = [\n    "alice",' in cli("export")
    assert "no user" in cli.fails("tool", "rule", "add", "notes", "a", "--verdict", "deny", "--user", "nobody")

    cli("user", "remove", "alice")
    await post(api, "configuration/apply", toml=cli("export"), prune=True)
    await learned.settle()
    assert await learned.runs(intern, "delete_note")


async def test_a_rule_that_asks_one_user_asks_nobody_else(world, learned, token, intern):
    add_rule(world, "add_note", "ask", users=["alice"])
    await learned.settle()

    assert "approval" in await learned.refusal(token, "add_note")
    assert await learned.runs(intern, "add_note")


async def test_a_guard_that_cannot_tell_users_apart_allows_nothing_more(world):
    for pattern, verdict, limit in (("a", "allow", None), ("b", "ask", None), ("c", "deny", None), ("d", "allow", 5)):
        add_rule(world, pattern, verdict, users=["alice"], per_minute=limit)

    rules = (await world.http.post("/tool-rules", headers=bearer(world.resource_secret))).json()["rules"]

    assert [(rule["pattern"], rule.get("verdict")) for rule in rules] == [("b", "deny"), ("c", "deny"), ("d", None)]
