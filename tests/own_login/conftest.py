import pytest

from tests.support.own_login import Shop


@pytest.fixture
def shop(world):
    return Shop(world)


@pytest.fixture
def ann(world):
    """A browser. Who signs in with it is up to the app."""
    return world.person("ann")


@pytest.fixture
def url(shop, client):
    return shop.authorization_url(client)
