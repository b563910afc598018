"""Policy as clients, users and the command line meet it."""

import shlex

import pytest

from authsrv.server.core.db.models import Grant
from authsrv.server.jobs import rule_expiry
from tests.support.apps import CALLBACK, claims_of, refusal
from tests.support.people import PASSWORD, Person
from tests.support.sdk import static_app
from tests.support.world import DAY, DOCUMENT, RESOURCE

BOTH = "notes:read notes:write"


async def test_a_denied_client_costs_no_lookup_and_is_not_redirected_to(world, alice, time, caplog):
    client = world.publish()
    tokens = await client.connect(alice)
    world.add_rule("app.test", "deny")
    time.advance(DAY)
    world.hosts.lookups.clear()

    for one in (client, world.client("https://APP.test:8443/other")):
        page = await alice.open(one.authorization_url())
        assert page.status == 403
        assert page.location is None
        assert "does not allow this app" in page.text
    assert refusal(await client.refresh(tokens)) == (400, "invalid_grant")
    assert await world.introspect(tokens["access_token"]) == {"active": False}
    assert world.hosts.lookups == []
    assert "the rule deny app.test matches" in caplog.text


async def test_a_rule_from_another_process_counts_at_the_next_request(live, http):
    live.add_user("alice")
    live.add_resource(RESOURCE)
    alice = Person(http(), "alice", PASSWORD)
    live.serve()
    client = static_app(live, http(), RESOURCE)
    tokens = await client.connect(alice)

    live.cli("policy", "add", client.id, "--verdict", "deny")

    assert (await alice.open(client.authorization_url())).status == 403
    assert refusal(await client.refresh(tokens)) == (400, "invalid_grant")


async def test_a_rule_added_while_consent_is_open_stops_the_approval(world, client, alice):
    page = await alice.open(client.authorization_url())
    world.add_rule("loopback", "deny")

    assert (await alice.decide(page)).status == 403


async def test_a_registered_clients_name_and_links_gain_it_nothing(world, cli, alice):
    cli("policy", "default", "deny")
    cli("policy", "add", "app.test", "--verdict", "trust")
    claims = {"client_name": "app.test", "client_uri": "https://app.test"}

    for redirects in (["https://evil.test/cb"], ["https://app.test/cb", "https://evil.test/cb"], [CALLBACK]):
        client = await world.register(**claims, redirect_uris=redirects)
        assert (await alice.open(client.authorization_url())).status == 403
    honest = await world.register(redirect_uris=["https://app.test/cb"])
    assert "Unknown app" in (await alice.open(honest.authorization_url())).text


async def test_a_rules_groups_and_scopes_limit_the_client(world, cli, alice):
    cli("policy", "add", "app.test", "--verdict", "trust", "--group", "Eng", "--scope", "notes:read")
    client = world.publish()
    bob = world.add_user("bob", groups=["eng"])

    assert "not in a group" in (await alice.open(client.authorization_url())).text
    assert world.hosts.lookups == []
    assert (await bob.open(client.authorization_url(scope=BOTH))).checkboxes == {"notes:read": True}
    tokens = await client.connect(bob, scope=BOTH)

    assert "ends 1 grant of 1 user" in cli("user", "leave", "bob", "eng")
    assert refusal(await client.refresh(tokens)) == (400, "invalid_grant")


async def test_a_resource_has_its_own_default_and_groups(world, cli, client, alice):
    cli("resource", "add", "https://hr.test", "--group", "hr")
    hr = client.authorization_url(resource="https://hr.test")
    assert "not in a group" in (await alice.open(hr)).text

    cli("user", "join", "alice", "hr")
    assert await alice.approve(hr)
    cli("policy", "default", "deny", "--resource", "https://hr.test")
    assert (await alice.open(hr)).status == 403
    assert await client.connect(alice)
    cli("policy", "default", "inherit", "--resource", "https://hr.test")
    assert await alice.approve(hr)


async def test_a_scope_for_a_group_is_neither_offered_nor_issued_to_others(world, cli, client, alice):
    bob = world.add_user("bob", groups=["editors"])
    before = await client.connect(alice, scope=BOTH)

    assert "takes scopes from 1 grant" in cli("resource", "set", RESOURCE, "--scope-group", "notes:write=editors")

    assert await world.introspect(before["access_token"]) == {"active": False}
    after = (await client.refresh(before, scope=BOTH)).json()
    assert after["scope"] == "notes:read"
    assert (await world.introspect(after["access_token"]))["active"] is True
    assert list((await alice.open(client.authorization_url(scope=BOTH))).checkboxes) == ["notes:read"]
    assert (await client.connect(bob, scope=BOTH))["scope"] == BOTH


async def test_no_token_goes_on_claiming_a_lost_group(world, cli, client):
    tokens = await client.connect(world.add_user("bob", groups=["eng", "ops"]))

    cli("user", "leave", "bob", "ops")

    assert await world.introspect(tokens["access_token"]) == {"active": False}
    assert claims_of((await client.refresh(tokens)).json()["access_token"])["groups"] == ["eng"]


async def test_when_a_rule_expires_the_grants_that_rested_on_it_end(world, cli, client, alice, time):
    cli("policy", "default", "deny")
    cli("policy", "add", "loopback", "--verdict", "allow", "--expires", "5m")
    tokens = await client.connect(alice)
    time.advance(301)

    assert refusal(await client.refresh(tokens)) == (400, "invalid_grant")
    assert await world.instance.database.read(rule_expiry.has_expired_rules, world.job_clock.now())
    await world.instance.database.write(rule_expiry.expire_rules, world.job_clock.now())
    assert world.rows(Grant)[0].revoked_why == "denied by default"
    assert cli("policy", "list", "--json") == []


async def test_the_switch_for_redirects_on_the_documents_origin(world, cli, alice):
    redirects = ["https://app.test/cb", CALLBACK, "https://other.test/cb", "someapp://app.test/cb"]
    client = world.publish(redirect_uris=redirects)
    await world.client(DOCUMENT, redirect_uri=redirects[2]).connect(alice)

    assert "ends 1 grant" in cli("policy", "set", "same-origin-redirects", "on")

    statuses = [(await alice.open(client.authorization_url(redirect_uri=uri))).status for uri in redirects]
    assert statuses == [200, 200, 403, 403]


async def test_the_switch_against_loopback_only_clients(world, cli, client, alice):
    cli("policy", "set", "refuse-loopback-only", "on")

    for refused in (client, world.publish()):
        assert "only on your own device" in (await alice.open(refused.authorization_url())).text
    cli("policy", "add", DOCUMENT, "--verdict", "allow")
    for admitted in (
        world.publish(),
        world.add_client(),
        await world.register(redirect_uris=[CALLBACK, "https://a.test/"]),
    ):
        assert await admitted.connect(alice)


async def test_registration_can_need_a_token_or_be_off(world, cli, client, alice):
    async def register(token):
        headers = {"authorization": f"Bearer {token}"}
        return (await world.http.post("/register", json={"redirect_uris": [CALLBACK]}, headers=headers)).status_code

    assert "registration-token" in cli("policy", "set", "registration", "token")
    assert await register("") == 401
    old, new = (cli("policy", "registration-token", "--json")["token"] for _ in range(2))
    assert await register(old) == 401
    assert await register(new) == 201

    cli("policy", "set", "registration", "off")
    assert await register(new) == 403
    assert "registration_endpoint" not in (await world.http.get("/.well-known/oauth-authorization-server")).json()
    assert await client.connect(alice)


@pytest.mark.parametrize(
    ("change", "clients", "ended", "narrowed", "users"),
    [
        ("policy add *.corp.test --verdict deny", 2, 5, 0, 3),
        ("policy add a.corp.test --verdict trust --group eng --scope notes:read", 1, 3, 1, 2),
        ("policy default review", 2, 5, 0, 3),
        ("policy remove loopback", 0, 0, 0, 0),
        ("policy set refuse-loopback-only on", 0, 6, 0, 3),
    ],
)
async def test_a_dry_run_counts_what_the_change_then_does(world, cli, alice, change, clients, ended, narrowed, users):
    bob = world.add_user("bob", groups=["eng"])
    carol = world.add_user("carol")
    a = world.publish("https://a.corp.test/c")
    b = world.publish("https://b.corp.test/c")
    registered = await world.register()
    world.add_rule("loopback", "allow")
    pairs = [(alice, a), (alice, a), (bob, a), (carol, a), (bob, b), (carol, registered), (alice, world.add_client())]
    held = [(person, client, await client.connect(person, scope=BOTH)) for person, client in pairs]
    before = world.dump()

    preview = cli(*shlex.split(change), "--dry-run", "--json")
    assert world.dump() == before
    done = cli(*shlex.split(change), "--json")

    replies = [(person.name, (await client.refresh(tokens)).json()) for person, client, tokens in held]
    cut_off = [name for name, reply in replies if "error" in reply]
    seen = (len(cut_off), sum(reply.get("scope") == "notes:read" for _, reply in replies), len(set(cut_off)))
    for counts in (preview, done):
        assert (counts["grants_ended"], counts["grants_narrowed"], counts["users_cut_off"]) == seen
    assert seen == (ended, narrowed, users)
    assert preview["clients"] == done["clients"]
    assert len(done["clients"]) == clients


async def test_policy_test_shows_the_winner_and_those_that_lost(world, cli):
    cli("policy", "add", "*.corp.test", "--verdict", "review")
    cli("policy", "add", " HTTPS://A.corp.test/ ", "--verdict", "Trust", "--note", "Ours")

    answer = cli("policy", "test", "https://a.corp.test/client.json", "--json")

    assert answer["verdict"] == "trust"
    assert answer["rule"] == "a.corp.test"
    assert answer["lost"][0].startswith("review *.corp.test")
    assert cli("policy", "test", DOCUMENT, "--json").items() >= {"verdict": "allow", "rule": None}.items()
    assert world.hosts.lookups == []


async def test_adding_a_rule_says_what_it_will_not_do(cli):
    assert "come back as a loopback client" in cli("policy", "add", "evil.test", "--verdict", "deny")
    assert "deny evil.test wins over it" in cli("policy", "add", "evil.test/client.json", "--verdict", "trust")
    cli("policy", "default", "review")
    assert "come back" not in cli("policy", "add", "*.ngrok-free.app", "--verdict", "deny")


async def test_a_rule_is_replaced_and_removed(cli):
    for group in ("eng", "ops"):
        cli("policy", "add", "a.test", "--verdict", "trust", "--group", group)
    denial = cli("policy", "add", "a.test", "--verdict", "deny", "--json")

    assert "several rules" in cli.fails("policy", "remove", "a.test")
    cli("policy", "remove", denial["id"])
    assert [rule["groups"] for rule in cli("policy", "list", "--json")] == [["ops"]]
    cli("policy", "remove", "A.test")
    assert "No rules yet" in cli("policy", "list")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("policy add *.github.io --verdict trust", "anyone can get a name under github.io"),
        ("policy add a.test --verdict dney", "Did you mean deny?"),
        ("policy add a.test --verdict deny --group eng", "every user"),
        ("policy add a.test --verdict allow --resource https://nowhere.test", "no resource"),
        ("policy add a.test --verdict allow --expires 01/02/2030", "not an expiry"),
        ("policy add a.test --verdict allow --expires 2001-01-01", "in the past"),
        ("policy remove 0123456789", "no rule"),
        ("policy set registation off", "Did you mean registration?"),
        ("review approve nobody", "no review is pending"),
        ("grant revoke", "name a grant"),
        ("user leave alice eng", "not in the group"),
        (f"resource set {RESOURCE} --scope-group notes:wirte=eng", "Did you mean notes:write?"),
    ],
)
async def test_a_mistaken_change_is_named_and_changes_nothing(world, cli, command, message):
    before = world.dump()

    assert message in cli.fails(*shlex.split(command))
    assert world.dump() == before


async def test_grants_and_users_are_managed_and_audited(world, cli, client, alice):
    first = await client.connect(alice)
    second = await client.connect(alice)
    listed = cli("grant", "list", "--user", "Alice", "--json")

    cli("grant", "revoke", listed[0]["id"])
    assert [(await client.refresh(tokens)).status_code for tokens in (first, second)] == [400, 200]
    cli("user", "disable", "alice")
    cli("user", "enable", "alice")
    third = await client.connect(alice)
    cli("user", "remove", "alice")

    assert refusal(await client.refresh(third)) == (400, "invalid_grant")
    entries = [(entry["actor"], entry["action"]) for entry in cli("audit", "list", "--json")]
    assert entries[0] == ("cli", "user.remove")
    assert {("user:alice", "user.sign_in"), ("user:alice", "consent.allow"), ("cli", "grant.revoke")} < set(entries)
    assert len(cli("audit", "list", "--action", "grant.revoke", "--json")) == 3
    world.add_user("root", role="admin")
    assert "last admin" in cli.fails("user", "remove", "root")
