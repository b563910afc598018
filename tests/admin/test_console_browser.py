import re

from playwright.async_api import expect

from tests.support.apps import App
from tests.support.browser import look, sign_in
from tests.support.people import PASSWORD
from tests.support.processes import web_host
from tests.support.world import document

RESOURCE = "https://notes.example.com/mcp"


async def test_an_admin_does_it_all_with_no_shell(live, new_database, browser, http):
    live.env |= {f"AUTHSRV_{name.upper()}": str(value) for name, value in new_database(empty=True).items()}
    host = live.host_documents()
    callback = live.enter_context(web_host())
    url = f"{host.url}/client.json"
    redirect = f"{callback.url}/cb"
    host.answers["/client.json"] = document(url, redirect_uris=[redirect])
    callback.answers["/cb"] = "<h1>Back</h1>"
    app = App(http(), live.serve(), RESOURCE, url, redirect_uri=redirect)
    admin = await browser.new_page()
    alice = await browser.new_page()

    async def press(name, shot=None):
        await (
            admin.locator("main")
            .get_by_role("button", name=name, exact=True)
            .or_(admin.locator("main").get_by_role("link", name=name, exact=True))
            .first.click()
        )
        if shot:
            await look(admin, shot)

    async def go(section):
        await admin.get_by_role("navigation").get_by_role("link", name=re.compile(f"^{section}")).click()

    async def go_to_attempts(once_listing):
        """Attempts are written in batches, a moment after they happen."""
        for _ in range(100):
            await admin.goto(f"{app.issuer}/admin/attempts")
            if await admin.get_by_role("link", name=once_listing, exact=True).count():
                return
            await admin.wait_for_timeout(200)
        raise AssertionError(f"no attempt says {once_listing!r}")

    async def tour(state):
        await go("Overview")  # No rarer pages are listed there.
        for section in await admin.get_by_role("navigation").get_by_role("link").all_inner_texts():
            await go(section)
            await look(admin, f"{state}-{section.lower().replace(' ', '-')}")

    await admin.goto(re.search(r"http\S+/setup\S+", live.logs[live.port].read_text())[0])
    await sign_in(admin, "root", "Create admin")
    await expect(admin.get_by_text("Get started")).to_be_visible()
    await tour("empty")

    await go("Users")
    await press("Invite a user", "form-user")
    await admin.get_by_label("User name").fill("alice")
    await admin.locator("#groups").fill("engineering")
    await press("Invite a user", "secrets")
    await alice.goto(await admin.locator(".secret").inner_text())
    await look(alice, "invitation")
    await alice.get_by_label("Password").fill(PASSWORD)
    await alice.get_by_role("button", name="Save and sign in").click()

    # She tries too early, and the reference that she gets leads to the remedy.
    await alice.goto(app.authorization_url())
    await go_to_attempts("Unknown resource")
    await admin.get_by_label("Find a user").fill(await alice.locator("#reference").inner_text())
    await admin.keyboard.press("Enter")
    await expect(admin.get_by_role("heading", name="Unknown resource")).to_be_visible()
    await look(admin, "attempt-refused")
    await press("Register this resource", "form-resource")
    await admin.locator("#name").fill("Notes")
    await admin.locator("#scopes").fill("notes:read = Read your notes\nnotes:write = Change your notes")
    await press("Add a resource")
    await press("Continue", "resource")

    await go("Policy")
    await press("Change", "form-policy")
    await admin.get_by_label("Default verdict").select_option("review")
    await press("Show the effect", "preview")
    await press("Confirm")
    await alice.goto(app.authorization_url(state="again"))
    await go("Reviews")
    await look(admin, "full-waiting")
    await press("Approve")
    await press("Confirm")

    await alice.get_by_role("button", name="Allow").click(timeout=60_000)
    await expect(alice.get_by_role("heading")).to_have_text("Back")
    tokens = (await app.redeem(re.search(r"code=([^&]+)", alice.url)[1])).json()
    await go_to_attempts("Got a token")
    await press("Got a token", "attempt-connected")
    await press(f"127.0.0.1:{host.port}", "client")
    for section, label, value in (("API keys", "Name", "deploy"), ("Webhooks", "URL", "https://hooks.example.com/x")):
        await go("Configuration")
        await go(section)
        await admin.locator(".head a").click()
        await admin.get_by_label(label).first.fill(value)
        await admin.locator("main button").click()
    await tour("full")
    await go("Users")
    await press("alice", "user")

    await go("Access review")
    await go("Grants")
    await press("Revoke")
    await expect(admin.get_by_text("Revoking ends 1 grant of 1 user.")).to_be_visible()
    await press("Confirm")
    await expect(admin.get_by_role("status")).to_contain_text("Done")
    assert (await app.refresh(tokens)).json()["error"] == "invalid_grant"
