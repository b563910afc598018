"""A company's roll-out in Chromium, with node-oidc-provider, the official SDK and a guarded server."""

import asyncio

from playwright.async_api import expect

from tests.support import scim
from tests.support.browser import look, sign_in, sign_in_at_provider
from tests.support.guarded import PING
from tests.support.scim import Directory
from tests.support.sdk import ACCEPT, Approver, official_client, static_app
from tests.support.upstream import CLIENT_ID, SECRET, add_twins


def add_provider(live):
    provider = live.real_provider(f"{live.issuer}/providers/corp/callback")
    flags = ["--issuer", provider, "--client-id", CLIENT_ID, "--secret-stdin", "--allow-private", "--label", "Acme SSO"]
    live.cli("provider", "add", "corp", *flags, "--join-domain", "corp.test", stdin=SECRET)


async def test_an_invited_user_has_one_account_and_loses_it_when_the_directory_says_so(live, browser, http):
    live.add_user("root", role="admin")
    issuer = live.serve()
    add_provider(live)
    notes = live.serve_app("tests.servers.whoami", SDK="mcp")
    live.add_resource(notes)
    live.cli("resource", "set", notes, "--pass-email")
    console = await browser.new_page()
    await console.goto(f"{issuer}/admin/do/users")
    await sign_in(console, "root")
    await console.get_by_label("User name").fill("Robert")
    await console.get_by_label("Email").fill("bob@corp.test")
    await console.get_by_role("button", name="Invite").click()
    await expect(console.get_by_text("signing in with Acme SSO as bob@corp.test")).to_be_visible()
    await look(console, "invited")

    page = await browser.new_page()
    credentials = {}

    async def allow(url):
        await page.goto(url)
        await page.get_by_role("button", name="Continue with Acme SSO").click()
        await sign_in_at_provider(page, "bob")
        await look(page, "consent-with-address")
        await page.get_by_role("button", name="Allow").click()

    approver = Approver(person=None)
    approver.allow = allow

    async def note_credentials(response):
        if response.url == notes and response.is_success:
            credentials["authorization"] = response.request.headers["authorization"]

    async with official_client(notes, approver, event_hooks={"response": [note_credentials]}) as client:
        assert "Robert" in (await client.call_tool("whoami", {})).content[0].text

    await console.goto(f"{issuer}/admin/providers/show?name=corp")
    await look(console, "provider")
    await console.get_by_role("button", name="Make a SCIM token").click()
    await console.get_by_role("button", name="Confirm").click()
    directory = Directory(http(), issuer, await console.locator(".secret").inner_text())
    await look(console, "scim-token")
    user_id = await directory.add_user("bob", "bob", displayName="Robert Marsh")
    await directory.add_group("R&D", user_id)
    await directory.http.post("/Users", json=scim.user("other", "other", userName="root"))
    mcp = http(headers=credentials | ACCEPT)
    assert (await mcp.post(notes, json=PING)).status_code != 401

    await directory.set_active(user_id, False)
    await asyncio.sleep(2)

    assert (await mcp.post(notes, json=PING)).status_code == 401
    assert [entry["target"] for entry in live.cli("audit", "list", "--action", "user.add", "--json")] == [
        "Robert",
        "root",
    ]
    await console.goto(f"{issuer}/admin/providers/show?name=corp")
    await look(console, "provider-with-scim")
    await console.goto(f"{issuer}/admin/users/show?name=Robert")
    await look(console, "provisioned-user")


async def test_someone_with_an_account_links_it_and_reaches_the_client(live, browser, http):
    live.add_user("Robert", email="bob@corp.test", role="admin")
    issuer = live.serve()
    add_provider(live)
    live.add_resource("https://notes.test/mcp")
    page = await browser.new_page()

    await page.goto(static_app(live, http(), "https://notes.test/mcp").authorization_url())
    await page.get_by_role("button", name="Continue with Acme SSO").click()
    await sign_in_at_provider(page, "bob")
    await look(page, "address-has-an-account")
    await sign_in(page, "Robert")
    await look(page, "offer-to-link")
    await page.get_by_role("button", name="Link").click()
    await expect(page.get_by_role("heading", name="Link this account?")).to_be_visible()
    await look(page, "confirm-link")
    await page.get_by_role("button", name="Link it").click()
    await expect(page.get_by_role("button", name="Allow")).to_be_visible()

    await page.get_by_role("button", name="Switch account").click()
    await page.get_by_role("button", name="Continue with Acme SSO").click()
    await expect(page.locator("[name=login]")).to_be_visible()

    add_twins(live, "erin", "corp")
    await page.goto(f"{issuer}/admin")
    await sign_in(page, "Robert")
    await look(page, "overview-with-twins")
    await page.get_by_role("link", name="the Twins page").click()
    await look(page, "twins")
    await page.get_by_role("button", name="Merge").click()
    await look(page, "merge-preview")
    await page.get_by_role("button", name="Confirm").click()
    await page.goto(f"{issuer}/admin/users/show?name=erin")
    await page.get_by_role("button", name="Remove", exact=True).click()
    await look(page, "remove-preview")
    await page.get_by_role("button", name="Disable the user instead").click()
    await expect(page.get_by_text("Disabling erin")).to_be_visible()
