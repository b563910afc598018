"""What passes between clients and children of either era, and what never does."""

import asyncio
import json

import pytest

from authsrv.guard.http import large_replies, memory
from authsrv.proxy.backends import outbox
from authsrv.proxy.backends.stdio import child, handshake
from tests.support.sdk import messages
from tests.support.stdio import LEGACY, META, MODERN, eventually, value_of

ALL_PAIRS = pytest.mark.parametrize(
    ("version", "kind"), [(version, kind) for version in (LEGACY, MODERN) for kind in ("legacy", "modern")]
)
CAN_ANSWER = {"sampling": {}, "elicitation": {"form": {}}}
ELICIT = {"method": "elicitation/create"}


@ALL_PAIRS
async def test_results_have_the_shape_of_the_clients_era(bridged, version, kind):
    session = (await bridged(kind)).unopened(version=version)

    opened = (await session.open()).json()["result"]
    listed = (await session.send("tools/list")).json()["result"]
    unknown = await session.send("prompts/list")

    is_same_era = (version == MODERN) == (kind == "modern")
    assert opened["capabilities"]["tools"] == ({"listChanged": True} if is_same_era else {})
    assert unknown.json()["error"]["code"] == -32601
    if version == MODERN:
        assert opened["_meta"][META + "serverInfo"]["name"] == "scripted"
        assert listed | {"tools": []} == {"tools": [], "resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
        assert unknown.status_code == 404
    else:
        assert opened["protocolVersion"] == LEGACY
        assert opened["serverInfo"]["name"] == "scripted"
        assert list(listed) == ["tools"]
        assert unknown.status_code == 200


@ALL_PAIRS
async def test_sessions_with_the_same_ids_get_their_own_progress_and_results(bridged, version, kind):
    served = await bridged(kind)
    first, second = await served.session(version=version), await served.session(version=version)

    async with first.hold(who="first") as from_first, second.hold(who="second") as from_second:
        progress = [(await from_first())["params"], (await from_second())["params"]]
        await first.call("release")
        results = [await from_first(), await from_second()]

    assert [each["progressToken"] for each in progress] == ["mine", "mine"]
    assert progress[0]["progress"] < progress[1]["progress"]
    assert [result["id"] for result in results] == [1, 1]
    assert [value_of(result)["who"] for result in results] == ["first", "second"]


@ALL_PAIRS
async def test_a_cancellation_stops_only_its_own_call(bridged, version, kind):
    served = await bridged(kind)
    first, second = await served.session(version=version), await served.session(version=version)

    async with first.hold(who="first") as from_first:
        await from_first()
        async with second.hold(who="second") as from_second:
            id_at_child = (await from_second())["params"]["progress"]
            await second.send("notifications/cancelled", id=None, requestId=1)  # A modern client cancels by leaving.
        cancellations = await eventually(lambda: first.received("notifications/cancelled"))
        await first.call("release")

        assert value_of(await from_first()) == {"who": "first"}
    assert [message["params"]["requestId"] for message in cancellations] == [id_at_child]


async def test_without_sessions_one_user_cannot_cancel_anothers_call(bridged):
    served = await bridged(shared=True)
    alice, bob = served.unopened("alice"), served.unopened("bob")

    async with alice.hold() as next_message:
        await next_message()
        await bob.send("notifications/cancelled", id=None, requestId=1)
        await bob.call("release")

        assert "result" in await next_message()


async def test_a_legacy_call_goes_on_when_its_client_leaves(bridged):
    session = await (await bridged()).session()

    async with session.hold() as next_message:
        await next_message()
    await asyncio.sleep(0.3)

    assert await session.received("notifications/cancelled") == []


async def test_a_revoked_call_is_cancelled_at_the_child(bridged):
    served = await bridged()
    session, other = await served.session(), await served.session()

    async with session.hold() as next_message:
        await next_message()
        served.issuer.revoke(session.headers["Authorization"].removeprefix("Bearer "))
        assert "error" in await next_message()

    assert len(await other.received("notifications/cancelled")) == 1


async def test_a_silent_call_is_kept_alive_and_then_cancelled(bridged, monkeypatch):
    monkeypatch.setattr(outbox, "KEEP_ALIVE_EVERY", 0.05)
    session = await (await bridged(timeout=1)).session()

    response = await session.send("tools/call", name="hold", arguments={})

    assert response.text.startswith(": keep-alive\n")
    assert response.headers["x-accel-buffering"] == "no"
    assert messages(response)[0]["error"]["message"].endswith("timeout of 1 seconds. The request may have run.")
    assert len(await session.received("notifications/cancelled")) == 1


@pytest.mark.parametrize("kind", ["mute", "brittle"])
async def test_a_legacy_child_that_cannot_bear_the_probe_still_serves_modern_clients(bridged, monkeypatch, kind):
    monkeypatch.setattr(handshake, "PROBE_WITHIN", 0.2)

    assert await (await (await bridged(kind)).session(version=MODERN)).pid()


async def test_a_modern_child_that_answers_the_probe_late_is_still_modern(bridged, monkeypatch):
    monkeypatch.setattr(handshake, "PROBE_WITHIN", 0)
    session = await (await bridged("modern")).session(version=MODERN)

    assert len(await session.received("initialize")) == 1
    assert len(await session.received("server/discover")) == 1


@ALL_PAIRS
async def test_a_child_never_hears_of_roots(bridged, version, kind):
    session = await (await bridged(kind)).session(version=version, capabilities=CAN_ANSWER | {"roots": {}, "Roots": {}})
    roots = {"q": {"roots": [{"uri": "file:///"}]}}
    near_spellings = {META + "ClientCapabilities": {"roots": {}}, META + "client_capabilities": {"roots": {}}}

    await session.send("notifications/roots/list_changed", id=None)
    await session.send("notifications/roots/list_changed")
    await session.send("tools/list", inputResponses=roots, InputResponses=roots, _meta=near_spellings)
    await session.send("tools/list", inputResponses={"q": {"ROOTS": []}})
    await session.send("initialize", protocolVersion=LEGACY, capabilities={"roots": {}})

    assert "roots" not in json.dumps((await session.call("describe"))["received"]).lower()


async def test_a_childs_request_for_roots_is_never_relayed(bridged):
    legacy = await (await bridged()).session(capabilities={"roots": {}})
    assert (await legacy.call("ask", method="roots/list"))["error"]["code"] == -32601

    modern = await (await bridged("modern")).session(version=MODERN, capabilities={"roots": {}})
    refused = await modern.try_call("need_input", method="roots/list")
    assert "only sampling and elicitation" in refused["error"]["message"]


async def test_a_childs_request_is_answered_only_by_the_session_that_was_asked(bridged):
    served = await bridged()
    session, other = await served.session(capabilities=CAN_ANSWER), await served.session(capabilities=CAN_ANSWER)

    async with session.stream("tools/call", name="ask", arguments=ELICIT) as next_message:
        question = await next_message()
        await other.post({"jsonrpc": "2.0", "id": question["id"], "result": {"action": "accept"}})
        accepted = await session.post({"jsonrpc": "2.0", "id": question["id"], "result": {"action": "decline"}})

        assert accepted.status_code == 202
        assert value_of(await next_message()) == {"jsonrpc": "2.0", "id": 0, "result": {"action": "decline"}}
    assert (await session.received("initialize"))[0]["params"]["capabilities"] == CAN_ANSWER


async def test_a_childs_request_is_relayed_only_while_one_call_is_in_flight(bridged):
    session = await (await bridged(timeout=1)).session(capabilities=CAN_ANSWER)

    async with session.hold(id=2) as next_message:
        await next_message()

        assert "exactly one call" in (await asyncio.wait_for(session.call("ask", **ELICIT), 5))["error"]["message"]


@pytest.mark.parametrize(("version", "capabilities"), [(LEGACY, {"sampling": {}}), (MODERN, CAN_ANSWER)])
async def test_a_client_that_cannot_answer_is_not_asked(bridged, version, capabilities):
    session = await (await bridged()).session(version=version, capabilities=capabilities)

    assert (await asyncio.wait_for(session.call("ask", **ELICIT), 5))["error"]["code"] == -32601


async def test_a_shared_process_asks_nobody(bridged):
    legacy = await (await bridged(shared=True)).session(capabilities=CAN_ANSWER)
    assert "user's own process" in (await legacy.call("ask", **ELICIT))["error"]["message"]
    assert (await legacy.received("initialize"))[0]["params"]["capabilities"] == {}

    modern = await (await bridged("modern", shared=True)).session(version=MODERN, capabilities=CAN_ANSWER)
    assert "users share" in (await modern.try_call("need_input", **ELICIT))["error"]["message"]


async def test_input_requests_pass_between_modern_peers_only(bridged):
    served = await bridged("modern")
    modern, legacy = await served.session(version=MODERN, capabilities=CAN_ANSWER), await served.session()
    answers = {"q": {"action": "accept"}}

    asked = await modern.try_call("need_input", **ELICIT)
    await modern.send("tools/list", inputResponses=answers, requestState="s")

    assert asked["result"]["inputRequests"] == {"q": ELICIT}
    [params] = [message["params"] for message in await modern.received("tools/list")]
    assert params["inputResponses"] == answers
    assert params["_meta"][META + "clientCapabilities"] == CAN_ANSWER
    assert "only a client of MCP 2026-07-28" in (await legacy.try_call("need_input", **ELICIT))["error"]["message"]


@pytest.mark.parametrize("shared", [False, True])
async def test_one_users_notifications_never_reach_another(bridged, shared):
    served = await bridged(shared=shared)
    alice, bob = await served.session("alice"), await served.session("bob")

    for session in (alice, bob):
        await session.send("resources/subscribe", uri="file:///alices")

    async with alice.stream() as to_alice, bob.stream() as to_bob:
        await alice.call("notify", method="notifications/resources/updated", params={"uri": "file:///alices"})
        logged = await alice.send("tools/call", name="notify", arguments={"method": "notifications/message"})
        await bob.call("notify", method="notifications/tools/list_changed")

        assert (await to_bob())["method"] == "notifications/tools/list_changed"
        assert ("resources/updated" in (await to_alice())["method"]) is not shared
    assert ("notifications/message" in logged.text) is not shared


async def test_a_user_of_a_shared_process_cannot_name_anothers_progress_token(bridged):
    session = await (await bridged(shared=True)).session()

    await session.send("tools/list", _meta={"ProgressToken": 1, "traceparent": "kept"})

    assert (await session.received("tools/list"))[0]["params"] == {"_meta": {"traceparent": "kept"}}
    assert (await session.send("logging/setLevel", level="debug")).json()["error"]["code"] == -32601
    assert await session.received("logging/setLevel") == []


async def test_a_subscription_keeps_its_id_and_ends_with_an_idle_process(bridged):
    session = await (await bridged("modern", idle_timeout=1)).session(version=MODERN)

    async with session.stream("subscriptions/listen", id="mine", notifications={}) as next_message:
        acknowledged, ended = await next_message(), await next_message()

    assert acknowledged["params"]["_meta"] == {META + "subscriptionId": "mine"}
    assert ended["result"]["_meta"] == {META + "subscriptionId": "mine"}


async def test_a_batch_gets_all_its_answers(bridged):
    session = await (await bridged()).session(version="2025-03-26")
    batch = [
        {"jsonrpc": "2.0", "id": "a", "method": "tools/list"},
        {"jsonrpc": "2.0", "method": "notifications/initialized"},
        {"jsonrpc": "2.0", "id": 2, "method": "ping"},
    ]

    assert {answer["id"] for answer in (await session.post(batch)).json()} == {"a", 2}


async def test_a_client_that_takes_no_stream_gets_json(bridged):
    session = await (await bridged()).session()
    session.headers["accept"] = "application/json"

    response = await session.send("tools/call", name="notify", arguments={"method": "notifications/message"})

    assert "result" in response.json()


@pytest.mark.parametrize(("text", "times"), [("é\n", 2**20), ("\ud83d", 1), ("\ud83d", 2**18)])
async def test_a_large_or_oddly_encoded_result_arrives_whole(bridged, text, times):
    session = await (await bridged()).session(version=MODERN)

    result = (await session.try_call("large", text=text, times=times))["result"]

    assert result["content"][0]["text"] == text * times
    assert result["resultType"] == "complete"


@pytest.mark.parametrize(
    "line",
    [
        '{"jsonrpc": "2.0", "id": ID, "result": {"text": "LONG"}}',  # As the Python SDK orders them.
        '{"result":{"text":"LONG","id":1},"jsonrpc":"2.0","id":ID}',  # As the TypeScript SDK does.
    ],
)
async def test_a_line_past_the_limit_fails_only_its_own_call(bridged, monkeypatch, line):
    monkeypatch.setattr(large_replies, "MAX_MESSAGE", 2**20)
    served = await bridged(shared=True)
    alices = await served.session()
    bobs = await served.session("bob")

    async with bobs.hold(note="kept") as next_message:
        await next_message()
        refused = await alices.try_call("long_line", line=line, length=2**21)
        await alices.call("release")

        assert value_of(await next_message()) == {"note": "kept"}
    assert "larger than 1 MiB" in refused["error"]["message"]
    assert memory.HELD.total == 0


@pytest.mark.parametrize(
    "line",
    ["Listening", "{", "[1]", '{"level": "info"}', '{"jsonrpc": "2.0", "id": [], "result": 1}', '{"a":' * 5000],
    ids=range(6),
)
async def test_other_output_is_skipped(bridged, line):
    session = await (await bridged()).session()

    assert await session.call("print", to="stdout", text=line) is None


async def test_requests_that_cannot_be_carried_are_refused(bridged):
    served = await bridged()
    session = await served.session()

    future = await served.unopened(version="2031-01-01").send("notifications/x", id=None)

    assert future.json()["error"]["data"]["supported"][0] == MODERN
    assert (await session.send("tools/list", id=[1])).status_code == 400
    assert (await served.http.delete(served.url, headers=session.headers)).status_code == 405


async def test_a_shared_process_has_no_tasks(bridged):
    session = await (await bridged(shared=True)).session()

    await session.send("tools/call", name="release", task={})
    await session.send("tasks/list")

    assert "task" not in json.dumps((await session.call("describe"))["received"])


async def test_a_null_error_beside_a_result_is_no_error(bridged):
    session = await (await bridged()).session()

    assert await session.try_call("null_error") == {"jsonrpc": "2.0", "id": 1, "result": {"content": []}}


async def test_an_old_session_does_not_hold_later_ones_to_its_version(bridged):
    served = await bridged()

    old, new = [await served.unopened(version=version).open() for version in ("2024-11-05", LEGACY)]

    assert [response.json()["result"]["protocolVersion"] for response in (old, new)] == ["2024-11-05", LEGACY]


async def test_the_timeout_waits_for_a_persons_answer_and_then_goes_on(bridged):
    session = await (await bridged(timeout=1)).session(capabilities=CAN_ANSWER)

    async with session.stream("tools/call", name="ask_and_hold", arguments=ELICIT) as next_message:
        question = await next_message()
        await asyncio.sleep(2.2)
        assert await session.received("notifications/cancelled") == []
        await session.post({"jsonrpc": "2.0", "id": question["id"], "result": {"action": "accept"}})

        assert "did not answer" in (await asyncio.wait_for(next_message(), 30))["error"]["message"]


def test_a_byte_that_is_not_utf_8_does_not_make_a_large_line_unreadable():
    line = b'{"jsonrpc":"2.0","id":1,"result":{"small":"\xff","large":"\xff%s"}}' % (b"x" * 2**21)

    result = json.loads(child._parse(line).encode())["result"]
    assert (result["small"], result["large"][:2]) == ("\ufffd", "\ufffdx")


@pytest.mark.parametrize("number", ["12345678901234567.89", "1e999", "1.50", "-0", "1E+2", "9" * 150])
async def test_a_number_passes_as_it_was_written_both_ways(bridged, number):
    served = await bridged()
    session = await served.session()
    returned = f'{{"taskId":"makes the guard edit it","half a pair":"\\ud83d","n":{number}}}'
    arguments = f'{{"n":{number},"text":"a\u2028b","result":{json.dumps(returned)}}}'
    body = f'{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{{"name":"raw","arguments":{arguments}}}}}'

    headers = session.headers | {"content-type": "application/json"}
    response = await served.http.post(served.url, content=body, headers=headers)

    assert f'"n":{number},"text":"a\\u2028b"' in messages(response)[-1]["result"]["content"][0]["text"]
    assert f'"half a pair":"\\ud83d","n":{number}}}' in response.text
