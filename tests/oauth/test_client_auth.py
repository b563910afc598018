import pytest
from joserfc.jwk import ECKey, OctKey

from authsrv import clock
from tests.support.apps import refusal
from tests.support.world import ISSUER

KEY, OTHER_KEY = (ECKey.generate_key("P-256", {"kid": kid}) for kid in ("one", "two"))
JWKS = {"keys": [KEY.as_dict(private=False)]}
JWKS_URI = "https://app.test/jwks.json"
NONE_OR_JWT = ["none", "private_key_jwt"]


@pytest.fixture
def jwt_client(world):
    return world.publish(token_endpoint_auth_method="private_key_jwt", jwks=JWKS)


@pytest.mark.parametrize("registered", ["client_secret_basic", "client_secret_post", None])
async def test_the_right_secret_works_either_way(world, alice, registered):
    client = await world.register(token_endpoint_auth_method=registered)
    tokens = await client.connect(alice)
    basic = {"auth": (client.id, client.secret), "client_secret": None}

    assert (await client.refresh(tokens, **basic)).status_code == 200
    assert (await client.refresh(tokens, client_id=None, **basic)).status_code == 200


async def test_a_missing_wrong_or_doubled_secret_is_refused_at_every_endpoint(world, alice):
    client = world.add_client()
    other = world.add_client()
    tokens = await client.connect(alice)
    sent = {"grant_type": "refresh_token", "refresh_token": tokens["refresh_token"], "token": tokens["refresh_token"]}

    for path in ("/token", "/revoke", "/introspect"):
        for wrong in (
            {"client_secret": None},
            {"client_secret": other.secret},
            {"client_secret": None, "auth": (client.id, "wrong")},
            {"client_secret": None, "auth": (other.id, other.secret)},
        ):
            response = await client.post(path, **sent, **wrong)
            assert refusal(response) == (401, "invalid_client")
            assert response.headers["www-authenticate"].startswith("Basic")
        assert refusal(await client.post(path, **sent, auth=(client.id, client.secret))) == (400, "invalid_request")
    assert (await client.refresh(tokens)).status_code == 200


async def test_a_public_client_may_send_basic_with_no_password(client, alice):
    tokens = await client.connect(alice)

    assert (await client.refresh(tokens, client_id=None, auth=(client.id, ""))).status_code == 200


async def test_a_client_with_a_key_must_use_it_and_each_assertion_works_once(jwt_client, alice):
    code = await alice.approve(jwt_client.authorization_url())
    assertion = jwt_client.assertion(KEY)

    assert refusal(await jwt_client.redeem(code)) == (401, "invalid_client")
    tokens = (await jwt_client.redeem(code, client_id=None, **assertion)).json()
    assert refusal(await jwt_client.refresh(tokens, **assertion)) == (401, "invalid_client")
    assert (await jwt_client.refresh(tokens, **jwt_client.assertion(KEY, aud=[ISSUER]))).status_code == 200


async def test_bad_assertions_are_refused(jwt_client, alice):
    code = await alice.approve(jwt_client.authorization_url())
    now = int(clock.now())
    bad = [
        jwt_client.assertion(OTHER_KEY),
        jwt_client.assertion(OTHER_KEY, {"kid": "one", "jwk": OTHER_KEY.as_dict(private=False)}),
        jwt_client.assertion(OctKey.import_key(b"k" * 32, {"kid": "one"}), {"alg": "HS256"}),
        jwt_client.assertion(KEY) | {"client_assertion_type": "other"},
        jwt_client.assertion(KEY) | {"client_assertion": "not.a.jwt"},
    ]
    for claims in (
        {"iss": "https://other.test/c"},
        {"sub": "https://other.test/c"},
        {"aud": "https://other.test"},
        {"aud": [ISSUER, "https://other.test"]},
        {"aud": None},
        {"exp": None},
        {"exp": now - 31},
        {"exp": now + 7200},
        {"nbf": now + 120},
        {"jti": None},
    ):
        bad.append(jwt_client.assertion(KEY, **claims))

    assert {refusal(await jwt_client.redeem(code, **assertion)) for assertion in bad} == {(401, "invalid_client")}
    assert (await jwt_client.redeem(code, **jwt_client.assertion(KEY))).status_code == 200


@pytest.mark.parametrize(("strict", "status"), [(False, 200), (True, 401)])
async def test_the_token_endpoint_as_audience_is_tolerated_unless_forbidden(start, strict, status):
    world = await start(strict_assertion_audience=strict)
    client = world.publish(token_endpoint_auth_method="private_key_jwt", jwks=JWKS)
    code = await world.person("alice").approve(client.authorization_url())

    def token_endpoint_assertion():
        return client.assertion(KEY, aud=f"{ISSUER}/token")

    assert (await client.redeem(code, **token_endpoint_assertion())).status_code == status
    assert (await client.post("/revoke", token="x", **token_endpoint_assertion())).status_code == status
    assert (await client.post("/introspect", token="x", **token_endpoint_assertion())).status_code == 401


async def test_a_grant_that_used_the_key_never_steps_down(world, alice):
    client = world.publish(token_endpoint_auth_methods_supported=NONE_OR_JWT, jwks=JWKS)
    tokens = await client.connect(alice)
    tokens = (await client.refresh(tokens, **client.assertion(KEY))).json()

    assert refusal(await client.refresh(tokens)) == (401, "invalid_client")
    assert refusal(await client.post("/revoke", token=tokens["refresh_token"])) == (401, "invalid_client")
    assert (await client.refresh(tokens, **client.assertion(KEY))).status_code == 200


async def test_a_grant_made_with_none_goes_on_when_the_document_gains_a_key(world, alice, time):
    client = world.publish()
    tokens = await client.connect(alice)
    world.publish(token_endpoint_auth_methods_supported=NONE_OR_JWT, jwks=JWKS)
    time.advance(901)

    assert (await client.refresh(tokens)).status_code == 200


async def test_keys_are_fetched_only_for_a_valid_code_and_follow_a_rotation(world, alice, time):
    client = world.publish(token_endpoint_auth_method="private_key_jwt", jwks_uri=JWKS_URI)
    world.hosts.serve(JWKS_URI, JWKS)
    code = await alice.approve(client.authorization_url())

    await client.redeem("guess", **client.assertion(KEY))
    await client.post("/revoke", token="guess", **client.assertion(KEY))
    assert world.hosts.count(JWKS_URI) == 0
    tokens = (await client.redeem(code, **client.assertion(KEY))).json()

    world.hosts.serve(JWKS_URI, {"keys": [OTHER_KEY.as_dict(private=False)]})
    time.advance(11)
    for number in range(10):
        assert (await client.refresh(tokens, **client.assertion(KEY, {"kid": f"made-up-{number}"}))).status_code == 401
    assert (await client.refresh(tokens, **client.assertion(OTHER_KEY))).status_code == 200
    assert (await client.refresh(tokens, **client.assertion(KEY))).status_code == 401
    assert world.hosts.count(JWKS_URI) == 2


async def test_keys_at_a_barred_address_are_not_dialled(world, alice):
    client = await world.register(token_endpoint_auth_method="private_key_jwt", jwks_uri="https://inside.test/keys")
    world.hosts.addresses["inside.test"] = ["10.0.0.1"]
    code = await alice.approve(client.authorization_url())

    assert refusal(await client.redeem(code, **client.assertion(KEY))) == (503, "temporarily_unavailable")
    assert world.hosts.requests == []


async def test_trouble_with_keys_never_signs_a_client_out(world, alice, time):
    client = world.publish(token_endpoint_auth_method="private_key_jwt", jwks_uri=JWKS_URI)
    world.hosts.serve(JWKS_URI, JWKS)
    wrong_code = await alice.approve(client.authorization_url()) + "x"
    assert refusal(await client.redeem(wrong_code, **client.assertion(KEY))) == (400, "invalid_grant")
    tokens = (await client.redeem(await alice.approve(client.authorization_url()), **client.assertion(KEY))).json()
    world.hosts.serve(JWKS_URI, b"", 503)
    time.advance(901)

    assert (await client.refresh(tokens, **client.assertion(KEY))).status_code == 200
    assert (await client.refresh(tokens, **client.assertion(OTHER_KEY))).status_code == 503


async def test_a_key_that_is_slow_to_check_is_not_kept(world):
    # A huge public exponent makes every signature check slow.
    slow = {"kty": "RSA", "n": "_" * 512, "e": "_" * 510 + "0"}
    sent = {"redirect_uris": ["https://app.test/"], "token_endpoint_auth_method": "private_key_jwt"}

    for key, status in ((slow, 400), (slow | {"e": "AQAB"}, 201)):
        assert (await world.http.post("/register", json=sent | {"jwks": {"keys": [key]}})).status_code == status


async def test_a_secret_sent_as_an_id_stays_out_of_the_log(world, caplog):
    client = world.add_client()

    await client.redeem("code", client_id=client.secret, client_secret=client.id)

    assert "unknown client" in caplog.text
    assert client.secret not in caplog.text


async def test_the_id_may_come_by_basic_and_the_secret_in_the_body(world, alice):
    client = world.add_client()
    tokens = await client.connect(alice)

    assert (await client.refresh(tokens, auth=(client.id, ""), client_id=None)).status_code == 200
