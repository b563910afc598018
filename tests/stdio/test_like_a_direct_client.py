"""A stdio server works through the bridge as it does for a client that starts it itself."""

import asyncio
import json

import jsonschema
import pytest

from authsrv.guard.issuer import link
from authsrv.proxy.backends import outbox
from authsrv.proxy.backends.stdio import calls
from tests.support.guarded import call
from tests.support.sdk import messages
from tests.support.stdio import LEGACY, META, MODERN, eventually, is_running, scripted
from tests.support.world import ISSUER, RESOURCE

APPS = {META + "ui": {"mimeTypes": ["text/html;profile=mcp-app"]}}
LAST = {"method": "notifications/tools/list_changed"}


@pytest.mark.parametrize("version", [LEGACY, MODERN])
@pytest.mark.parametrize("kind", ["integers", "strings", "oldest", "chatty"])
async def test_a_server_that_is_particular_about_ids_or_revisions_works(bridged, kind, version):
    session = await (await bridged(kind, timeout=5)).session(version=version)

    assert await session.call("slow", seconds=0) == "done"


async def test_a_client_is_told_the_one_revision_that_its_server_speaks(bridged):
    response = await (await bridged("oldest")).unopened().open()

    assert response.json()["result"]["protocolVersion"] == "2024-11-05"


async def test_an_error_without_an_id_answers_the_only_call(bridged):
    session = await (await bridged(timeout=5)).session()

    answer = await session.try_call("error_without_id")

    assert (answer["id"], answer["error"]["message"]) == (1, "Cannot read that")


async def test_in_a_shared_process_an_error_without_an_id_ends_nobodys_call(bridged, monkeypatch):
    monkeypatch.setattr(calls, "WAIT_AFTER_NULL_ID", 0)
    session = await (await bridged(timeout=1, shared=True)).session()

    assert "timeout" in (await session.try_call("error_without_id"))["error"]["message"]


async def test_a_reply_that_cannot_be_encoded_again_fails_only_its_call(bridged):
    session = await (await bridged(timeout=5)).session()
    pid = await session.pid()

    answer = await session.try_call("raw", result='{"a":' * 600 + '"\\ud83d"' + "}" * 600)

    assert "nested too deeply" in answer["error"]["message"]
    assert await session.pid() == pid


async def test_a_listening_notification_in_a_batch_does_not_lift_a_calls_timeout(bridged):
    session = await (await bridged(timeout=1)).session()
    batch = [call("hold"), {"jsonrpc": "2.0", "method": "subscriptions/listen"}]

    response = await asyncio.wait_for(session.post(batch), 10)

    assert "timeout" in response.json()[0]["error"]["message"]


async def test_an_error_without_an_id_is_given_to_none_of_several_calls(bridged, monkeypatch):
    monkeypatch.setattr(calls, "WAIT_AFTER_NULL_ID", 0)
    session = await (await bridged()).session()
    async with session.hold(2, mine=1) as first, session.hold(3, mine=2) as second:
        await first()
        await second()
        await session.call("print", to="stdout", text='{"jsonrpc":"2.0","id":null,"error":{"code":-32700}}')
        await session.call("release")

        assert "result" in await first()
        assert "result" in await second()


async def test_an_error_about_a_notification_does_not_end_the_call_that_started_the_server(bridged, monkeypatch):
    monkeypatch.setattr(calls, "WAIT_AFTER_NULL_ID", 0)
    session = (await bridged("chatty")).unopened(version=MODERN)

    assert await session.call("slow", seconds=0.2) == "done"


async def test_a_caller_waits_for_a_slow_start_on_a_stream_that_is_kept_alive(bridged, monkeypatch):
    monkeypatch.setattr(outbox, "KEEP_ALIVE_EVERY", 0.05)
    session = (await bridged(env={"START_AFTER": "1"})).unopened()

    response = await session.open()

    assert response.text.startswith(": keep-alive")
    assert messages(response)[-1]["result"]["serverInfo"]["name"] == "scripted"
    assert "mcp-session-id" in session.headers


async def test_a_start_that_fails_after_the_stream_has_begun_is_explained_on_it(bridged, monkeypatch):
    monkeypatch.setattr(outbox, "KEEP_ALIVE_EVERY", 0.05)

    response = await (await bridged(env={"START_AFTER": "9"}, timeout=1)).unopened().open()

    assert "has not answered in the 1 seconds" in messages(response)[-1]["error"]["message"]


async def told_capabilities(session):
    [hello] = await session.received("initialize")
    return hello["params"]["capabilities"]


async def test_each_session_gets_a_process_that_knows_what_it_can_do(bridged):
    served = await bridged()
    wanted = [{}, {"sampling": {}}, {"extensions": APPS}]
    sessions = [await served.session(capabilities=capabilities) for capabilities in wanted]
    again = await served.session(capabilities={"sampling": {}})

    assert [await told_capabilities(session) for session in sessions] == wanted
    assert await again.pid() == await sessions[1].pid()


async def test_the_apps_extension_crosses_between_the_eras(bridged):
    capabilities = {"sampling": {}, "extensions": APPS | {META + "tasks": {}}}
    modern_client = await (await bridged("legacy")).session(version=MODERN, capabilities=capabilities)
    assert await told_capabilities(modern_client) == {"extensions": APPS}

    legacy_client = await (await bridged("modern")).session(capabilities=capabilities)
    [sent] = await legacy_client.received("tools/call")
    assert sent["params"]["_meta"][META + "clientCapabilities"] == {"extensions": APPS}


async def heard(next_message):
    """The notifications on a stream, up to LAST."""
    found = []
    while (message := await next_message())["method"] != LAST["method"]:
        found.append(message["params"])
    return found


async def test_subscriptions_are_each_sessions_own(bridged):
    served = await bridged()
    staying, leaving, stranger = [await served.session() for _ in range(3)]
    for session in (staying, leaving):
        await session.send("resources/subscribe", uri="notes://a")
    assert (await leaving.send("resources/unsubscribe", uri="notes://a")).json()["result"] == {}
    assert await staying.received("resources/unsubscribe") == []

    async with staying.stream() as first, leaving.stream() as second, stranger.stream() as third:
        for uri in ("notes://a", "notes://a/part", "notes://ab"):
            await staying.call("notify", method="notifications/resources/updated", params={"uri": uri})
        await staying.call("notify", **LAST)

        assert await heard(first) == [{"uri": "notes://a"}, {"uri": "notes://a/part"}]
        assert await heard(second) == await heard(third) == []

    await staying.send("resources/unsubscribe", uri="notes://a")
    assert len(await staying.received("resources/unsubscribe")) == 1


async def test_the_level_of_logging_is_each_sessions_own(bridged):
    served = await bridged()
    verbose, quiet = await served.session(), await served.session()
    await verbose.send("logging/setLevel", level="debug")
    await quiet.send("logging/setLevel", level="error")
    note = {"name": "notify", "arguments": {"method": "notifications/message", "params": {"level": "info"}}}

    assert (await quiet.received("logging/setLevel"))[-1]["params"]["level"] == "debug"
    assert [len(messages(await session.send("tools/call", **note))) for session in (verbose, quiet)] == [2, 1]


@pytest.mark.parametrize(("kind", "version"), [("modern", MODERN), ("legacy", LEGACY)])
async def test_a_stream_of_events_arrives_and_ends_with_its_token(bridged, monkeypatch, time, kind, version):
    monkeypatch.setattr(link, "POLL_EVERY", 0.01)
    served = await bridged(kind)
    session = await served.session(version=version)

    async with asyncio.timeout(10), session.stream("events/stream", id="mine", name="mail") as next_message:
        assert (await next_message())["method"] == "notifications/events/active"
        assert (await next_message())["params"] == {"_meta": {META + "subscriptionId": "mine"}, "name": "mail"}
        time.advance(1000)
        assert await next_message() is None

    assert len(await (await served.session(version=version)).received("notifications/cancelled")) == 1


async def test_a_legacy_client_gets_structured_output_as_an_object(bridged):
    tree = {"type": "array", "items": {"anyOf": [{"$ref": "#/$defs/leaf"}, {"$ref": "#"}]}}
    tree["$defs"] = {"leaf": {"type": "integer"}}
    schemas = {"tree": tree, "record": {"type": "object"}, "either": {"anyOf": [{"type": "object"}, {"type": "null"}]}}
    tools = [{"name": name, "inputSchema": {}, "outputSchema": schema} for name, schema in schemas.items()]
    served = await bridged("modern", shared=True, env={"MORE_TOOLS": json.dumps(tools).replace("$", "\\u0024")})
    legacy, modern = await served.session(), await served.session(version=MODERN)

    async def listed(session):
        found = (await session.send("tools/list")).json()["result"]["tools"][1:]
        return {tool["name"]: tool.get("outputSchema") for tool in found}

    assert await listed(modern) == schemas
    assert (await modern.try_call("structured", value=[1]))["result"]["structuredContent"] == [1]

    rules = served.proxy.guards[0].link.tool_rules
    pinned = rules.judge().rulebook.tools["tree"].digest
    for_legacy = await listed(legacy)
    assert rules.judge().rulebook.tools["tree"].digest == pinned
    result = (await legacy.try_call("structured", value=[1, [2]]))["result"]
    assert result == {"structuredContent": {"result": [1, [2]]}, "content": [{"type": "text", "text": "[1,[2]]"}]}
    validator = jsonschema.Draft202012Validator(for_legacy["tree"])
    assert for_legacy["tree"]["type"] == "object"
    assert validator.is_valid(result["structuredContent"])
    assert not validator.is_valid({"result": [["text"]]})
    assert (for_legacy["record"], for_legacy["either"]) == ({"type": "object"}, None)
    assert (await legacy.try_call("structured", value={"a": 1}))["result"]["structuredContent"] == {"a": 1}


async def test_a_reload_stops_the_processes_of_a_removed_upstream_once_their_calls_end(bridged):
    served = await bridged()
    idle, busy = await served.session("alice"), await served.session("bob")
    idle_pid, busy_pid = await idle.pid(), await busy.pid()
    other = {"issuer": ISSUER, "resource": f"{RESOURCE}2", "command": scripted(), "secret_env": "SECRET"}
    slow_call = asyncio.create_task(busy.call("slow", seconds=1))
    await eventually(lambda: served.proxy.guards[0].link.open_requests)

    served.proxy.replace_upstreams([other])

    assert await slow_call == "done"
    await eventually(lambda: not is_running(idle_pid) and not is_running(busy_pid))
