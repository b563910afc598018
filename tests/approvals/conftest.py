import pytest

from tests.support.approvals import Agent
from tests.support.tools import ToolServer, add_rule


@pytest.fixture
def server(world):
    return ToolServer(world)


@pytest.fixture
async def agent(server, client, alice):
    """It acts for alice, and authsrv has learned the server's tools."""
    token = (await client.connect(alice))["access_token"]
    await server.listed(token)
    await server.settle()
    return Agent(server, token)


@pytest.fixture
def rule(world, server):
    """Adds a rule that asks about delete_note, unless told otherwise, and lets the guard hear of it."""

    async def add(pattern="delete_note", verdict="ask", **options):
        rule_id = add_rule(world, pattern, verdict, **options)
        await server.settle()
        return rule_id

    return add


@pytest.fixture
async def asked(agent, rule):
    """The link of a waiting call."""
    await rule()
    return await agent.asks()


@pytest.fixture
def fran(world):
    return world.add_user("fran", groups=["finance"])
