"""Rules on arguments with real processes: the published server-filesystem, Chromium, and several workers."""

import asyncio
import json
import time

import pytest
from playwright.async_api import expect

from tests.portal.conftest import PortalSession
from tests.support.approvals import link_in
from tests.support.browser import look, sign_in
from tests.support.guarded import bearer
from tests.support.people import PASSWORD, Person
from tests.support.processes import free_port, stop
from tests.support.sdk import static_app
from tests.support.stdio import MODERN, eventually, published, scripted, token_of
from tests.support.tools import add_rule

RULE = "path|paths|source|destination under"


def calls_on(folder, other):
    """A call to each tool of server-filesystem that takes a path."""
    note = f"{folder}/note.txt"
    return [
        *((name, {"path": note}) for name in ("read_file", "read_text_file", "read_media_file", "get_file_info")),
        *((name, {"path": folder}) for name in ("list_directory", "list_directory_with_sizes", "directory_tree")),
        ("read_multiple_files", {"paths": [f"{other}/note.txt", note]}),
        ("search_files", {"path": folder, "pattern": "**"}),
        ("edit_file", {"path": note, "edits": [{"oldText": "text", "newText": "edited"}]}),
        ("write_file", {"path": f"{folder}/new.txt", "content": "new"}),
        ("create_directory", {"path": f"{folder}/made"}),
        ("move_file", {"source": note, "destination": f"{other}/moved.txt"}),
        ("move_file", {"source": f"{other}/moved.txt", "destination": note}),
    ]


@pytest.mark.parametrize("way", ["guard", "proxy", "portal"])
async def test_one_rule_keeps_a_contractor_under_one_folder(live, http, tmp_path_factory, way):
    projects = tmp_path_factory.mktemp("projects")
    for name in ("public", "public-not", "private"):
        (projects / name).mkdir()
        (projects / name / "note.txt").write_text(f"{name} text")
    public = str(projects / "public")
    command = published("filesystem", str(projects))
    live.add_user("carl", groups=["contractors"])
    live.add_user("alice")
    if way == "guard":
        live.serve()
        port = free_port()
        url = f"http://localhost:{port}/mcp"
        secret = live.cli("resource", "add", url, "--short-name", "files", "--json")["secret"]
        live.serve_app("tests.servers.filesystem", port=port, SECRET=secret, COMMAND=json.dumps(command))
    else:
        entries = {"files": command, "other": scripted()}
        servers = {name: {"command": one[0], "args": one[1:], "everyone": True} for name, one in entries.items()}
        (live.folder / "servers.json").write_text(json.dumps({"mcpServers": servers}))
        url = f"{live.serve('--proxy', 'servers.json')}/{'files' if way == 'proxy' else 'all'}/mcp"
    prefix = "files_" if way == "portal" else ""
    live.cli(
        "tool",
        "rule",
        "add",
        "files",
        "*",
        "--group",
        "contractors",
        "--verdict",
        "deny",
        "--unless",
        f"{RULE} {public}",
    )
    carl, alice = [PortalSession(http(), url, await token_of(live, http, url, name)) for name in ("carl", "alice")]
    for session in (carl, alice):
        await session.open()

    async def tools_of(session):
        return {name.removeprefix(prefix) for name in await session.tools() if name.startswith(prefix)}

    async def rule_holds():
        return await tools_of(carl) == {name for name, _ in calls_on(public, public)}

    await eventually(rule_holds)
    assert await tools_of(alice) - await tools_of(carl) == {"list_allowed_directories"}
    for folder in ("private", "public-not", "public/../private", "public/%2e%2e/private", ""):
        for name, arguments in calls_on(f"{projects}/{folder}", public):
            assert "Your admin limits its arguments" in await carl.says(prefix + name, **arguments), (name, folder)
    spare = {"path": public, "paths": [f"{projects}/private/note.txt"]}
    assert "private text" not in await carl.says(f"{prefix}read_multiple_files", **spare)
    for name, arguments in calls_on(public, public):
        assert not (await carl.result("tools/call", name=prefix + name, arguments=arguments)).get("isError"), name
    assert [path.name for path in (projects / "private").iterdir()] == ["note.txt"]
    assert await alice.says(f"{prefix}read_text_file", path=f"{projects}/private/note.txt") == "private text"


SHOP = """
from mcp.server import MCPServer

server = MCPServer("shop")

@server.tool()
def pay(amount: float, to: str, memo: str = "") -> str:
    return "paid"

@server.tool()
def refund() -> str:
    return "refunded"

app = server.streamable_http_app()
"""


async def serve_shop(live, http, *flags):
    (live.folder / "shop.py").write_text(SHOP)
    live.add_user("alice", role="admin")
    url = f"{live.serve(*flags, rate_limits='off')}/shop/mcp"
    live.cli("resource", "add", "shop", "--name", "Shop", "--upstream", live.serve_app("shop"), "--allow-private")
    await eventually(lambda: live.cli("tool", "list", "shop", "--json"))
    return url


async def test_an_admin_picks_a_condition_and_an_approver_says_yes_for_an_hour(live, http, browser):
    url = await serve_shop(live, http)
    page = await browser.new_page()
    await page.goto(f"{live.issuer}/admin/tools/show?url=shop&name=pay")
    await sign_in(page, "alice")
    await page.get_by_role("link", name="Add a rule").click()
    await page.locator("#verdict").select_option("ask")
    await page.get_by_text("Add a condition").first.click()
    await page.locator("[name=when_argument][value=amount]").check()
    await page.locator("#when_operator").select_option(label="is more than")
    await page.locator("#when_value").fill("500")
    await page.locator("details:has(#remember) > summary").click()
    await page.locator("#remember").fill("1h")
    await page.locator("[name=vary][value=memo]").check()
    await page.locator("[name=record][value=to]").check()
    await look(page, "condition-form")
    await page.locator("form button.primary").click()
    await look(page, "condition-preview")
    await page.get_by_role("button", name="Confirm").click()
    await expect(page.get_by_text("amount > 500").first).to_be_visible()
    await look(page, "condition-rules")
    session = PortalSession(http(), url, await token_of(live, http, url), MODERN)

    async def link_for(**arguments):
        return link_in(await session.says("pay", **arguments))

    await page.goto(await eventually(lambda: link_for(amount=600, to="Ann", memo="rent")))
    await page.get_by_label("Also allow calls like this one for 1 hour").check()
    await look(page, "approval-remember")
    await page.get_by_role("button", name="Allow").click()
    await expect(page.get_by_role("heading", name="The call is allowed")).to_be_visible()
    await look(page, "approval-remembered")

    for memo in ("rent", "more rent"):
        assert await session.says("pay", amount=600, to="Ann", memo=memo) == "paid"
    assert await link_for(amount=600, to="Eve", memo="rent")
    await eventually(lambda: "Eve" in live.cli("call", "list"))
    for path in ("admin/calls", "servers", "account"):
        await page.goto(f"{live.issuer}/{path}")
        await look(page, f"recorded-{path.replace('/', '-')}")
    await page.get_by_role("button", name="End", exact=True).click()
    await expect(page.get_by_text("That yes is ended")).to_be_visible()
    assert await link_for(amount=600, to="Ann", memo="rent")


@pytest.mark.sql
async def test_four_workers_on_two_replicas_keep_both_limits(live, http):
    await asyncio.sleep(max(0, 120 - -time.time() % 86400))  # The day must not end meanwhile.
    url = await serve_shop(live, http, "--workers", "2")
    issuer = live.issuer
    ports = [live.port, free_port()]
    live.serve("--workers", "2", port=ports[1], issuer=issuer, rate_limits="off")
    add_rule(live, "pay", url="shop", per_minute=6)
    add_rule(live, "refund", url="shop", per_day=10)
    token = (await static_app(live, http(), url).connect(Person(http(), "alice", PASSWORD)))["access_token"]
    await asyncio.sleep(2)

    async def ran(count, name, **arguments):
        """Each call has a connection of its own, so that any worker may take it."""
        urls = [f"http://localhost:{ports[number % 2]}/shop/mcp" for number in range(count)]
        sessions = [PortalSession(http(), one, bearer(token), MODERN) for one in urls]
        said = await asyncio.gather(*(session.says(name, **arguments) for session in sessions))
        return sum("limit of" not in one for one in said)

    assert await ran(6, "pay", amount=1, to="Ann") == 6
    await asyncio.sleep(2)  # The time that the manual allows.
    assert await ran(40, "pay", amount=1, to="Ann") == 0
    assert await ran(40, "refund") == 10

    for port in ports:
        stop(live.processes[port])
    live.serve(port=ports[0], issuer=issuer)
    assert await ran(1, "refund") == 0
