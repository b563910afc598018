import pytest


@pytest.fixture
def root(world):
    return world.add_user("root", role="admin")


@pytest.fixture
def api(world):
    return world.api()
