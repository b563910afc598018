"""A connected client is told when a rule, a review or a class changes what it may see."""

import asyncio
import json

import pytest

from tests.support.guarded import bearer, rpc
from tests.support.stdio import META, MODERN, eventually
from tests.support.tools import READS, ToolServer, add_rule, tool
from tests.support.world import RESOURCE


class StreamingServer(ToolServer):
    """It keeps a GET or a subscription open, and sends there what a test puts into `chunks`."""

    def __init__(self, world):
        super().__init__(world)
        self.chunks = asyncio.Queue()

    async def _serve(self, scope, receive, send):
        if scope["method"] == "POST" and (b"mcp-method", b"subscriptions/listen") not in scope["headers"]:
            return await super()._serve(scope, receive, send)
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        while True:
            await send({"type": "http.response.body", "body": await self.chunks.get(), "more_body": True})


@pytest.fixture
async def server(world, token):
    server = StreamingServer(world)
    await server.listed(token)
    await server.settle()
    return server


@pytest.fixture
def listen(server, stack):
    """Open a stream. Return a function that gives the messages that have come on it since it was last called."""

    async def open_stream(token, subscription=None):
        headers = bearer(token) | {"content-type": "application/json"}
        body = b""
        if subscription:
            headers |= {"mcp-protocol-version": MODERN, "mcp-method": "subscriptions/listen"}
            body = json.dumps(rpc("subscriptions/listen", notifications=subscription)).encode()
        scope = {"type": "http", "method": "POST" if body else "GET", "path": "/mcp", "query_string": b""}
        scope["headers"] = [(name.encode(), value.encode()) for name, value in headers.items()]
        incoming = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body})
        sent = []

        async def send(message):
            sent.append(message.get("body", b""))

        stack.callback(asyncio.create_task(server.guard(scope, incoming.get, send)).cancel)
        await eventually(lambda: sent)

        async def news():
            await server.settle()
            await asyncio.sleep(0.02)
            lines = b"".join(sent).splitlines()
            sent.clear()
            return [json.loads(line.removeprefix(b"data:")) for line in lines if line.startswith(b"data:")]

        return news

    return open_stream


async def lists_in(news):
    return [message["method"].split("/")[1] for message in await news()]


async def test_a_rule_is_announced_to_those_whom_it_governs(world, listen, token, intern):
    for_alice, for_intern = await listen(token), await listen(intern)

    add_rule(world, "delete_note", "deny", groups=["interns"])
    assert (await lists_in(for_alice), await lists_in(for_intern)) == ([], ["tools"])

    add_rule(world, "resource:notes://private/*", "deny")
    assert await lists_in(for_alice) == ["resources"]

    add_rule(world, "*", per_minute=5)
    assert await lists_in(for_alice) == []

    add_rule(world, "*", "deny")
    assert await lists_in(for_alice) == ["prompts", "resources", "tools"]


async def test_a_class_is_announced_if_it_changes_a_verdict(world, cli, listen, token):
    add_rule(world, "class:destructive", "deny")
    news = await listen(token)
    await news()

    cli("tool", "accept", RESOURCE, "read_note", "--class", "write")
    assert await lists_in(news) == []

    cli("tool", "accept", RESOURCE, "read_note", "--class", "destructive")
    assert await lists_in(news) == ["tools"]


async def test_an_accepted_tool_is_announced(cli, server, listen, token):
    cli("resource", "set", RESOURCE, "--tool-changes", "review")
    await server.settle()
    server.offer(tool("search", READS))
    assert "search" not in await server.listed(token)
    news = await listen(token)
    await news()

    cli("tool", "accept", RESOURCE, "search")

    assert await lists_in(news) == ["tools"]


async def test_a_modern_client_is_told_only_what_it_has_subscribed_to(world, listen, token):
    of_tools = await listen(token, {"toolsListChanged": True})
    of_prompts = await listen(token, {"promptsListChanged": True})

    add_rule(world, "delete_note", "deny")

    meta = {META + "subscriptionId": 1}
    assert await of_tools() == [
        {"jsonrpc": "2.0", "method": "notifications/tools/list_changed", "params": {"_meta": meta}}
    ]
    assert await of_prompts() == []


async def test_it_is_never_put_into_the_middle_of_the_servers_own_event(world, server, listen, token):
    news = await listen(token)
    server.chunks.put_nowait(b'id: 7\ndata: {"method":')
    add_rule(world, "delete_note", "deny")
    assert await news() == []

    server.chunks.put_nowait(b'"notifications/own/event"}\n\n')

    assert await lists_in(news) == ["own", "tools"]
