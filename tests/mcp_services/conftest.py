import pytest

from tests.support.console import post
from tests.support.vendor import MCP, Proxied, Vendor
from tests.support.world import RESOURCE


@pytest.fixture
def vendor(world):
    return Vendor(world)


@pytest.fixture
def add(api):
    """Tries to add the service, and returns the API's response."""
    return lambda **fields: api.post(
        "/services", json={"name": "tracker", "mcp": MCP, "resources": [RESOURCE]} | fields
    )


@pytest.fixture
async def tracker(api, vendor):
    await post(api, "services", name="tracker", mcp=MCP, resources=[RESOURCE])
    return vendor


@pytest.fixture
def proxied(world, tracker, monkeypatch):
    return Proxied(world, tracker, monkeypatch)


@pytest.fixture
async def tokens(tracker, client, alice):
    return await tracker.connect(client, alice)
