"""A change that refuses a grant's next token also revokes its current ones, and says so."""

import json

import pytest
from joserfc.jwk import ECKey

from tests.support import agents
from tests.support.apps import CALLBACK, claims_of, refusal
from tests.support.world import DOCUMENT, RESOURCE, document

pytestmark = pytest.mark.sql

MACHINE = {"grants": ["client_credentials"], "resources": [RESOURCE], "scopes": ["notes:read", "notes:write"]}


def ask(client, **changes):
    return client.post("/token", grant_type="client_credentials", resource=RESOURCE, **changes)


async def is_revoked(world, tokens):
    """As a guard learns it: from the list."""
    listed = [entry["id"] for entry in (await world.http.get("/revocations")).json()["revoked"]]
    return claims_of(tokens["access_token"])["gid"] in listed


async def change_client(world, client, **settings):
    changed = await world.api().post("/clients/change", json={"name": "Wiki", "client_id": client.id} | settings)
    assert changed.status_code == 200, changed.text
    return changed.json()


async def test_emptying_a_machines_scopes_revokes_its_tokens(world):
    machine = world.add_client(**MACHINE)
    tokens = (await ask(machine)).json()

    outcome = await change_client(world, machine, **MACHINE | {"scopes": []})

    assert outcome["effect"]["grants_ended"] == 1
    assert await is_revoked(world, tokens)


async def test_a_rule_with_no_scopes_revokes_a_document_machines_tokens(world, cli):
    key = ECKey.generate_key("P-256", {"kid": "k"})
    machine = world.publish(token_endpoint_auth_method="private_key_jwt", jwks={"keys": [key.as_dict(private=False)]})
    world.add_rule(DOCUMENT, "trust", **MACHINE)
    tokens = (await ask(machine, **machine.assertion(key))).json()

    said = cli("policy", "add", DOCUMENT, "--verdict", "trust", "--grant", "client_credentials", "--resource", RESOURCE)

    assert "ends 1 grant" in said
    assert await is_revoked(world, tokens)
    assert refusal(await ask(machine, **machine.assertion(key))) == (400, "invalid_scope")


async def test_taking_the_code_flow_from_a_client_revokes_its_tokens(world, alice):
    client = world.add_client()
    tokens = await client.connect(alice)

    await change_client(world, client, redirect_uris=[CALLBACK], grants=["device_code"])  # It keeps its refresh tokens.

    assert await is_revoked(world, tokens)
    assert (await client.refresh(tokens)).status_code == 400


async def test_pinning_a_document_that_demands_dpop_revokes_bearer_tokens(world, alice, cli, tmp_path):
    client = world.publish()
    tokens = await client.connect(alice)
    (tmp_path / "client.json").write_text(json.dumps(document(dpop_bound_access_tokens=True)))

    cli("client", "pin", DOCUMENT, "--file", tmp_path / "client.json")

    assert await is_revoked(world, tokens)
    assert refusal(await client.refresh(tokens)) == (400, "invalid_dpop_proof")


async def test_a_replaced_secret_is_refused_from_the_next_request(world, time, monkeypatch):
    machine = world.add_client(**MACHINE)
    api = world.api()
    monkeypatch.setattr(time, "monotonic", lambda: 1000.0)  # No cache can expire.
    assert (await ask(machine)).status_code == 200

    await api.post("/clients/rotate-secret", json={"client_id": machine.id})

    assert refusal(await ask(machine)) == (401, "invalid_client")


async def exchanged_tokens(world, alice):
    """Tokens that FRONT got for RESOURCE with alice's token."""
    secret = world.add_resource(agents.FRONT, exchanges={RESOURCE: ["notes:read"]})
    tokens = await (await world.register()).connect(alice, resource=agents.FRONT)
    return (await agents.exchange(world, secret, tokens["access_token"])).json()


async def test_removing_an_exchange_pair_counts_the_grants_that_end(world, alice, cli):
    exchanged = await exchanged_tokens(world, alice)

    assert "ends 1 grant of 1 user" in cli("resource", "set", agents.FRONT, "--exchange", "", "--dry-run")
    assert not await is_revoked(world, exchanged)
    assert "ends 1 grant of 1 user" in cli("resource", "set", agents.FRONT, "--exchange", "")
    assert await is_revoked(world, exchanged)


@pytest.mark.parametrize("revoke", [False, True])
async def test_replacing_a_clients_secret_ends_its_grants_only_if_asked_to(world, cli, revoke):
    machine = world.add_client(**MACHINE)
    tokens = (await ask(machine)).json()
    preview = await world.api().post(
        "/clients/rotate-secret?dry_run=true", json={"client_id": machine.id, "revoke": revoke}
    )

    said = cli("client", "rotate-secret", machine.id, *(["--revoke"] if revoke else []))

    assert preview.json()["effect"]["grants_ended"] == (1 if revoke else 0)
    assert ("keep working" in str(preview.json()["effect"]["notes"])) == (not revoke)
    assert ("keep working" in said) == (not revoke)
    assert await is_revoked(world, tokens) == revoke


@pytest.mark.parametrize("revoke", [False, True])
async def test_replacing_a_clients_keys_ends_its_grants_only_if_asked_to(world, revoke):
    old_key = ECKey.generate_key("P-256", {"kid": "old"})
    new_key = ECKey.generate_key("P-256", {"kid": "new"})
    machine = world.add_client(**MACHINE, jwks=json.dumps(old_key.as_dict(private=False)))
    tokens = (await ask(machine, **machine.assertion(old_key))).json()

    outcome = await change_client(
        world, machine, **MACHINE, jwks=json.dumps(new_key.as_dict(private=False)), revoke=revoke
    )

    assert ("keep working" in str(outcome["effect"]["notes"])) == (not revoke)
    assert await is_revoked(world, tokens) == revoke


@pytest.mark.parametrize("revoke", [False, True])
async def test_replacing_a_resources_secret_ends_what_it_exchanged_only_if_asked_to(world, alice, cli, revoke):
    exchanged = await exchanged_tokens(world, alice)

    said = cli("resource", "rotate-secret", agents.FRONT, *(["--revoke"] if revoke else []))

    assert ("keep working" in said) == (not revoke)
    assert await is_revoked(world, exchanged) == revoke


@pytest.mark.parametrize("revoke", [False, True])
async def test_pinning_other_keys_ends_a_clients_grants_only_if_asked_to(world, alice, cli, tmp_path, revoke):
    old_key = ECKey.generate_key("P-256", {"kid": "old"})
    client = world.publish(jwks={"keys": [old_key.as_dict(private=False)]})
    tokens = await client.connect(alice)
    (tmp_path / "client.json").write_text(json.dumps(document()))

    said = cli("client", "pin", DOCUMENT, "--file", tmp_path / "client.json", *(["--revoke"] if revoke else []))

    assert ("keep working" in said) == (not revoke)
    assert await is_revoked(world, tokens) == revoke


async def test_retiring_an_old_secret_can_end_its_grants(world, cli):
    machine = world.add_client(**MACHINE)
    tokens = (await ask(machine)).json()
    cli("client", "rotate-secret", machine.id, "--keep-old", "1d")

    assert "keep working" in cli("client", "retire-secret", machine.id, "--dry-run")
    assert "ends 1 grant" in cli("client", "retire-secret", machine.id, "--revoke")
    assert await is_revoked(world, tokens)
