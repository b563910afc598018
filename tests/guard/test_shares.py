"""One user fills a cap, and loses only their own."""

import asyncio
import json

import pytest
from starlette.responses import JSONResponse

from authsrv.guard.http import memory
from authsrv.guard.shares import SharedCache, SharedCap
from tests.support.guarded import bearer, call
from tests.support.stdio import eventually

MIB = 2**20


@pytest.fixture
async def alices(client, alice):
    return (await client.connect(alice))["access_token"]


@pytest.fixture
async def bobs(world, client):
    return (await client.connect(world.add_user("bob")))["access_token"]


def test_each_user_gets_half_of_what_the_others_leave():
    cap = SharedCap(1000)

    taken = [sum(cap.take(user) for _ in range(1000)) for user in ("a", "b", "c")]

    assert taken == [500, 250, 125]
    cap.give_back("a", 500)
    assert (cap.total, cap.held_by("a")) == (375, 0)
    assert cap.take("c")


def test_many_users_who_flood_leave_a_newcomer_the_guaranteed_amount():
    cap = SharedCap(1000, guaranteed=3)

    taken = [sum(cap.take(f"user{number}") for _ in range(1000)) for number in range(30)]

    assert taken[-1] == 3


def test_a_few_large_entries_push_out_nobody_elses_small_ones():
    cache = SharedCache(100)
    for number in range(10):
        cache.put("bob", number, True)

    for name in "abcde":
        cache.put("alice", name, True, size=40)

    assert all(map(cache.get, range(10)))
    assert list(filter(cache.get, "abcde")) == ["d", "e"]


def test_in_a_full_cache_whoever_has_the_most_loses_their_oldest():
    cache = SharedCache(100)
    cache.put("bob", "bobs", True)

    for number in range(1000):
        cache.put("alice", number, True)

    assert cache.get("bobs")
    assert cache.get(999)
    assert sum(bool(cache.get(number)) for number in range(1000)) < 100


@pytest.mark.parametrize("declares_length", [True, False])
async def test_large_requests_at_once_are_refused_only_to_their_sender(
    guarded, alices, bobs, monkeypatch, cli, declares_length
):
    monkeypatch.setattr(memory.HELD, "limit", 20 * MIB)
    arrived = []
    may_answer = asyncio.Event()

    async def app(scope, receive, send):
        arrived.append(scope["user"])
        await may_answer.wait()
        await JSONResponse({"jsonrpc": "2.0", "id": 1, "result": {}})(scope, receive, send)

    site = guarded(app)
    body = json.dumps(call("upload") | {"params": {"name": "upload", "arguments": {"text": "x" * 2 * MIB}}}).encode()

    async def in_parts():
        yield body[:MIB]
        yield body[MIB:]

    def upload(token):
        headers = bearer(token) | {"content-type": "application/json"}
        content = body if declares_length else in_parts()
        return asyncio.create_task(site.http.post("/mcp", content=content, headers=headers))

    passing = [upload(alices), upload(alices)]
    await eventually(lambda: len(arrived) == 2)
    refused = await upload(alices)
    passing.append(upload(bobs))
    await eventually(lambda: len(arrived) == 3)
    may_answer.set()

    assert refused.status_code == 429
    assert "your share of this server's 20 MiB of memory" in refused.json()["error_description"]
    assert [response.status_code for response in await asyncio.gather(*passing)] == [200] * 3
    assert memory.HELD.total == 0


async def test_past_their_share_a_user_loses_the_streams_that_they_do_not_read(guarded, alices, monkeypatch):
    monkeypatch.setattr(memory.HELD, "limit", 8 * MIB)

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        await send({"type": "http.response.body", "body": b"data: {}\n\n", "more_body": True})
        await send({"type": "http.response.body", "body": b""})

    async def receive():
        return {"type": "http.request"}

    async def never_read(message):
        if message.get("body"):
            await asyncio.Event().wait()

    site = guarded(app)
    scope = {"type": "http", "method": "GET", "path": "/mcp", "query_string": b""}
    scope["headers"] = [(b"authorization", f"Bearer {alices}".encode())]
    streams = [asyncio.create_task(site.guard(dict(scope), receive, never_read)) for _ in range(10)]

    await eventually(lambda: sum(stream.done() for stream in streams) == 6)
    assert (await site.http.get("/mcp", headers=bearer(alices))).text == "data: {}\n\n"
    for stream in streams:
        stream.cancel()
    await asyncio.wait(streams)
    assert memory.HELD.total == 0
