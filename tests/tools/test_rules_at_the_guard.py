"""Tool rules, as a guard applies them to lists and calls."""

import re

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.testclient import TestClient

from authsrv.guard import Guard
from authsrv.guard.testing import FakeIssuer
from authsrv.server.manage.servers import resources
from tests.support.guarded import PING, bearer, call, rpc
from tests.support.sdk import messages
from tests.support.tools import READS, ToolServer, add_rule, tool
from tests.support.world import ISSUER, RESOURCE

EVERY_TOOL = ["read_note", "add_note", "delete_note"]


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("pattern", "left"),
    [
        ("class:write", ["read_note"]),
        ("class:destructive", ["read_note", "add_note"]),
        ("class:read", ["add_note", "delete_note"]),
        ("add_note", ["read_note", "delete_note"]),
        ("*d_note", ["delete_note"]),
        ("???_note", ["read_note", "delete_note"]),
        ("DELETE_*", ["read_note", "add_note"]),
        ("[a-z]*_x", EVERY_TOOL),
    ],
)
async def test_one_rule_governs_both_the_list_and_the_call(world, learned, token, intern, time, pattern, left, streams):
    learned.streams = streams
    add_rule(world, pattern, "deny", groups=["interns"])
    time.advance(2)

    assert await learned.listed(intern) == left
    assert [name for name in EVERY_TOOL if await learned.runs(intern, name)] == left
    assert await learned.listed(token) == EVERY_TOOL
    assert await learned.runs(token, "delete_note")


async def test_the_strictest_rule_wins_and_else_the_default(world, cli, learned, token, intern, time):
    cli("tool", "default", RESOURCE, "deny")
    time.advance(2)
    assert await learned.listed(token) == []

    add_rule(world, "*_note", "allow")
    add_rule(world, "class:write", "deny", except_groups=["interns"])
    add_rule(world, "delete_note", "deny")
    add_rule(world, "other", per_minute=100)
    time.advance(2)

    assert await learned.listed(token) == ["read_note"]
    assert await learned.listed(intern) == ["read_note", "add_note"]
    assert not await learned.runs(intern, "other")


async def test_a_rule_for_a_client_matches_its_exact_id(world, learned, client, alice, token, time):
    other = (await (await world.register(client_name="Other")).connect(alice))["access_token"]
    add_rule(world, "*", "deny", clients=[client.id])
    time.advance(2)

    assert await learned.listed(token) == []
    assert await learned.listed(other) == EVERY_TOOL


async def test_a_forbidden_tool_gets_a_tool_error_and_never_a_step_up(world, cli, token):
    server = ToolServer(world, tools={"delete_note": ["notes:write"], "add_note": ["notes:write"]})
    add_rule(world, "delete_note", "deny")
    add_rule(world, "add_note", "allow")
    headers = {"mcp_protocol_version": "2026-07-28", "mcp_method": "tools/call", "mcp_name": "delete_note"}

    refused = await server.call(token, call("delete_note"), **headers)

    assert "www-authenticate" not in refused.headers
    result = refused.json()["result"]
    assert result["isError"] is True
    assert result["resultType"] == "complete"
    assert (await server.call(token, call("add_note"))).status_code == 403  # A rule never widens.
    assert server.ran == []
    await server.settle()
    reference = re.search(r"Reference: (\w+)", result["content"][0]["text"])[1]
    [logged] = cli("call", "list", f"Reference: {reference}", "--json")
    assert logged["tool"] == "delete_note"
    assert f"call list {reference}" in cli.fails("attempt", "show", reference)


@pytest.mark.parametrize("pattern", ["delete_note", "delete_*", "class:destructive"])
@pytest.mark.parametrize(
    "name",
    [
        "Delete_Note",
        "deletenote",
        " delete-note",
        "delete_note\u200b",
        "0123456789ab_note",
        "delete" + "-" * 900 + "note",
    ],
)
async def test_a_near_spelling_of_a_denied_tool_is_denied(world, learned, token, time, pattern, name):
    add_rule(world, pattern, "deny")
    time.advance(2)

    assert not await learned.runs(token, name)


@pytest.mark.parametrize("pattern", ["delete_note", "delete_*"])
async def test_a_near_spelling_is_denied_before_any_tool_is_known(world, server, token, pattern):
    add_rule(world, pattern, "deny")

    assert not await server.runs(token, "Delete-Note")
    assert await server.runs(token, "read_note")


async def test_a_near_spelling_is_judged_as_the_tool_that_it_resembles_too(world, learned, token, time):
    add_rule(world, "class:read", "deny")
    time.advance(2)

    assert not await learned.runs(token, "READ_NOTE")


async def test_an_alias_of_no_known_tool_or_of_very_many_is_refused(world, server, token):
    server.offer(*(tool(f"area{number}_list", READS) for number in range(11)))
    add_rule(world, "admin_*", "deny")
    await server.listed(token)

    assert not await server.runs(token, "0123456789ab_drop_all")
    assert "mistaken for another" in await server.refusal(token, "0123456789ab_list")
    assert await server.runs(token, "0123456789ab_read_note")


async def test_a_rule_that_allows_matches_only_the_exact_spelling(world, cli, server, token):
    cli("tool", "default", RESOURCE, "deny")
    add_rule(world, "read_note", "allow")
    add_rule(world, "get_*", "allow")

    names = ["read_note", "Read_Note", "get_x", "GET_x", "getx"]
    assert [name for name in names if await server.runs(token, name)] == ["read_note", "get_x"]


async def test_a_glob_does_not_catch_another_real_tool(world, server, token):
    server.offer(tool("deleted_items", READS))
    add_rule(world, "delete_*", "deny")

    assert await server.listed(token) == ["read_note", "add_note", "deleted_items"]


async def test_one_forbidden_call_stops_its_whole_batch(world, learned, token, time):
    add_rule(world, "delete_note", "deny")
    time.advance(2)
    batch = [call("read_note"), call("delete_note") | {"id": 2}, PING | {"id": 3}]

    first, second, third = (await learned.call(token, batch)).json()
    without_id = await learned.call(
        token, {"jsonrpc": "2.0", "method": "tools/call", "params": {"name": "delete_note"}}
    )
    as_task = await learned.call(token, rpc("tools/call", name="delete_note", task={}))
    _, listed = (await learned.call(token, [PING, rpc("tools/list") | {"id": 2}])).json()

    assert learned.ran == []
    assert "not run" in first["error"]["message"]
    assert second["result"]["isError"]
    assert third["id"] == 3
    assert without_id.status_code == 403
    assert "does not allow" in as_task.json()["error"]["message"]
    assert [one["name"] for one in listed["result"]["tools"]] == ["read_note", "add_note"]


async def test_a_list_is_filtered_on_a_resumed_stream_and_when_it_is_large(world, learned, token, time):
    add_rule(world, "delete_note", "deny")
    time.advance(2)

    [resumed] = messages(await learned.http.get("/mcp", headers=bearer(token)))
    learned.offer(tool("long", description="x" * 2**21, inputSchema={"enum": list(range(9000))}))

    assert [one["name"] for one in resumed["result"]["tools"]] == ["read_note", "add_note"]
    assert resumed["result"]["cacheScope"] == "private"
    assert await learned.listed(token) == ["read_note", "add_note", "long"]


@pytest.mark.parametrize(
    ("media_type", "body", "message"),
    [
        ("application/json", b'{"result":{"tools":[{"name":"delete_note"},]}}', rpc("tools/list")),
        ("text/plain", b'{"result":{"tools":[{"name":"delete_note"}]}}', rpc("tools/list")),
        ("text/event-stream", b'\xef\xbb\xbfdata:{"result":{"tools":[{"name":"delete_note"}]}}\n\n', rpc("tools/list")),
        ("text/event-stream", b'data:{"result":{"tools":[{"name":"delete_note","x":"\xff"}]}}\n\n', call("other")),
    ],
)
async def test_a_list_that_only_a_lax_client_could_read_is_not_passed_on(
    world, guarded, token, time, media_type, body, message
):
    server = guarded(Response(body, media_type=media_type), secret=world.resource_secret)
    assert "delete_note" in (await server.call(token, message)).text

    add_rule(world, "delete_note", "deny")
    time.advance(2)

    assert "delete_note" not in (await server.call(token, message)).text


async def test_a_limit_counts_for_each_user_and_the_lowest_applies(world, learned, client, alice, token, intern, time):
    second_token = (await client.connect(alice, state="second"))["access_token"]
    add_rule(world, "*", per_minute=4)
    add_rule(world, "read_note", per_minute=2)
    time.advance(2)

    assert await learned.runs(token, "read_note")
    time.advance(30)
    assert await learned.runs(second_token, "Read-Note")
    assert re.search(r"limit of 2 a minute. Try again in (29|30) s", await learned.refusal(second_token, "read_note"))
    assert [await learned.runs(token, "add_note") for _ in range(3)] == [True, True, False]
    assert await learned.runs(intern, "read_note")
    assert await learned.listed(token) == EVERY_TOOL

    add_rule(world, "unrelated", "deny")  # A new rulebook does not start the count again.
    time.advance(31)
    assert [await learned.runs(token, "read_note") for _ in range(2)] == [True, False]


async def test_each_call_of_a_batch_counts_toward_a_limit_unless_the_batch_is_refused(world, server, token):
    add_rule(world, "*", per_minute=2)

    await server.call(token, [call("read_note") | {"id": number} for number in range(3)])

    assert server.ran == []
    assert [await server.runs(token, "read_note") for _ in range(3)] == [True, True, False]


async def test_joining_and_leaving_a_group_bind_within_two_seconds(world, cli, learned, client, alice, time):
    add_rule(world, "class:write", "deny", groups=["interns"])
    tokens = await client.connect(alice, state="again")

    cli("user", "join", "alice", "chess")
    time.advance(2)
    assert await learned.runs(tokens["access_token"], "add_note")  # No rule names that group.

    for command, may_write in (("join", False), ("leave", True)):
        cli("user", command, "alice", "interns")
        time.advance(2)
        assert (await learned.call(tokens["access_token"], call("add_note"))).status_code == 401
        tokens = (await client.refresh(tokens)).json()
        assert await learned.runs(tokens["access_token"], "add_note") == may_write


async def test_a_rule_binds_a_user_who_joined_its_group_after_their_token_was_made(
    world, cli, learned, token, intern, time
):
    cli("user", "join", "alice", "interns")
    time.advance(2)
    assert await learned.runs(token, "add_note")

    added = cli("tool", "rule", "add", RESOURCE, "class:write", "--verdict", "deny", "--group", "interns", "--json")
    time.advance(2)

    assert added["grants_renewed"] == 1
    assert (await learned.call(token, call("add_note"))).status_code == 401
    assert not await learned.runs(intern, "add_note")


async def test_through_an_outage_a_guard_keeps_the_last_rules(world, learned, token, time):
    add_rule(world, "delete_note", "deny")
    await learned.settle()

    learned.issuer_is_down = True
    time.advance(300)

    assert await learned.listed(token) == ["read_note", "add_note"]
    assert not await learned.runs(token, "delete_note")
    assert await learned.runs(token, "add_note")


async def test_an_outage_that_begins_amid_a_change_leaves_the_last_rules(world, learned, token, time):
    add_rule(world, "delete_note", "deny")
    await learned.settle()
    add_rule(world, "other", "deny")
    pass_on = learned.handle_async_request

    async def go_down_after_the_feed(request):
        learned.issuer_is_down |= request.url.path == "/tool-rules"
        return await pass_on(request)

    learned.handle_async_request = go_down_after_the_feed
    time.advance(2)
    assert (await learned.call(token, call("read_note"))).status_code == 503

    time.advance(2)
    assert await learned.runs(token, "read_note")
    assert not await learned.runs(token, "delete_note")


@pytest.mark.parametrize(("secret", "logged"), [(None, "It has no secret"), ("authsrv_rs_wrong", "refused its secret")])
@pytest.mark.parametrize("setting", ["rule", "default", "review"])
async def test_a_guard_that_cannot_get_the_rules_answers_503(world, cli, token, time, caplog, secret, logged, setting):
    server = ToolServer(world, secret=secret)
    assert await server.runs(token, "delete_note")
    assert await server.listed(token) == EVERY_TOOL

    if setting == "rule":
        add_rule(world, "unrelated", "deny")
    else:
        changed = {"tool_default": "deny"} if setting == "default" else {"tool_changes": "review"}
        world.manage(resources.change, RESOURCE, **changed)
    time.advance(2)

    assert (await server.call(token, call("read_note"))).status_code == 503
    assert (await server.call(token, rpc("tools/list"))).status_code == 503
    assert (await server.call(token, PING)).status_code == 200
    assert "delete_note" not in (await server.http.get("/mcp", headers=bearer(token))).text
    assert logged in caplog.text
    assert "AUTHSRV_RESOURCE_SECRET" in caplog.text


async def test_a_guard_with_another_resources_secret_gets_no_rules_and_reports_nothing(world, cli, token, time, caplog):
    server = ToolServer(world, secret=world.add_resource("https://other.test/mcp"))
    await server.listed(token)
    assert await server.runs(token, "delete_note")
    add_rule(world, "delete_note", "deny")
    time.advance(6)

    assert (await server.call(token, call("delete_note"))).status_code == 503
    await server.guard.aclose()
    assert "refused its secret" in caplog.text
    assert cli("tool", "list", "--json") == []
    assert cli("call", "list", "--json") == []


async def test_a_guard_whose_secret_was_replaced_does_not_go_on_with_old_rules(world, cli, learned, token, time):
    rule = add_rule(world, "delete_note", "deny")
    await learned.settle()
    cli("resource", "rotate-secret", RESOURCE)
    other_rule = add_rule(world, "add_note", "deny")
    time.advance(2)
    assert (await learned.call(token, call("add_note"))).status_code == 503
    learned.issuer_is_down = True
    time.advance(2)
    assert (await learned.call(token, call("add_note"))).status_code == 503

    learned.issuer_is_down = False
    for rule_id in (rule, other_rule):
        cli("tool", "rule", "remove", rule_id)
    time.advance(2)
    assert await learned.runs(token, "add_note")


async def test_a_guard_that_has_never_read_the_feed_runs_no_tool(world, server, token):
    pass_on = server.handle_async_request

    async def without_the_feed(request):
        return httpx.Response(502) if request.url.path == "/revocations" else await pass_on(request)

    server.handle_async_request = without_the_feed

    assert (await server.call(token, call("delete_note"))).status_code == 503


async def test_the_public_feed_names_no_rule_and_no_scope(world, cli):
    async def feed():
        return (await world.http.get("/revocations", params={"resource": RESOURCE})).json()

    assert (await feed())["has_tool_rules"] is False
    add_rule(world, "secret_tool", "deny", groups=["interns"])
    assert (await feed())["has_tool_rules"] is True
    assert (await feed()).keys() == {"cursor", "more", "revoked", "tools_version", "has_tool_rules", "is_open_to_all"}
    world.manage(resources.change, RESOURCE, scope_groups={"notes:write": ["interns"]})
    assert len((await feed())["limited_scope_ids"]) == 1
    assert "notes:write" not in str(await feed())

    cli("resource", "remove", RESOURCE)
    cli("resource", "add", RESOURCE)
    assert (await feed())["has_tool_rules"] is False


@pytest.mark.parametrize("path", ["/tool-rules", "/tools", "/calls"])
async def test_only_a_resources_secret_opens_the_guards_endpoints(world, token, path):
    for credential in (token, "authsrv_rs_wrong", ""):
        assert (await world.http.post(path, json={}, headers=bearer(credential))).status_code == 401


async def test_a_resource_gets_only_its_own_rules(world):
    add_rule(world, "secret_tool", "deny")
    other = world.add_resource("https://other.test/mcp")

    assert (await world.http.post("/tool-rules", headers=bearer(other))).json()["rules"] == []


async def test_an_author_tests_under_rules_with_a_fake_issuer(world):
    server = ToolServer(world, secret="authsrv_rs_test")
    with FakeIssuer(server.guard) as issuer:
        intern = issuer.token("ivan", scopes=["notes:read"], groups=["interns"])
        issuer.add_tool_rule("class:write", "deny", groups=["interns"])
        assert await server.listed(intern) == ["read_note"]

        await server.settle()
        issuer.set_tool_class("add_note", "read")
        issuer.add_tool_rule("add_note", per_minute=1)
        assert [await server.runs(intern, "add_note") for _ in range(2)] == [True, False]

        issuer.set_tool_default("deny")
        assert await server.listed(intern) == []
        issuer.clear_tool_rules()
        assert await server.listed(intern) == EVERY_TOOL
        assert await server.listed(issuer.token(scopes=["notes:read"], read_only=True)) == ["read_note", "add_note"]
        await server.runs(intern, "read_note")
    await server.guard.aclose()

    assert server.asked == []  # Nothing that was made up reaches the real issuer afterwards.


def test_a_fake_issuers_rule_binds_at_once_under_a_test_client():
    guard = Guard(Starlette(), issuer=ISSUER, resource=RESOURCE, secret="authsrv_rs_test")
    with FakeIssuer(guard) as issuer, TestClient(guard) as http:
        issuer.add_tool_rule("delete_*", "deny", users=["alice"])

        assert http.post("/mcp", json=call("delete_note"), headers=issuer.headers("bob")).status_code == 404
        assert http.post("/mcp", json=call("delete_note"), headers=issuer.headers()).json()["result"]["isError"]
