"""Signing in with Chromium, against third-party identity providers and clients."""

import asyncio
import json

import pyotp
from playwright.async_api import expect

from authsrv.server.manage.apps import clients
from authsrv.server.manage.servers import resources
from tests.support.browser import add_virtual_passkey, look, sign_in, sign_in_at_provider
from tests.support.processes import script, web_host
from tests.support.sdk import official_client, static_app
from tests.support.upstream import CLIENT_ID, SECRET


async def test_a_providers_group_decides_which_server_a_client_reaches(live, browser, http):
    issuer = live.serve(brand_name="Acme", brand_accent="#0b7285")
    provider = live.real_provider(f"{issuer}/providers/corp/callback")
    notes = live.serve_app("tests.servers.whoami", SDK="mcp")
    live.add_resource(notes)
    live.manage(resources.change, notes, groups=["eng"])
    live.manage(resources.add, resources.NewResource("https://ledger.test/mcp", groups=["finance"]))
    flags = ["--issuer", provider, "--client-id", CLIENT_ID, "--secret-stdin", "--allow-private", "--label", "Acme SSO"]
    flags += ["--join-domain", "corp.test", "--map", "Engineering=eng", "--map", "Money=finance", "--admin-group", "IT"]
    live.cli("provider", "add", "corp", *flags, stdin=SECRET)
    page = await browser.new_page()

    class InChromium:
        tasks = []  # noqa: RUF012

        async def __call__(self, url):
            self.tasks.append(asyncio.create_task(self.allow(url)))

        async def allow(self, url):
            await page.goto(url)
            await look(page, "sign-in-provider")
            await page.get_by_role("button", name="Continue with Acme SSO").click()
            await sign_in_at_provider(page, "bob+Engineering+IT")
            await page.get_by_role("button", name="Allow").click()

    async with official_client(notes, InChromium()) as client:
        assert "bob" in (await client.call_tool("whoami", {})).content[0].text

    await page.goto(static_app(live, http(), "https://ledger.test/mcp").authorization_url())
    await expect(page.get_by_text("not in a group that may use this MCP server")).to_be_visible()
    await page.goto(f"{issuer}/admin/do/providers/change?name=corp")
    await look(page, "form-provider")
    await page.goto(f"{issuer}/admin/providers")
    await look(page, "providers")
    await page.get_by_role("button", name="Test").click()
    await expect(page.get_by_text("bob@corp.test").first).to_be_visible()
    await look(page, "provider-test")


async def test_a_passkey_is_removed_with_a_passkey(live, browser):
    live.add_user("alice")
    page = await browser.new_page()
    await add_virtual_passkey(page)
    await page.goto(f"{live.serve()}/account")
    await sign_in(page, "alice")
    await page.get_by_role("button", name="Add a passkey").click()
    row = page.get_by_role("listitem").filter(has=page.get_by_label("Name of this passkey"))

    await row.locator("summary").click()
    await row.locator("form[data-passkey] button").click()

    await expect(page.get_by_text("It is removed.")).to_be_visible()


async def test_a_passkey_and_an_authenticator_app(live, browser):
    live.add_user("alice", groups=["ops"])
    live.cli("policy", "set", "second-factor-groups", "ops")
    issuer = live.serve()
    page = await browser.new_page()
    await add_virtual_passkey(page)

    async def press(name, role="button"):
        await page.get_by_role(role, name=name).click()

    await page.goto(f"{issuer}/account")
    await sign_in(page, "alice")
    await page.get_by_label("Name of the new passkey").fill("Laptop")
    await look(page, "enrol")
    await press("Add a passkey")
    await press("Sign out")
    await press("Use a passkey")
    await press("alice", "link")
    await expect(page.get_by_label("Name of this passkey")).to_have_value("Laptop")
    await press("Use your passkey to add another")
    await expect(page.get_by_role("heading", name="Add another passkey")).to_be_visible()
    await look(page, "another-passkey")
    await press("Add a passkey")
    await expect(page.get_by_role("alert")).to_contain_text("already has a passkey")
    await press("Cancel", "link")
    await look(page, "account-with-passkey")

    await press("Set up", "link")
    await look(page, "authenticator")
    totp_key = (await page.locator("#key").inner_text()).replace(" ", "")
    await page.get_by_label("The code").fill(pyotp.TOTP(totp_key).now())
    await press("Turn it on")
    code = (await page.locator(".codes").inner_text()).split()[0]
    await look(page, "recovery-codes")
    await press("I have saved them", "link")
    await press("Sign out")
    await sign_in(page, "alice")
    await page.get_by_label("recovery code").fill(code)
    await look(page, "second-factor")
    await press("Continue")
    await press("alice", "link")
    await expect(page.get_by_text("9 recovery codes left")).to_be_visible()
    await look(page, "account-factors")


async def test_openid_client_signs_in_reads_userinfo_refreshes_and_logs_out(live, browser):
    live.add_user("alice", email="alice@corp.test", groups=["eng"])
    issuer = live.serve()
    wiki_host = live.enter_context(web_host())
    page = await browser.new_page()
    wiki_host.answers |= {"/cb": "<h1>Back</h1>", "/bye": "<h1>Bye</h1>"}
    wanted = clients.StaticClient("Wiki", redirect_uris=[f"{wiki_host.url}/cb"], logout_uris=[f"{wiki_host.url}/bye"])
    wiki, secret = live.manage(clients.add, wanted)

    async with script("relying_party.mjs", issuer, wiki.id, secret, wiki_host.url) as talk:
        await page.goto(await talk())
        await sign_in(page, "alice")
        await expect(page.get_by_text("See your email address")).to_be_visible()
        await look(page, "consent-openid")
        await page.get_by_role("button", name="Allow").click()
        await expect(page.get_by_role("heading")).to_have_text("Back")
        learned = json.loads(await talk(page.url))

    assert learned["claims"]["amr"] == ["pwd"]
    assert learned["userinfo"]["groups"] == ["eng"]
    assert learned["userinfo"]["email"] == "alice@corp.test"
    await page.goto(f"{issuer}/logout")
    await look(page, "logout")
    await page.goto(learned["logout"])
    await expect(page.get_by_role("heading")).to_have_text("Bye")
    await page.goto(f"{issuer}/account")
    await expect(page.get_by_role("heading")).to_have_text("Sign in")
