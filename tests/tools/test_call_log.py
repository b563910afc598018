"""The call log: what it records, its bounds, searching it and following it."""

import asyncio
import json
from collections import Counter

import httpx
import pytest
from starlette.responses import JSONResponse, Response

from authsrv import clock
from authsrv.guard.issuer import call_log, uploads
from authsrv.protocol.mcp.calls import Call
from authsrv.server.core.db.models import AuditEntry, CallSender, CallShare, Grant, LoggedCall
from authsrv.server.jobs import schedule
from authsrv.server.manage.people import users
from authsrv.server.tools import call_tallies
from tests.support.guarded import Guarded, bearer, call, rpc
from tests.support.stdio import eventually
from tests.support.tools import ToolServer, add_rule
from tests.support.world import DAY, RESOURCE

pytestmark = pytest.mark.sql

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


async def send_calls(world, first, count, secret=None, dropped=0, sender="a" * 24, **fields):
    """Send a batch as a guard does."""
    one = {"at": clock.now(), "subject": "s", "user": "bob", "client_id": "c", "gid": "", "tool": None, "trace_id": ""}
    calls = [[*(one | {"tool": f"t{first + n}"} | fields).values(), "ok"] for n in range(count)]
    batch = {"sender": sender, "first": first, "dropped": dropped, "calls": calls, "sent_at": clock.now()}
    response = await world.http.post("/calls", json=batch, headers=bearer(secret or world.resource_secret))
    assert response.status_code == 200, response.text


def logged_tools(world):
    return [row.tool for row in sorted(world.rows(LoggedCall), key=lambda row: row.position)]


async def test_a_trace_id_finds_the_calls_of_that_trace(world, cli):
    await send_calls(world, 0, 1)
    await send_calls(world, 1, 1, trace_id=TRACE)

    assert [call["tool"] for call in cli("call", "list", TRACE, "--json")] == ["t1"]


async def test_a_call_is_logged_without_its_arguments_or_its_result(world, cli, server, client, token):
    rule = add_rule(world, "add_note", "allow")
    meta = {"traceparent": f"00-{TRACE}-00f067aa0ba902b7-01"}

    await server.call(token, rpc("tools/call", name="add_note", arguments={"text": "my diary"}, _meta=meta))
    await server.settle()

    [logged] = cli("call", "list", "--json")
    [grant] = world.rows(Grant)
    assert logged.pop("at")
    assert logged.pop("duration_ms") >= 0
    assert logged == {
        "user": "alice",
        "subject": grant.user_id,
        "client_id": client.id,
        "grant_id": grant.id,
        "resource": RESOURCE,
        "tool": "add_note",
        "outcome": "ok",
        "cause": None,
        "rule": rule,
        "reference": None,
        "trace_id": TRACE,
        "organization": None,
        "approval": None,
        "approval_outcome": None,
        "decided_by": None,
        "decided_with": None,
        "arguments": None,
    }
    assert "my diary" not in world.dump()
    assert "the result" not in world.dump()


@pytest.mark.parametrize("streams", [False, True])
async def test_the_outcome_comes_from_the_servers_answer(cli, server, token, streams):
    server.streams = streams
    answers = [
        ({"result": {"content": [{"type": "text", "text": '"isError":true'}], "isError": False}}, "ok"),
        ({"result": {"content": [], "isError": True}}, "error"),
        ({"error": {"code": -32602, "message": "Unknown tool"}}, "error"),
        ({"result": {"resultType": "input_required"}}, "continued"),
        ({"result": {"task": {"taskId": "t"}}}, "continued"),
        ({"method": "sampling/createMessage"}, "unknown"),
        ({"id": 99, "result": {}}, "unknown"),
    ]
    for server.answer, _ in answers:
        await server.call(token, call("read_note"), traceparent=f"00-{TRACE}-00f067aa0ba902b7-01")
    await server.settle()

    logged = cli("call", "list", "--json")[::-1]
    assert [one["outcome"] for one in logged] == [outcome for _, outcome in answers]
    assert {one["trace_id"] for one in logged} == {TRACE}


async def test_every_refused_call_is_logged_with_its_cause(world, cli, token):
    server = ToolServer(world, tools={"add_note": ["notes:write"]})
    denying = add_rule(world, "delete_*", "deny")
    limiting = add_rule(world, "read_note", per_minute=1)

    for message in (call("add_note"), call("read_note"), call("read_note"), [call("other"), call("delete_note")]):
        await server.call(token, message)
    name = json.dumps(call("delete_\ud800\x1b" + "x" * 5000))
    await server.http.post("/mcp", content=name, headers=bearer(token) | {"content-type": "application/json"})
    await server.settle()

    logged = cli("call", "list", "--json")[::-1]
    assert [(one["outcome"], one["cause"], one["rule"]) for one in logged] == [
        ("refused", "missing scope", None),
        ("ok", None, None),
        ("limited", "rule", limiting),
        ("refused", "batch", None),
        ("refused", "rule", denying),
        ("refused", "long name", None),
    ]
    assert logged[-1]["tool"] == "delete_<U+D800><U+001B>".ljust(200, "x")


async def test_a_call_that_crashes_the_server_is_logged(world, cli, guarded, token):
    async def app(scope, receive, send):
        raise RuntimeError

    server = guarded(app, secret=world.resource_secret)
    with pytest.raises(RuntimeError):
        await server.call(token, call("read_note"))
    await server.guard.aclose()

    assert [one["outcome"] for one in cli("call", "list", "--json")] == ["error"]


async def test_a_batch_whose_answer_was_lost_counts_once(world, api, server, token):
    pass_on = server.handle_async_request

    async def lose_the_answer(request):
        await pass_on(request)
        raise httpx.ReadError("reset")

    await server.runs(token, "first")
    server.handle_async_request = lose_the_answer
    await server.guard.link.call_log.flush()
    server.handle_async_request = pass_on
    await server.runs(token, "second")
    await server.settle()

    assert logged_tools(world) == ["first", "second"]
    assert (await api.get("/overview")).json()["call_days"][-1]["calls"] == 2


async def test_batches_that_overlap_or_race_count_once(world, api):
    await asyncio.gather(*(send_calls(world, 0, 120, dropped=7) for _ in range(3)))
    await send_calls(world, 127, 10)
    await send_calls(world, 127, 15)

    assert len(set(logged_tools(world))) == len(logged_tools(world)) == 135
    today = (await api.get("/overview")).json()["call_days"][-1]
    assert today["calls"] == 135
    assert today["dropped"] == 7


async def test_a_full_queue_drops_the_calls_of_whoever_fills_it_and_names_them(
    world, root, cli, token, intern, monkeypatch
):
    monkeypatch.setattr(call_log, "MAX_QUEUED", 6)
    monkeypatch.setattr(call_log, "GATHER_FOR", 600)
    server = ToolServer(world)
    for number in range(8):
        assert await server.runs(token, f"t{number}")
    assert await server.runs(intern, "ivans")
    await server.settle()

    assert logged_tools(world) == ["t0", "t1", "t2", "ivans"]
    for path in ("/admin", "/admin/calls", f"/admin/resources/show?url={RESOURCE}"):
        assert "Guards dropped 5 calls in 14 days, which the log lacks: 5 of alice." in (await root.open(path)).text


async def test_a_log_that_is_behind_slows_whoever_floods_it_and_drops_nothing(world, token, intern, monkeypatch):
    monkeypatch.setattr(call_log, "BEHIND_AT", 10)
    monkeypatch.setattr(call_log, "GATHER_FOR", 600)
    monkeypatch.setattr(call_log, "MAX_DELAY", 600)
    server = ToolServer(world)
    for number in range(6):
        await server.runs(token, f"t{number}")

    slowed = asyncio.create_task(server.call(token, call("slowed")))
    assert await server.runs(intern, "ivans")
    assert not slowed.done()
    await server.guard.link.call_log.flush()
    await slowed
    await server.settle()

    assert logged_tools(world)[5:] == ["t5", "ivans", "slowed"]


async def test_a_backlog_is_sent_in_large_batches_that_nginx_lets_through(world, server, token):
    sizes = []
    pass_on = server.handle_async_request

    async def note_size(request):
        if request.url.path == "/calls":
            sizes.append((len(json.loads(request.content)["calls"]), len(request.content)))
        return await pass_on(request)

    server.handle_async_request = note_size
    log = server.guard.link.call_log
    for tool in ["short"] * 2500 + ["\U0001f600" * 200] * 2000:
        log.add(Call(clock.ticks(), "s", "bob", "c", "", tool, "", "ok"))
    await log.sending.wait()

    assert [count for count, _ in sizes[:2]] == [500, 2000]
    assert max(size for _, size in sizes) < 2**20
    assert len(world.rows(LoggedCall)) == 4500


@pytest.mark.parametrize("status", [400, 413])
async def test_a_refused_batch_is_split_and_loses_only_the_call_that_cannot_pass(
    world, api, server, token, monkeypatch, status
):
    monkeypatch.setattr(uploads, "RETRY_AFTER", 0)
    pass_on = server.handle_async_request

    async def refuse_some(request):
        if request.url.path == "/calls" and (len(request.content) > 10_000 or b'"t77"' in request.content):
            return httpx.Response(status)
        return await pass_on(request)

    server.handle_async_request = refuse_some
    log = server.guard.link.call_log
    for number in range(400):
        log.add(Call(clock.ticks(), "s", "bob", "c", "", f"t{number}", "", "ok"))
    await log.sending.wait()

    assert logged_tools(world) == [f"t{number}" for number in range(400) if number != 77]
    with world.instance.database.transaction() as db:
        assert "1 of bob" in call_tallies.losses(db, 1)[0]


async def test_in_a_full_log_whoever_has_the_most_loses_their_oldest(start):
    world = await start(call_max_rows=100)
    sent = 0
    for user, count in (("alice", 10), ("carol", 45), ("mallory", 600), ("alice", 10)):
        await send_calls(world, sent, count, subject=f"id of {user}", user=user)
        sent += count

    kept = Counter(row.user for row in world.rows(LoggedCall))
    assert kept.total() == 100
    assert kept["alice"] == 20
    assert abs(kept["carol"] - kept["mallory"]) <= 4
    assert {"t54", "t654"} <= set(logged_tools(world))
    assert {share.name: share.count for share in world.rows(CallShare)} == kept
    [loss] = (await world.api().get("/overview")).json()["call_losses"]
    assert f"{600 - kept['mallory']} of mallory, {45 - kept['carol']} of carol." in loss


@pytest.fixture
async def slow_call(world, cli, token, monkeypatch):
    """A call that runs until the test sets the event, and is in the log already."""
    monkeypatch.setattr("authsrv.guard.steps.call_log.REPORT_AFTER", 0)
    may_end = asyncio.Event()

    async def app(scope, receive, send):
        await may_end.wait()
        await JSONResponse({"jsonrpc": "2.0", "id": 1, "result": {}})(scope, receive, send)

    server = Guarded(world, app, secret=world.resource_secret)
    calling = asyncio.create_task(server.call(token, call("slow")))
    await eventually(lambda: logged_tools(world))

    async def end():
        may_end.set()
        await calling
        await server.guard.link.call_log.flush()

    yield end
    await end()


async def outcomes(api, path):
    return [one["outcome"] for one in (await api.get(path)).json()["items"]]


async def test_a_running_call_is_in_the_log_and_in_the_feed_only_once_it_has_ended(world, api, slow_call, time):
    assert await outcomes(api, "/calls") == ["unknown"]
    [before] = world.rows(CallSender)
    time.advance(100)
    await eventually(lambda: world.rows(CallSender)[0].expires_at > before.expires_at + 90)
    time.advance(100)
    await schedule.clean_up(world.instance, world.job_clock)
    assert await outcomes(api, "/calls/feed") == []

    await slow_call()

    assert await outcomes(api, "/calls") == await outcomes(api, "/calls/feed") == ["ok"]
    assert sum(day["calls"] for day in (await api.get("/overview")).json()["call_days"]) == 1


async def test_the_running_calls_of_a_guard_that_was_killed_reach_the_feed(world, api, time):
    running = [clock.now(), "s", "bob", "c", "", "slow", "", "unknown", "", "", "", 0, None, "", "", "", 1]
    batch = {"sender": "a" * 24, "first": 0, "dropped": 0, "calls": [], "running": [running], "sent_at": clock.now()}
    for _ in range(2):
        await world.http.post("/calls", json=batch, headers=bearer(world.resource_secret))

    time.advance(130)
    await schedule.clean_up(world.instance, world.job_clock)
    assert await outcomes(api, "/calls/feed") == ["unknown"]

    ended = [*running[:7], "ok", *running[8:]]  # It was only cut off, after all.
    batch |= {"first": 1, "calls": [ended], "running": []}
    await world.http.post("/calls", json=batch, headers=bearer(world.resource_secret))
    assert await outcomes(api, "/calls") == ["ok"]
    assert [share.count for share in world.rows(CallShare)] == [1]


async def test_a_flood_of_refused_calls_cannot_push_the_users_own_calls_out(world, api, server, token):
    add_rule(world, "delete_note", "deny")
    for _ in range(4):
        await server.call(token, [call("delete_note") | {"id": number} for number in range(100)])
    await server.runs(token, "read_note")
    await server.settle()

    assert logged_tools(world) == ["delete_note"] * 300 + ["read_note"]
    assert (await api.get("/overview")).json()["call_days"][-1]["dropped"] == 100


async def test_a_resource_has_a_bounded_number_of_senders(world, monkeypatch):
    monkeypatch.setattr("authsrv.server.tools.call_log.MAX_SENDERS", 2)
    for digit in "123":
        await send_calls(world, 0, 1, sender=digit * 24)

    assert sorted(row.id[-1] for row in world.rows(CallSender)) == ["2", "3"]


async def test_the_audit_feed_counts_entries_that_expired_unread(start, time):
    world = await start(audit_retention="1d")
    api = world.api()
    cursor = (await api.get("/audit/feed")).json()["cursor"]
    world.add_user("bob")
    time.advance(2 * DAY)
    await schedule.clean_up(world.instance, world.job_clock)

    assert (await api.get("/audit/feed", params={"cursor": cursor})).json()["missed"] == 1


async def test_the_log_is_bounded_by_rows_and_by_age(start, time):
    world = await start(call_max_rows=100, call_retention="2d")
    await send_calls(world, 0, 130)
    assert logged_tools(world) == [f"t{number}" for number in range(30, 130)]

    time.advance(DAY)
    await send_calls(world, 130, 20)
    time.advance(DAY + 60)
    await schedule.clean_up(world.instance, world.job_clock)
    assert len(logged_tools(world)) == 20

    world.instance.settings.call_max_rows = 5
    await schedule.clean_up(world.instance, world.job_clock)
    assert logged_tools(world) == [f"t{number}" for number in range(145, 150)]


async def test_a_resource_logs_only_for_itself_and_its_text_is_bounded(world, token):
    other = world.add_resource("https://other.test/mcp")
    [grant] = world.rows(Grant)
    await send_calls(world, 0, 1)

    await send_calls(world, 0, 1, other, gid=grant.public_id, user="a\0b" * 1000, at=2**39)

    forged = max(world.rows(LoggedCall), key=lambda row: row.position)
    assert forged.resource == "https://other.test/mcp"
    assert forged.grant_id is None
    assert len(forged.user) <= 300
    assert forged.at <= clock.now()


async def test_an_admin_finds_who_called_a_tool_between_two_times(world, cli, api, root, server, token, intern, time):
    add_rule(world, "delete_note", "deny", groups=["interns"])
    for caller, name in (
        (token, "delete_note"),
        (intern, "delete_note"),
        (intern, "read_note"),
        (token, "delete_note"),
    ):
        await server.runs(caller, name)
        await server.settle()
        time.advance(120)

    def found(*filters):
        return [(one["user"], one["tool"]) for one in cli("call", "list", *filters, "--json")]

    assert found("--tool", "delete_note", "--since", "7m", "--until", "3m") == [("ivan", "delete_note")]
    assert found("--user", " IVAN ", "--outcome", "OK", "--resource", f"{RESOURCE}/") == [("ivan", "read_note")]
    assert found("read_note") == [("ivan", "read_note")]
    assert "deny delete_note for interns" in cli("call", "list", "--outcome", "refused")
    assert "must be one of ok" in cli.fails("call", "list", "--outcome", "bad")
    assert "no resource" in cli.fails("call", "list", "--resource", "https://typo.test/mcp")
    [refused] = (await api.get("/calls?outcome=refused")).json()["items"]
    await root.open("/admin")
    page = await root.get((await root.get(f"/admin/search?q={refused['reference']}")).location)
    assert "deny delete_note for interns" in page.text

    cli("user", "remove", "ivan")
    assert len(found("--user", "ivan")) == 2


async def test_users_see_only_their_own_apps_calls(world, server, alice, token, intern):
    await server.runs(token, "alices_tool")
    await server.runs(intern, "ivans_tool")
    await server.settle()
    world.manage(users.remove, "ivan")
    new_ivan = world.add_user("ivan")

    for path in ("/account", "/account/calls"):
        assert "alices_tool" in (await alice.open(path)).text
        assert "ivans_tool" not in (await alice.open(path)).text
        assert "_tool" not in (await new_ivan.open(path)).text


async def test_the_call_feed_misses_nothing_and_says_what_was_deleted(start):
    world = await start(call_max_rows=100)
    api = world.api("viewer")
    seen = []
    cursor = ""

    async def read(limit):
        nonlocal cursor
        page = (await api.get("/calls/feed", params={"cursor": cursor, "limit": limit})).json()
        seen.extend(one["tool"] for one in page["items"])
        cursor = page["cursor"]
        return page["missed"]

    await send_calls(world, 0, 3)
    await read(2)
    await send_calls(world, 3, 1, at=clock.now() - 3600)  # It comes late, from a guard that could not send.
    assert await read(100) == 0
    assert seen == ["t0", "t1", "t2", "t3"]

    await send_calls(world, 4, 130)
    assert await read(1000) == 30
    assert await read(1000) == 0
    assert len(seen) == 104
    assert (await api.get("/audit/feed", params={"cursor": cursor})).status_code == 400


async def test_the_audit_feed_has_an_entry_that_commits_after_a_later_one(world, api):
    def add_entry(op, number):
        op.db.add(AuditEntry(id=number, actor="test", action=f"entry {number}", target="", details={}))

    world.manage(add_entry, 9002)
    first = (await api.get("/audit/feed")).json()
    world.manage(add_entry, 9001)

    second = (await api.get("/audit/feed", params={"cursor": first["cursor"]})).json()

    assert first["items"][0]["action"] == "user.add"
    assert first["items"][-1]["action"] == "entry 9002"
    assert [one["action"] for one in second["items"]] == ["entry 9001"]


@pytest.mark.parametrize("log", ["call", "audit"])
async def test_a_log_is_followed_as_json_lines_and_resumed_from_any_line(world, cli, log):
    await send_calls(world, 0, 2)

    async def follow(*options):
        printed = await asyncio.to_thread(cli, log, "follow", "--no-wait", *options)
        return [json.loads(line) for line in printed.splitlines()]

    first, second = await follow()

    assert await follow("--cursor", first["cursor"]) == [second]
    assert await follow("--cursor", second["cursor"]) == []
    name, _, position = second["cursor"].split(".")
    assert await follow("--cursor", f"{name}.00000000.{position}") == [first, second]  # As after a restore.


@pytest.mark.parametrize("odd", ['"\\ud83d"', "NaN"])
async def test_a_reply_that_is_not_strict_json_has_its_outcome(world, cli, token, odd):
    server = ToolServer(world)
    server.streams = True  # Its events are written by `json.dumps`, which allows both.
    value = json.loads(odd)
    for server.answer in ({"result": {"x": value}}, {"result": {"x": value, "isError": True}}, {"error": {"x": value}}):
        await server.call(token, call("read_note"))
    await server.settle()

    assert [one["outcome"] for one in cli("call", "list", "--json")] == ["error", "error", "ok"]


async def test_a_reply_whose_outcome_cannot_be_read_passes_all_the_same(world, cli, token):
    body = '{"id":1,"result":' + '{"a":' * 600 + '"\\ud83d"' + "}" * 601
    server = Guarded(world, Response(body, media_type="application/json"), secret=world.resource_secret)

    assert (await server.call(token, call("read_note"))).text == body
