"""The portal beside approvals, limits, rules and MCP Apps."""

import pytest
from starlette.responses import JSONResponse

from tests.portal.conftest import ERAS
from tests.support.approvals import decide, link_in
from tests.support.console import post
from tests.support.tools import tool


@pytest.mark.parametrize("era", ERAS)
async def test_a_session_that_the_member_has_ended_costs_no_approval_and_no_daily_call(site, wiki, crm, era):
    session = await site.open(era=era)
    await session.tools()
    await site.once_learned("wiki")
    await site.do("tool-rules", url="wiki", pattern="delete_note", verdict="ask", per_day=1)
    await decide(site.user, link_in(await session.says("wiki_delete_note", id=7)))

    wiki.sessions.clear()
    site.time.advance(31)

    assert await session.says("wiki_delete_note", id=7) == "wiki ran delete_note"


async def test_a_member_that_does_not_know_ping_keeps_its_session(site, wiki, crm):
    session = await site.open()
    usual = wiki._respond
    unknown = JSONResponse({"jsonrpc": "2.0", "id": None, "error": {"code": -32601, "message": "No"}}, 400)
    wiki._respond = lambda message: unknown if message["method"] == "ping" else usual(message)

    for _ in range(3):
        assert await session.says("wiki_read_note") == "wiki ran read_note"
        site.time.advance(31)

    assert len({headers["mcp-session-id"] for headers in wiki.headers_of("tools/call")}) == 1
    assert wiki.got("ping")


async def test_a_shortened_name_never_reaches_the_member(site, wiki, crm):
    long = "delete_every_page_of_the_space_and_all_its_attachments"
    wiki.tools.append(tool(long))
    session = await site.open()
    [shortened] = [name for name in await session.tools() if "every_page" in name]
    await site.do("tool-rules", url="wiki", pattern=long, verdict="deny")
    await session.tools()

    assert "does not list" in str(await session.ask("tools/call", name=shortened, arguments={}))
    assert wiki.got("tools/call") == []


async def test_a_rule_under_a_portals_name_is_questioned(site, wiki, crm):
    added = await post(site.api, "tool-rules?confirm=true", url="all", pattern="crm_delete_note", verdict="deny")

    assert "The portal's crm_delete_note is delete_note at crm." in str(added["effect"]["notes"])
