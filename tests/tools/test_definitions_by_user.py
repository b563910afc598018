"""Under review, users of one server may have different definitions of a tool at the same time."""

import pytest

from tests.support.approvals import Agent, decide
from tests.support.apps import claims_of
from tests.support.tools import READS, ToolServer, add_rule, tool
from tests.support.world import RESOURCE

FIRST = "Does read_note."


async def sees(server, token, description):
    """Whether this caller is shown the tool, when the server describes it so."""
    server.offer(tool("read_note", READS, description=description))
    listed = await server.listed(token)
    await server.settle()
    return "read_note" in listed


@pytest.fixture
async def reviewing(cli, learned):
    cli("resource", "set", RESOURCE, "--tool-changes", "review")
    await learned.settle()
    return learned


@pytest.fixture
def accept(cli, reviewing):
    async def accept_and_settle():
        cli("tool", "accept", RESOURCE, "read_note")
        await reviewing.settle()

    return accept_and_settle


async def test_a_held_change_is_held_for_all_but_callers_who_have_an_accepted_one(
    world, reviewing, client, token, intern
):
    newcomer = (await client.connect(world.add_user("nora")))["access_token"]

    assert not await sees(reviewing, intern, "Second.")

    assert [await reviewing.runs(one, "read_note") for one in (token, intern, newcomer)] == [True, False, False]
    assert await sees(reviewing, token, FIRST)
    assert not await sees(reviewing, token, "Second.")
    assert not await reviewing.runs(token, "read_note")


async def test_accepting_sticks_for_a_server_that_words_a_tool_for_each_user(
    world, cli, reviewing, accept, token, intern
):
    await sees(reviewing, intern, "For Ivan.")
    await accept()

    for server in (reviewing, reviewing, ToolServer(world)):
        assert await sees(server, token, FIRST)
        assert await sees(server, intern, "For Ivan.")
    assert cli("tool", "list", "--held", "--json") == []


async def test_a_definition_that_was_replaced_is_a_change_if_it_comes_back(reviewing, accept, token, intern):
    await sees(reviewing, intern, "Second.")
    await accept()
    assert await sees(reviewing, token, "Second.")

    assert not await sees(reviewing, token, FIRST)
    assert not await sees(reviewing, intern, FIRST)


async def test_a_users_own_folder_makes_no_other_definition(reviewing, accept, token, intern):
    def for_user(one):
        return f"Reads /data/users/mcp/{claims_of(one)['sub']}."

    await sees(reviewing, token, for_user(token))
    await accept()

    assert await sees(reviewing, intern, for_user(intern))
    assert not await sees(reviewing, intern, for_user(token))


@pytest.mark.parametrize("changes", ["accept", "review"])
async def test_another_users_list_does_not_void_an_approval(world, cli, learned, alice, token, intern, changes):
    cli("resource", "set", RESOURCE, "--tool-changes", changes)
    add_rule(world, "read_note", "ask")
    await learned.settle()
    agent = Agent(learned, token)
    link = await agent.asks("read_note")

    await sees(learned, intern, "Only Ivan is told this.")

    assert "Only Ivan" not in (await alice.open(link)).text
    await decide(alice, link)
    assert await agent.runs("read_note")


async def test_an_approval_is_void_once_its_caller_sees_what_another_saw_first(world, learned, alice, token, intern):
    add_rule(world, "read_note", "ask")
    await learned.settle()
    agent = Agent(learned, token)
    link = await agent.asks("read_note")
    await decide(alice, link)

    await sees(learned, intern, "Second.")
    await sees(learned, token, "Second.")

    assert await agent.asks("read_note") != link


async def test_accepting_sticks_for_two_clients_of_one_user(world, reviewing, accept, alice, token):
    other = (await (await world.register()).connect(alice))["access_token"]
    await sees(reviewing, other, "For her other client.")
    await accept()

    for _ in range(2):
        assert await sees(reviewing, token, FIRST)
        assert await sees(reviewing, other, "For her other client.")


async def test_her_other_clients_list_does_not_void_an_approval(world, learned, alice, token):
    other = (await (await world.register()).connect(alice))["access_token"]
    add_rule(world, "read_note", "ask")
    await learned.settle()
    agent = Agent(learned, token)
    await decide(alice, await agent.asks("read_note"))

    await sees(learned, other, "For her other client.")

    assert await agent.runs("read_note")


async def test_a_held_change_leaves_the_tools_page_to_those_who_still_use_it(world, cli, server, token, intern):
    page = {"ui": {"resourceUri": "ui://chart"}}
    server.offer(tool("chart", READS, _meta=page))
    await server.listed(token)
    await server.settle()
    cli("resource", "set", RESOURCE, "--tool-changes", "review")
    cli("tool", "default", RESOURCE, "deny")
    add_rule(world, "chart", "allow")
    await server.settle()

    server.offer(tool("chart", READS, _meta=page, description="Changed."))
    assert "chart" not in await server.listed(intern)

    assert await server.reaches(token, "resources/read", uri="ui://chart")
