"""Large replies are edited without being parsed whole, sent in pieces, and held only up to a cap."""

import asyncio
import json
import tracemalloc

import pytest
from starlette.responses import Response, StreamingResponse

from authsrv.guard.http import large_replies, memory, outbound
from authsrv.protocol.mcp import jsonrpc
from tests.support.guarded import bearer, call, rpc
from tests.support.sdk import messages

MANY_VALUES = {"rows": [[] for _ in range(500_000)]}


@pytest.fixture
async def token(client, alice):
    return (await client.connect(alice))["access_token"]


def result(**members):
    return json.dumps({"jsonrpc": "2.0", "id": 1, "result": members}).encode()


def in_parts(body, media_type="application/json"):
    parts = [body[start : start + 100_000] for start in range(0, len(body), 100_000)]

    async def app(scope, receive, send):
        await StreamingResponse(iter(parts), media_type=media_type)(scope, receive, send)

    return app


@pytest.mark.parametrize("streams", [False, True])
async def test_task_ids_in_a_large_reply_are_sealed_and_the_rest_is_unchanged(guarded, token, streams):
    related = {jsonrpc.RELATED_TASK: {"taskId": "t1"}}
    body = result(task={"taskId": "t1"}, structuredContent=MANY_VALUES, _meta=related, text="é" * 20_000)
    app = in_parts(b"data: %s\n\n" % body, "text/event-stream") if streams else in_parts(body)

    [reply] = messages(await guarded(app).call(token, call("export")))

    sealed = reply["result"]["task"]["taskId"]
    assert sealed.startswith("t1.")
    assert reply["result"]["_meta"][jsonrpc.RELATED_TASK]["taskId"] == sealed
    assert reply["result"]["structuredContent"] == MANY_VALUES
    assert reply["result"]["text"] == "é" * 20_000
    assert memory.HELD.total == 0


def test_an_outline_makes_no_object_for_what_is_not_read():
    body = result(structuredContent=MANY_VALUES)

    tracemalloc.start()
    large_replies.load_outline(body, {"result"})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert peak < len(body)


async def test_a_large_list_is_still_filtered(guarded, token):
    tools = [{"name": name, "description": "x" * 600_000} for name in ("read", "write")]
    site = guarded(in_parts(result(tools=tools)), tools={"write": "notes:write"}, filter_lists=True)

    assert (await site.call(token, rpc("tools/list"))).json()["result"]["tools"] == tools[:1]


@pytest.mark.parametrize("odd", [float("nan"), "\ud83d"], ids=["NaN", "half an emoji"])
async def test_json_that_is_not_strict_is_edited_up_to_a_size_and_never_passed_on_unedited(guarded, token, odd):
    answers = []
    for size in (2**20, 9 * 2**20):
        body = result(tasks=[{"taskId": "someone else's"}], value=odd, text="x" * size)
        answers.append(await guarded(in_parts(body)).call(token, rpc("tasks/list")))

    assert answers[0].json()["result"]["tasks"] == []
    assert answers[1].status_code == 502


async def test_clients_that_stop_reading_hold_no_more_than_their_share_and_not_for_ever(
    world, client, guarded, token, monkeypatch, caplog
):
    body = result(text="x" * 3 * 2**20)
    site = guarded(in_parts(body))
    monkeypatch.setattr(memory.HELD, "limit", 8 * 2**20)
    bobs = (await client.connect(world.add_user("bob")))["access_token"]
    monkeypatch.setattr(large_replies, "READ_WITHIN", 2)
    stalled = asyncio.Event()
    unread = [{"type": "http.request", "body": json.dumps(call("export")).encode()}]

    async def receive():
        return unread.pop() if unread else await asyncio.Event().wait()

    async def never_read(message):
        if message.get("body"):
            assert len(message["body"]) < len(body) / 4
            stalled.set()
            await asyncio.Event().wait()

    headers = bearer(token) | {"content-type": "application/json"}
    scope = {"type": "http", "method": "POST", "path": "/mcp", "query_string": b""}
    scope["headers"] = [(name.encode(), value.encode()) for name, value in headers.items()]
    first = asyncio.create_task(site.guard(scope, receive, never_read))
    await stalled.wait()

    assert (await site.call(token, call("export"))).status_code == 502
    assert "fill their share of 8 MiB" in caplog.text
    assert (await site.call(bobs, call("export"))).content == body
    assert (await guarded(Response(result(), media_type="application/json")).call(token)).status_code == 200
    await first
    assert (await site.call(token, call("export"))).content == body


async def test_a_stream_with_an_event_that_is_too_large_ends_with_an_error(guarded, token, monkeypatch):
    monkeypatch.setattr(outbound, "MAX_MESSAGE", 2**20)
    app = in_parts(b"data: %s\n\n" % result(text="x" * 2**21), "text/event-stream")

    [reply] = messages(await guarded(app).call(token, call("export")))

    assert "may have run" in reply["error"]["message"]


async def test_a_stream_that_finds_the_cap_reached_ends_with_an_error(guarded, token, monkeypatch):
    monkeypatch.setattr(memory.HELD, "limit", 0)
    app = in_parts(b"data: %s\n\n" % result(text="x" * 2**21), "text/event-stream")

    [reply] = messages(await guarded(app).call(token, call("export")))

    assert "may have run" in reply["error"]["message"]
