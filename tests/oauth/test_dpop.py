"""DPoP (RFC 9449): tokens that are bound to a key."""

import pytest

from authsrv.server.manage.servers import resources
from tests.support.agents import new_key, proof
from tests.support.apps import claims_of, refusal
from tests.support.guarded import PING, challenge
from tests.support.world import ISSUER, RESOURCE

TOKEN_URL = f"{ISSUER}/token"
KEY = new_key()
BAD_PROOFS = [
    {"htm": "GET"},
    {"htu": "https://other.test/token"},
    {"iat": 1},
    {"iat": 2**40},
    {"iat": "now"},
    {"jti": None},
    {"header": {"typ": "JWT"}},
    {"header": {"jwk": new_key().as_dict(private=False)}},
    {"header": {"jwk": KEY.as_dict(private=True)}},
]


@pytest.fixture
async def bound(client, alice):
    return (await client.redeem(await alice.approve(client.authorization_url()), headers=proof(KEY, TOKEN_URL))).json()


def call(server, token, headers):
    return server.http.post("/mcp", json=PING, headers={"authorization": f"DPoP {token}"} | headers)


async def test_a_bound_token_works_only_with_a_new_proof_by_its_key(world, bound, guarded, client, alice):
    server = guarded()
    token = bound["access_token"]
    good = proof(KEY, f"{RESOURCE}?x=1", token=token)
    assert bound["token_type"] == "DPoP"
    assert (await call(server, token, good)).status_code == 200

    assert refusal(await call(server, token, good)) == (401, "invalid_dpop_proof")  # A replay.
    assert refusal(await call(server, token, {})) == (401, "invalid_dpop_proof")
    for changes in [*BAD_PROOFS, {"ath": None}, {"ath": "x"}]:
        answer = await call(server, token, proof(KEY, RESOURCE, token=token, **changes))
        assert refusal(answer) == (401, "invalid_dpop_proof"), changes
    assert answer.headers["www-authenticate"].startswith("DPoP ")
    assert challenge(answer).keys() >= {"algs", "resource_metadata", "scope"}
    assert refusal(await server.call(token)) == (401, "invalid_token")
    assert refusal(await call(server, token, proof(new_key(), RESOURCE, token=token))) == (401, "invalid_token")
    plain = (await client.connect(alice))["access_token"]
    assert refusal(await call(server, plain, proof(KEY, RESOURCE, token=plain))) == (401, "invalid_token")
    assert len(server.reached) == 1
    assert (await world.introspect(token))["cnf"] == {"jkt": KEY.thumbprint()}


async def test_a_guard_that_is_full_of_proofs_forgets_none_and_refuses_the_flooder(
    world, bound, guarded, client, time, monkeypatch
):
    monkeypatch.setattr("authsrv.guard.http.dpop.MAX_SPENT_PROOFS", 6)
    server = guarded()
    token = bound["access_token"]
    code = await world.add_user("bob").approve(client.authorization_url())
    bobs = (await client.redeem(code, headers=proof(KEY, TOKEN_URL))).json()["access_token"]
    proofs = [proof(KEY, RESOURCE, token=token) for _ in range(7)]

    flood = [(await call(server, token, one)).status_code for one in proofs]

    assert (await call(server, token, proofs[0])).status_code == 401
    assert flood == [200] * 3 + [429] * 4
    assert (await call(server, bobs, proof(KEY, RESOURCE, token=bobs))).status_code == 200
    time.advance(305)
    assert (await call(server, token, proof(KEY, RESOURCE, token=token))).status_code == 200


async def test_a_public_clients_refresh_token_is_bound_too(client, bound):
    for changes in BAD_PROOFS:
        answer = await client.refresh(bound, headers=proof(KEY, TOKEN_URL, **changes))
        assert refusal(answer) == (400, "invalid_dpop_proof"), changes
    assert refusal(await client.refresh(bound)) == (400, "invalid_dpop_proof")
    assert refusal(await client.refresh(bound, headers=proof(new_key(), TOKEN_URL))) == (400, "invalid_grant")

    good = proof(KEY, TOKEN_URL)
    assert [(await client.refresh(bound, headers=good)).status_code for _ in range(2)] == [200, 400]


async def test_dpop_jkt_binds_the_code_and_a_client_with_a_secret_may_then_change_its_key(world, alice):
    client = world.add_client()
    other = new_key()
    code = await alice.approve(client.authorization_url(dpop_jkt=KEY.thumbprint(), scope="openid"))

    assert (await client.redeem(code)).status_code == 400
    assert (await client.redeem(code, headers=proof(other, TOKEN_URL))).status_code == 400
    tokens = (await client.redeem(code, headers=proof(KEY, TOKEN_URL))).json()
    token = (await client.refresh(tokens, headers=proof(other, TOKEN_URL))).json()["access_token"]

    assert claims_of(token)["cnf"] == {"jkt": other.thumbprint()}
    headers = {"authorization": f"DPoP {token}"} | proof(other, f"{ISSUER}/userinfo", "GET", token)
    assert (await world.http.get("/userinfo", headers=headers)).status_code == 200
    assert (await world.http.get("/userinfo", headers=headers)).status_code == 401  # A replay.
    assert (await world.http.get("/userinfo", headers={"authorization": f"Bearer {token}"})).status_code == 401


async def test_it_can_be_required_of_a_client_or_for_a_resource(world, client, alice, guarded):
    strict = await world.register(dpop_bound_access_tokens=True)
    assert refusal(await strict.redeem(await alice.approve(strict.authorization_url()))) == (400, "invalid_dpop_proof")
    tokens = await client.connect(alice)
    server = guarded(require_dpop=True)
    answer = await server.call(tokens["access_token"])
    assert answer.status_code == 401
    assert answer.headers["www-authenticate"][:5] == "DPoP "
    metadata = (await server.http.get("/.well-known/oauth-protected-resource/mcp")).json()
    assert metadata["dpop_bound_access_tokens_required"]

    world.manage(resources.change, RESOURCE, require_dpop=True)

    assert not (await world.introspect(tokens["access_token"]))["active"]
    assert refusal(await client.refresh(tokens)) == (400, "invalid_dpop_proof")
    assert (await client.refresh(tokens, headers=proof(KEY, TOKEN_URL))).status_code == 200


async def test_a_nonce_is_demanded_and_expires(start, time):
    world = await start(dpop_nonces=True)
    machine = world.add_client(grants=["client_credentials"], resources=[RESOURCE], scopes=["notes:read"])

    def ask(**claims):
        return machine.post("/token", grant_type="client_credentials", headers=proof(KEY, TOKEN_URL, **claims))

    first = await ask()
    assert refusal(first) == (400, "use_dpop_nonce")
    assert (await ask(nonce=first.headers["dpop-nonce"])).json()["token_type"] == "DPoP"
    assert (await machine.post("/token", grant_type="client_credentials")).json()["token_type"] == "Bearer"
    time.advance(601)
    assert refusal(await ask(nonce=first.headers["dpop-nonce"])) == (400, "use_dpop_nonce")
