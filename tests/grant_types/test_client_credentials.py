import json

import pytest
from joserfc.jwk import ECKey

from authsrv.protocol.oauth.jwt import OVERTIME
from authsrv.server.core.db.models import Grant, User
from authsrv.server.manage.apps import clients
from authsrv.server.manage.records import grants
from authsrv.server.manage.servers import resources
from tests.support.apps import claims_of, refusal
from tests.support.world import ISSUER, RESOURCE

MACHINE = ["--grant", "client_credentials"]
GIVEN = ["--resource", RESOURCE, "--scope", "notes:read"]


@pytest.fixture
def machine(world, cli):
    def add(*flags):
        added = cli("client", "add", "Robot", *MACHINE, *flags, "--json")
        return world.client(added["client_id"], added["client_secret"])

    return add


def ask(client, **changes):
    return client.post("/token", **{"grant_type": "client_credentials", "resource": RESOURCE} | changes)


async def test_a_machine_gets_tokens_as_itself_under_one_shared_grant(world, machine, guarded, time):
    client = machine(*GIVEN)
    site = guarded()
    replies = [await ask(client), await ask(client), await ask(client, resource=None, scope="notes:read notes:write x")]
    replies.append(await ask(client, auth=(client.id, client.secret), client_secret=None))

    claims = [claims_of(reply.json()["access_token"]) for reply in replies]
    assert {(one["sub"], one["aud"], one["scope"]) for one in claims} == {(client.id, RESOURCE, "notes:read")}
    assert len({one["jti"] for one in claims}) == 4
    assert len(world.rows(Grant)) == 1
    assert "refresh_token" not in replies[0].json()
    assert client.id not in [user.id for user in world.rows(User)]
    assert (await site.call(replies[0].json()["access_token"])).status_code == 200
    assert site.reached[0].caller.username is None
    assert "machine" in (await world.add_user("root", role="admin").open("/admin/grants")).text


async def test_it_gets_nothing_that_an_admin_has_not_named(world, machine, client):
    world.add_resource("https://b.test")
    given = machine(*GIVEN)

    assert refusal(await ask(machine())) == (400, "invalid_target")
    assert refusal(await ask(machine("--resource", RESOURCE))) == (400, "invalid_scope")
    assert refusal(await ask(given, scope="notes:write")) == (400, "invalid_scope")
    assert refusal(await ask(given, resource="https://b.test")) == (400, "invalid_target")
    assert (await ask(given)).status_code == 200
    assert refusal(await ask(given, client_secret="wrong")) == (401, "invalid_client")
    assert refusal(await ask(client)) == refusal(await ask(world.add_client())) == (400, "unauthorized_client")


@pytest.mark.parametrize("by_uri", [False, True])
async def test_a_machine_with_a_key_must_address_the_issuer(world, machine, tmp_path, by_uri):
    key = ECKey.generate_key("P-256", {"kid": "k"})
    (tmp_path / "keys.json").write_text(json.dumps(jwks := {"keys": [key.as_dict(private=False)]}))
    world.hosts.serve("https://robot.test/keys", jwks)
    client = machine(
        *GIVEN, *(["--jwks-uri", "https://robot.test/keys"] if by_uri else ["--jwks", tmp_path / "keys.json"])
    )
    assertion = client.assertion(key)

    assert [(await ask(client, **assertion)).status_code for _ in range(2)] == [200, 401]
    assert (await ask(client, **client.assertion(key, aud=f"{ISSUER}/token"))).status_code == 401
    assert client.secret is None
    assert len(world.rows(Grant)) == 1


@pytest.mark.parametrize(
    ("withdraw", "status"),
    [
        (lambda world, client: world.manage(clients.disable, client.id), 400),
        (lambda world, client: world.add_rule(client.id, "deny"), 400),
        (lambda world, client: world.manage(resources.remove, RESOURCE), 400),
        (lambda world, client: world.manage(grants.revoke, grants.Which(client=client.id)), 200),
    ],
)
async def test_a_withdrawal_ends_its_tokens(world, machine, guarded, time, withdraw, status):
    client = machine(*GIVEN)
    site = guarded()
    token = (await ask(client)).json()["access_token"]

    withdraw(world, client)

    assert (await ask(client)).status_code == status
    assert (await site.call(token)).status_code == 401


async def test_a_machines_token_writes_nothing_while_its_grant_covers_it(world, machine, time):
    client = machine(*GIVEN)
    await ask(client)
    stored = world.dump()

    time.advance(30)
    with world.instance.database.transaction() as db:  # On SQLite, a request that wrote would wait for this.
        db.connection()
        assert (await ask(client)).status_code == 200
    assert world.dump() == stored

    time.advance(300)
    token = (await ask(client)).json()["access_token"]
    world.manage(clients.disable, client.id)
    [entry] = (await world.http.get("/revocations")).json()["revoked"]
    assert entry["expires_at"] > claims_of(token)["exp"] + OVERTIME
