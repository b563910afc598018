import re
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.async_api import expect

from tests.support.apps import App
from tests.support.browser import look, sign_in
from tests.support.processes import web_host
from tests.support.world import document

RESOURCE = "https://notes.example.com/mcp"


@pytest.fixture
def callback():
    """A client whose redirect leads on to another origin."""
    with web_host() as first, web_host() as second:
        first.answers["/cb"] = lambda request: request.reply(302, location=second.url + request.path)
        second.answers["/cb"] = "<h1>Back at the app</h1>"
        first.answers["/"] = "<h1>The app</h1>"
        yield first


@pytest.fixture
def app(live, http, callback):
    host = live.host_documents()
    url = f"{host.url}/client.json"
    redirect = f"{callback.url}/cb"
    host.answers["/client.json"] = document(url, redirect_uris=[redirect])
    live.add_resource(RESOURCE)
    return App(http(), live.serve(), RESOURCE, url, redirect_uri=redirect)


async def returned(page):
    """Wait until the browser is back at the client, and return the parameters that it brought."""
    await expect(page.get_by_role("heading")).to_have_text("Back at the app")
    return {name: value for name, [value] in parse_qs(urlsplit(page.url).query).items()}


async def test_setup_sign_in_allow_and_deny(live, browser, app):
    page = await browser.new_page()
    await page.goto(re.search(r"http\S+/setup\S+", live.logs[live.port].read_text())[0])
    await look(page, "setup")
    await sign_in(page, "root", "Create admin")
    await page.get_by_role("button", name="Sign out").click()

    await page.goto(app.authorization_url())
    await look(page, "sign-in")
    await sign_in(page, "nobody")
    await expect(page.get_by_role("alert")).to_contain_text("do not match")
    await look(page, "sign-in-wrong")
    await sign_in(page, " Root ")
    await expect(page.get_by_label("Read your notes")).to_be_checked()
    await look(page, "consent")
    await page.get_by_label("Change your notes").check()
    await page.get_by_role("button", name="Allow").dblclick()
    assert (await app.redeem((await returned(page))["code"])).json()["scope"] == "notes:read notes:write"

    await page.goto(app.authorization_url())
    await page.get_by_role("button", name="Deny").click()
    assert (await returned(page))["error"] == "access_denied"

    await page.goto(app.authorization_url(resource="https://unknown.example.com/mcp"))
    await look(page, "error")
    await page.get_by_role("link", name="Tell the app").click()
    assert (await returned(page))["error"] == "invalid_target"


async def test_a_popup_keeps_its_opener_and_a_frame_stays_empty(live, browser, app, callback):
    live.add_user("alice")
    page = await browser.new_page()
    await page.goto(callback.url)

    async with page.expect_popup() as opening:
        await page.evaluate("url => window.open(url)", app.authorization_url())
    popup = await opening.value
    await sign_in(popup, "alice")
    await popup.get_by_role("button", name="Allow").click()
    assert "code" in await returned(popup)
    assert await popup.evaluate("window.opener !== null")

    callback.answers["/frame"] = f'<iframe src="{live.issuer}/"></iframe><iframe src="{live.issuer}/healthz"></iframe>'
    await page.goto(f"{callback.url}/frame")
    ours, control = [await frame.content() for frame in page.main_frame.child_frames]
    assert "Sign in" not in ours
    assert "status" in control


@pytest.mark.essential
async def test_review_approval_connection_and_revocation(live, browser, app):
    live.add_user("alice", groups=["engineering"])
    live.cli("policy", "default", "review")
    page = await (await browser.new_context()).new_page()
    await page.goto(app.authorization_url())
    await sign_in(page, "alice")
    await expect(page.get_by_role("heading")).to_have_text("An admin has been asked")
    # The real page reloads itself, which would interrupt `look`, so we check a static copy.
    static_copy = await page.context.new_page()
    shown = await (await page.request.get(page.url)).text()
    await static_copy.route(page.url, lambda route: route.fulfill(body=shown, content_type="text/html"))
    await static_copy.goto(page.url)
    await look(static_copy, "review")

    live.cli("review", "approve", app.id)

    await expect(page.get_by_text("Approved after review")).to_be_visible(timeout=30_000)
    await page.get_by_role("button", name="Allow").click()
    tokens = (await app.redeem((await returned(page))["code"])).json()
    await page.goto(app.authorization_url(scope="notes:write"))
    await look(page, "consent-step-up")
    await page.goto(f"{live.issuer}/account")
    await look(page, "account")
    await page.get_by_role("button", name="Revoke 127.0.0.1").click()
    await expect(page.get_by_role("status")).to_contain_text("revoked")
    await look(page, "account-empty")
    assert (await app.refresh(tokens)).json()["error"] == "invalid_grant"
