import pytest

from tests.support.apps import claims_of
from tests.support.world import ISSUER


async def test_metadata_has_what_clients_insist_on(world):
    metadata = (await world.http.get("/.well-known/oauth-authorization-server")).json()

    assert metadata["issuer"] == ISSUER
    assert metadata["code_challenge_methods_supported"] == ["S256"]
    assert metadata["response_types_supported"] == ["code"]
    assert metadata["client_id_metadata_document_supported"] is True
    assert metadata["authorization_response_iss_parameter_supported"] is True
    assert {"none", "private_key_jwt"} < set(metadata["token_endpoint_auth_methods_supported"])
    assert "RS256" in metadata["token_endpoint_auth_signing_alg_values_supported"]
    assert "offline_access" in metadata["scopes_supported"]
    assert "notes:read" not in metadata["scopes_supported"]
    for name in ("authorization", "token", "registration", "revocation", "introspection"):
        assert metadata[f"{name}_endpoint"].startswith(f"{ISSUER}/")


async def test_an_issuer_with_a_path_is_found_and_works(start):
    world = await start(issuer="HTTPS://Auth.test:443/tenant/")
    for path in (
        "/.well-known/oauth-authorization-server/tenant",
        "/.well-known/openid-configuration/tenant",
        "/tenant/.well-known/openid-configuration",
    ):
        assert (await world.http.get(ISSUER + path)).json()["issuer"] == f"{ISSUER}/tenant"

    tokens = await (await world.register()).connect(world.person("alice"))

    assert claims_of(tokens["access_token"])["iss"] == f"{ISSUER}/tenant"
    assert (await world.http.get(f"{ISSUER}/tenant")).status_code == 200


async def test_the_key_set_holds_only_public_keys(world):
    [key] = (await world.http.get("/jwks")).json()["keys"]

    assert set(key) == {"kty", "crv", "x", "y", "kid", "alg", "use"}


@pytest.mark.parametrize("path", ["/.well-known/oauth-authorization-server", "/jwks", "/token", "/register", "/revoke"])
async def test_browser_clients_may_call_endpoints(world, path):
    preflight = await world.http.options(path, headers={"origin": "https://app.test"})

    assert preflight.status_code == 204
    assert "Authorization" in preflight.headers["access-control-allow-headers"]
    assert (await world.http.post(path)).headers["access-control-allow-origin"] == "*"


async def test_pages_cannot_be_read_across_origins(world, client):
    response = await world.http.get(client.authorization_url(), headers={"origin": "https://app.test"})

    assert "access-control-allow-origin" not in response.headers


async def test_a_forged_host_changes_no_link(world, client, alice):
    forged = {"host": "evil.test", "x-forwarded-host": "evil.test"}
    for url in ("/.well-known/oauth-authorization-server", "/sign-in", "/token/", client.authorization_url()):
        response = await world.http.get(url, headers=forged)
        assert "evil.test" not in response.text + str(response.headers)

    await alice.open("/account")
    assert (await alice.get("/sign-in", headers=forged)).location == f"{world.issuer}/servers"


async def test_plain_http_behind_a_proxy_is_served(world, client, alice):
    tokens = await client.connect(alice)
    form = {"grant_type": "refresh_token", "refresh_token": tokens["refresh_token"], "client_id": client.id}

    assert (await world.http.post("http://authsrv:9000/token", data=form)).status_code == 200
