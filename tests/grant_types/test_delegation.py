"""Token exchange, and personal access tokens."""

import pytest
from starlette.responses import JSONResponse

from authsrv.guard import ExchangeError, exchange_token
from authsrv.server.manage.people import users
from authsrv.server.manage.servers import resources
from tests.support.agents import FRONT, exchange, personal_token
from tests.support.apps import claims_of, refusal
from tests.support.guarded import call
from tests.support.world import DAY, RESOURCE


@pytest.fixture
def front(world):
    return world.add_resource(FRONT, exchanges={RESOURCE: ["notes:read"]})


@pytest.fixture
async def tokens(front, client, alice):
    return await client.connect(alice, resource=FRONT)


async def test_the_new_token_names_the_chain_and_never_outlives_the_old(world, front, tokens, client, alice, time):
    assert RESOURCE in (await alice.get(client.authorization_url(resource=FRONT))).text
    world.manage(resources.change, RESOURCE, exchanges={FRONT: []}, default_verdict="deny")
    time.advance(600)

    chain = [tokens]
    for secret, target in ((front, RESOURCE), (world.resource_secret, FRONT), (front, RESOURCE)):
        chain.append((await exchange(world, secret, chain[-1]["access_token"], target)).json())

    first = claims_of(tokens["access_token"])
    last = claims_of(chain[-1]["access_token"])
    assert last["act"] == {"sub": FRONT, "act": {"sub": RESOURCE, "act": {"sub": FRONT}}}
    assert [last[name] for name in ("sub", "client_id", "exp")] == [first[name] for name in ("sub", "client_id", "exp")]
    assert chain[1]["issued_token_type"].endswith("access_token")
    assert "refresh_token" not in chain[1]
    assert refusal(await exchange(world, world.resource_secret, chain[-1]["access_token"], FRONT)) == (
        400,
        "invalid_request",
    )


async def test_only_what_is_listed_is_exchanged_and_only_by_the_tokens_own_server(world, front, tokens, client, alice):
    token = tokens["access_token"]
    elsewhere = (await client.connect(alice))["access_token"]

    assert refusal(await exchange(world, "authsrv_rs_wrong", token)) == (401, "invalid_client")
    assert refusal(await exchange(world, front, token, scope="notes:write")) == (400, "invalid_scope")
    assert refusal(await exchange(world, world.resource_secret, elsewhere, FRONT)) == (400, "invalid_target")
    for subject in (elsewhere, tokens["refresh_token"], "x"):
        assert refusal(await exchange(world, front, subject)) == (400, "invalid_request")
    assert refusal(await exchange(world, front, token, resource=None)) == (400, "invalid_request")
    assert "aud claim" in str(await world.steps())


@pytest.mark.parametrize("how", ["refresh_token", "access_token", "unlisted", "first server removed"])
async def test_the_new_token_dies_with_the_old(world, front, tokens, client, how):
    new = (await exchange(world, front, tokens["access_token"])).json()["access_token"]

    if how in tokens:
        await client.post("/revoke", token=tokens[how])
    elif how == "unlisted":
        world.manage(resources.change, FRONT, exchanges={})
    else:
        world.manage(resources.remove, FRONT)

    assert claims_of(new)["gid"] in (await world.http.get("/revocations")).text
    assert not (await exchange(world, front, tokens["access_token"])).is_success


async def test_the_guard_exchanges_in_one_cached_call(world, front, tokens, guarded, time):
    async def tool(scope, receive, send):
        try:
            said = await exchange_token(RESOURCE)
        except ExchangeError as error:
            said = str(error)
        await JSONResponse(said)(scope, receive, send)

    site = guarded(tool, resource=FRONT, scopes=[], secret=front)
    got = {(await site.call(tokens["access_token"])).json() for _ in range(3)}
    assert [claims_of(one)["aud"] for one in got] == [RESOURCE]
    assert site.asked.count("/token") == 1

    world.manage(resources.change, FRONT, exchanges={})
    time.advance(2)
    assert "may not exchange" in (await site.call(tokens["access_token"])).json()


async def test_a_personal_token_is_off_until_allowed_and_is_shown_once(world, alice, guarded, time):
    assert "Personal access tokens" not in (await alice.open("/account")).text
    assert (await alice.get(f"/account/tokens?resource={RESOURCE}")).status == 404
    assert "within a year" in await personal_token(world, alice, expires="400d")

    token = await personal_token(world, alice, expires="90d")
    site = guarded(tools={"write": ["notes:write"]})

    assert token not in world.dump() + (await alice.get("/account")).text
    assert [(await site.call(token, call(tool))).status_code for tool in ("read", "read", "write")] == [200, 200, 403]
    assert site.reached[0].caller.username == "alice"
    assert site.asked.count("/token") == 1
    assert (await world.introspect(token))["username"] == "alice"
    world.add_resource(FRONT)
    assert (await guarded(resource=FRONT, scopes=[]).call(token)).status_code == 401
    assert (await site.call(token[:-1] + "!")).status_code == 401
    time.advance(89 * DAY)
    assert (await site.call(token)).status_code == 200
    time.advance(2 * DAY)
    assert "has expired" in (await site.call(token)).text


@pytest.mark.parametrize(("how", "status"), [("revoked", 401), ("turned off", 401), ("unrelated group lost", 200)])
async def test_a_personal_token_is_revoked_like_any_grant(world, alice, guarded, time, how, status):
    world.manage(users.join, "alice", ["chess"])
    token = await personal_token(world, alice)
    site = guarded()
    assert (await site.call(token)).status_code == 200

    if how == "revoked":
        await alice.submit(await alice.get("/account"), "/tokens/revoke")
    elif how == "turned off":
        world.manage(resources.change, RESOURCE, personal_tokens=False)
    else:
        world.manage(users.leave, "alice", ["chess"])
    time.advance(2)

    assert (await site.call(token)).status_code == status
    assert site.reached[-1].caller.groups == ([] if status == 200 else ["chess"])
