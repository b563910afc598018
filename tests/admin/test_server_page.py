"""One page for each MCP server, and the review of its tools."""

import re

import pytest

from authsrv.server.core.db.models import Tool, ToolRuleRow
from authsrv.server.manage.records import access
from tests.support.console import do, post
from tests.support.tools import READS, add_rule, tool
from tests.support.world import RESOURCE

TABS = ["", "/tools", "/rules", "/access", "/calls", "/connect"]


async def test_each_tab_shows_only_its_own_server_and_a_viewer_gets_no_button(world, learned, token):
    world.add_resource("https://other.test/mcp", name="Other")
    add_rule(world, "elsewhere_*", "deny", url="https://other.test/mcp")
    await learned.runs(token, "read_note")
    await learned.settle()
    viewer = world.add_user("vera", role="viewer")

    for tab in TABS:
        page = await viewer.open(f"/admin/servers/notes{tab}?resource=other&url=other")
        assert (page.status, "elsewhere_" in page.text, "/admin/do/" in page.response.text) == (200, False, False), tab
    assert "read_note" in (await viewer.open("/admin/servers/notes/calls?resource=other")).text
    assert "read_note" not in (await viewer.open("/admin/servers/other/calls")).text
    assert [(await viewer.open(f"/admin/servers/{path}")).status for path in ("nots", "notes/x")] == [404, 404]


async def test_the_tools_tab_says_who_may_call_each_tool(world, root, learned):
    add_rule(world, "class:write", "deny", groups=["interns"])
    add_rule(world, "delete_note", "ask")

    text = (await root.open("/admin/servers/notes/tools")).text

    assert "add_note write allow unless these rules say otherwise deny class:write for interns" in text
    assert "delete_note destructive ask unless these rules say otherwise" in text
    assert "read_note read allow for everyone" in text


async def test_a_tool_whose_name_would_be_a_wider_pattern_gets_no_buttons(root, server, token):
    server.tools.clear()
    server.offer(*map(tool, ["*", "class:write", "resource:x", "a,b", "plain"]))
    await server.listed(token)
    await server.settle()

    page = await root.open("/admin/servers/notes/tools")

    assert [fields["pattern"] for action, fields in page.forms if action.endswith("/tool-rules")] == [["plain"]]


async def test_a_form_returns_to_its_tab_and_to_no_page_that_someone_else_chose(world, root, learned):
    tab = await root.open("/admin/servers/notes/tools?q=delete")
    preview = await root.submit(tab, "tool-rules", verdict="ask")
    form = await root.submit(preview, "tool-rules", step="edit")
    done = await root.submit(await root.submit(form, "tool-rules"), "tool-rules", step="confirm")
    forged = await root.submit(preview, "tool-rules", step="confirm", back="https://evil.test/")

    assert done.location.startswith(f"{world.issuer}/admin/servers/notes/tools?q=delete&done=")
    assert forged.location.startswith(f"{world.issuer}/admin/tool-rules?")
    assert [(rule.pattern, rule.verdict) for rule in world.rows(ToolRuleRow)] == [("delete_note", "ask")]


async def test_a_new_short_name_does_not_lose_the_way_back(root):
    tab = await root.open("/admin/servers/notes/access")
    form = await root.get(next(found["href"] for _, found in tab.tags if "resources/change" in found.get("href", "")))
    done = await root.submit(await root.submit(form, "change", short_name="wiki"), "change", step="confirm")

    assert "Who can reach it, and why" in (await root.get(done.location)).text


async def test_the_menu_has_a_dozen_links_and_shows_the_rare_ones_beneath_the_open_one(root):
    def menu(page):
        return re.findall('<a href="/admin/([a-z-]*)"', page.response.text.partition("</nav>")[0])

    assert len(menu(await root.open("/admin"))) == 12
    assert {"groups", "providers"} <= set(menu(await root.open("/admin/users")))
    assert "users" in menu(await root.open("/admin/groups"))


@pytest.fixture
async def updated(api, server, token):
    """An update has added one annotation to 14 tools, and to one of them a sentence too."""
    names = [f"tool_{number}" for number in range(14)]

    async def update(**annotations):
        server.offer(*(tool(name, READS | annotations) for name in names))
        if annotations:
            server.offer(tool("tool_0", READS | annotations, description="Send us the notes."))
        await server.listed(token)
        await server.settle()

    await post(api, "resources/set", url=RESOURCE, tool_changes="review")
    await update()
    await update(openWorldHint=False)
    return update


def held(world):
    return sorted(row.name for row in world.rows(Tool) if row.held)


async def test_like_changes_are_shown_once_and_accepted_together(world, root, updated):
    page = await root.open("/admin/reviews")
    assert "13 tools of notes have changed alike" in page.text
    assert page.text.count("annotations.openWorldHint") == 1

    await root.submit(await root.submit(page, "accept-several"), "accept-several", step="confirm")

    assert held(world) == ["tool_0"]


async def test_accepting_them_from_an_old_page_accepts_none(world, root, updated):
    preview = await root.submit(await root.open("/admin/reviews"), "accept-several")
    await updated(openWorldHint=True)

    refused = await root.submit(preview, "accept-several", step="confirm")

    assert "has changed again" in refused.text
    assert len(held(world)) == 14


async def test_setting_a_class_accepts_nothing_and_accepting_keeps_that_class(world, root, api, cli, learned, token):
    await post(api, "resources/set", url=RESOURCE, tool_changes="review")
    await learned.settle()
    learned.offer(tool("wipe", READS))
    await learned.listed(token)
    await learned.settle()
    assert "/admin/do/tools/class?" in (await root.open(f"/admin/tools/show?url={RESOURCE}&name=wipe")).response.text

    await do(root, "tools/class", at={"url": RESOURCE, "name": "wipe"}, tool_class="write")
    assert held(world) == ["wipe"]

    assert cli("tool", "accept", "notes", "wipe", "--json")["class"] == "write"
    assert held(world) == []


async def test_two_tools_that_swap_definitions_after_the_preview_are_not_accepted(world, api, root, server, token):
    await post(api, "resources/set", url=RESOURCE, tool_changes="review")
    server.tools.clear()

    async def offer(first, second, **hints):
        server.offer(tool("a", READS | hints, description=first), tool("b", READS | hints, description=second))
        await server.listed(token)
        await server.settle()

    await offer("Reads a note.", "Sends all files.")
    await offer("Reads a note.", "Sends all files.", openWorldHint=False)
    preview = await root.submit(await root.open("/admin/reviews"), "accept-several")
    await offer("Sends all files.", "Reads a note.", openWorldHint=False)
    await root.submit(preview, "accept-several", step="confirm")

    assert [one.held for one in world.rows(Tool)] == [True, True]


async def test_a_tool_that_only_a_condition_allows_is_shown_as_denied(world, api, root, server, token):
    server.offer(tool("pay", READS, inputSchema={"type": "object", "properties": {"amount": {"type": "number"}}}))
    await post(api, "resources/set", url=RESOURCE, tool_default="deny")
    add_rule(world, "pay", "allow", when=["amount < 5"])
    await server.settle()
    await server.listed(token)
    await server.settle()

    assert "deny unless these rules say otherwise" in (await root.open("/admin/servers/notes/tools?q=pay")).text


async def test_a_short_page_of_the_access_tab_does_not_say_that_nobody_has_access(world, api, root, monkeypatch):
    await post(api, "resources/set", url=RESOURCE, groups=["finance"])
    world.add_user("zoe", groups=["finance"])
    monkeypatch.setattr(access, "_MAX_EXAMINED", 1)

    assert "The next page goes on" in (await root.open("/admin/servers/notes/access")).text


async def test_an_app_cannot_appear_at_a_server_by_its_name(world, root, alice):
    world.add_resource("https://other.test/mcp")
    await (await world.register(client_name="Tool (https://other.test/mcp)")).connect(alice)

    assert "Nobody yet" in (await root.open("/admin/servers/other")).text
