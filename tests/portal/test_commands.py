"""Commands as members: listing starts no process where the answer is known."""

import json
from functools import partial

import pytest

from authsrv.proxy.backends.stdio import child
from tests.portal.conftest import ERAS, next_of
from tests.support.stdio import LEGACY, eventually, is_running, published, scripted, value_of
from tests.support.tools import tool

each_era = pytest.mark.parametrize("era", ERAS)


@pytest.fixture
def started(monkeypatch):
    """The name of the user of each process that is started."""
    users = []
    original = child.Child.__init__

    def note(self, recipe, confiner, client, *rest):
        users.append(client.caller.username)
        original(self, recipe, confiner, client, *rest)

    monkeypatch.setattr(child.Child, "__init__", note)
    return users


async def once_ready(start_site, commands):
    site = await start_site(commands)
    for name in commands:
        await site.once_learned(name)
        await site.once(name, health="ready")
    await site.wait_two_seconds()
    return site


@each_era
async def test_connecting_listing_and_listening_start_no_process_and_a_call_starts_one(start_site, started, era):
    site = await once_ready(start_site, {"old": scripted("legacy"), "new": scripted("modern")})

    session = await site.open(era=era)
    async with session.listen() as next_message:
        assert await session.tools() == ["new_describe", "old_describe"]
        assert (await session.result("prompts/list"))["prompts"] == []
        assert "uma" not in started

        await session.says("old_describe")
        assert started.count("uma") == 1
        if era == LEGACY:
            await session.says("old_notify", method="notifications/tools/list_changed")
            await next_of(next_message, "notifications/tools/list_changed")


async def test_a_list_that_differs_by_user_comes_from_the_users_own_process(start_site, world):
    command, *arguments = scripted()
    tools = json.dumps([tool("mine", description="For {user_id}")])
    personal = {"command": command, "args": arguments, "env": {"MORE_TOOLS": tools}}
    site = await once_ready(start_site, {"old": scripted(), "personal": personal})

    async def description_of_mine(session):
        listed = (await session.result("tools/list"))["tools"]
        return next((one["description"] for one in listed if one["name"] == "personal_mine"), None)

    seen = []
    for person in (site.user, world.add_user("vic")):
        session = await site.open(await site.connect(person))
        seen.append(await eventually(partial(description_of_mine, session)))

    assert len({*seen, "For " + "0" * 24}) == 3


async def test_a_command_that_offers_more_to_some_clients_lists_as_it_does_directly(start_site):
    site = await once_ready(start_site, {"everything": published("everything"), "old": scripted()})
    token = await site.connect(server=["everything"])
    lengths = set()

    for capabilities in ({}, {"sampling": {}, "elicitation": {}}):
        through_portal = await site.open(token, capabilities=capabilities)
        first_list = await through_portal.tools()
        direct = await site.open(await site.token("everything"), name="everything", capabilities=capabilities)

        assert first_list == [f"everything_{name}" for name in await direct.tools()]
        lengths.add(len(first_list))
    assert len(lengths) == 2


async def test_a_crash_says_so_and_the_other_command_goes_on(start_site):
    site = await once_ready(start_site, {"one": scripted(), "two": scripted()})
    session = await site.open()
    pid = (await session.call("two_describe"))["pid"]

    assert "exited with status 1" in (await session.ask("tools/call", name="one_crash"))["error"]["message"]
    assert (await session.call("two_describe"))["pid"] == pid


async def test_two_members_can_ask_the_client_under_one_id_and_each_gets_its_own_answer(start_site):
    site = await once_ready(start_site, {"one": scripted(), "two": scripted()})
    session = await site.open(capabilities={"elicitation": {}})
    asking = {"arguments": {"method": "elicitation/create"}}

    async with (
        session.stream("tools/call", 1, name="one_ask", **asking) as from_one,
        session.stream("tools/call", 2, name="two_ask", **asking) as from_two,
    ):
        for name, stream in (("two", from_two), ("one", from_one)):
            question = await stream()
            await session.post({"jsonrpc": "2.0", "id": question["id"], "result": {"for": name}})
            assert value_of(await stream())["result"] == {"for": name}


@each_era
async def test_progress_reaches_the_client_while_the_call_runs(start_site, era):
    site = await once_ready(start_site, {"old": scripted("legacy"), "new": scripted("modern")})
    session = await site.open(era=era)

    for name in ("old", "new"):
        call = {"name": f"{name}_hold", "arguments": {"n": 1}, "_meta": {"progressToken": "mine"}}
        async with session.stream("tools/call", 9, **call) as next_message:
            assert (await next_message())["params"]["progressToken"] == "mine"
            await session.says(f"{name}_release")
            assert value_of(await next_message()) == {"n": 1}


async def test_unticking_a_command_stops_the_users_process(start_site):
    site = await once_ready(start_site, {"one": scripted(), "two": scripted()})
    session = await site.open()
    pid = (await session.call("one_describe"))["pid"]

    page = await site.user.get(f"/account/servers?client={site.app.id}")
    await site.user.submit(page, "/account/servers", server=["two"])

    await eventually(lambda: not is_running(pid))
