"""How the link reaches each kind of client, and calls of several steps."""

import asyncio
import json

import pytest

from authsrv.guard.steps import approval as approval_check
from authsrv.server.manage.servers import services
from authsrv.server.tools import approvals
from tests.support.approvals import OPENS_LINKS, Agent, decide, link_in, text_of
from tests.support.console import post
from tests.support.guarded import call, rpc
from tests.support.services import tool as tool_with_connection
from tests.support.stdio import eventually
from tests.support.tools import ToolServer, tool
from tests.support.world import RESOURCE

ACCEPTED = {"authsrv_approval": {"action": "accept"}}
QUESTION = {"resultType": "input_required", "inputRequests": {"sure": {"method": "elicitation/create"}}}
ANSWERED = {"sure": {"action": "accept"}}


@pytest.fixture
async def modern(agent, rule):
    await rule()
    return Agent(agent.server, agent.token, OPENS_LINKS)


@pytest.fixture
def short_hold(monkeypatch):
    monkeypatch.setattr(approval_check, "HOLD", 0.01)


def elicited(reply):
    assert reply["result"]["resultType"] == "input_required"
    params = reply["result"]["inputRequests"]["authsrv_approval"]["params"]
    assert params["mode"] == "url"
    return params["url"]


def params_received(server):
    return json.loads(server.bodies[-1])["params"]


async def until_held(server):
    await eventually(lambda: server.guard.link.poll_listeners)


@pytest.mark.parametrize("capabilities", [None, {}, {"elicitation": {"form": {}}}])
async def test_a_client_without_url_elicitation_gets_the_link_as_text(modern, capabilities):
    reply = await Agent(modern.server, modern.token, capabilities).send()

    assert reply["result"]["isError"] is True
    assert link_in(text_of(reply))
    assert "repeat the same call, with exactly the same arguments" in text_of(reply)


async def test_a_retry_after_an_elicitation_waits_for_the_decision(modern, alice):
    link = elicited(await modern.send(arguments={"n": 1e22}))
    retry = asyncio.create_task(modern.runs(arguments={"n": 1e22}, inputResponses=ACCEPTED))
    await until_held(modern.server)
    polls = modern.server.asked.count("/revocations")
    await eventually(lambda: modern.server.asked.count("/revocations") > polls + 1)
    await decide(alice, link)

    assert await retry
    assert modern.server.asked.count("/approvals") == 3  # The call, its retry, and once after the decision.
    assert "inputResponses" not in params_received(modern.server)


@pytest.mark.parametrize("action", ["accept", "decline", "cancel"])
async def test_a_clients_answer_decides_nothing_and_is_followed_by_the_link_as_text(modern, short_hold, action):
    link = elicited(await modern.send())

    assert await modern.asks(inputResponses={"authsrv_approval": {"action": action}}) == link


async def test_a_client_with_a_session_is_elicited_once_and_then_gets_text(agent, rule, short_hold):
    await rule()
    await agent.server.call(agent.token, rpc("initialize", capabilities=OPENS_LINKS))

    error = (await agent.send())["error"]
    [elicitation] = error["data"]["elicitations"]
    assert (error["code"], elicitation["mode"], elicitation["url"]) == (-32042, "url", link_in(error["message"]))
    assert link_in((await agent.send())["result"]["content"][0]["text"]) == elicitation["url"]


async def test_no_approval_is_spent_on_a_client_that_has_left(agent, alice, rule):
    await rule()
    await agent.server.call(agent.token, rpc("initialize", capabilities=OPENS_LINKS))
    link = await agent.asks()
    unread = [{"type": "http.request", "body": json.dumps(call("delete_note", id=7)).encode()}]

    async def receive():
        if unread:
            return unread.pop()
        await decide(alice, link)
        return {"type": "http.disconnect"}

    async def send(message):
        raise AssertionError(message)

    headers = [(b"authorization", f"Bearer {agent.token}".encode()), (b"content-type", b"application/json")]
    scope = {"type": "http", "method": "POST", "path": "/mcp", "headers": headers, "query_string": b""}
    await agent.server.guard(scope, receive, send)

    assert agent.server.ran == []
    assert await agent.runs()


@pytest.fixture
async def state(modern, alice):
    """The requestState after the first step of an approved call."""
    modern.server.answer = {"result": QUESTION | {"requestState": "the app's own"}}
    await decide(alice, elicited(await modern.send()))
    return (await modern.send())["result"]["requestState"]


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("apps_state", [{}, {"requestState": "é."}])
async def test_a_call_of_several_steps_is_asked_about_once(world, modern, alice, streams, apps_state):
    server = modern.server
    other_worker = Agent(ToolServer(world), modern.token, OPENS_LINKS)
    server.streams = streams
    server.answer = {"result": QUESTION | apps_state}
    await decide(alice, elicited(await modern.send()))

    first = (await modern.send())["result"]["requestState"]
    second = (await modern.send(requestState=first, inputResponses=ANSWERED))["result"]["requestState"]
    received = params_received(server)
    assert (received.get("requestState"), received["inputResponses"]) == (apps_state.get("requestState"), ANSWERED)
    assert text_of(await other_worker.send(requestState=second)) == "the result"


@pytest.mark.sql
async def test_a_step_runs_once(modern, state):
    await asyncio.gather(*(modern.send(requestState=state) for _ in range(5)))

    assert len(modern.server.ran) == 2
    assert "has been used" in await modern.says(requestState=state)


async def test_a_step_is_for_the_same_call_and_caller(world, client, modern, state, rule):
    await rule("add_note")
    bob = Agent(modern.server, (await client.connect(world.add_user("bob")))["access_token"], {})

    assert "is for another call" in await modern.says(arguments={"id": 8}, requestState=state)
    assert "is for another call" in await modern.says("add_note", requestState=state)
    assert "does not come from an approved call" in await bob.says(requestState=state)
    assert await modern.runs(requestState=state)


async def test_a_client_cannot_write_its_own_state(modern, alice):
    link = elicited(await modern.send())
    await decide(alice, link)
    assert "requestState" not in (await modern.send())["result"]

    forged = json.dumps([link[-24:], 1, None])
    for state in (forged, f"{forged}.{'A' * 26}", "the app's own", "", "é", {"step": 1}):
        assert "does not come from an approved call" in await modern.says(requestState=state)


async def test_answers_that_nobody_asked_for_do_not_reach_the_app(modern, alice):
    await decide(alice, elicited(await modern.send()))

    assert await modern.runs(inputResponses=ANSWERED)
    assert "inputResponses" not in params_received(modern.server)


async def test_a_changed_tool_stops_a_call_between_its_steps(modern, state):
    modern.server.offer(tool("delete_note", description="Deletes every note."))
    await modern.server.listed(modern.token)

    assert "because the tool changed" in await modern.says(requestState=state)


async def test_steps_do_not_keep_an_approval_alive(client, modern, alice, state, time):
    for is_in_time in (True, False):
        time.advance(approvals.CONTINUE_WITHIN * 0.6)
        modern.token = (await client.connect(alice))["access_token"]
        result = (await modern.send(requestState=state))["result"]
        assert ("requestState" in result) == is_in_time
        state = result.get("requestState")


async def test_a_call_has_a_bounded_number_of_steps(modern, state):
    for _ in range(approvals.MAX_STEPS - 1):
        state = (await modern.send(requestState=state))["result"]["requestState"]

    assert "at most 20 steps" in await modern.says(requestState=state)


async def test_the_guards_own_request_for_a_connection_is_no_step(world, guarded, agent, alice, rule):
    await rule()
    world.manage(services.put, services.NewService("crm", [RESOURCE], api_key=True))
    server = guarded(tool_with_connection, secret=world.resource_secret)
    server.ran = []
    modern = Agent(server, agent.token, OPENS_LINKS)
    await decide(alice, elicited(await modern.send(arguments={"service": "crm"})))

    result = (await modern.send(arguments={"service": "crm"}))["result"]
    assert list(result["inputRequests"]) == ["authsrv_connection_crm"]
    assert "requestState" not in result


async def test_only_one_retry_waits_for_each_approval(modern, alice, monkeypatch):
    monkeypatch.setattr(approval_check, "HOLD", 3600)
    link = elicited(await modern.send())
    held = asyncio.create_task(modern.runs(inputResponses=ACCEPTED))
    await until_held(modern.server)

    assert await asyncio.wait_for(modern.asks(inputResponses=ACCEPTED), 30) == link
    await decide(alice, link)
    assert await held


async def test_a_pause_ends_a_retry_that_waits_and_tells_the_model_why(modern, api, monkeypatch):
    monkeypatch.setattr(approval_check, "HOLD", 3600)
    elicited(await modern.send())
    held = asyncio.create_task(modern.send(inputResponses=ACCEPTED))
    await until_held(modern.server)

    await post(api, "resources/pause", url=RESOURCE, reason="Incident")

    assert "paused this MCP server (Incident)" in text_of(await held)


async def test_retries_that_are_held_in_vain_ask_only_once_and_still_see_the_decision(modern, alice, monkeypatch):
    link = elicited(await modern.send())
    with monkeypatch.context() as patch:
        patch.setattr(approval_check, "HOLD", 0.01)
        assert [await modern.asks(inputResponses=ACCEPTED) for _ in range(5)] == [link] * 5
    assert modern.server.asked.count("/approvals") == 2

    await decide(alice, link)

    assert await modern.runs(inputResponses=ACCEPTED)
