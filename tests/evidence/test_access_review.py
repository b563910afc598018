"""Who can reach what, and why."""

import csv
import io

import pytest
from sqlalchemy import text, update

from authsrv.server.clients import rulebook
from authsrv.server.core.db import state
from authsrv.server.core.db.models import Grant, User
from authsrv.server.jobs import sweep
from authsrv.server.manage.records import access
from tests.support.console import post, read_csv
from tests.support.own_login import Shop
from tests.support.tools import WRITES, ToolServer, add_rule, tool
from tests.support.world import DAY, RESOURCE

LEDGER = "https://ledger.test/mcp"
pytestmark = pytest.mark.sql


async def report(api, **search):
    response = await api.get("/access", params=search)
    assert response.status_code == 200, response.text
    return {(item["name"], item["server"]): item for item in response.json()["items"]}


async def test_it_gives_the_reason_the_scopes_and_the_verdict_on_each_tool(world, api, learned, intern):
    world.add_resource(LEDGER, groups=["finance"])
    world.add_user("fran", groups=["finance"])
    await post(api, "resources/set", url=RESOURCE, scope_groups={"notes:write": ["finance"]})
    add_rule(world, "class:write", "deny", groups=["interns"])
    add_rule(world, "delete_note", "ask")
    add_rule(world, "read_note", "deny", users=["fran"], clients=["https://app.test/c"])

    found = await report(api)

    assert list(found) == [("alice", "notes"), ("fran", "ledger"), ("fran", "notes"), ("ivan", "notes")]
    assert found["fran", "ledger"]["reason"] == "They are in finance."
    assert [found[name, "notes"]["scopes"] for name in ("alice", "fran")] == [
        ["notes:read"],
        ["notes:read", "notes:write"],
    ]
    verdicts = ("allowed", "asked", "denied", "conditional")
    assert {name: [found[name, "notes"][f"tools_{verdict}"] for verdict in verdicts] for name, _ in found} == {
        "alice": [["add_note", "read_note"], ["delete_note"], [], []],
        "fran": [["add_note"], ["delete_note"], [], ["read_note"]],
        "ivan": [["read_note"], [], ["add_note", "delete_note"], []],
    }
    refused = await report(api, user="ALICE ", resource="ledger", refused=True)
    assert [(item["can_reach"], item["reason"]) for item in refused.values()] == [(False, "It is only for finance.")]


async def test_machines_and_what_they_reach_by_exchange_are_listed(world, api):
    world.add_resource(LEDGER, {"read": "", "pay": ""})
    await post(api, "resources/set", url=RESOURCE, exchanges={LEDGER: ["read"]})
    machine = {"resources": [RESOURCE], "scopes": ["notes:read"]}
    await post(api, "clients", name="Cron", grants=["client_credentials"], **machine)
    await post(api, "workloads", name="ci", issuer="https://ci.test", claims={"sub": ["job"]}, **machine)

    found = {key: item for key, item in (await report(api)).items() if item["kind"] == "machine"}

    assert {key: item["scopes"] for key, item in found.items()} == {
        (name, server): scopes
        for name in ("Cron", "Workload ci")
        for server, scopes in (("notes", ["notes:read"]), ("ledger", ["read"]))
    }
    assert found["Cron", "ledger"]["reason"].startswith(f"Only by way of {RESOURCE}")


async def test_a_use_is_known_long_after_its_grant_and_its_call_are_deleted(world, api, learned, token, time):
    world.add_user("bob")
    time.advance(600)
    assert await learned.runs(token, "read_note")
    await learned.settle()
    [call] = (await api.get("/calls")).json()["items"]

    async def unused_after(days):
        time.advance(days * DAY)
        await world.instance.database.write(sweep.sweep, time.time())
        await world.instance.database.write(sweep.sweep_calls, time.time(), world.instance.settings)
        return sorted(name for name, _ in await report(api, unused=True))

    assert await unused_after(89) == []
    world.add_user("newcomer")
    assert await unused_after(200) == ["alice", "bob", "newcomer"]
    assert world.rows(Grant) == []
    found = await report(api)
    assert [found[name, "notes"]["last_used_at"] for name in ("alice", "bob")] == [call["at"], None]


@pytest.mark.parametrize("ends_by", ["expiry", "removing the client"])
async def test_a_token_counts_as_a_use_where_no_guard_reports_calls(world, api, client, alice, time, ends_by):
    await client.connect(alice)
    used_at = (await report(api))["alice", "notes"]["last_used_at"]

    if ends_by == "expiry":
        await world.instance.database.write(sweep.sweep, time.time() + 380 * DAY)
    else:
        await post(api, "clients/remove", client_id=client.id)

    assert world.rows(Grant) == []
    assert used_at
    assert (await report(api))["alice", "notes"]["last_used_at"] == used_at


async def test_after_an_upgrade_nothing_counts_as_unused_for_90_days(world, api, time):
    time.advance(200 * DAY)
    await world.instance.database.write(state.put, "uses_known_since", repr(time.time()))
    assert await report(api, unused=True) == {}

    time.advance(91 * DAY)
    assert list(await report(api, unused=True)) == [("alice", "notes")]


@pytest.mark.parametrize("limit", [1, 2, 5])
async def test_pages_leave_nothing_out_and_repeat_nothing(world, api, monkeypatch, limit):
    for name in "abc":
        world.add_resource(f"https://{name}.test/mcp", groups=[name])
        world.add_user(name, groups=["a", name])
        await post(api, "clients", name=name, grants=["client_credentials"], resources=[f"https://{name}.test/mcp"])
    whole = list(await report(api))
    monkeypatch.setattr(access, "_MAX_EXAMINED", 3)

    paged = []
    cursor = ""
    while cursor is not None:
        page = (await api.get("/access", params={"limit": limit, "cursor": cursor})).json()
        paged += [(item["name"], item["server"], item["kind"]) for item in page["items"]]
        cursor = page["next_cursor"]

    assert len(set(paged)) == len(paged) == 12
    assert list(dict.fromkeys(item[:2] for item in paged)) == whole


async def test_the_console_the_api_and_the_command_export_the_same(world, api, root, cli, learned):
    world.add_user("=cmd|x")
    await root.open("/admin")

    rows = read_csv(await root.http.get("/admin/access.csv?resource=notes"))

    assert rows == read_csv(await world.api("viewer").get("/access.csv"))
    assert rows == list(csv.DictReader(io.StringIO(cli("access", "report", "--csv").removeprefix("\ufeff"))))
    assert [row["name"] for row in rows] == ["'=cmd|x", "alice", "root"]
    assert rows[1]["tools_allowed"] == "add_note, delete_note, read_note"
    assert [item["name"] for item in cli("access", "report", "--user", "alice", "--json")] == ["alice"]
    assert "3 allowed" in cli("access", "report")


async def test_a_mistake_is_refused_and_is_no_empty_report(api, alice, cli):
    assert "Did you mean notes?" in cli.fails("access", "report", "--resource", "nots", "--csv")
    assert "no user" in cli.fails("access", "report", "--user", "alcie")
    assert "no group" in cli.fails("access", "report", "--group", "nobody")
    assert (await api.get("/access?usr=alice")).status_code == 400
    assert (await api.get("/access.csv?user=nobody")).status_code == 404
    assert (await alice.open("/admin/access.csv")).status == 403


async def test_a_user_who_has_not_signed_in_at_their_provider_for_long_is_listed_as_unused(world, api, time):
    time.advance(200 * DAY)
    lapse = update(User).values(confirmed_until=time.time() - 100 * DAY)
    await world.instance.database.write(lambda db: db.execute(lapse).close())

    found = await report(api, unused=True)

    assert "must first sign in again" in found["alice", "notes"]["reason"]


async def test_no_server_is_left_out_whatever_the_order_of_their_names(world, api):
    names = ["git-lab", "github", "notes", "notes-wiki", "notesapp"]
    for name in {*names} - {"notes"}:
        world.add_resource(f"https://{name}.test/mcp")

    def ignore_hyphens(db):
        if db.get_bind().dialect.name == "postgresql":
            db.execute(text("CREATE COLLATION shifted (provider = icu, locale = 'en-US-u-ka-shifted')"))
            db.execute(text("ALTER TABLE resources ALTER COLUMN short_name TYPE text COLLATE shifted"))

    await world.instance.database.write(ignore_hyphens)

    assert [server for _, server in await report(api)] == names


async def test_a_registered_app_counts_under_any_loopback_name_and_with_registration_off(world, api, alice):
    app = await world.register(redirect_uris=["http://localhost/callback"])
    world.add_rule("loopback", "allow")
    world.add_rule("127.0.0.1", "deny")
    await post(api, "resources/set", url=RESOURCE, default_verdict="deny")
    await world.instance.database.write(rulebook.mark_changed, rulebook.PolicyOptions(registration="off"))

    assert (await app.connect(alice))["access_token"]
    assert ("alice", "notes") in await report(api)


async def test_a_grant_from_before_the_server_had_scopes_counts(world, api, alice, client, intern):
    world.add_resource(LEDGER)
    tokens = await client.connect(alice, resource=LEDGER)
    await post(api, "resources/set", url=LEDGER, scopes={"pay": "Pay"}, scope_groups={"pay": ["finance"]})

    assert (await client.refresh(tokens)).status_code == 200
    found = await report(api, resource=LEDGER)
    assert {name: item["reason"] for (name, _), item in found.items()} == {
        "alice": "Only with an app that they connected before it had scopes."
    }


async def test_an_app_whose_rule_has_expired_is_not_taken_for_one_whose_rule_holds(world, api, alice, time):
    await post(api, "resources/set", url=RESOURCE, default_verdict="deny")
    held_back, free = world.add_client(), world.add_client()
    world.add_rule(held_back.id, "allow", groups=["finance"])
    world.add_rule(free.id, "allow", groups=["finance"], expires="1h")
    time.advance(7200)

    assert (await free.connect(alice))["access_token"]
    assert ("alice", "notes") in await report(api)


async def test_a_tool_that_is_denied_outside_the_callers_organization_is_conditional(world, api, client):
    shop = Shop(world)
    server = ToolServer(world, resource=shop.resource, secret=shop.resource_secret)
    server.offer(tool("pay", WRITES, inputSchema={"type": "object", "properties": {"org": {"type": "string"}}}))
    token = (await shop.connect(world.person("ann"), client))["access_token"]
    add_rule(world, "pay", "deny", url=shop.resource, unless=["org = {organization}"])
    await server.settle()
    await server.listed(token)
    await server.settle()

    [item] = (await report(api, resource=shop.resource)).values()

    assert "pay" in item["tools_conditional"]
