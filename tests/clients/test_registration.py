import json

import pytest
from sqlalchemy import update

from authsrv import clock
from authsrv.server.clients import lookup
from authsrv.server.core.db.models import Client
from authsrv.server.jobs import sweep
from tests.support.apps import CALLBACK, refusal
from tests.support.world import DAY

VALID = {"redirect_uris": [CALLBACK]}


def management(client):
    """Return the URL and headers with which a client manages its registration (RFC 7592)."""
    token = client.registration["registration_access_token"]
    return {"url": client.registration["registration_client_uri"], "headers": {"authorization": f"Bearer {token}"}}


async def test_the_defaults_are_those_of_rfc_7591(world):
    reply = (await world.register(token_endpoint_auth_method=None)).registration

    assert reply["token_endpoint_auth_method"] == "client_secret_basic"
    assert reply["client_secret_expires_at"] == 0
    assert reply["response_types"] == ["code"]
    assert reply["grant_types"] == ["authorization_code", "refresh_token"]


async def test_only_the_usable_and_allowed_part_is_kept(world):
    sent = {
        "client_id": "https://trusted.test/client.json",
        "client_secret": "chosen",
        "skip_consent": True,
        "scope": "notes:read",
        "redirect_uris": ["javascript:alert(1)", "http://app.test/cb", 7, CALLBACK],
        "grant_types": ["authorization_code", "client_credentials", "urn:unknown"],
        "token_endpoint_auth_method": "none",
        "client_uri": "javascript:alert(1)",
        "tos_uri": "https://app.test/terms",
        "logo_uri": "",
        "jwks": None,
        "client_name": None,
    }
    reply = (await world.http.post("/register", content=b"\xef\xbb\xbf" + json.dumps(sent).encode())).json()

    assert ":" not in reply["client_id"]
    assert {name: value for name, value in reply.items() if name in sent and name != "client_id"} == {
        "redirect_uris": [CALLBACK],
        "grant_types": ["authorization_code", "refresh_token"],
        "token_endpoint_auth_method": "none",
        "tos_uri": "https://app.test/terms",
    }


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"redirect_uris": None}, "invalid_redirect_uri", "must list"),
        ({"redirect_uris": CALLBACK}, "invalid_redirect_uri", "must be a list"),
        ({"redirect_uris": ["http://app.test/cb"]}, "invalid_redirect_uri", "not loopback"),
        ({"redirect_uris": ["JavaScript://x/%0aalert(1)"]}, "invalid_redirect_uri", "not the scheme of an app"),
        ({"redirect_uris": ["file:///etc/passwd"]}, "invalid_redirect_uri", "not the scheme of an app"),
        ({"redirect_uris": [f"{CALLBACK}{n}" for n in range(65)]}, "invalid_redirect_uri", "1 to 64"),
        ({"redirect_uris": [f"{CALLBACK}{n:01900}" for n in range(9)]}, "invalid_client_metadata", "16 KiB"),
        ({"grant_types": ["client_credentials"]}, "invalid_client_metadata", "authorization_code"),
        ({"response_types": ["token"]}, "invalid_client_metadata", "must include code"),
        ({"token_endpoint_auth_method": "tls_client_auth"}, "invalid_client_metadata", "must be one of"),
        ({"token_endpoint_auth_method": "private_key_jwt"}, "invalid_client_metadata", "jwks"),
    ],
)
async def test_an_unusable_registration_names_its_fault(world, change, error, cause):
    response = await world.http.post("/register", json=VALID | change)

    assert refusal(response) == (400, error)
    assert cause in response.json()["error_description"]


async def test_a_client_reads_replaces_and_deletes_its_registration(world, alice):
    client = await world.register(client_name="Old", token_endpoint_auth_method="client_secret_post")
    tokens = await client.connect(alice)

    assert (await world.http.get(**management(client))).json()["client_name"] == "Old"
    replaced = (await world.http.put(**management(client), json={"redirect_uris": ["https://app.test/cb"]})).json()
    assert replaced["redirect_uris"] == ["https://app.test/cb"]
    assert "client_name" not in replaced
    assert (await client.refresh(tokens)).status_code == 200
    public = VALID | {"token_endpoint_auth_method": "none"}
    assert refusal(await world.http.put(**management(client), json=public)) == (400, "invalid_client_metadata")

    assert (await world.http.delete(**management(client))).status_code == 204
    assert await world.introspect(tokens["access_token"]) == {"active": False}
    assert (await world.http.get(**management(client))).status_code == 401


async def test_management_needs_that_clients_token(world, client):
    world.instance.limits.updates.per_minute = 10
    other = await world.register()
    static = world.add_client()

    for method in ("GET", "PUT", "DELETE"):
        for client_id in (client.id, static.id):
            for headers in ({}, management(other)["headers"]):
                response = await world.http.request(method, f"/register/{client_id}", headers=headers, json=VALID)
                assert refusal(response) == (401, "invalid_token")


async def test_a_disabled_client_cannot_enable_itself(world, client, alice):
    world.manage(lambda op: op.db.execute(update(Client).values(disabled=True)))

    await world.http.put(**management(client), json=VALID | {"disabled": False})

    assert "disabled this app" in (await alice.open(client.authorization_url())).text


async def test_only_registrations_that_never_had_a_grant_expire(world, client, alice, time):
    unused = await world.register()
    await client.connect(alice)
    time.advance(400 * DAY)

    assert refusal(await unused.redeem("code")) == (401, "invalid_client")
    await world.instance.database.write(sweep.sweep, clock.now())
    assert [row.id for row in world.rows(Client)] == [client.id]


async def test_past_the_quota_the_oldest_unused_registrations_are_deleted(world, client, alice, monkeypatch):
    monkeypatch.setitem(lookup.MAX_UNUSED, "registered", 3)
    await client.connect(alice)

    flood = [await world.register() for _ in range(10)]

    assert {row.id for row in world.rows(Client)} == {kept.id for kept in (client, *flood[-3:])}
