from urllib.parse import quote

import pytest

from tests.support.apps import refusal
from tests.support.world import RESOURCE

INACTIVE = {"active": False}


@pytest.mark.parametrize("hint", [None, "access_token", "refresh_token", "nonsense"])
async def test_revoking_a_refresh_token_takes_its_access_tokens_along(world, client, alice, hint):
    tokens = await client.connect(alice)

    assert (await client.post("/revoke", token=tokens["refresh_token"], token_type_hint=hint)).status_code == 200

    assert refusal(await client.refresh(tokens)) == (400, "invalid_grant")
    assert await world.introspect(tokens["access_token"]) == INACTIVE


async def test_revoking_an_access_token_leaves_the_grant(world, client, alice):
    tokens = await client.connect(alice)

    await client.post("/revoke", token=tokens["access_token"])

    assert await world.introspect(tokens["access_token"]) == INACTIVE
    assert (await world.introspect((await client.refresh(tokens)).json()["access_token"]))["active"]


async def test_an_unknown_token_is_no_error_and_a_foreign_one_is_untouched(world, client, alice):
    tokens = await client.connect(alice)
    other = await world.register()

    assert (await client.post("/revoke", token="unknown")).status_code == 200
    assert refusal(await client.post("/revoke")) == (400, "invalid_request")
    for name in ("access_token", "refresh_token"):
        assert refusal(await other.post("/revoke", token=tokens[name])) == (400, "invalid_grant")
    assert (await world.introspect(tokens["access_token"]))["active"]


async def test_a_resource_introspects_with_its_secret_sent_in_any_usual_way(world, client, alice):
    form = {"token": (await client.connect(alice))["access_token"]}
    secret = world.resource_secret

    for options in (
        {"data": form, "auth": (quote(RESOURCE, safe=""), secret)},
        {"data": form, "auth": (RESOURCE, secret)},
        {"data": form | {"client_id": RESOURCE, "client_secret": secret}},
    ):
        reply = (await world.http.post("/introspect", **options)).json()
        assert reply.items() >= {"active": True, "aud": RESOURCE, "username": "alice", "scope": "notes:read"}.items()
    for auth in (None, (RESOURCE, secret + "x"), ("https://b.test", secret), (client.id, "")):
        assert refusal(await world.http.post("/introspect", data=form, auth=auth)) == (401, "invalid_client")


async def test_callers_see_only_their_own_live_tokens(world, alice, time):
    client = world.add_client()
    other = world.add_client()
    tokens = await client.connect(alice)

    for token in (tokens["access_token"], tokens["refresh_token"]):
        assert (await client.post("/introspect", token=token)).json()["active"]
        assert (await other.post("/introspect", token=token)).json() == INACTIVE
    assert await world.introspect(tokens["access_token"], world.add_resource("https://b.test")) == INACTIVE
    assert await world.introspect(tokens["refresh_token"]) == INACTIVE
    time.advance(901)
    assert await world.introspect(tokens["access_token"]) == INACTIVE
    assert (await client.post("/introspect", token=tokens["access_token"])).json() == INACTIVE
