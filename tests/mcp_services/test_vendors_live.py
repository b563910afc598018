"""The official client and Chromium, through authsrv, to three stacks that have their own OAuth."""

import asyncio
import json
import re
import ssl

import pytest
from playwright.async_api import expect

from tests.support import nginx
from tests.support.browser import look, sign_in, sign_in_at_provider
from tests.support.processes import Live, free_port
from tests.support.sdk import official_client
from tests.support.upstream import CLIENT_ID, SECRET


class InBrowser:
    """A person who opens whatever the SDK asks them to, allows it, and then does `at_vendor`."""

    def __init__(self, page, name, at_vendor):
        self.page = page
        self.name = name
        self.at_vendor = at_vendor
        self.tasks = []

    async def __call__(self, url):
        self.tasks.append(asyncio.create_task(self._make_trip(url)))

    async def _make_trip(self, url):
        await self.page.goto(url)
        if not await self.page.get_by_role("button", name="Allow").count():
            await sign_in(self.page, self.name)
        await expect(self.page.get_by_text("After Allow, you sign in at Tracker")).to_be_visible()
        if self.name == "carol":
            await look(self.page, "consent-with-service")
        await self.page.get_by_role("button", name="Allow").click()
        await self.at_vendor(self.page, f"{self.name}-there")


async def in_browser(browser, name, at_vendor):
    return InBrowser(await browser.new_page(ignore_https_errors=True), name, at_vendor)


async def whoami(client):
    return (await client.call_tool("whoami")).content[0].text


def serve(live, upstream_url, *flags, issuer=None, **options):
    """Add the service, and serve it as the manual says. Returns our resource's URL."""
    port = options.pop("port", None) or free_port()
    issuer = issuer or f"http://localhost:{port}"
    url = f"{issuer}/tracker/mcp"
    upstream = f'[[upstream]]\nname = "Tracker"\nurl = "{upstream_url}"\nconnection = {{ service = "tracker" }}'
    (live.folder / "servers.toml").write_text(upstream)
    for name in ("alice", "bob", "carol"):
        live.add_user(name, role="admin")
    live.serve("--proxy", "servers.toml", port=port, issuer=issuer)
    added = live.cli(
        "service", "add", "tracker", "--mcp", upstream_url, "--resource", url, "--allow-private", *flags, **options
    )
    assert "Nobody may be able to connect" not in added
    return url


async def assert_users_are_themselves(browser, url, at_vendor, read=str, **options):
    for name, mode in (("alice", "auto"), ("bob", "legacy")):
        person = await in_browser(browser, name, at_vendor)
        async with official_client(url, person, mode=mode, seconds=120, **options) as client:
            assert "whoami" in [tool.name for tool in (await client.list_tools()).tools]
            assert read(await whoami(client)) == f"{name}-there"
        assert len(person.tasks) == 1


async def test_a_second_authsrv_with_two_resources_by_our_document(live, browser, new_database, tmp_path_factory):
    tls_port = free_port()
    port = free_port()
    ca_file = nginx.start_with_tls(live, tls_port, port)
    vendor = live.enter_context(Live(tmp_path_factory.mktemp("vendor"), new_database()))
    vendor.add_user("alice-there")
    vendor.add_user("bob-there")
    vendor.serve(fetch_allow_networks="127.0.0.1/32,::1/128", fetch_ca_file=ca_file)
    upstream_url = vendor.serve_app("tests.servers.whoami", SDK="mcp")
    vendor.add_resource(upstream_url)
    vendor.add_resource("https://wiki.test/mcp")
    url = serve(live, upstream_url, issuer=f"https://localhost:{tls_port}", port=port)

    async def at_vendor(page, name):
        await page.wait_for_url(f"{vendor.issuer}/authorize*")
        await sign_in(page, name)
        await expect(page.get_by_text(f"authsrv at localhost:{tls_port}")).to_be_visible()
        await page.get_by_role("button", name="Allow").click()

    verify = ssl.create_default_context(cafile=ca_file)
    await assert_users_are_themselves(browser, url, at_vendor, lambda said: json.loads(said)["username"], verify=verify)
    [client] = vendor.cli("client", "list", "--json")
    assert client["client_id"] == f"{live.issuer}/services/tracker/client.json"


async def test_node_oidc_provider_before_an_sdk_server_by_given_credentials(live, browser):
    port = free_port()
    provider = live.real_provider(f"http://localhost:{port}/services/tracker/callback")
    live.issuer = provider
    upstream_url = live.serve_app("tests.servers.vendor", PROVIDER=provider)
    url = serve(live, upstream_url, "--client-id", CLIENT_ID, "--secret-stdin", port=port, stdin=SECRET)

    await assert_users_are_themselves(browser, url, sign_in_at_provider)


async def at_sdk_vendor(page, name):
    await page.get_by_label("Who").fill(name)
    await page.get_by_role("button", name="Go on").click()


@pytest.fixture
def sdk_vendor(live):
    live.issuer = ""
    return live.serve_app("tests.servers.vendor")


async def test_the_official_sdks_server_by_registration_and_each_way_of_recovering(live, http, browser, sdk_vendor):
    url = serve(live, sdk_vendor)
    await assert_users_are_themselves(browser, url, at_sdk_vendor)

    async def forget(what):
        return (await http().post(sdk_vendor.replace("/mcp", f"/forget/{what}"))).json()["registrations"]

    async def cancel_at_first(page, name):
        if len(carol.tasks) == 1:
            await at_sdk_vendor(page, "")
            await expect(page.get_by_role("heading", name="Tracker is not connected")).to_be_visible()
            await look(page, "not-connected")
            await page.get_by_role("button", name="Try again").click()
        await at_sdk_vendor(page, name)

    carol = await in_browser(browser, "carol", cancel_at_first)
    page = carol.page
    async with official_client(url, carol, seconds=180) as client:
        assert await whoami(client) == "carol-there"

        await forget("access_tokens")
        assert (await client.list_tools(cache_mode="bypass")).tools
        await forget("access_tokens")
        assert "It has been renewed" in await whoami(client)
        assert await whoami(client) == "carol-there"

        await forget("access_tokens,refresh_tokens")
        await page.goto(re.search(r"http\S+/connect/\w+", await whoami(client))[0])
        await page.get_by_role("button", name="Connect").click()
        await at_sdk_vendor(page, "carol-there")
        await expect(page.get_by_role("heading", name="Tracker is connected")).to_be_visible()
        assert await whoami(client) == "carol-there"
        assert len(carol.tasks) == 1

        assert await forget("access_tokens,refresh_tokens,clients") == 1
        assert (await client.list_tools(cache_mode="bypass")).tools
        assert len(carol.tasks) == 2
        assert await whoami(client) == "carol-there"
        assert await forget("logins") == 2

    await page.goto(f"{live.issuer}/admin/services")
    await look(page, "services-with-mcp")
    await page.get_by_role("link", name="Add a service").click()
    await expect(page.locator("#issuer")).to_be_visible()
    await page.get_by_label("URL of an MCP server").fill(sdk_vendor)
    await expect(page.locator("#issuer")).to_be_hidden()
    await look(page, "form-service-mcp")
