"""What the console saves after the browser's Back button is what the admin chose."""

import pytest
from playwright.async_api import expect

from authsrv.server.manage.people import groups
from tests.support.browser import sign_in

pytestmark = pytest.mark.slow


@pytest.fixture
async def admin(live, browser):
    live.add_user("root", role="admin")
    for name in ("admins", "finance", "support"):
        live.manage(groups.put, groups.NewGroup(name))
    live.add_user("bob", role="admin", groups=["support"])
    issuer = live.serve()
    page = await browser.new_page()
    await page.goto(f"{issuer}/admin/do/users/change?name=bob")
    await sign_in(page, "root")
    await expect(page.get_by_role("checkbox", name="support")).to_be_checked()
    return page


async def save(page):
    await page.get_by_role("button", name="Show the effect").click()
    await page.get_by_role("button", name="Confirm").click()
    await expect(page.get_by_text("Done.")).to_be_visible()


def stored(live):
    [bob] = [user for user in live.cli("user", "list", "--json") if user["name"] == "bob"]
    return bob["role"], bob["groups"]


async def test_back_puts_no_old_tick_on_a_reordered_picker(live, admin):
    await admin.get_by_role("checkbox", name="support").uncheck()
    await admin.get_by_role("checkbox", name="finance").check()
    await save(admin)

    await admin.evaluate("history.go(-2)")
    await admin.get_by_label("Email").fill("bob@example.com")
    await save(admin)

    assert stored(live) == ("admin", ["finance"])


async def test_back_does_not_undo_what_someone_else_has_changed(live, admin):
    await admin.get_by_label("Role").select_option("viewer")
    await admin.get_by_label("Role").select_option("admin")
    await admin.get_by_role("link", name="Cancel").click()
    live.cli("user", "set", "bob", "--role", "user")

    await admin.go_back()
    await admin.get_by_label("Email").fill("bob@example.com")
    await save(admin)

    assert stored(live) == ("user", ["support"])


async def test_a_form_that_stayed_open_is_refused_once_it_is_stale(live, admin):
    live.cli("user", "set", "bob", "--role", "user")

    await admin.get_by_role("button", name="Show the effect").click()

    await expect(admin.get_by_role("alert")).to_contain_text("changed after you opened the form")
    assert stored(live) == ("user", ["support"])
