"""A member that is down, slow, paused or not connected costs the others nothing, and says why."""

import asyncio
import sys
from functools import partial

import pytest

from authsrv.proxy.records import REGISTRY
from authsrv.server.core.db.models import ConnectionLink
from tests.portal.conftest import ERAS, next_of, until_listed
from tests.support.approvals import decide, link_in
from tests.support.processes import free_port
from tests.support.services import submit_link
from tests.support.stdio import eventually
from tests.support.world import SCOPES

each_era = pytest.mark.parametrize("era", ERAS)
OF_CRM = ["crm_read_note", "crm_delete_note"]
OF_WIKI = ["wiki_read_note", "wiki_delete_note"]


@each_era
async def test_of_twenty_members_one_hangs_one_is_dead_one_crashes_and_the_rest_work(start_site, short_wait, era):
    site = await start_site({"crashes": [sys.executable, "-c", "exit(3)"]})
    healthy = [f"m{number:02}" for number in range(17)]
    for number, name in enumerate(healthy):
        await site.add_member(name, ERAS[number % 2])
    await site.add("dead", f"http://127.0.0.1:{free_port()}/mcp")
    hangs = await site.add_member("hangs")
    await site.once_learned("hangs")
    hangs.is_awake.clear()
    session = await site.open(era=era)

    of_healthy = [f"{name}_{tool}" for name in healthy for tool in ("read_note", "delete_note")]
    last_known = ["hangs_read_note", "hangs_delete_note"]
    await until_listed(session, ["crashes_why_unavailable", "dead_why_unavailable", *last_known, *of_healthy])
    waiting = asyncio.create_task(session.says("hangs_read_note"))
    for name in healthy:
        assert await session.says(f"{name}_read_note") == f"{name} ran read_note"

    async def both_say_why():
        said = [await session.says(f"{name}_why_unavailable") for name in ("dead", "crashes")]
        return "cannot be reached" in said[0] and "exited with status 3" in said[1]

    await eventually(both_say_why)

    hangs.is_awake.set()
    assert await waiting == "hangs ran read_note"


@each_era
async def test_one_that_goes_down_keeps_its_tools_whose_calls_say_why(site, wiki, crm, era):
    session = await site.open(era=era)
    await session.tools()

    await wiki.stop()

    assert await session.tools() == OF_CRM + OF_WIKI
    result = await session.result("tools/call", name="wiki_read_note")
    assert result["isError"]
    assert result["content"][0]["text"].startswith("Wiki: ")


@pytest.mark.parametrize("is_paused", [False, True])
async def test_a_rule_hides_a_last_known_tool_too(site, wiki, crm, is_paused):
    session = await site.open()
    await session.tools()
    await (site.do("resources/pause", url="wiki") if is_paused else wiki.stop())

    await site.do("tool-rules", url="wiki", pattern="delete_*", verdict="deny")

    assert await session.tools() == [*OF_CRM, "wiki_read_note"]


async def test_a_slow_ones_list_is_announced_when_it_comes(site, wiki, crm, short_wait):
    for name in ("wiki", "crm"):
        await site.once_learned(name)
    session = await site.open()
    wiki.tools.pop()

    async with session.listen() as next_message:
        await eventually(lambda: wiki.streams)
        wiki.is_awake.clear()
        assert await session.tools() == OF_CRM + OF_WIKI
        wiki.is_awake.set()

        await next_of(next_message, "notifications/tools/list_changed")
    assert await session.tools() == [*OF_CRM, "wiki_read_note"]


async def test_a_paused_one_gives_the_admins_reason(site, wiki, crm):
    session = await site.open()
    await session.tools()

    await site.do("resources/pause", url="wiki", reason="It leaks drafts")

    assert await session.tools() == OF_CRM + OF_WIKI
    assert "It leaks drafts" in await session.says("wiki_read_note")
    assert not wiki.got("tools/call")
    assert await session.says("crm_read_note") == "crm ran read_note"


@each_era
@pytest.mark.parametrize("status", [401, 403, 404, 429, 500])
async def test_no_status_of_a_member_becomes_the_portals(site, wiki, era, status):
    pad = await site.add_guarded("pad", SCOPES)
    session = await site.open(era=era)
    await session.tools()

    wiki.status = pad.status = status

    for name in ("wiki", "pad"):
        response = await session.send("tools/call", name=f"{name}_read_note")
        assert (response.status_code, response.json()["result"]["isError"]) == (200, True)
        assert "www-authenticate" not in response.headers
    assert (await session.send("tools/list")).status_code == 200


@each_era
async def test_one_that_is_not_connected_offers_one_tool_which_gives_the_link(world, site, crm, era):
    tracker = await site.add_member("tracker", user_keys=True, credential_header="x-api-key")
    tracker.needs_key = True
    session = await site.open(era=era)

    assert await session.tools() == [*OF_CRM, "tracker_connect_account"]
    said = await session.says("tracker_connect_account")
    [link] = world.rows(ConnectionLink)
    assert f"Connect it at {world.issuer}/account" in said

    async with session.listen() as next_message:
        await eventually(lambda: crm.streams)
        await submit_link(site.user, f"/connect/{link.id}", api_key="umas-key")
        await next_of(next_message, "notifications/tools/list_changed")

    assert await session.says("tracker_read_note") == "tracker ran read_note"
    assert tracker.headers_of("tools/call")[0]["x-api-key"] == "umas-key"
    other = await site.open(await site.connect(world.add_user("vic")), era)
    assert await other.tools() == [*OF_CRM, "tracker_connect_account"]


@each_era
async def test_an_approval_lets_one_call_through(site, wiki, crm, era):
    session = await site.open(era=era)
    await site.once_learned("wiki")
    await site.do("tool-rules", url="wiki", pattern="delete_note", verdict="ask")

    link = link_in(await session.says("wiki_delete_note", id=7))
    assert not wiki.got("tools/call")
    await decide(site.user, link)

    assert await session.says("wiki_delete_note", id=7) == "wiki ran delete_note"
    assert link_in(await session.says("wiki_delete_note", id=7))
    assert len(wiki.got("tools/call")) == 1


@each_era
async def test_a_withdrawal_ends_a_running_call_at_that_member_alone(site, wiki, crm, era):
    session = await site.open(era=era)
    at_wiki = asyncio.create_task(session.ask("tools/call", name="wiki_hold"))
    at_crm = asyncio.create_task(session.send("tools/call", 2, name="crm_hold"))
    await eventually(lambda: wiki.got("tools/call") and crm.got("tools/call"))

    await site.do("resources/set", url="wiki", groups=["eng"])

    assert "access was revoked" in (await at_wiki)["error"]["message"]
    await eventually(lambda: wiki.dropped_calls)
    assert not crm.dropped_calls
    assert await session.tools() == OF_CRM
    at_crm.cancel()
    await asyncio.wait([at_crm])


async def test_revoking_the_portals_grant_cancels_a_running_call_at_its_member(site, wiki, crm):
    session = await site.open()
    call = asyncio.create_task(session.ask("tools/call", name="wiki_hold"))
    await eventually(lambda: wiki.got("tools/call"))

    await site.app.post("/revoke", token=site.tokens["refresh_token"])

    assert "revoked" in (await call)["error"]["message"]
    await eventually(lambda: wiki.got("notifications/cancelled"))


async def test_requests_to_a_member_with_its_own_guard_count_as_open(site, crm, short_wait):
    pad = await site.add_guarded("pad", SCOPES)
    open_requests = partial(REGISTRY.get_sample_value, "authsrv_proxy_open_requests")
    open_before = open_requests()
    session = await site.open()
    pad.is_awake.clear()

    await session.tools()

    await eventually(lambda: open_requests() == open_before + 1)
    pad.is_awake.set()
    await eventually(lambda: open_requests() == open_before)
