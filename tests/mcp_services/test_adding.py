"""Adding a service by its MCP URL: discovery, how authsrv identifies itself, and what it refuses."""

import json

import pytest

from authsrv.server.core.db.models import AuditEntry, Connection, Delivery, Service
from tests.support.console import do, post
from tests.support.vendor import LOGIN, MCP, RESOURCE_METADATA, Vendor, answer
from tests.support.world import RESOURCE

CALLBACK = "https://auth.test/services/tracker/callback"
DOCUMENT = "https://auth.test/services/tracker/client.json"
ELSEWHERE = "https://elsewhere.test"


async def refusal(adding):
    response = await adding
    assert response.status_code == 400, response.text
    return response.json()["error_description"]


async def listed(api):
    [service] = (await api.get("/services")).json()["items"]
    return service


async def allow(person, client):
    return await person.decide(await person.open(client.authorization_url()))


async def test_it_registers_once_and_keeps_the_secret_encrypted(world, api, tracker, tokens):
    assert tracker.registrations == [
        {
            "client_name": "authsrv at auth.test",
            "redirect_uris": [CALLBACK],
            "grant_types": ["authorization_code", "refresh_token"],
            "response_types": ["code"],
            "token_endpoint_auth_method": "client_secret_post",
            "application_type": "web",
            "scope": "read write",
        }
    ]
    assert (tracker.asked["resource"], tracker.asked["scope"]) == (MCP, "read")
    service = await listed(api)
    assert (service["identified_by"], service["authorization_server"]) == ("registration", LOGIN)
    assert not any(secret in world.dump() for secret in [*tracker.clients.values(), *tracker.access_tokens])


async def test_it_prefers_its_document(world, api, vendor, add, client, alice):
    vendor.metadata["client_id_metadata_document_supported"] = True
    vendor.clients[DOCUMENT] = None
    await add()

    assert await vendor.connect(client, alice)
    assert vendor.registrations == []
    document = (await world.http.get(DOCUMENT)).json()
    assert (document["client_id"], document["redirect_uris"]) == (DOCUMENT, [CALLBACK])
    assert (await world.http.get("/services/a%20b/client.json")).status_code == 404


@pytest.mark.parametrize("why", ["private issuer", "http issuer", "asked to"])
async def test_it_registers_if_its_document_cannot_be_fetched(start, why):
    world = await start(**{"issuer": "http://localhost:9000"} if why == "http issuer" else {})
    vendor = Vendor(world)
    vendor.metadata["client_id_metadata_document_supported"] = True
    if why == "private issuer":
        world.hosts.addresses["auth.test"] = ["10.0.0.7"]

    await post(
        world.api(), "services", name="tracker", mcp=MCP, resources=[RESOURCE], always_register=why == "asked to"
    )
    assert len(vendor.registrations) == 1


async def test_given_credentials_and_scopes_come_first(vendor, add, client, alice):
    vendor.metadata |= {"client_id_metadata_document_supported": True, "scopes_supported": ["offline_access"]}
    vendor.clients["ours"] = "s3cret"
    await add(client_id="ours", client_secret="s3cret", secret_in_body=True, scopes=["write"])

    assert await vendor.connect(client, alice)
    assert (vendor.asked["scope"], vendor.asked["prompt"]) == ("write offline_access", "consent")
    assert vendor.registrations == []


@pytest.mark.parametrize("named", [f"{MCP}/", "https://MCP.vendor.test:443/mcp", "https://mcp.vendor.test"])
async def test_the_resource_is_compared_tolerantly_and_sent_as_the_server_spells_it(vendor, add, client, alice, named):
    vendor.resource_metadata["resource"] = named
    await add(mcp=" mcp.vendor.test/mcp ")

    assert await vendor.connect(client, alice)
    assert vendor.asked["resource"] == named


async def test_a_server_from_before_resource_metadata_is_its_own_authorization_server(api, vendor, add):
    del vendor.answers[RESOURCE_METADATA]
    vendor.serve_login("https://mcp.vendor.test")
    await add()

    assert (await listed(api))["authorization_server"] == "https://mcp.vendor.test"


async def test_fewer_scopes_are_registered_if_all_are_refused(vendor, add):
    register = vendor.answers[f"{LOGIN}/register"]
    refused = answer(400, {"error": "invalid_scope"})
    vendor.answers[f"{LOGIN}/register"] = lambda sent: refused if b"write" in sent.content else register(sent)

    assert (await add()).status_code == 200
    assert vendor.registrations[0]["scope"] == "read"


@pytest.mark.parametrize(
    ("document", "changes", "cause"),
    [
        ("resource_metadata", {"resource": "https://bank.test/mcp"}, "its metadata is for https://bank.test/mcp"),
        ("resource_metadata", {"resource": f"{MCP}x"}, "its metadata is for"),
        ("resource_metadata", {"authorization_servers": []}, "names no authorization server"),
        ("resource_metadata", {"authorization_servers": ["no\0url"]}, "cannot be used"),
        ("resource_metadata", {"authorization_servers": [ELSEWHERE]}, "has no metadata"),
        ("metadata", {"issuer": ELSEWHERE}, "names another issuer"),
        ("metadata", {"code_challenge_methods_supported": ["plain"]}, "does not take PKCE"),
        ("metadata", {"token_endpoint": None}, "its token_endpoint is missing"),
        ("metadata", {"authorization_endpoint": "javascript:alert(1)"}, "its authorization_endpoint"),
        ("metadata", {"token_endpoint": "http://login.vendor.test/token"}, "does not use https"),
    ],
)
async def test_unusable_metadata_is_named_and_nothing_is_added(world, vendor, add, document, changes, cause):
    getattr(vendor, document).update(changes)

    assert cause in await refusal(add())
    assert (world.rows(Service), vendor.registrations) == ([], [])


async def test_a_wrong_url_and_a_server_that_is_down_are_told_apart(world, vendor, add):
    assert "Check the URL, whose path is often /mcp" in await refusal(add(mcp="https://mcp.vendor.test/sse"))
    world.hosts.fail(MCP)
    assert "ConnectError" in await refusal(add())


@pytest.mark.parametrize(
    "fields",
    [{"issuer": LOGIN}, {"api_key": True}, {"client_id": "a", "always_register": True}, {"client_secret": "s"}],
)
async def test_settings_that_contradict_each_other_are_refused_before_any_request(world, vendor, add, fields):
    assert "give" in (await refusal(add(**fields))).lower()
    assert world.hosts.requests == []


@pytest.mark.parametrize("allow_private", [False, True])
@pytest.mark.parametrize("place", ["resource_metadata", "issuer", "token_endpoint", "registration_endpoint"])
async def test_metadata_that_points_to_a_private_address_gets_no_request(world, vendor, add, place, allow_private):
    inside = "https://inside.test"
    world.hosts.addresses["inside.test"] = ["10.0.0.7"]
    vendor.serve_login(inside)
    if place == "resource_metadata":
        vendor.answers[MCP] = lambda _: answer(401, {}, www_authenticate=f'Bearer resource_metadata="{inside}/x"')
        del vendor.answers[RESOURCE_METADATA]
    elif place == "issuer":
        vendor.resource_metadata["authorization_servers"] = [inside]
    else:
        vendor.metadata[place] = f"{inside}/token"

    assert "10.0.0.7, which is not public" in await refusal(add(allow_private=allow_private))
    assert vendor.requests_to("inside.test") == []


@pytest.mark.parametrize(
    "refused",
    [
        answer(403, b"Forbidden"),
        answer(400, {"error": "invalid_redirect_uri", "error_description": "The host is not in the allowed list"}),
        None,
    ],
)
async def test_a_vendor_that_registers_only_listed_clients_is_named_with_the_mend(vendor, add, refused):
    vendor.answers[f"{LOGIN}/register"] = lambda _: refused
    if refused is None:
        vendor.metadata["registration_endpoint"] = None

    said = await refusal(add())
    assert "only clients that it has listed" in said
    assert f"Ask its vendor to allow the redirect URI {CALLBACK}; or register an app there" in said


@pytest.mark.parametrize(
    ("reply", "is_noted"),
    [
        (answer(400, {"error": "invalid_request", "error_description": "Redirect URI is not allowed."}), True),
        (answer(302, b"", location=f"{CALLBACK}?error=unauthorized_client"), True),
        (answer(302, b"", location=f"{LOGIN}/login"), False),
        (answer(403, b"Checking your client's browser"), False),
    ],
)
async def test_a_vendor_that_turns_us_away_only_at_its_sign_in_is_noted(vendor, add, reply, is_noted):
    vendor.answers[f"{LOGIN}/authorize"] = lambda _: reply

    assert ("only clients that it has listed" in str((await add()).json()["effect"]["notes"])) == is_noted


async def test_a_dry_run_registers_nothing(world, api, vendor):
    outcome = await post(api, "services?dry_run=true", name="tracker", mcp=MCP, resources=[RESOURCE])

    assert outcome["effect"]["notes"] == [f"Users of Tracker sign in at {LOGIN}."]
    assert (world.rows(Service), vendor.registrations) == ([], [])


async def test_a_file_adds_it_and_leaving_its_url_out_loses_no_connection(world, api, cli, vendor, client, alice):
    toml = f'[[service]]\nname = "tracker"\nresources = ["{RESOURCE}"]\n'
    await post(api, "configuration/apply", toml=f'{toml}mcp = "{MCP}"')
    await vendor.connect(client, alice)
    world.hosts.requests.clear()

    assert (await post(api, "configuration/apply", toml=cli("export")))["diff"] == []
    assert "leaving out mcp" in (await api.post("/configuration/apply", json={"toml": toml})).text
    assert "Leaving out mcp" in (await api.post("/services/change", json={"name": "tracker"})).text
    assert (await listed(api))["mcp"] == MCP
    assert (len(world.rows(Connection)), world.hosts.requests) == (1, [])


async def test_the_console_adds_it_and_shows_what_changes(world, root, vendor, client, alice):
    assert f"Users sign in at {LOGIN}" in (await do(root, "services", name="tracker", mcp=MCP, resources=RESOURCE)).text
    await vendor.connect(client, alice)

    preview = await do(root, "services/change", confirm=False, at={"name": "tracker"}, always_register="yes")
    assert "forgets the credentials of 1 user" in preview.text
    await do(root, "services/change", at={"name": "tracker"}, mcp="", api_key="yes")
    [service] = world.rows(Service)
    assert (service.discovery, service.registration_encrypted, world.rows(Connection)) == ({}, None, [])


async def test_a_new_authorization_server_gets_nothing_until_an_admin_accepts_it(
    world, api, root, tracker, tokens, client
):
    await post(api, "webhooks", url="https://hooks.test/x")
    tracker.serve_login(ELSEWHERE)
    tracker.resource_metadata["authorization_servers"] = [ELSEWHERE]
    bob = world.add_user("bob")

    for _ in range(2):
        assert "Nobody can connect it until your admin accepts that" in (await allow(bob, client)).text
    assert (await listed(api))["new_server"] == ELSEWHERE
    assert [json.loads(row.body)["type"] for row in world.rows(Delivery)] == ["service.changed"]
    assert "The service tracker names a new authorization server" in (await root.open("/admin")).text
    changing = api.post("/services/set", json={"name": "tracker", "client_id": "ours", "client_secret": "s3cret"})
    assert "authsrv service accept tracker" in await refusal(changing)
    preview = await root.submit(await root.get("/admin/services"), "services/accept")
    assert "forgets the credentials of 1 user" in preview.text
    assert tracker.requests_to("elsewhere.test") == []

    assert (await root.submit(preview, "services/accept", step="confirm")).status == 303
    assert world.rows(Connection) == []
    assert (await allow(bob, client)).location.startswith(f"{ELSEWHERE}/authorize?")
    assert await tracker.connect(client, bob)
    assert {"service.new-server", "service.accept"} <= {entry.action for entry in world.rows(AuditEntry)}


async def test_only_the_server_that_the_admin_saw_is_accepted(world, api, tracker, client, alice):
    accepting = {"name": "tracker", "server": ELSEWHERE}
    tracker.resource_metadata["authorization_servers"] = [ELSEWHERE]
    await allow(alice, client)

    tracker.resource_metadata["authorization_servers"] = ["https://third.test"]
    assert "now names" in await refusal(api.post("/services/accept", json=accepting))
    assert tracker.requests_to("third.test") == []
    tracker.resource_metadata["authorization_servers"] = [ELSEWHERE, LOGIN]
    assert "nothing to accept" in await refusal(api.post("/services/accept", json=accepting))
    assert await tracker.connect(client, alice)
    assert (await listed(api))["new_server"] == ""


async def test_an_endpoint_that_moves_to_another_origin_waits_too_and_never_gets_the_given_secret(
    world, api, vendor, add, client, alice
):
    vendor.clients["ours"] = "s3cret"
    await add(client_id="ours", client_secret="s3cret", secret_in_body=True)
    vendor.serve_login(ELSEWHERE)
    vendor.metadata["token_endpoint"] = f"{ELSEWHERE}/token"

    assert "until your admin accepts that" in (await allow(alice, client)).text
    assert vendor.requests_to("elsewhere.test") == []
    assert "client secret is erased" in str(await post(api, "services/accept", name="tracker", server=ELSEWHERE))
    await alice.get(vendor.approve((await allow(alice, client)).location))
    [request] = vendor.requests_to("elsewhere.test")
    assert b"s3cret" not in request.content


async def test_a_server_that_was_public_cannot_become_private(world, vendor, add, client, alice):
    await add(allow_private=True)
    world.hosts.addresses["mcp.vendor.test"] = ["10.0.0.7"]
    world.hosts.requests.clear()

    assert (await allow(alice, client)).status == 503
    assert world.hosts.requests == []


async def test_hidden_metadata_is_an_outage_and_no_new_server(api, tracker, client, alice):
    tracker.answers[RESOURCE_METADATA] = lambda _: answer(403, b"Checking your browser")

    assert (await allow(alice, client)).status == 503
    assert (await listed(api))["new_server"] == ""


async def test_a_new_spelling_of_the_resource_is_not_taken_up(world, tracker, client, alice):
    tracker.resource_metadata["resource"] = f"{MCP}/"
    await tracker.connect(client, alice)

    assert tracker.asked["resource"] == MCP
