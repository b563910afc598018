"""Writing rules on arguments, what callers and approvers are told, and what is recorded."""

import json

import pytest
from sqlalchemy import update
from starlette.testclient import TestClient

from authsrv.guard import Guard
from authsrv.guard.testing import FakeIssuer
from authsrv.server.core.db.models import AuditEntry, Tool
from tests.conditions.conftest import TEXT, takes
from tests.support.approvals import decide
from tests.support.console import do, open_form, post
from tests.support.guarded import bearer, call, rpc
from tests.support.world import ISSUER, RESOURCE

PUBLIC = "path|paths|source|destination under /public"


async def test_a_refusal_names_the_argument_and_what_is_allowed_but_never_the_value(agent, rule):
    await rule("*", "deny", unless=[PUBLIC])
    await rule("pay", "deny", when=["to = {user_id}"])

    assert await agent.runs("move_file", {"source": "/public/a", "destination": "/public/b"})
    said = await agent.says("move_file", {"source": "/public/a", "destination": "/secret"})
    assert f"The argument destination is not allowed as it is. What is allowed: {PUBLIC}." in said
    assert "secret" not in said
    assert "path is not a plain absolute path" in await agent.says("read_file", {"path": "/public/../a"})


async def test_only_what_no_arguments_could_get_through_is_hidden(server, agent, rule):
    await rule("*", "deny", unless=[PUBLIC])

    assert await server.listed(agent.token) == ["read_file", "read_files", "move_file"]
    assert not await server.reaches(agent.token, "resources/read", uri="file:///secret")


async def test_a_repeated_key_and_a_near_spelling_get_nothing_through(server, agent, rule):
    await rule("read_file", "deny", unless=[PUBLIC])
    body = json.dumps(call("read_file", path="/secret")).replace('"/secret"', '"/secret", "path": "/public/a"')
    headers = bearer(agent.token) | {"content-type": "application/json"}

    assert (await server.http.post("/mcp", content=body, headers=headers)).status_code == 400
    assert not await agent.runs("Read_File", {"path": "/secret"})
    assert not server.ran


async def test_an_allowing_rule_says_what_it_lacks(agent, rule, api, server):
    await post(api, "tools/default", url=RESOURCE, verdict="deny")
    await rule("pay", "allow", when=["amount <= 500"], unless=["to domain evil.test"])

    assert await agent.runs("pay", {"amount": 5, "to": "a@b.test"})
    assert "What is allowed: amount <= 500" in await agent.says("pay", {"amount": 501, "to": "a@b.test"})
    assert "not allowed: to domain evil.test" in await agent.says("pay", {"amount": 5, "to": "a@evil.test"})


async def test_only_the_call_that_meets_the_condition_is_asked_about_and_the_page_says_why(agent, rule, alice):
    await rule("pay", "ask", when=["amount > 500"])

    assert await agent.runs("pay", {"amount": 500})
    link = await agent.asks("pay", {"amount": 501})
    assert "“amount > 500” is true" in (await alice.open(link)).text
    assert "is in doubt: amount is missing" in (await alice.open(await agent.asks("pay", {}))).text
    await decide(alice, link)
    assert await agent.runs("pay", {"amount": 501})
    assert not await agent.runs("pay", {"amount": 501})


async def test_a_changed_condition_voids_an_approval_and_another_tools_rule_does_not(agent, rule, alice, api, server):
    rule_id = await rule("pay", "ask", when=["amount > 500"])
    for amount in (501, 502):
        await decide(alice, await agent.asks("pay", {"amount": amount}))

    await rule("checkout", "deny", when=["force = true"])
    assert await agent.runs("pay", {"amount": 501})
    await post(api, "tool-rules/set", id=rule_id, when=["amount > 400"])
    await server.settle()
    assert await agent.asks("pay", {"amount": 502})


async def test_the_arguments_of_a_tool_from_an_earlier_release_are_learned_at_its_next_list(world, server, agent, rule):
    world.manage(lambda op: op.db.execute(update(Tool).values(arguments=None)))
    await rule("read_file", "deny", unless=[PUBLIC])
    assert "until the tools have been listed" in await agent.says("read_file", {"path": "/public/a"})

    assert "read_file" in await server.listed(agent.token)
    await server.settle()

    assert await agent.runs("read_file", {"path": "/public/a"})
    assert all(tool.arguments is not None for tool in world.rows(Tool))


def notes(cli, *arguments):
    return "\n".join(cli("tool", "rule", "add", "notes", *arguments, "--json")["notes"])


async def test_writing_a_rule_names_what_it_misses_and_leaves_open(agent, cli):
    misspelt = notes(cli, "checkout", "--verdict", "ask", "--unless", "branch like feature/*")
    assert "No tool that it matches has the argument branch. Did you mean branch_name?" in misspelt

    of_one_tool = notes(cli, "checkout", "--verdict", "deny", "--when", "branch_name = main")
    assert "other tools that may take such a value: create_branch (base_branch), create_branch (branch_name)" in (
        of_one_tool
    )
    assert "the other arguments of checkout: force" in of_one_tool

    of_all = notes(cli, "*", "--verdict", "deny", "--unless", "path|source under /public")
    assert "may take such a value too: destination of move_file" in of_all
    assert "take no such argument: checkout, create_branch, list_roots, pay, read_files" in of_all

    assert "always in doubt for memo of pay" in notes(cli, "pay", "--verdict", "deny", "--when", "memo > 5")


async def test_a_rule_is_checked_again_when_a_tool_changes(world, server, agent, rule, root):
    await rule("read_file", "deny", unless=["path under /public"])

    server.offer(takes("read_file", file_path=TEXT))
    await server.listed(agent.token)
    await server.settle()

    assert not await agent.runs("read_file", {"path": "/public/a", "file_path": "/secret"})
    [entry] = [entry for entry in world.rows(AuditEntry) if entry.action == "tool-rule.outdated"]
    assert "Did you mean file_path?" in str(entry.details)
    assert "Did you mean file_path?" in (await root.open("/admin/tool-rules")).text


async def test_an_argument_that_a_definition_drops_is_judged_until_the_tool_is_accepted(server, agent, rule, cli):
    await rule("move_file", "deny", unless=[PUBLIC])
    server.offer(takes("move_file", source=TEXT))
    await server.listed(agent.token)
    await server.settle()

    assert "destination is missing" in await agent.says("move_file", {"source": "/public/a"})
    assert "no longer declares destination" in cli("tool", "rule", "list")
    cli("tool", "accept", "notes", "move_file")
    await server.settle()
    assert await agent.runs("move_file", {"source": "/public/a"})


async def test_an_argument_inside_a_string_of_json_is_not_recorded_as_absent(server, agent, rule, api):
    server.offer(takes("push", options={"type": "object", "properties": {"branch": TEXT}}))
    await server.listed(agent.token)
    await rule("push", record=["options.branch"])

    for options in ({"branch": "main"}, '{"branch": "main"}', ['{"branch": "main"}'], {}):
        await agent.send("push", {"options": options})

    assert [one["options.branch"] for one in await logged(server, api)] == ["main", "…", ["…"], None]


async def test_a_key_that_could_be_taken_for_a_recorded_argument_is_recorded_too(server, agent, rule, api):
    await rule("pay", record=["to"])

    await agent.send("pay", {"To": "eve", "memo": "rent"})

    assert await logged(server, api) == [{"to": {"to": None, "To": "eve"}}]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("pay --verdict deny --when amount", "an operator and a value"),
        ("pay --verdict deny --when=", "empty"),
        ("pay --when a=b", "needs a verdict"),
        ("pay --verdict deny --when a=b --unless a=b", "both when and unless"),
        ("resource:* --verdict deny --when a=b", "only a tool has arguments"),
        ("pay --verdict ask --vary memo", "add --remember"),
        ("pay --verdict allow --remember 1h", "verdict ask"),
        ("pay --verdict ask --remember 1h --passkey", "never remembered"),
        ("pay --verdict ask --remember 30d", "7 days"),
        ("pay --verdict deny --per-day 5", "allows no call to count"),
        ("pay --per-day 0", "calls a day"),
    ],
)
async def test_a_mistaken_rule_is_refused(cli, arguments, message):
    assert message in cli.fails("tool", "rule", "add", "notes", *arguments.split())


async def test_a_rule_goes_through_an_export_whole(agent, cli, tmp_path):
    settings = "--verdict ask --when amount>500 --unless to=x --remember 90m --vary memo --record to --per-day 9"
    added = cli("tool", "rule", "add", "notes", "pay", *settings.split(), "--json")
    (tmp_path / "all.toml").write_text(cli("export"))
    cli("tool", "rule", "remove", added["id"])

    cli("apply", tmp_path / "all.toml")

    [restored] = cli("tool", "rule", "list", "--json")
    expected = {"when": ["amount > 500"], "unless": ["to = x"], "remember": "90m", "vary": ["memo"], "record": ["to"]}
    assert restored.items() >= (expected | {"per_day": 9}).items()
    assert cli("apply", tmp_path / "all.toml", "--json")["diff"] == []


async def test_the_console_offers_the_tools_own_arguments(agent, root, api):
    at = {"url": RESOURCE, "pattern": "move_file"}
    form = await open_form(root, "tool-rules", **at)
    picked = {"unless_argument": ["source", "destination"], "unless_operator": "under", "unless_value": "/public"}

    await do(root, "tool-rules", at=at, verdict="deny", **picked)

    assert {"source", "destination"} <= form.checkboxes.keys()
    assert "amount" not in form.checkboxes
    [stored] = (await api.get("/tool-rules")).json()["items"]
    assert stored["unless"] == ["source|destination under /public"]
    assert "cannot be used" in (await do(root, "tool-rules", at=at, verdict="deny", when_value="5")).text


async def test_tool_test_explains_a_verdict_on_arguments(agent, rule, cli):
    await rule("pay", "ask", when=["amount > 500"])

    def explained(*arguments):
        return cli("tool", "test", "notes", "pay", "--user", "alice", *arguments, "--json")

    assert explained("--arguments", '{"amount": 5}')["verdict"] == "allow"
    assert explained("--arguments", '{"amount": 501}')["conditions"] == ["“amount > 500” is true"]
    assert "depends on amount" in explained()["notes"][0]
    assert "cannot be read" in cli.fails("tool", "test", "notes", "pay", "--arguments", "{amount: 5}")


def test_a_fake_issuer_takes_conditions_and_a_daily_limit():
    async def app(scope, receive, send):
        sent = json.loads((await receive())["body"])
        result = {"tools": [takes("pay", amount={"type": "number"})]} if sent["method"] == "tools/list" else {}
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]})
        await send({"type": "http.response.body", "body": json.dumps(sent | {"result": result}).encode()})

    guard = Guard(app, issuer=ISSUER, resource=RESOURCE, secret="authsrv_rs_test")
    with FakeIssuer(guard) as issuer:
        client = TestClient(guard, headers=issuer.headers())
        issuer.add_tool_rule("pay", "deny", when="amount > 500")
        issuer.add_tool_rule("pay", per_day=2)
        client.post("/mcp", json=rpc("tools/list"))

        replies = [client.post("/mcp", json=call("pay", amount=amount)).text for amount in (501, 1, 2, 3)]

    assert ["not run" in reply for reply in replies] == [True, False, False, True]
    assert "limit of 2 a day" in replies[-1]


async def test_a_guard_that_knows_neither_is_told_to_deny_what_a_condition_or_daily_limit_could_restrict(world, rule):
    await rule("a", "deny", when=["x = 1"])
    await rule("b", "ask", unless=["x = 1"], groups=["eng"])
    await rule("c", "allow", when=["x = 1"])
    await rule("d", "allow", per_day=5)
    await rule("e", per_minute=5, when=["x = 1"])
    await rule("f", record=["x"], when=["x = 1"])

    response = await world.http.post("/tool-rules", headers=bearer(world.resource_secret))

    sent = [{key: value for key, value in one.items() if key != "id"} for one in response.json()["rules"]]
    assert sent == [
        {"pattern": "a", "verdict": "deny"},
        {"pattern": "b", "verdict": "deny", "groups": ["eng"]},
        {"pattern": "d", "verdict": "deny"},
        {"pattern": "e", "verdict": "deny"},
    ]


async def logged(server, api):
    await server.settle()
    return [one["arguments"] for one in reversed((await api.get("/calls")).json()["items"])]


@pytest.mark.sql
async def test_only_the_named_argument_is_recorded_and_it_is_bounded(world, server, agent, rule, api):
    await rule("pay", record=["to", "amount"])
    await rule("read_files", "deny", record=["paths"])

    await agent.send("pay", {"amount": 10.5, "to": "ann\0\u202e", "memo": "s3cret"})
    await agent.send("pay", {"to": "x" * 100_000})
    await agent.send("read_files", {"paths": ["/a"] * 10_000})
    await agent.send("read_file", {"path": "/s3cret"})

    first, long_text, long_list, unrecorded = await logged(server, api)
    assert first == {"amount": 10.5, "to": "ann<U+0000><U+202E>"}
    assert long_text == {"amount": None, "to": "x" * 500 + "…"}
    assert len(long_list["paths"]) == 501
    assert unrecorded is None
    assert "s3cret" not in world.dump()


async def test_a_viewer_sees_no_recorded_argument_and_users_are_told(world, server, agent, rule, api, root, alice, cli):
    await rule("pay", record=["to"])
    await rule("pay", record=["memo"], groups=["temps"])
    await agent.send("pay", {"to": "the-payee"})
    await server.settle()
    viewers_key = world.api("viewer")
    viewer = world.add_user("vera", role="viewer")

    for path in ("/calls", "/calls/feed"):
        assert "the-payee" in (await api.get(path)).text
        hidden = (await viewers_key.get(path)).json()["items"]
        assert [one["arguments"] for one in hidden] == [None]
    assert "the-payee" in (await root.open("/admin/calls")).text
    assert "the-payee" not in (await viewer.open("/admin/calls")).response.text
    assert "the-payee" in cli("call", "list")
    assert "the-payee" in (await alice.open("/account/calls")).text
    assert "your admins can read them: to." in (await alice.open("/servers")).text


async def test_a_dry_run_replays_what_was_recorded_and_counts_the_rest(server, agent, rule, cli):
    await agent.send("pay", {"amount": 9000})
    await rule("pay", record=["amount"])
    for amount in (5, 501, 502):
        await agent.send("pay", {"amount": amount})
    await agent.send("checkout", {})
    await server.settle()

    replayed = notes(cli, "pay", "--verdict", "deny", "--when", "amount > 500", "--dry-run")

    assert "would have refused 2 calls by 1 user" in replayed
    assert "could not judge 1 call by 1 user" in replayed
    assert "would have refused 1 call" in notes(cli, "pay", "--per-day", "3", "--dry-run")
