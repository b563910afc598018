"""Pausing a resource that has a guard of its own."""

import asyncio
import json

import pytest
from starlette.authentication import AuthenticationError

from authsrv.guard import Verifier
from tests.support.console import do, post
from tests.support.guarded import bearer, call, rpc
from tests.support.tools import ToolServer, add_rule
from tests.support.world import RESOURCE

REASON = 'It "leaks" \\ data'


@pytest.fixture
async def tokens(client, alice):
    return await client.connect(alice)


@pytest.mark.sql
@pytest.mark.parametrize("has_secret", [True, False])
async def test_nothing_runs_callers_are_told_why_and_nobody_connects_again(
    world, cli, client, tokens, time, has_secret
):
    server = ToolServer(world, secret=world.resource_secret if has_secret else None)
    token = tokens["access_token"]
    assert await server.runs(token, "read_note")

    assert cli("resource", "pause", "notes", "--reason", REASON, "--json")["grants_ended"] == 0
    time.advance(2)

    assert REASON in await server.refusal(token, "read_note")
    assert REASON in (await server.call(token, rpc("tools/list"))).json()["error"]["message"]
    assert (await server.http.get("/mcp", headers=bearer(token))).status_code == 503
    refreshed = (await client.refresh(tokens)).json()["access_token"]
    assert not await server.runs(refreshed, "read_note")
    assert len(server.bodies) == 1
    assert cli("status", "--json")["servers"][0]["health"] == "paused"

    cli("resource", "resume", "notes")
    time.advance(2)
    assert await server.runs(token, "read_note")
    assert await server.runs(refreshed, "read_note")


async def test_a_refused_call_is_logged_and_a_rule_made_meanwhile_holds_at_once(world, api, tokens, time):
    server = ToolServer(world)
    await post(api, "resources/pause", url="notes")
    assert not await server.runs(tokens["access_token"], "read_note")
    add_rule(world, "delete_*", "deny")
    await post(api, "resources/resume", url="notes")
    time.advance(2)

    assert "does not allow it" in await server.refusal(tokens["access_token"], "delete_note")
    await server.settle()
    assert [one["cause"] for one in (await api.get("/calls")).json()["items"]] == ["rule", "paused"]


async def test_an_open_call_and_an_open_stream_are_ended(guarded, api, tokens):
    running = asyncio.Semaphore(0)

    async def never_ends(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        running.release()
        await asyncio.Event().wait()

    server = guarded(never_ends)
    token = tokens["access_token"]
    both = asyncio.gather(server.call(token, call("slow")), server.http.get("/mcp", headers=bearer(token)))
    await running.acquire()
    await running.acquire()

    await post(api, "resources/pause", url=RESOURCE, reason="Incident")

    ended_call, ended_stream = await asyncio.wait_for(both, 30)
    assert "paused this MCP server (Incident)" in ended_call.text
    assert ended_stream.status_code == 200


async def test_a_call_whose_body_is_still_arriving_gets_the_reason(guarded, api, tokens):
    is_being_read = asyncio.Event()

    async def stalled_body():
        yield b'{"jsonrpc":'
        is_being_read.set()
        await asyncio.Event().wait()

    headers = bearer(tokens["access_token"]) | {"content-type": "application/json"}
    sending = asyncio.create_task(guarded().http.post("/mcp", content=stalled_body(), headers=headers))
    await is_being_read.wait()

    await post(api, "resources/pause", url=RESOURCE, reason="Incident")

    response = await asyncio.wait_for(sending, 30)
    assert response.status_code == 503
    assert "paused this MCP server (Incident)" in response.text


async def test_a_verifier_refuses_with_the_reason(world, api, tokens):
    verifier = Verifier(issuer=world.issuer, resource=RESOURCE)
    verifier.link.client.call_in_process(world.app)
    world.stack.push_async_callback(verifier.aclose)
    await post(api, "resources/pause", url=RESOURCE, reason="Incident")

    with pytest.raises(AuthenticationError, match="Incident"):
        await verifier.verify_token(tokens["access_token"])


async def test_a_guard_that_knows_no_pause_is_given_a_rule_that_denies_everything(world, api):
    add_rule(world, "*", "allow")
    await post(api, "resources/pause", url=RESOURCE)

    rulebook = json.loads((await world.http.post("/tool-rules", headers=bearer(world.resource_secret))).content)

    assert [(rule["pattern"], rule["verdict"]) for rule in rulebook["rules"]] == [("*", "deny")]


async def test_the_console_pauses_and_users_see_why(root, alice, api):
    page = await do(root, "resources/pause", at={"url": RESOURCE}, reason="<b>Incident</b>")

    assert page.has_form("resources/resume")
    assert "An admin has paused it: <b>Incident</b>" in (await alice.open("/servers")).text
    assert "resource.pause" in (await api.get("/audit")).text
