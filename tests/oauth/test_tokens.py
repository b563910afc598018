import pytest
from joserfc import jwt
from joserfc.jwk import KeySet
from sqlalchemy import update

from authsrv.server.core.db.models import Client, User
from authsrv.server.manage.apps import clients
from authsrv.server.manage.people import users
from authsrv.server.manage.servers import resources
from tests.support.apps import refusal
from tests.support.world import ISSUER, RESOURCE


async def test_the_access_token_is_a_short_lived_jwt_for_one_resource(world, client):
    bob = world.add_user("Bob", groups=["Eng"])
    response = await client.redeem(await bob.approve(client.authorization_url()))

    reply = response.json()
    token = jwt.decode(reply["access_token"], KeySet.import_key_set((await world.http.get("/jwks")).json()))
    assert response.headers["cache-control"] == "no-store"
    assert reply["token_type"] == "Bearer"
    assert reply["expires_in"] == 900
    assert token.header["typ"] == "at+jwt"
    expected = {"iss": ISSUER, "aud": RESOURCE, "client_id": client.id, "scope": "notes:read"}
    assert token.claims.items() >= (expected | {"username": "Bob", "groups": ["eng"]}).items()
    assert token.claims["exp"] - token.claims["iat"] == 900
    assert token.claims["sub"] in [user.id for user in world.rows(User)]


async def test_the_whole_reply_fits_in_1200_characters(world, alice):
    client = world.publish("https://chatgpt.test/oauth/codex/f6-uYWGVq5KB/client.json")
    code = await alice.approve(client.authorization_url(scope="notes:read notes:write"))

    assert len((await client.redeem(code)).text) < 1000


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"code_verifier": "w" * 43}, (400, "invalid_grant")),
        ({"code_verifier": None}, (400, "invalid_request")),
        ({"code_verifier": "short"}, (400, "invalid_request")),
        ({"redirect_uri": "http://127.0.0.1:4712/callback"}, (400, "invalid_grant")),
        ({"resource": "https://b.test"}, (400, "invalid_target")),
        ({"code": "guess"}, (400, "invalid_grant")),
        ({"code": None}, (400, "invalid_request")),
        ({"grant_type": None}, (400, "invalid_request")),
        ({"grant_type": "password"}, (400, "unsupported_grant_type")),
        ({"grant_type": 'é"\\'}, (400, "unsupported_grant_type")),
        ({"client_id": "nobody"}, (401, "invalid_client")),
        ({"client_id": None}, (401, "invalid_client")),
        ({"client_secret": "unasked"}, (401, "invalid_client")),
    ],
)
async def test_a_refused_request_consumes_no_code(world, client, alice, change, expected):
    world.add_resource("https://b.test")
    code = await alice.approve(client.authorization_url())

    assert refusal(await client.redeem(code, **change)) == expected
    assert (await client.redeem(code)).status_code == 200


async def test_another_client_cannot_use_a_code_or_refresh_token(world, client, alice):
    other = await world.register()
    code = await alice.approve(client.authorization_url())

    assert refusal(await other.redeem(code)) == (400, "invalid_grant")
    tokens = (await client.redeem(code)).json()
    assert refusal(await other.refresh(tokens)) == (400, "invalid_grant")
    assert (await client.refresh(tokens)).status_code == 200


async def test_a_repeated_parameter_is_refused(client, alice):
    code = await alice.approve(client.authorization_url())

    assert refusal(await client.redeem(code, client_id=[client.id, client.id])) == (400, "invalid_request")


async def test_a_code_expires(client, alice, time):
    code = await alice.approve(client.authorization_url())
    time.advance(301)

    assert "has expired" in (await client.redeem(code)).json()["error_description"]


async def test_replaying_a_code_revokes_its_tokens(world, client, alice):
    code = await alice.approve(client.authorization_url())
    issued = (await client.redeem(code)).json()

    assert refusal(await client.redeem(code)) == (400, "invalid_grant")
    assert refusal(await client.refresh(issued)) == (400, "invalid_grant")
    assert await world.introspect(issued["access_token"]) == {"active": False}


async def test_a_replay_that_is_wrong_in_another_way_revokes_nothing(world, client, alice):
    code = await alice.approve(client.authorization_url())
    issued = (await client.redeem(code)).json()

    await client.redeem(code, code_verifier="w" * 43)
    await (await world.register()).redeem(code)

    assert (await client.refresh(issued)).status_code == 200


def directly_in_database(statement):
    """Make a change that revokes nothing, so that only the check at issuance can refuse the next token."""
    return lambda world, _: world.manage(lambda op: op.db.execute(statement))


WITHDRAWALS = {
    "user disabled": lambda world, _: world.manage(users.disable, "alice"),
    "resource removed": lambda world, _: world.manage(resources.remove, RESOURCE),
    "client removed": lambda world, client: world.manage(clients.remove, client.id),
    "user row disabled": directly_in_database(update(User).values(disabled=True)),
    "client row disabled": directly_in_database(update(Client).values(disabled=True)),
    "resource withheld": directly_in_database(update(Client).values(only_resources=[])),
    "scopes withheld": directly_in_database(update(Client).values(only_scopes=["notes:write"])),
}


@pytest.mark.parametrize("withdrawal", WITHDRAWALS)
async def test_every_grant_type_passes_the_issuing_check(world, client, alice, withdrawal):
    tokens = await client.connect(alice)
    code = await alice.approve(client.authorization_url())

    WITHDRAWALS[withdrawal](world, client)

    expected = (401, "invalid_client") if withdrawal == "client removed" else (400, "invalid_grant")
    assert refusal(await client.redeem(code)) == expected
    assert refusal(await client.refresh(tokens)) == expected
    assert not (await world.introspect(tokens["access_token"])).get("active")


async def test_no_secret_reaches_the_database_or_the_log(world, alice, caplog):
    caplog.set_level("DEBUG", logger="authsrv")
    client = await world.register(token_endpoint_auth_method="client_secret_post")
    await alice.sign_in(await alice.get("/"), username=alice.password)
    code = await alice.approve(client.authorization_url())
    await client.redeem(code, code_verifier="w" * 43)
    first = (await client.redeem(code)).json()
    second = (await client.refresh(first)).json()
    await client.redeem(code)

    secrets = [alice.password, client.secret, client.registration["registration_access_token"], code]
    secrets += [world.resource_secret, *alice.http.cookies.values(), '"d"', "'d'", "PRIVATE KEY"]
    secrets += [tokens[name][-40:] for tokens in (first, second) for name in ("access_token", "refresh_token")]
    secrets.append((world.instance.settings.data_dir / "secret.key").read_text().strip())
    records = world.dump() + caplog.text
    assert [secret for secret in secrets if secret in records] == []
