"""An admin's daily jobs on one server, in Chromium."""

import csv

from playwright.async_api import expect

from tests.support.browser import look, sign_in
from tests.support.people import PASSWORD, Person
from tests.support.sdk import RawSession, static_app
from tests.support.stdio import eventually, published


async def test_an_admin_does_the_daily_jobs_without_leaving_the_servers_page(live, browser, http):
    url = live.share("--", *published("memory"))
    live.add_user("root", role="admin")
    live.add_user("ivan", groups=["interns"])
    token = (await static_app(live, http(), url).connect(Person(http(), "ivan", PASSWORD)))["access_token"]
    session = await RawSession(http(), url, token).open()
    await session.send("tools/list")
    await eventually(lambda: live.cli("tool", "list", "--json"))
    [server] = live.cli("status", "--json")["servers"]
    its_page = f"{live.issuer}/admin/servers/{server['short_name']}"
    page = await browser.new_page()
    await page.goto(f"{live.issuer}/admin")
    await sign_in(page, "root")
    await expect(page.get_by_role("heading", name="Overview")).to_be_visible()
    visited = []
    page.on("framenavigated", lambda frame: visited.append(frame.url))

    await page.locator(".tiles a").click()
    await page.get_by_role("link", name="Who may use it").click()
    await page.get_by_label("The group to make read-only").select_option("interns")
    await page.get_by_role("button", name="Make it read-only").click()
    await page.get_by_role("button", name="Confirm").click()
    await expect(page.get_by_role("status")).to_contain_text("Done")
    await look(page, "server-access")

    await page.locator(".tabs").get_by_role("link", name="Tools").click()
    await page.get_by_role("button", name="Ask read_graph").click()
    await look(page, "server-rule-preview")
    await page.get_by_role("button", name="Confirm").click()
    await expect(page.get_by_role("link", name="ask read_graph")).to_be_visible()
    await look(page, "server-tools")

    async def asks_for_approval():
        return "/approvals/" in await session.call("read_graph")

    await eventually(asks_for_approval)
    assert "was not run" in await session.call("create_entities", entities=[])
    await eventually(lambda: live.cli("call", "list", "--outcome", "refused", "--json"))
    await page.locator(".tabs").get_by_role("link", name="Calls").click()
    async with page.expect_download() as downloading:
        await page.get_by_role("link", name="Export as CSV").click()

    exported = (await (await downloading.value).path()).read_text("utf-8-sig")
    outcomes = [(row["tool"], row["outcome"]) for row in csv.DictReader(exported.splitlines())]
    assert outcomes[:2] == [("create_entities", "refused"), ("read_graph", "waiting")]
    assert [one for one in visited if not one.startswith(its_page)] == [f"{live.issuer}/admin/do/tool-rules"] * 2
