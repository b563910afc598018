import pytest

from tests.support.tools import ToolServer


@pytest.fixture
def server(world):
    return ToolServer(world)


@pytest.fixture
async def token(client, alice):
    return (await client.connect(alice))["access_token"]


@pytest.fixture
async def intern(world, client):
    """The token of a user in the group `interns`."""
    return (await client.connect(world.add_user("ivan", groups=["interns"])))["access_token"]


@pytest.fixture
async def learned(server, token):
    """The server, once authsrv has learned its tools."""
    await server.listed(token)
    await server.settle()
    return server
