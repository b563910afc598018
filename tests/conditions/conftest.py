import pytest

from tests.support.approvals import Agent
from tests.support.tools import READS, ToolServer, add_rule, tool

TEXT = {"type": "string"}
TEXTS = {"type": "array", "items": TEXT}


def takes(name, annotations=None, **properties):
    return tool(name, annotations, inputSchema={"type": "object", "properties": properties})


TOOLS = [
    takes("read_file", READS, path=TEXT, head={"type": "number"}),
    takes("read_files", READS, paths=TEXTS),
    takes("move_file", source=TEXT, destination=TEXT),
    takes("list_roots", READS),
    takes("checkout", branch_name=TEXT, force={"type": "boolean"}),
    takes("create_branch", branch_name=TEXT, base_branch=TEXT),
    takes("pay", amount={"type": "number"}, to=TEXT, memo=TEXT),
]


@pytest.fixture
def server(world):
    server = ToolServer(world)
    server.tools.clear()
    server.offer(*TOOLS)
    return server


@pytest.fixture
async def agent(server, client, alice):
    """It acts for alice, and authsrv has learned the server's tools."""
    token = (await client.connect(alice))["access_token"]
    await server.listed(token)
    await server.settle()
    return Agent(server, token)


@pytest.fixture
def rule(world, server, agent):
    """Adds a rule, and lets the guard hear of it."""

    async def add(pattern, verdict=None, **options):
        rule_id = add_rule(world, pattern, verdict, **options)
        await server.settle()
        return rule_id

    return add
