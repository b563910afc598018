"""Real SDK clients and servers behave the same through the guard and through the proxy."""

import asyncio
import json
import re
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx2
import mcp_types as types
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from authsrv.server.manage.records import grants
from tests.servers.features import SCHEMA
from tests.support.guarded import bearer
from tests.support.people import PASSWORD, Person
from tests.support.processes import Live, free_port
from tests.support.sdk import Approver, RawSession, messages, official_client, static_app

MODES = pytest.mark.parametrize("mode", ["legacy", "2026-07-28"])
pytestmark = pytest.mark.xdist_group("transparency")


@pytest.fixture(scope="module", params=["guard", "proxy"])
def deployment(request, tmp_path_factory, new_database):
    with Live(tmp_path_factory.mktemp("live"), new_database()) as live:
        live.add_user("alice")
        live.add_user("bob")
        live.serve()
        if request.param == "guard":
            url = live.serve_app("tests.servers.features")
        else:
            upstream = live.serve_app("tests.servers.features", BARE="1")
            port = free_port()
            url = f"http://localhost:{port}/mcp"
            settings = f"""
                issuer = "{live.issuer}"
                [[upstream]]
                url = "{upstream}"
                resource = "{url}"
                scopes = ["notes:read"]
                tools.write = ["notes:write"]
                filter_lists = true
            """
            (live.folder / "proxy.toml").write_text(settings)
            live.spawn([*live.authsrv, "proxy", "--config", "proxy.toml", "--port", str(port)], port)
        live.add_resource(url)
        yield SimpleNamespace(live=live, url=url)


@pytest.fixture
def app(deployment, http):
    return static_app(deployment.live, http(), deployment.url)


@pytest.fixture
async def tokens(app, http):
    return await app.connect(Person(http(), "alice", PASSWORD))


@pytest.fixture
def connect(deployment, tokens):
    @asynccontextmanager
    async def connected(mode, **options):
        async with (
            asyncio.timeout(60),
            httpx2.AsyncClient(headers=bearer(tokens["access_token"]), trust_env=False, timeout=60) as http,
            Client(streamable_http_client(deployment.url, http_client=http), mode=mode, **options) as client,
        ):
            yield client

    return connected


def text(result):
    return result.content[0].text


@MODES
async def test_the_official_client_steps_up(deployment, http, mode):
    approver = Approver(Person(http(), "alice", PASSWORD))

    async with official_client(deployment.url, approver, mode=mode) as client:
        assert text(await client.call_tool("read")) == "read"
        assert text(await client.call_tool("write")) == "written"

    assert approver.ticked == [["notes:read"], ["notes:read", "notes:write"]]


@pytest.mark.parametrize("version", ["2025-03-26", "2025-06-18", "2025-11-25"])
async def test_each_revision_with_sessions_works(deployment, tokens, http, version):
    session = await RawSession(http(), deployment.url, tokens["access_token"], version).open()

    assert await session.call("read") == "read"
    assert (
        await session.http.delete(deployment.url, headers=session.headers | bearer(session.token))
    ).status_code == 200
    assert (await session.send("ping")).status_code == 404


@MODES
async def test_events_are_not_buffered(connect, mode):
    async with connect(mode) as client, connect(mode) as other:

        async def on_progress(*_):
            await other.call_tool("release")

        assert text(await client.call_tool("wait_for_release", progress_callback=on_progress)) == "released"


async def test_the_sdk_resumes_a_stream_that_the_server_closed(connect):
    async with connect("legacy") as client:
        assert text(await client.call_tool("hang_up")) == "after the break"


async def resume(session, **headers):
    """Open the session's stream. Return the text of the first tool result in it, or the status of a refusal."""
    sent = session.headers | bearer(session.token) | headers
    async with asyncio.timeout(20), session.http.stream("GET", session.url, headers=sent) as reply:
        if reply.status_code != 200:
            return reply.status_code
        async for line in reply.aiter_lines():
            if line.startswith("data: {"):
                return json.loads(line.removeprefix("data: "))["result"]["content"][0]["text"]


async def test_only_the_owner_resumes_and_still_can_after_a_refresh(deployment, app, tokens, http):
    alice = await RawSession(http(), deployment.url, tokens["access_token"]).open()
    bobs_tokens = await app.connect(Person(http(), "bob", PASSWORD))
    bob = await RawSession(http(), deployment.url, bobs_tokens["access_token"]).open()
    broken = await alice.send("tools/call", {"name": "hang_up"}, id="resumable")
    assert messages(broken) == []
    assert "retry: 20" in broken.text
    event_id = re.search(r"id: (\S+)", broken.text)[1]

    for stolen in (event_id, event_id.partition(".")[0]):
        assert await resume(bob, **{"last-event-id": stolen}) == 404
    assert await resume(bob, **{"mcp-session-id": alice.headers["mcp-session-id"]}) == 404
    assert (await bob.http.delete(deployment.url, headers=alice.headers | bearer(bob.token))).status_code == 404

    alice.token = (await app.refresh(tokens)).json()["access_token"]
    assert await resume(alice, **{"last-event-id": event_id}) == "after the break"


@MODES
async def test_sampling_with_tools(connect, mode):
    async def sample(_, params):
        use = types.ToolUseContent(type="tool_use", id="1", name=params.tools[0].name, input={"city": "Oslo"})
        return types.CreateMessageResultWithTools(role="assistant", content=[use], model="m", stop_reason="toolUse")

    capability = types.SamplingCapability(tools=types.SamplingToolsCapability())
    async with connect(mode, sampling_callback=sample, sampling_capabilities=capability) as client:
        [use] = json.loads(text(await client.call_tool("sample")))["content"]

    assert use["name"] == "weather"
    assert use["input"] == {"city": "Oslo"}


@MODES
async def test_elicitation_with_defaults(connect, mode):
    async def answer(_, params):
        defaults = {name: field["default"] for name, field in params.requested_schema["properties"].items()}
        return types.ElicitResult(action="accept", content=defaults | {"size": defaults["size"] + 1})

    async with connect(mode, elicitation_callback=answer) as client:
        assert json.loads(text(await client.call_tool("elicit"))) == {"colour": "green", "size": 4}


@MODES
async def test_a_tools_input_error_is_a_tool_result(connect, mode):
    async with connect(mode) as client:
        result = await client.call_tool("double", {"number": -1, "Name": {"method": None}})

    assert result.is_error is True
    assert "greater than 0" in text(result)


@MODES
async def test_a_filtered_list_keeps_schemas_whole(connect, mode):
    async with connect(mode) as client:
        listed = await client.list_tools()

    tools = {tool.name: tool.input_schema for tool in listed.tools}
    assert "write" not in tools
    assert tools["schema"] == SCHEMA
    assert listed.cache_scope == "private"


async def test_an_idle_stream_ends_at_revocation_and_the_session_lives_on(deployment, app, tokens, http):
    session = await RawSession(http(), deployment.url, tokens["access_token"]).open()

    def listen():
        return session.http.stream("GET", deployment.url, headers=session.headers | bearer(session.token))

    async with asyncio.timeout(60), listen() as stream:
        assert stream.status_code == 200
        deployment.live.manage(grants.revoke, grants.Which(client=app.id))
        await stream.aread()

    assert (await session.send("ping")).status_code == 401
    session.token = (await app.connect(Person(http(), "alice", PASSWORD)))["access_token"]
    async with listen() as stream:
        assert stream.status_code == 200
