"""Headless Chromium. With SCREENSHOTS set to a folder, each page that a test looks at is saved there."""

import os
from contextlib import asynccontextmanager
from pathlib import Path

from playwright.async_api import async_playwright

from tests.support.people import PASSWORD
from tests.support.processes import chromium, node

# Every name but loopback fails to resolve, so the browser can reach nothing else.
FLAGS = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1"]


@asynccontextmanager
async def launch():
    executable = chromium()
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=executable, args=FLAGS)
        try:
            yield browser
        finally:
            await browser.close()


async def sign_in(page, name, button="Sign in"):
    await page.get_by_label("User name").fill(name)
    await page.get_by_label("Password").fill(PASSWORD)
    await page.get_by_role("button", name=button).click()


async def add_virtual_passkey(page):
    """Give the page an authenticator that makes and uses passkeys without asking."""
    devtools = await page.context.new_cdp_session(page)
    await devtools.send("WebAuthn.enable")
    options = {"protocol": "ctap2", "transport": "internal", "hasResidentKey": True, "hasUserVerification": True}
    await devtools.send("WebAuthn.addVirtualAuthenticator", {"options": options | {"isUserVerified": True}})


async def look(page, name):
    """Assert that the page has no serious accessibility fault, and needs no sideways scrolling at 360 or 1200 px."""
    await page.wait_for_load_state()
    axe_source = (Path(node()).parents[1] / "axe-core" / "axe.min.js").read_text()
    await page.evaluate(axe_source + "; null")
    for scheme, rules in (("dark", {"runOnly": ["color-contrast"]}), ("light", {})):
        await page.emulate_media(color_scheme=scheme)
        results = await page.evaluate("options => axe.run(options)", rules | {"resultTypes": ["violations"]})
        serious = [
            (violation["id"], violation["nodes"][0]["html"])
            for violation in results["violations"]
            if violation["impact"] in ("serious", "critical")
        ]
        assert serious == [], (name, serious)
    folder = os.environ.get("SCREENSHOTS")
    for width in (360, 1200):
        await page.set_viewport_size({"width": width, "height": 720})
        assert await page.evaluate("document.documentElement.scrollWidth") <= width, name
        if folder:
            for scheme in ("dark", "light"):
                await page.emulate_media(color_scheme=scheme)
                await page.screenshot(path=Path(folder) / f"{name}-{width}-{scheme}.png", full_page=True)


async def sign_in_at_provider(page, login):
    """Sign in and give consent on node-oidc-provider's own pages."""
    await page.locator("[name=login]").fill(login)
    await page.locator("[name=password]").fill("any")
    await page.get_by_role("button", name="Sign-in").click()
    await page.get_by_role("button", name="Continue").click()
