"""Vendors that depart from the specifications in ways that clients in use put up with."""

import json

import pytest

from authsrv.server.core.db.models import Connection
from tests.support.approvals import text_of
from tests.support.console import post
from tests.support.guarded import call
from tests.support.services import submit_link
from tests.support.vendor import LOGIN, MCP, Vendor, answer
from tests.support.world import RESOURCE

TENANT = "0b1c2d3e-0000-4000-8000-123456789abc"


async def return_from(vendor, client, alice, **changes):
    allowed = await alice.decide(await alice.open(client.authorization_url()))
    return await alice.get(vendor.approve(allowed.location, **changes))


@pytest.mark.parametrize(
    ("stated", "sent"),
    [
        (f"{LOGIN}/", f"{LOGIN}/"),
        ("https://id.vendor.test", "https://id.vendor.test"),
        (f"{LOGIN}/{{tenantid}}", f"{LOGIN}/{TENANT}"),
    ],
)
async def test_another_issuer_is_shown_accepted_and_then_pinned(world, vendor, add, client, alice, stated, sent):
    named = f"{LOGIN}/tenant"
    vendor.resource_metadata["authorization_servers"] = [named]
    metadata = vendor.metadata | {"issuer": stated}
    vendor.answers[f"{LOGIN}/.well-known/oauth-authorization-server/tenant"] = lambda _: answer(200, metadata)

    refused = (await add()).json()["error_description"]
    assert f"{named}, whose metadata names another issuer, {stated}" in refused
    assert (await add(accept_issuer="https://other.test")).status_code == 400
    assert (await add(accept_issuer=stated)).status_code == 200

    await return_from(vendor, client, alice, iss="https://evil.test")
    assert not world.rows(Connection)
    assert "code" in (await return_from(vendor, client, alice, iss=sent)).returned
    metadata["issuer"] = "https://evil.test"
    bob = world.add_user("bob")
    assert not (await bob.decide(await bob.open(client.authorization_url()))).location


@pytest.mark.parametrize("resource", [[MCP], None, ""])
async def test_a_resource_in_a_list_or_none_is_taken_for_the_servers_url(vendor, add, client, alice, resource):
    vendor.resource_metadata["resource"] = resource
    assert (await add()).status_code == 200

    await vendor.connect(client, alice)

    assert vendor.asked["resource"] == MCP


async def test_a_list_that_names_another_server_is_still_refused(vendor, add):
    vendor.resource_metadata["resource"] = ["https://other.test/mcp"]

    assert "is for https://other.test/mcp, and not" in (await add()).text


async def test_a_token_reply_with_201_is_taken(tracker, client, alice):
    usual = tracker.answers[f"{LOGIN}/token"]

    def created(request):
        reply = usual(request)
        return answer(201 if reply.status_code == 200 else reply.status_code, json.loads(reply.read()))

    tracker.answers[f"{LOGIN}/token"] = created

    assert "access_token" in await tracker.connect(client, alice)


async def test_google_is_asked_for_offline_access_and_an_admin_can_add_parameters(vendor, add, api, client, alice):
    vendor.metadata["authorization_endpoint"] = "https://accounts.google.com/o/oauth2/v2/auth"
    assert (await add(params={"hd": "corp.test", "prompt": "select_account consent"})).status_code == 200

    vendor.approve((await alice.decide(await alice.open(client.authorization_url()))).location)

    assert [vendor.asked[name] for name in ("access_type", "hd")] == ["offline", "corp.test"]
    assert vendor.asked["prompt"] == "select_account consent"
    for name in ("redirect_uri", "State", "code_challenge_method", "request_uri", "a&b"):
        assert (
            "cannot be added" in (await api.post("/services/set", json={"name": "tracker", "params": {name: "x"}})).text
        )


@pytest.mark.sql
@pytest.mark.parametrize(("error", "gets_link"), [("invalid_request", True), ("unauthorized_client", False)])
async def test_a_400_that_repeats_gives_the_link_to_connect_again(
    tracker, proxied, client, alice, tokens, time, error, gets_link
):
    usual = tracker.answers[f"{LOGIN}/token"]
    tracker.answers[f"{LOGIN}/token"] = lambda _: answer(400, {"error": error})
    time.advance(3601)
    token = (await client.refresh(tokens)).json()["access_token"]

    async def says():
        time.advance(6)
        return text_of((await proxied.call(token, call("whoami"))).json())

    assert "/connect/" not in await says()
    second = await says()

    assert ("/connect/" in second) is gets_link
    tracker.answers[f"{LOGIN}/token"] = usual
    if gets_link:
        link = next(word for word in second.split() if "/connect/" in word).rstrip(".,")
        await alice.get(tracker.approve((await submit_link(alice, link)).location))
    assert await says() == "alice-there"


async def test_metadata_that_names_no_pkce_needs_a_waiver(vendor, add):
    del vendor.metadata["code_challenge_methods_supported"]

    assert "--unsafe-assume-pkce" in (await add()).text
    assert (await add(unsafe_assume_pkce=True)).status_code == 200


async def test_the_waiver_can_be_given_when_an_upstream_changes_from_a_key_to_oauth(world, vendor, cli):
    del vendor.metadata["code_challenge_methods_supported"]
    await post(world.api(), "resources", url="tracker", upstream=MCP, credential="key")

    refused = await world.api().post("/resources/set", json={"url": "tracker", "drop_credential": True})

    assert "--unsafe-assume-pkce" in refused.text
    assert "--unsafe-assume-pkce" in cli("resource", "set", "--help")


@pytest.mark.parametrize(("issuer", "kind"), [("http://localhost:9000", "native"), ("https://auth.test", "web")])
async def test_the_application_type_suits_the_redirect(start, issuer, kind):
    world = await start(issuer=issuer)
    vendor = Vendor(world)

    await post(world.api(), "services", name="tracker", mcp=MCP, resources=[RESOURCE])

    assert vendor.registrations[0]["application_type"] == kind


async def test_our_document_lists_its_authentication_methods(world, vendor, add):
    vendor.metadata["client_id_metadata_document_supported"] = True
    await add()

    document = (await world.http.get("/services/tracker/client.json")).json()

    assert document["token_endpoint_auth_methods_supported"] == ["none"]
