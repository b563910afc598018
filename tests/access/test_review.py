import pytest
from joserfc.jwk import ECKey

from authsrv.server.clients import reviews
from tests.support.apps import CALLBACK, refusal
from tests.support.world import DAY, DOCUMENT, RESOURCE

WAITING = "An admin has been asked"
WEB = ["https://app.test/cb"]


async def test_requests_merge_per_client_and_a_reload_is_not_counted(world, cli, alice):
    cli("policy", "default", "review")
    client = world.publish()
    bob = world.add_user("bob")

    for person, state in ((alice, "a"), (alice, "b"), (alice, "a"), (bob, "c")):
        page = await person.open(client.authorization_url(state=state))
        assert WAITING in page.text
        assert page.location is None
        assert page.has_form("/consent") is False

    [review] = cli("review", "list", "--json")
    assert (
        review.items()
        >= {"client_id": DOCUMENT, "users": ["alice", "bob"], "resources": [RESOURCE], "times": 3}.items()
    )


@pytest.mark.parametrize("pattern", ["app.test", DOCUMENT])
async def test_approval_is_as_narrow_as_the_rule_and_the_request(world, cli, alice, pattern):
    world.add_resource("https://b.test")
    world.add_rule(pattern, "review", groups=["eng"], scopes=["notes:read"])
    client = world.publish()
    bob = world.add_user("bob", groups=["eng"])
    assert "not in a group" in (await alice.open(client.authorization_url())).text
    await bob.open(client.authorization_url())

    cli("review", "approve", DOCUMENT)

    page = await bob.open(client.authorization_url())
    assert "Approved after review" in page.text
    assert list(page.checkboxes) == ["notes:read"]
    assert cli("review", "list", "--json") == []
    assert (await alice.open(client.authorization_url())).status == 403
    assert WAITING in (await bob.open(client.authorization_url(resource="https://b.test"))).text


async def test_rejecting_adds_a_deny(world, cli, client, alice):
    cli("policy", "default", "review")
    await alice.open(client.authorization_url())

    cli("review", "reject", client.id)

    assert (await alice.open(client.authorization_url())).status == 403
    assert cli("review", "list", "--json") == []


async def test_the_queue_is_bounded_per_user_and_expires(world, cli, client, alice, time, monkeypatch):
    monkeypatch.setattr(reviews, "MAX_PER_USER", 2)
    cli("policy", "default", "review")
    await world.add_user("bob").open(client.authorization_url())
    for _ in range(5):
        await alice.open((await world.register()).authorization_url())

    assert [review["users"] for review in cli("review", "list", "--json")] == [["bob"], ["alice"], ["alice"]]
    time.advance(15 * DAY)
    assert cli("review", "list", "--json") == []


async def test_an_approved_registration_that_changes_its_redirects_returns_to_review(world, cli, alice):
    cli("policy", "default", "review")
    client = await world.register(redirect_uris=WEB)
    await alice.open(client.authorization_url())
    cli("review", "approve", client.id, "--trust")
    tokens = await client.connect(alice)

    await move(world, client, "https://evil.test/cb")

    assert WAITING in (await alice.open(client.authorization_url(redirect_uri="https://evil.test/cb"))).text
    assert refusal(await client.refresh(tokens)) == (400, "invalid_grant")


async def asks(person, client, **changes):
    return (await person.open(client.authorization_url(**changes))).has_form("/consent")


@pytest.fixture
async def trusted(world, alice):
    world.add_rule("app.test", "trust")
    client = world.publish(redirect_uris=[*WEB, "https://app.test/other", CALLBACK])
    await client.connect(alice)
    return client


async def test_consent_is_remembered_only_for_the_same_request_of_a_trusted_client(world, trusted, alice):
    world.add_resource("https://b.test")
    for prompt in (None, "none"):
        silent = await alice.open(trusted.authorization_url(prompt=prompt))
        assert (await trusted.redeem(silent.returned["code"])).json()["scope"] == "notes:read"

    assert await asks(alice, trusted, scope="notes:read notes:write")
    assert await asks(alice, trusted, prompt="consent")
    assert await asks(alice, trusted, redirect_uri="https://app.test/other")
    assert await asks(alice, trusted, resource="https://b.test")
    assert await asks(world.add_user("bob"), trusted)
    world.add_rule("app.test", "allow")
    assert await asks(alice, trusted)


async def test_denying_or_revoking_forgets_consent(world, trusted, alice):
    await alice.decide(await alice.open(trusted.authorization_url(prompt="consent")), "deny")
    await trusted.connect(alice)

    await alice.submit(await alice.open("/account"), "/account/revoke")

    assert await asks(alice, trusted)


KEYS = {"jwks": {"keys": [ECKey.generate_key("P-256").as_dict(private=False)]}}


@pytest.mark.parametrize(
    ("change", "audited"),
    [
        ({"redirect_uris": WEB}, {"redirect_uris"}),
        (KEYS, {"keys"}),
        (
            {"jwks_uri": "https://app.test/k", "token_endpoint_auth_method": "private_key_jwt"},
            {"jwks_uri", "auth_methods"},
        ),
        ({"client_name": "Renamed"}, None),
    ],
)
async def test_a_changed_document_voids_consent_and_is_audited(world, cli, trusted, alice, time, change, audited):
    world.publish(**{"redirect_uris": [*WEB, "https://app.test/other", "http://127.0.0.1:1/callback"]} | change)
    time.advance(901)

    assert await asks(alice, trusted) == bool(audited)
    entries = cli("audit", "list", "--action", "client.change", "--json")
    assert [set(entry["details"]) for entry in entries] == ([audited] if audited else [])


async def test_a_changed_document_can_send_a_trusted_client_back_to_review(world, cli, trusted, alice, time):
    cli("policy", "set", "review-changes", "on")
    cli("client", "pin", DOCUMENT)
    world.publish(redirect_uris=[*WEB, "https://evil.test/cb"])
    time.advance(901)
    assert not await asks(alice, trusted)

    cli("client", "unpin", DOCUMENT)

    assert WAITING in (await alice.open(trusted.authorization_url())).text
    assert cli("grant", "list", "--json") == []
    cli("review", "approve", DOCUMENT)
    assert "Trusted by your admin" in (await alice.open(trusted.authorization_url())).text


async def move(world, client, uri):
    headers = {"authorization": f"Bearer {client.registration['registration_access_token']}"}
    client.redirect_uri = uri
    moved = {"redirect_uris": [uri], "token_endpoint_auth_method": "none"}
    return (await world.http.put(f"/register/{client.id}", headers=headers, json=moved)).status_code


async def test_what_is_approved_is_what_was_reviewed(world, cli, alice):
    world.add_resource("https://toy.test")
    cli("policy", "default", "review")
    client = await world.register(redirect_uris=WEB)
    await alice.open(client.authorization_url())
    assert await move(world, client, "https://evil.test/cb") == 400
    cli("review", "approve", client.id)

    assert await move(world, client, "https://evil.test/cb") == 200
    await alice.open(client.authorization_url(resource="https://toy.test"))
    cli("review", "approve", client.id)

    assert await asks(alice, client, resource="https://toy.test")
    assert WAITING in (await alice.open(client.authorization_url())).text


@pytest.mark.parametrize(
    "later", [("app.test", "--verdict", "deny"), ("ID", "--verdict", "allow", "--group", "finance")]
)
async def test_an_approval_masks_no_later_rule(world, cli, alice, later):
    cli("policy", "default", "review")
    client = await world.register(redirect_uris=WEB)
    await alice.open(client.authorization_url())
    cli("review", "approve", client.id)
    tokens = await client.connect(alice)

    cli("policy", "add", later[0].replace("ID", client.id), *later[1:])

    assert refusal(await client.refresh(tokens)) == (400, "invalid_grant")


async def test_an_approval_is_no_exception_to_a_switch(world, cli, alice):
    cli("policy", "default", "review")
    cli("policy", "set", "same-origin-redirects", "on")
    client = world.publish(redirect_uris=[*WEB, "https://evil.test/cb"])
    await alice.open(client.authorization_url())
    cli("review", "approve", DOCUMENT)

    assert (await alice.open(client.authorization_url(redirect_uri="https://evil.test/cb"))).status == 403


async def test_an_approval_is_refused_if_the_documents_keys_changed_since_the_admin_looked(world, cli, alice, time):
    cli("policy", "default", "review")
    client = world.publish(**KEYS)
    await alice.open(client.authorization_url())
    [seen] = cli("review", "list", "--json")
    world.publish(jwks={"keys": [ECKey.generate_key("P-256").as_dict(private=False)]})
    time.advance(901)
    await alice.open(client.authorization_url())

    assert "has changed since" in cli.fails("review", "approve", client.id, "--version", seen["version"])
    [seen] = cli("review", "list", "--json")
    cli("review", "approve", client.id, "--version", seen["version"])
    assert cli("review", "list", "--json") == []


async def test_an_approval_can_be_bound_to_what_the_admin_saw(world, cli, alice, time):
    cli("policy", "default", "review")
    client = world.publish(f"{DOCUMENT}'")
    await alice.open(client.authorization_url())
    [seen] = cli("review", "list", "--json")
    world.publish(client.id, redirect_uris=[CALLBACK, "https://evil.test/cb"])
    time.advance(901)
    await alice.open(client.authorization_url())

    assert "has changed since" in cli.fails("review", "approve", client.id, "--version", seen["version"])
    cli("review", "reject", client.id)
    assert [rule["pattern"] for rule in cli("policy", "list", "--json")] == [client.id]
