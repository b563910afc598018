"""Reloads, double taps and old forms, in Chromium with a round trip of 300 ms."""

import re

import pyotp
import pytest
from playwright.async_api import expect

from tests.support.browser import add_virtual_passkey, look, sign_in
from tests.support.latency import relay_to
from tests.support.people import PASSWORD, Person
from tests.support.processes import free_port
from tests.support.sdk import static_app
from tests.support.world import RESOURCE

NEW_PASSWORD = "another password"
TAP_TWICE = "button => { button.click(); setTimeout(() => button.click(), 150); }"


class Tab:
    def __init__(self, page, issuer):
        self.page = page
        self.issuer = issuer
        self.posts = []
        page.set_default_timeout(30_000)
        page.on("request", lambda request: self.posts.append(request.url) if request.method == "POST" else None)

    async def open(self, path, as_user=None):
        await self.page.goto(self.issuer + path)
        if as_user:
            async with self.page.expect_navigation():
                await sign_in(self.page, as_user)

    def control(self, name):
        page = self.page
        return page.get_by_role("button", name=name).or_(page.get_by_role("link", name=name, exact=True)).first

    async def press(self, name):
        async with self.page.expect_navigation():
            await self.control(name).click()

    async def tap_twice(self, name, then_shows):
        """The browser drops the answer to the first tap, and shows that to the second."""
        self.posts.clear()
        await self.control(name).evaluate(TAP_TWICE)
        await self.shows(then_shows)
        assert len(self.posts) == 2

    async def shows(self, words):
        await expect(self.page.locator("main")).to_contain_text(words, timeout=30_000)

    async def secret_before_and_after_reloading(self):
        before = await self.page.locator("pre.copy").last.inner_text()
        self.posts.clear()
        await self.page.reload()
        assert len(self.posts) == 1
        assert await self.page.locator("pre.copy").last.inner_text() == before
        return before


@pytest.fixture
async def new_tab(live, browser, stack):
    live.add_user("root", role="admin")
    live.add_user("alice")
    live.add_resource(RESOURCE)
    port = free_port()
    relay = await stack.enter_async_context(relay_to(port))
    relay.round_trip = 0.3
    issuer = live.serve(port=port, issuer=f"http://localhost:{relay.port}")

    async def open_tab():
        return Tab(await browser.new_page(), issuer)

    return open_tab


async def test_reloading_or_tapping_twice_in_the_console_acts_once(live, new_tab, http):
    machine = live.cli("client", "add", "Job", "--grant", "client_credentials", "--resource", RESOURCE, "--json")
    admin = await new_tab()
    await admin.open(f"/admin/do/clients/rotate-secret?client_id={machine['client_id']}", "root")
    await admin.page.locator("#keep_old").fill("7d")
    await admin.press("Show the effect")
    await admin.press("Confirm")
    for secret in (machine["client_secret"], await admin.secret_before_and_after_reloading()):
        revoked = await http().post(f"{admin.issuer}/revoke", data={"token": "x"}, auth=(machine["client_id"], secret))
        assert revoked.status_code == 200

    await admin.open("/admin/do/api-keys")
    await admin.page.locator("#name").fill("deploy")
    await admin.tap_twice("Add an API key", "authsrv_key_")
    await admin.open("/admin/do/users")
    await admin.page.locator("#name").fill("bob")
    await admin.tap_twice("Invite a user", "/invitation?token=")

    bob = await new_tab()
    await bob.page.goto(await admin.page.locator(".secret").inner_text())
    await bob.page.get_by_label("Password").fill(PASSWORD)
    await bob.tap_twice("Save and sign in", "Your MCP servers")

    await admin.open("/admin/users/show?name=bob")
    await admin.press("Remove")
    await admin.tap_twice("Confirm", "Done.")


async def test_reloading_or_tapping_twice_on_the_account_page_acts_once(live, new_tab, http):
    live.cli("resource", "set", RESOURCE, "--personal-tokens")
    live.cli("service", "add", "weather", "--api-key", "--resource", RESOURCE)
    await static_app(live, http(), RESOURCE).connect(Person(http(), "alice", PASSWORD))
    alice = await new_tab()
    page = alice.page
    await alice.open("/account", "alice")

    await alice.press("Connect Weather")
    await page.locator("[name=api_key]").fill("k3y")
    await alice.tap_twice("Connect", "Weather is connected")
    await alice.open("/account")
    await alice.tap_twice("Remove Weather", "The connection is removed")

    await alice.press("Make a token")
    await page.locator("#label").fill("cron")
    await alice.press("Make")
    await alice.secret_before_and_after_reloading()
    await alice.press("Done")
    await expect(page.get_by_role("button", name="Revoke cron")).to_have_count(1)

    await page.get_by_label("Current password").fill(PASSWORD)
    await page.get_by_label("New password").fill(NEW_PASSWORD)
    await alice.tap_twice("Change password", "Your password is changed")

    await alice.press("Set up")
    await page.get_by_label("The code").fill(
        pyotp.TOTP((await page.locator("#key").inner_text()).replace(" ", "")).now()
    )
    await alice.tap_twice("Turn it on", "Save your recovery codes")
    await alice.press("I have saved them")
    await page.get_by_text("New recovery codes…").click()
    await alice.press("Yes, replace them")
    code = (await alice.secret_before_and_after_reloading()).split()[0]

    await alice.press("I have saved them")
    await alice.press("Sign out")
    await page.get_by_label("User name").fill("alice")
    await page.get_by_label("Password").fill(NEW_PASSWORD)
    await alice.tap_twice("Sign in", "One more step")
    await page.get_by_label("recovery code").fill(code)
    await alice.tap_twice("Continue", "Your MCP servers")


async def test_the_console_says_what_an_old_form_a_twin_rule_or_a_new_issuer_would_undo(live, new_tab):
    live.cli("user", "set", "alice", "--role", "admin")
    live.cli("policy", "add", "app.test", "--verdict", "allow", "--group", "eng", "--expires", "30d")
    flags = ["--issuer", "https://a.test", "--client-id", "id", "--secret-stdin"]
    live.cli("provider", "add", "corp", *flags, stdin="old")
    admin = await new_tab()
    page = admin.page

    await admin.open("/admin/do/users/change?name=alice", "root")
    live.cli("user", "set", "alice", "--role", "user")
    await page.locator("#email").fill("alice@corp.test")
    await admin.press("Show the effect")
    await admin.shows(re.compile(r"Nothing was saved.*Role.*admin.*user", re.DOTALL))
    await look(page, "form-stale")
    await admin.press("Show the effect")
    await admin.press("Confirm")
    [alice] = [user for user in live.cli("user", "list", "--json") if user["name"] == "alice"]
    assert (alice["role"], alice["email"]) == ("user", "alice@corp.test")

    await admin.open("/admin/do/rules?pattern=app.test&verdict=allow")
    await admin.press("Show the effect")
    await admin.shows(re.compile(r"replaces it.*Before: eng.*Expires", re.DOTALL))
    await look(page, "preview-twin-rule")
    await admin.press("Confirm")
    await expect(admin.page.locator("td").get_by_role("link", name="Change")).to_have_count(1)
    await admin.open("/admin/audit")
    await admin.shows("groups: eng → none")

    await admin.open("/admin/do/providers/change?name=corp")
    await page.locator("#issuer").fill("https://b.test")
    await admin.press("Show the effect")
    await admin.shows("Enter it again")
    await page.locator("#client_secret").fill("new")
    await admin.press("Show the effect")
    await admin.shows("replaced")
    await admin.press("Confirm")
    await admin.shows("https://b.test")


async def test_a_password_change_that_a_passkey_interrupts_is_said_not_to_be_made(new_tab):
    alice = await new_tab()
    page = alice.page
    await add_virtual_passkey(page)

    async def change_password():
        await page.get_by_label("Current password").fill(PASSWORD)
        await page.get_by_label("New password").fill(NEW_PASSWORD)
        await alice.press("Change password")

    await alice.open("/account", "alice")
    await alice.press("Add a passkey")
    await alice.press("Sign out")
    await alice.open("/account", "alice")
    await change_password()
    await alice.shows("One more step")
    await alice.press("Use a passkey")

    await alice.shows("Your change was not made")
    await look(page, "account-interrupted")
    await change_password()
    await alice.shows("Your password is changed")
