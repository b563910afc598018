import pytest

from authsrv.server.core.db.models import User
from authsrv.server.manage.people import providers
from authsrv.server.manage.people.providers import NewProvider
from tests.support.scim import Directory
from tests.support.upstream import CLIENT_ID, SECRET, Upstream, put, stranger
from tests.support.world import RESOURCE

BOB = {"sub": "b1", "email": "bob@corp.test", "email_verified": True}
NAME = "bob@corp.test"


@pytest.fixture
def provider(world, stack):
    def add(name="corp", idp=None, **options):
        idp = idp or Upstream(stack)
        options = {"join_domains": ["corp.test"], "allow_private": True, "client_secret": SECRET} | options
        put(world, providers, NewProvider(name, CLIENT_ID, issuer=idp.issuer, **options))
        return idp

    return add


@pytest.fixture
def corp(provider):
    return provider()


@pytest.fixture
async def directory(world, corp):
    return await Directory.of(world, "corp")


@pytest.fixture
def bob(world):
    return stranger(world)


@pytest.fixture
async def bob_id(directory, corp, bob):
    user_id = await directory.add_user()
    await corp.sign_in(bob, "corp", **BOB)
    return user_id


async def push_again(directory, group_id, *member_ids, **changes):
    assert (await directory.http.delete(f"/Groups/{group_id}")).status_code == 204
    return await directory.add_group("Interns", *member_ids, **changes)


def verdict(cli, user, tool):
    return cli("tool", "test", RESOURCE, tool, "--user", user, "--json")["verdict"]


def users_by_name(world):
    return {user.name: user for user in world.rows(User)}


async def last_attempt(world):
    api = world.api()
    found = (await api.get("/attempts")).json()["items"][0]
    return (await api.get(f"/attempts/{found['id']}")).json()
