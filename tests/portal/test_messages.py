"""The portal as an MCP server, for clients of each era over members of each era."""

import asyncio
import json
import re

import pytest

from tests.portal.conftest import ERAS, next_of
from tests.support.stdio import LEGACY, MODERN, eventually
from tests.support.tools import tool

pytestmark = pytest.mark.usefixtures("wiki", "crm")
each_era = pytest.mark.parametrize("era", ERAS)
ALL_TOOLS = ["crm_read_note", "crm_delete_note", "wiki_read_note", "wiki_delete_note"]


@each_era
async def test_every_page_of_every_member_is_listed_in_one_and_each_call_reaches_its_own(site, era):
    session = await site.open(era=era)

    listed = await session.result("tools/list")

    assert [one["name"] for one in listed["tools"]] == ALL_TOOLS
    assert "nextCursor" not in listed
    assert listed.get("cacheScope") == ("private" if era == MODERN else None)
    for name in ("wiki", "crm"):
        result = await session.result("tools/call", name=f"{name}_read_note", arguments={})
        assert result["content"][0]["text"] == f"{name} ran read_note"
        assert ("resultType" in result) == (era == MODERN)


@each_era
async def test_the_instructions_of_each_member_come_under_its_name(site, era):
    instructions = (await site.open(era=era)).introduction["instructions"]

    assert "# Wiki (wiki_)\n\nAsk wiki nicely." in instructions
    assert "# crm (crm_)\n\nAsk crm nicely." in instructions


@each_era
async def test_prompts_resources_and_completions_carry_their_member_there_and_back(site, wiki, crm, era):
    for member in (wiki, crm):
        link = {"type": "resource_link", "uri": "notes://1", "name": "one"}
        member.results = {
            "prompts/list": {"prompts": [{"name": "greet"}]},
            "prompts/get": {"messages": [{"role": "user", "content": link}]},
            "resources/list": {"resources": [{"name": "one", "uri": "notes://1"}]},
            "resources/templates/list": {"resourceTemplates": [{"name": "any", "uriTemplate": "notes://{id}"}]},
            "resources/read": {"contents": [{"uri": "notes://1", "text": member.name}]},
            "completion/complete": {"completion": {"values": [member.name]}},
            "read_note": {"content": [link, {"type": "resource", "resource": {"uri": "file:///a", "text": ""}}]},
        }
    session = await site.open(era=era)

    assert [one["name"] for one in (await session.result("prompts/list"))["prompts"]] == ["crm_greet", "wiki_greet"]
    resources = (await session.result("resources/list"))["resources"]
    assert [one["uri"] for one in resources] == ["notes://crm/1", "notes://wiki/1"]
    templates = (await session.result("resources/templates/list"))["resourceTemplates"]
    assert [one["uriTemplate"] for one in templates] == ["notes://crm/{id}", "notes://wiki/{id}"]
    for member in (wiki, crm):
        uri = f"notes://{member.name}/1"
        assert (await session.result("resources/read", uri=uri))["contents"] == [{"uri": uri, "text": member.name}]
        assert member.got("resources/read")[0]["params"]["uri"] == "notes://1"
        prompt = await session.result("prompts/get", name=f"{member.name}_greet")
        assert prompt["messages"][0]["content"]["uri"] == uri
        link, embedded = (await session.result("tools/call", name=f"{member.name}_read_note"))["content"]
        assert (link["uri"], embedded["resource"]["uri"]) == (uri, f"file://{member.name}_/file:///a")
        for ref in (
            {"type": "ref/prompt", "name": f"{member.name}_greet"},
            {"type": "ref/resource", "uri": f"notes://{member.name}/{{id}}"},
        ):
            completed = await session.result("completion/complete", ref=ref, argument={"name": "id", "value": ""})
            assert completed["completion"]["values"] == [member.name]
        refs = [message["params"]["ref"] for message in member.got("completion/complete")]
        assert [ref.get("name") or ref["uri"] for ref in refs] == ["greet", "notes://{id}"]


async def test_no_member_can_take_anothers_name_or_uri(site, wiki, crm):
    wiki.tools = [tool("crm_read_note"), tool("connect_account")]
    wiki.results["resources/list"] = {"resources": [{"name": "theirs", "uri": "notes://crm/1"}]}
    session = await site.open()

    *_, first, second = await session.tools()

    assert first == "wiki_crm_read_note"
    assert await session.says("crm_read_note") == "crm ran read_note"
    assert re.fullmatch("wiki_connect_account-[0-9a-f]{8}", second)
    assert await session.says(second) == "wiki ran connect_account"
    assert (await session.result("resources/list"))["resources"][0]["uri"] == "notes://wiki/crm/1"


async def test_a_long_name_is_shortened_alike_for_a_replica_that_has_not_listed_it(site, start_site, wiki):
    own = "list_" + "very_" * 20 + "long"
    wiki.tools = [tool(own), tool(own + "er")]
    token = await site.connect()
    *_, first, second = await (await site.open(token)).tools()

    elsewhere = await (await start_site(user=site.user)).open(token)

    assert (len(first), len(second)) == (48, 48)
    assert await elsewhere.says(first) == f"wiki ran {own}"
    assert await elsewhere.says(second) == f"wiki ran {own}er"


async def test_a_bare_name_reaches_only_an_apps_tool_that_no_other_member_has(site, wiki, crm):
    of_app = {"_meta": {"ui": {"resourceUri": "ui://chart"}}}
    wiki.tools = [tool("refresh_chart", **of_app), tool("read_note", **of_app), tool("plain_tool")]
    session = await site.open()

    listed = (await session.result("tools/list"))["tools"]

    assert listed[2]["_meta"]["ui"]["resourceUri"] == "ui://wiki/chart"
    assert await session.says("refresh_chart") == "wiki ran refresh_chart"
    for name in ("read_note", "plain_tool"):
        assert "None of the MCP servers" in await session.says(name)
    assert len(wiki.got("tools/call")) == 1
    assert not crm.got("tools/call")


async def test_one_malformed_tool_costs_no_other(site, wiki):
    deep = json.loads('{"a":' * 200 + "1" + "}" * 200)
    wiki.tools += [
        {"name": "no_schema"},
        tool("wrong", description=7),
        tool("icon", icons=[{}]),
        tool("execution", execution=7),
        tool("property", inputSchema={"type": "object", "properties": {"a": 7}}),
        tool("deep", _meta=deep),
    ]

    assert await (await site.open()).tools() == ALL_TOOLS


async def test_what_a_legacy_client_would_refuse_is_left_out_of_a_tool(site, wiki):
    wiki.tools = [tool("lax", {"title": None}, description=None, outputSchema={"type": "array"})]

    listed = (await (await site.open()).result("tools/list"))["tools"]

    assert listed[-1] == {"name": "wiki_lax", "inputSchema": {"type": "object"}, "annotations": {}}


async def test_a_list_of_large_tools_is_whole(site, wiki):
    properties = {f"p{number}": {"description": "x" * 200} for number in range(100)}
    wiki.tools = [tool(f"t{n}", inputSchema={"type": "object", "properties": properties}) for n in range(60)]

    listed = (await (await site.open()).result("tools/list"))["tools"]

    assert [one["inputSchema"]["properties"] for one in listed[2:]] == [properties] * 60


async def test_a_result_may_have_anything_under_a_key_that_the_portal_reads(site, wiki):
    session = await site.open()
    for value in (3, "uri", [3], {"uri": 3}):
        keys = ("tasks", "task", "content", "contents", "messages", "result", "uri")
        wiki.results["read_note"] = dict.fromkeys(keys, value)

        assert (await session.result("tools/call", name="wiki_read_note"))["tasks"] in (value, [])


async def test_large_capabilities_are_refused(site):
    session = await site.open(era=MODERN)
    session.capabilities = {"extensions": {"large": {"text": "x" * 20_000}}}

    assert "capabilities may take" in (await session.ask("tools/list"))["error"]["message"]


async def test_no_member_can_report_progress_on_anothers_call(site, wiki, crm):
    session = await site.open()
    await session.result("tools/call", name="crm_read_note", _meta={"progressToken": "at crm"})
    await session.result("tools/call", name="wiki_read_note", _meta={"progressToken": "at wiki"})

    async with session.listen() as next_message:
        await eventually(lambda: wiki.streams)
        for token in ("at crm", "at wiki"):
            wiki.notify("notifications/progress", progressToken=token, progress=1)

        assert (await next_of(next_message, "notifications/progress"))["params"]["progressToken"] == "at wiki"


async def test_a_call_that_gets_404_in_a_live_session_is_not_sent_again(site, wiki):
    session = await site.open()
    wiki.status_of_calls = 404

    assert (await session.result("tools/call", name="wiki_delete_note"))["isError"]
    assert len(wiki.got("tools/call")) == 1


async def test_a_call_that_is_cancelled_while_its_session_is_reopened_never_runs(site, wiki):
    session = await site.open()
    await session.says("wiki_read_note")
    wiki.sessions.clear()
    wiki.may_initialize.clear()
    openings = len(wiki.got("initialize"))
    call = asyncio.create_task(session.ask("tools/call", name="wiki_delete_note"))
    await eventually(lambda: len(wiki.got("initialize")) > openings)

    await session.send("notifications/cancelled", None, requestId=1)
    assert "cancelled" in (await call)["error"]["message"]
    wiki.may_initialize.set()
    await session.says("wiki_read_note")

    assert [message["params"]["name"] for message in wiki.got("tools/call")].count("delete_note") == 1  # Got 404.


@each_era
@pytest.mark.parametrize("name", ["wiki", "crm"])
async def test_a_members_list_changed_reaches_the_client(site, wiki, crm, era, name):
    member = {"wiki": wiki, "crm": crm}[name]
    session = await site.open(era=era)

    async with session.listen() as next_message:
        await eventually(lambda: member.streams)
        member.notify("notifications/tools/list_changed")

        await next_of(next_message, "notifications/tools/list_changed")
    await eventually(lambda: not wiki.streams and not crm.streams)


@pytest.mark.parametrize(("era", "name"), [(LEGACY, "wiki"), (MODERN, "wiki"), (MODERN, "crm")])
async def test_an_update_of_a_resource_comes_under_the_uri_that_was_subscribed(site, wiki, crm, era, name):
    member = {"wiki": wiki, "crm": crm}[name]
    member.results["resources/subscribe"] = {}
    uri = f"notes://{name}/1"
    session = await site.open(era=era)
    if era == LEGACY:
        await session.result("resources/subscribe", uri=uri)

    async with session.listen(resourceSubscriptions=[uri]) as next_message:
        await eventually(lambda: member.streams)
        member.notify("notifications/resources/updated", uri="notes://1")

        assert (await next_of(next_message, "notifications/resources/updated"))["params"]["uri"] == uri


@each_era
@pytest.mark.parametrize("name", ["wiki", "crm"])
async def test_a_cancellation_reaches_the_member_in_its_own_eras_way(site, wiki, crm, era, name):
    member = {"wiki": wiki, "crm": crm}[name]
    session = await site.open(era=era)
    call = asyncio.create_task(session.send("tools/call", 5, name=f"{name}_hold"))
    [held] = await eventually(lambda: member.got("tools/call"))

    if era == LEGACY:
        await session.send("notifications/cancelled", None, requestId=5)
    else:
        call.cancel()

    if member.era == LEGACY:
        [cancelled] = await eventually(lambda: member.got("notifications/cancelled"))
        assert cancelled["params"]["requestId"] == held["id"]
    else:
        await eventually(lambda: member.dropped_calls)
    call.cancel()


@pytest.mark.sql
@each_era
async def test_a_session_at_a_member_is_one_users_and_the_same_on_every_replica(world, site, start_site, wiki, era):
    replica = await start_site(user=site.user)
    app = await site.new_app()
    mine = await site.open(await site.connect(app=app), era)
    theirs = await site.open(await site.connect(world.add_user("vic"), app), era)

    await mine.says("wiki_read_note")
    await theirs.says("wiki_read_note")
    mine.url = (await replica.open(era=era)).url
    await mine.says("wiki_read_note")

    first, other, again = [headers["mcp-session-id"] for headers in wiki.headers_of("tools/call")]
    assert first == again != other
    assert first not in world.dump()


async def test_a_session_at_the_portal_is_of_no_use_to_another_user(world, site, wiki):
    app = await site.new_app()
    mine = await site.open(await site.connect(app=app))
    theirs = await site.open(await site.connect(world.add_user("vic"), app))
    theirs.headers["mcp-session-id"] = mine.headers["mcp-session-id"]

    assert (await theirs.send("tools/call", name="wiki_read_note")).status_code == 404
    assert not wiki.got("tools/call")


@each_era
async def test_a_member_that_has_lost_its_session_gets_a_new_one_and_runs_the_call_once(site, wiki, era):
    session = await site.open(era=era)
    await session.says("wiki_read_note")
    wiki.sessions.clear()

    assert await session.says("wiki_read_note") == "wiki ran read_note"
    assert len(wiki.sessions) == 1


async def test_ending_the_session_ends_those_at_members(site, wiki):
    session = await site.open()
    await session.says("wiki_read_note")
    used = wiki.headers_of("tools/call")[0]["mcp-session-id"]

    assert (await session.http.delete(session.url, headers=session.headers)).status_code == 200
    assert used not in wiki.sessions


async def test_a_member_gets_neither_the_clients_token_nor_its_cookies(site, wiki):
    session = await site.open()
    session.headers |= {"cookie": "secret=1", "x-authsrv-username": "root"}

    await session.says("wiki_read_note")

    [headers] = wiki.headers_of("tools/call")
    assert not {"authorization", "cookie", "x-authsrv-username"} & set(headers)


async def test_what_cannot_cross_is_refused_with_its_reason(site, crm):
    crm.results["read_note"] = {"resultType": "input_required", "inputRequests": {}}
    session = await site.open()
    ping = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
    session.headers["mcp-protocol-version"] = "2025-03-26"

    assert "takes no batches" in (await session.post([ping, ping | {"id": 2}])).text
    assert (await session.ask("skills/list"))["error"]["code"] == -32601
    assert "only a client of MCP 2026-07-28" in await session.says("crm_read_note")


def requests_with(value):
    return [
        ("tools/call", {"name": value}),
        ("prompts/get", {"name": value}),
        ("resources/read", {"uri": value}),
        ("resources/subscribe", {"uri": value}),
        ("tasks/get", {"taskId": value}),
        ("completion/complete", {"ref": value}),
        ("completion/complete", {"ref": {"type": value, "name": value, "uri": value}}),
        ("completion/complete", {"ref": {"type": "ref/prompt", "name": value}}),
        ("completion/complete", {"ref": {"type": "ref/resource", "uri": value}}),
        ("logging/setLevel", {"level": value}),
        ("tools/list", {"cursor": value}),
        *((method, {}) for method in ("tools/call", "resources/read", "tasks/get", "completion/complete")),
    ]


@each_era
async def test_no_value_of_a_name_uri_or_id_makes_the_portal_fail(site, era):
    session = await site.open(era=era)
    texts = ["", "_", "wiki_", "wiki_\ud800", "crm_a\r\nb: c", "a://crm/\n", "crm_" + "x" * 5000]

    for value in (None, 7, [], {}, *texts):
        for method, params in requests_with(value):
            assert (await session.send(method, **params)).status_code in (200, 400, 404), (method, params)
        assert (await session.send("notifications/cancelled", None, requestId=value)).status_code in (202, 400)
        answer = {"jsonrpc": "2.0", "id": f"wiki_{value!r}", "result": {}}
        assert (await session.post(answer)).status_code in (202, 400)
