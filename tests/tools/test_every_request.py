"""Tool rules govern all that a client can ask for: MCP resources, skills, prompts and unknown methods too."""

import json
import re

import pytest
from starlette.responses import Response

from authsrv.protocol.mcp.tool_rules import ApprovalTerms
from authsrv.server.core.db.models import LoggedCall
from tests.support.approvals import decide, link_in, text_of
from tests.support.console import post
from tests.support.guarded import bearer, rpc
from tests.support.sdk import messages
from tests.support.tools import READS, ToolServer, add_rule, tool
from tests.support.world import RESOURCE

GRAPH = "memory://graph"
COMPLETING = {"argument": {"name": "a", "value": ""}}
REQUESTS = {
    "resources/read": ({"uri": GRAPH}, f"resource:{GRAPH}"),
    "skills/get": ({"uri": "skill://a/SKILL.md"}, "resource:skill://a/SKILL.md"),
    "resources/directory/read": ({"uri": "skill://a"}, "resource:skill://a/"),
    "prompts/get": ({"name": "summary"}, "prompt:summary"),
    "resources/subscribe": ({"uri": GRAPH}, f"resource:{GRAPH}"),
    "subscriptions/listen": ({"notifications": {"resourceSubscriptions": [GRAPH]}}, f"resource:{GRAPH}"),
    "completion/complete": ({"ref": {"type": "ref/prompt", "name": "summary"}} | COMPLETING, "prompt:summary"),
    "events/poll": ({"name": "changed"}, "method:events/poll"),
    "notifications/with-an-id": ({}, "method:notifications/with-an-id"),
}


def logged(world):
    return [(call.tool, call.outcome) for call in world.rows(LoggedCall)]


async def reads(server, token, uri):
    return await server.reaches(token, "resources/read", uri=uri)


@pytest.mark.parametrize("by", ["default", "star"])
async def test_denying_everything_leaves_nothing_readable_and_logs_each_try(world, api, server, token, by):
    if by == "default":
        await post(api, "tools/default", url=RESOURCE, verdict="deny")
    else:
        add_rule(world, "*", "deny")

    reached = [method for method, (params, _) in REQUESTS.items() if await server.reaches(token, method, **params)]
    await server.settle()

    assert reached == []
    assert logged(world) == [(name, "refused") for _, name in REQUESTS.values()]
    assert await server.reaches(token, "ping")
    assert await server.reaches(token, "subscriptions/listen", notifications={"toolsListChanged": True})


async def test_with_no_rule_reads_pass_and_are_logged_but_completions_and_subscriptions_are_not(world, server, token):
    for method, (params, _) in REQUESTS.items():
        assert await server.reaches(token, method, **params)
    await server.settle()

    unlogged = ("resources/subscribe", "subscriptions/listen", "completion/complete")
    assert logged(world) == [(name, "ok") for method, (_, name) in REQUESTS.items() if method not in unlogged]


async def test_a_request_without_an_id_is_judged_too(world, server, token):
    add_rule(world, "*", "deny")

    for method in ("resources/read", "admin/wipe"):
        sent = {"jsonrpc": "2.0", "method": method, "params": {"uri": GRAPH}}
        assert (await server.call(token, sent)).status_code == 403
    assert server.bodies == []


async def test_reads_are_of_the_class_read_and_unknown_methods_are_destructive(world, server, token):
    add_rule(world, "class:write", "deny")

    assert await reads(server, token, GRAPH)
    assert await server.reaches(token, "prompts/get", name="summary")
    assert not await server.reaches(token, "admin/wipe")
    assert not await server.runs(token, f"resource:{GRAPH}")  # A tool does not become a read by its name.
    await server.settle()
    assert logged(world)[-1] == (f"tool:resource:{GRAPH}", "refused")


async def test_the_users_read_only_choice_refuses_unknown_methods(learned, client, alice):
    code = await alice.approve(client.authorization_url(), read_only="yes")
    token = (await client.redeem(code)).json()["access_token"]

    assert await reads(learned, token, GRAPH)
    assert not await learned.reaches(token, "admin/wipe")


async def test_a_glob_matches_other_requests_only_with_their_prefix(world, server, token):
    add_rule(world, "*summary", "deny")
    add_rule(world, "*graph", "deny")
    add_rule(world, "prompt:secret_*", "deny")
    add_rule(world, "method:admin/*", "deny")

    assert await server.reaches(token, "prompts/get", name="summary")
    assert await reads(server, token, GRAPH)
    assert await server.runs(token, "secret_plan")
    assert not await server.reaches(token, "prompts/get", name="Secret-Plan")
    assert not await server.reaches(token, "Admin/Wipe")


async def test_a_denied_uri_is_denied_in_every_spelling(world, server, token):
    add_rule(world, "resource:file:///private/*", "deny")
    add_rule(world, "resource:notes://{id}/salary", "deny")
    spellings = [
        "file:///private/a",
        "FILE:///Private/a",
        "file:///%70rivate/a",
        "file:///%2570rivate/a",
        "file:////private//a",
        "file://localhost/private/a",
        "file:///private",
        "file:///public/../private/a",
        "file:///public/%2e%2e/private/a",
        "file:///pri\tvate/a",
        " file:///private/a",
        "notes://7/salary?x=1",
        "notes://7/salary/",
    ]

    assert [uri for uri in spellings if await reads(server, token, uri)] == []
    assert await reads(server, token, "file:///public/a")


async def test_a_rule_allows_only_the_uris_that_it_spells(world, api, server, token):
    await post(api, "tools/default", url=RESOURCE, verdict="deny")
    for pattern in ("file:///public/*", "file:///*.md", "notes://{id}", "db://rows?table=notes"):
        add_rule(world, f"resource:{pattern}", "allow")
    allowed = ["file:///public/a/b", "file:///a.md", "notes://7", "db://rows?table=notes"]
    others = ["file:///Public/a", "file:///public/../a", "file:///key?.md", "notes://7/salary", "db://rows?table=pay"]

    assert [uri for uri in allowed + others if await reads(server, token, uri)] == allowed


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("method", "key", "member"),
    [
        ("resources/list", "resources", "uri"),
        ("resources/templates/list", "resourceTemplates", "uriTemplate"),
        ("skills/list", "skills", "uri"),
        ("prompts/list", "prompts", "name"),
    ],
)
async def test_lists_hide_what_is_refused(world, server, token, method, key, member, streams):
    add_rule(world, "resource:a://secret/*", "deny")
    add_rule(world, "prompt:a://secret/*", "deny")
    server.streams = streams
    server.results[method] = {key: [{member: "a://secret/{id}"}, {member: "a://open/{id}"}]}

    result = messages(await server.call(token, rpc(method)))[-1]["result"]

    assert result == {key: [{member: "a://open/{id}"}], "cacheScope": "private"}


async def test_a_stream_tells_nothing_of_a_resource_that_is_denied(world, guarded, token):
    add_rule(world, f"resource:{GRAPH}", "deny")
    updates = [{"method": "notifications/resources/updated", "params": {"uri": uri}} for uri in (GRAPH, "a://open")]
    resumed_list = {"id": 1, "result": {"resources": [{"uri": GRAPH}]}}
    events = "".join(f"data: {json.dumps(message)}\n\n" for message in [*updates, resumed_list])
    server = guarded(Response(events, media_type="text/event-stream"), secret=world.resource_secret)

    response = await server.http.get("/mcp", headers=bearer(token))

    assert "a://open" in response.text
    assert GRAPH not in response.text


async def test_a_read_can_need_an_approval_and_is_counted_but_a_subscription_is_neither(world, server, token, alice):
    add_rule(world, f"resource:{GRAPH}", "ask")
    add_rule(world, "prompt:*", per_minute=1)
    completion = REQUESTS["completion/complete"][0]

    link = link_in(text_of((await server.call(token, rpc("resources/read", uri=GRAPH))).json()))
    assert f"Resource {GRAPH}" in (await alice.open(link)).text
    await decide(alice, link)

    assert [await reads(server, token, GRAPH) for _ in range(2)] == [True, False]
    assert json.loads(server.bodies[-1])["params"] == {"uri": GRAPH}
    assert await server.reaches(token, "resources/subscribe", uri=GRAPH)
    assert [await server.reaches(token, "completion/complete", **completion) for _ in range(2)] == [True, True]
    assert [await server.reaches(token, "prompts/get", name="summary") for _ in range(2)] == [True, False]


async def test_the_approval_of_an_unknown_method_covers_all_of_its_parameters(world, server, token, alice):
    add_rule(world, "class:destructive", "ask")
    await decide(alice, link_in(text_of((await server.call(token, rpc("admin/wipe", table="notes"))).json())))

    assert not await server.reaches(token, "admin/wipe", table="users")
    assert await server.reaches(token, "admin/wipe", table="notes")


async def test_review_holds_only_tools(api, learned, token):
    await post(api, "resources/set", url=RESOURCE, tool_changes="review")
    await learned.settle()

    assert await reads(learned, token, GRAPH)
    assert not await learned.runs(token, "never_listed")


async def test_the_page_of_a_tool_that_may_be_used_stays_readable(world, api, server, token):
    for name in ("chart", "payroll"):
        server.offer(tool(name, READS, _meta={"ui": {"resourceUri": f"ui://{name}"}}))
    server.offer(tool("greedy", READS, _meta={"ui": {"resourceUri": GRAPH}}))
    await server.listed(token)
    await server.settle()
    await post(api, "tools/default", url=RESOURCE, verdict="deny")
    add_rule(world, "chart", "ask")
    add_rule(world, "greedy", "allow")
    restarted = ToolServer(world)

    assert [await reads(restarted, token, uri) for uri in ("ui://chart", "ui://payroll", GRAPH)] == [True, False, False]
    add_rule(world, "resource:ui://chart", "deny")
    await restarted.settle()
    assert not await reads(restarted, token, "ui://chart")


async def test_a_guard_that_cannot_get_the_rules_serves_no_read(world, token):
    add_rule(world, "delete_note", "deny")
    server = ToolServer(world, secret=None)

    assert (await server.call(token, rpc("resources/read", uri=GRAPH))).status_code == 503
    assert (await server.call(token, rpc("prompts/list"))).status_code == 503


async def test_the_command_line_explains_a_read_and_names_a_missing_prefix(cli):
    added = cli("tool", "rule", "add", RESOURCE, "Resource: memory://*", "--verdict", "deny")

    assert "No tools are known" not in added
    assert cli("tool", "test", RESOURCE, f"resource:{GRAPH}", "--json")["verdict"] == "deny"
    assert cli("tool", "test", RESOURCE, "prompt:summary", "--json")["class"] == "read"
    assert f"write resource:{GRAPH}" in cli.fails("tool", "rule", "add", RESOURCE, GRAPH, "--verdict", "deny")


async def test_the_console_says_when_a_guard_judges_only_tools(world, root, cli):
    add_rule(world, "*", "deny")
    report = {"enforces": "", "sightings": []}  # As a guard of 0.2.0 sends it.

    await world.http.post("/tools", json=report, headers=bearer(world.resource_secret))

    assert "judges only tools" in (await root.open("/admin")).text
    assert "judges only tools" in cli("tool", "rule", "list")


async def test_a_denied_query_is_denied_among_other_parameters(world, server, token):
    add_rule(world, "resource:db://rows?table=pay", "deny")
    await server.settle()

    for rest in ("?table=pay#", "?table=pay&", "?x=1&table=pay", "/?table=p%61y&x=1", "#/../other"):
        assert not await reads(server, token, f"db://rows{rest}"), rest
    for uri in ("db://rows?table=notes", "db://rows?table=payers", "db://other?table=pay", "db://rows"):
        assert await reads(server, token, uri), uri


async def test_one_request_subscribes_to_a_bounded_number_of_uris(world, server, token):
    add_rule(world, "resource:a://private/*", "deny")
    await server.settle()
    uris = {"resourceSubscriptions": [f"a://{number}" for number in range(501)]}

    refused = await server.call(token, [rpc("subscriptions/listen", notifications=uris) | {"id": n} for n in (1, 2)])

    assert (refused.status_code, "at most 1,000 URIs" in refused.text) == (400, True)


async def test_a_tool_whose_name_has_a_prefix_is_never_let_in_by_it(world, api, server, token):
    add_rule(world, "tool:wipe", "deny")
    await server.settle()
    assert not await server.runs(token, "tool:wipe")

    await post(api, "tools/default", url=RESOURCE, verdict="deny")
    add_rule(world, "resource:*", "allow")
    add_rule(world, "tool:resource:list", "allow")
    await server.settle()
    assert [await server.runs(token, name) for name in ("resource:delete", "resource:list")] == [False, True]


async def test_what_is_withheld_does_not_come_inside_another_result(world, server, token):
    add_rule(world, "resource:skill://pay/*", "ask")
    add_rule(world, "resource:file:///private/*", "deny")
    await server.settle()
    uris = ["skill://pay/SKILL.md", "file:///private/a", "file:///b"]
    uris += ["file:///private/./b", "file:///private/c\td", "file:///private/" + "e" * 2000]
    server.results["skills/list"] = {"skills": [{"uri": uri} for uri in uris]}
    server.results["resources/read"] = {"contents": [{"uri": uri, "text": "x"} for uri in uris]}

    skills = messages(await server.call(token, rpc("skills/list")))[-1]["result"]["skills"]
    contents = messages(await server.call(token, rpc("resources/read", uri="file:///")))[-1]["result"]["contents"]

    assert [entry["uri"] for entry in skills + contents] == ["file:///b", "file:///b"]


@pytest.mark.parametrize(
    ("terms", "is_released"), [({}, True), ({"approver_groups": ["hr"]}, False), ({"passkey": True}, False)]
)
async def test_a_yes_to_one_read_releases_only_what_that_person_could_approve(
    world, server, token, alice, terms, is_released
):
    world.add_user("fran", groups=["hr"])
    add_rule(world, "resource:notes://payroll/*", "ask", **terms)
    add_rule(world, "resource:notes://all", "ask")
    await server.settle()
    server.results["resources/read"] = {"contents": [{"uri": "notes://a"}, {"uri": "notes://payroll/2026"}]}
    server.streams = True
    read = rpc("resources/read", uri="notes://all")

    await decide(alice, link_in(text_of(messages(await server.call(token, read))[-1])))
    reply = await server.call(token, read)

    assert "notes://a" in reply.text
    assert ("payroll" in reply.text) == is_released
    assert not re.search(r"^id: *\S", reply.text, re.MULTILINE)


async def test_an_approved_read_is_released_in_the_servers_own_spelling(world, cli, server, token, alice):
    add_rule(world, "resource:file:///übersicht/*", "ask")
    add_rule(world, "resource:file:///übersicht/private/*", "deny")
    cli("tool", "default", RESOURCE, "deny")
    await server.settle()
    contents = [{"uri": "file:///%C3%BCbersicht/a"}, {"uri": "file:///%C3%BCbersicht/private/b"}]
    server.results["resources/read"] = {"contents": contents}
    read = rpc("resources/read", uri="file:///übersicht/a")

    await decide(alice, link_in(text_of(messages(await server.call(token, read))[-1])))

    assert messages(await server.call(token, read))[-1]["result"]["contents"] == contents[:1]


async def test_under_a_default_of_deny_another_spelling_is_withheld_too(world, cli, server, token):
    add_rule(world, "resource:notes://all", "allow")
    add_rule(world, "resource:notes://payroll/*", "ask")
    cli("tool", "default", RESOURCE, "deny")
    await server.settle()
    uris = ["notes://a", "notes://payroll/2026", "notes://Payroll/2026", "notes://payroll"]
    server.results["resources/read"] = {"contents": [{"uri": uri} for uri in uris]}

    reply = await server.call(token, rpc("resources/read", uri="notes://all"))

    assert messages(reply)[-1]["result"]["contents"] == [{"uri": "notes://a"}]


@pytest.mark.parametrize(
    ("approved", "needed", "covers"),
    [
        (ApprovalTerms((("hr",),)), ApprovalTerms((("hr", "legal"),)), True),
        (ApprovalTerms((("hr", "legal"),)), ApprovalTerms((("hr",),)), False),
        (ApprovalTerms((("hr",),)), ApprovalTerms((("hr",), ("legal",))), False),
        (ApprovalTerms(remember=3600), ApprovalTerms(), False),
        (ApprovalTerms(), ApprovalTerms(remember=3600), True),
    ],
)
def test_only_terms_that_are_as_strict_cover_others(approved, needed, covers):
    assert approved.cover(needed) == covers


async def test_a_resumed_stream_releases_nothing_that_needs_an_approval(world, server, token, monkeypatch):
    add_rule(world, "resource:notes://payroll/*", "ask")
    await server.settle()
    result = {"contents": [{"uri": "notes://a"}, {"uri": "notes://payroll/2026"}]}
    monkeypatch.setattr(server, "_reply_to", lambda _: {"jsonrpc": "2.0", "id": 1, "result": result})

    resumed = await server.http.get("/mcp", headers=bearer(token))

    assert messages(resumed)[-1]["result"]["contents"] == [{"uri": "notes://a"}]


async def test_the_result_of_an_unknown_method_is_not_taken_for_a_list(world, server, token):
    add_rule(world, "delete_note", "deny")
    await server.settle()
    server.results["acme/inventory"] = {"resources": [{"id": 1, "visibility": "public"}]}

    result = messages(await server.call(token, rpc("acme/inventory")))[-1]["result"]

    assert result["resources"] == [{"id": 1, "visibility": "public"}]
