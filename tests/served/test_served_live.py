"""Serving from the database and from a live file, with real processes, the official client and Chromium."""

import asyncio
import json
import signal
from functools import partial

import pytest
from playwright.async_api import expect

from authsrv.server.core.db.models import ProxyReport
from tests.support.browser import look, sign_in
from tests.support.console import post
from tests.support.guarded import bearer, call
from tests.support.people import PASSWORD, Person
from tests.support.processes import Live, free_port, wait_until
from tests.support.sdk import official_client, static_app
from tests.support.stdio import eventually

pytestmark = pytest.mark.sql

SDK_SERVER = """
from mcp.server import MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("wiki")

@server.tool(annotations=ToolAnnotations(readOnlyHint=True))
def read_page() -> str:
    return "a page"

@server.tool()
def delete_page() -> str:
    return "deleted"

app = server.streamable_http_app()
"""


async def start_balancer(stack, port, replicas):
    """Each connection goes to the first port in `replicas`. Returns a function that cuts the open ones."""
    writers = []

    async def copy(reader, writer):
        try:
            while chunk := await reader.read(65536):
                writer.write(chunk)
        except ConnectionError:
            pass
        writer.close()

    async def connect(client_reader, client_writer):
        reader, writer = await asyncio.open_connection("127.0.0.1", replicas[0])
        writers.extend((writer, client_writer))
        await asyncio.gather(copy(client_reader, writer), copy(reader, client_writer))

    def cut():
        for writer in writers:
            writer.close()

    await stack.enter_async_context(await asyncio.start_server(connect, "127.0.0.1", port))
    stack.callback(cut)
    return cut


async def paste(page, issuer, url, name):
    """Fill in the console's form, and stop at its preview."""
    await page.goto(f"{issuer}/admin/resources")
    await page.get_by_role("link", name="Add an MCP server").first.click()
    await page.get_by_label("The server's own URL").fill(url)
    await page.locator("[name=name]").fill(name)
    await page.locator("[name=allow_private]").check()
    await page.get_by_label("For every user").check()
    await look(page, "serve-form")
    await page.locator("form button.primary").click()


class Alice:
    """She allows whatever the SDK opens, and signs in at the vendor if she is sent there."""

    def __init__(self, page, trips, vendors_issuer):
        self.page = page
        self.trips = trips
        self.vendors_issuer = vendors_issuer
        self.tasks = []

    async def __call__(self, url):
        self.tasks.append(self.trips.create_task(self.allow(url)))

    async def allow(self, url):
        page = self.page
        allow = page.get_by_role("button", name="Allow")
        await page.goto(url)
        await sign_in(page, "alice")
        await expect(allow).to_be_visible()
        goes_to_vendor = await page.get_by_text("After Allow, you sign in at Tracker").count()
        await allow.click()
        if goes_to_vendor:
            await page.wait_for_url(f"{self.vendors_issuer}/authorize*")
            await sign_in(page, "alice-there")
            await allow.click()


async def test_an_admin_pastes_two_urls_and_a_user_calls_each_through_either_replica(
    live, browser, stack, new_database, tmp_path_factory
):
    vendor = live.enter_context(Live(tmp_path_factory.mktemp("vendor"), new_database()))
    vendor.add_user("alice-there")
    vendors_port = free_port()
    # On localhost, it would share our cookies.
    vendor.serve(port=vendors_port, issuer=f"http://127.0.0.1:{vendors_port}")
    vendors_url = vendor.serve_app("tests.servers.whoami", SDK="mcp")
    vendor.add_resource(vendors_url)
    port = free_port()
    issuer = f"http://localhost:{port}"
    live.add_user("root", role="admin")
    live.add_user("alice")
    replicas = [free_port(), free_port()]
    for replica in replicas:
        live.serve(port=replica, issuer=issuer)
    cut_connections = await start_balancer(stack, port, replicas)
    (live.folder / "wiki.py").write_text(SDK_SERVER)
    wiki_url = live.serve_app("wiki")

    console = await browser.new_page()
    await console.goto(f"{issuer}/admin")
    await sign_in(console, "root")
    await paste(console, issuer, wiki_url, "Wiki")
    await expect(console.get_by_role("listitem").filter(has_text="read_page")).to_contain_text("read_page read")
    await look(console, "serve-preview")
    await console.get_by_role("button", name="Confirm").click()
    await expect(console.get_by_text(f"{issuer}/wiki/mcp").first).to_be_visible()
    await paste(console, issuer, vendors_url, "Tracker")
    await look(console, "serve-preview-vendor")
    await console.get_by_role("button", name="Confirm").click()
    await expect(console.get_by_text("Each user signs in with their own account")).to_be_visible()

    for _ in range(2):
        replicas.reverse()
        cut_connections()
        for name, tool, expected in (("wiki", "read_page", "a page"), ("tracker", "whoami", "alice-there")):
            page = await browser.new_page()
            await eventually(partial(is_served, page, f"{issuer}/{name}/mcp"))
            async with asyncio.TaskGroup() as trips:
                alice = Alice(page, trips, vendor.issuer)
                async with official_client(f"{issuer}/{name}/mcp", alice) as client:
                    assert expected in (await client.call_tool(tool)).content[0].text

    await console.goto(f"{issuer}/admin/resources")
    await look(console, "resources-served")
    await console.get_by_role("link", name="Wiki").click()
    await look(console, "resource-served")
    await console.get_by_role("link", name="Pause").click()
    await console.get_by_label("Reason").fill("It leaks drafts")
    await console.locator("form button.primary").click()
    await look(console, "pause-preview")
    await console.get_by_role("button", name="Confirm").click()
    await expect(console.get_by_role("button", name="Resume")).to_be_visible()
    await look(console, "resource-paused")
    await page.goto(f"{issuer}/servers")
    await look(page, "servers-paused")


async def is_served(page, url):
    return (await page.request.post(url)).status == 401


async def test_pausing_under_load_runs_no_call_in_between_and_loses_no_grant(live, http, stand_in):
    server = stand_in()
    live.add_user("alice")
    key = live.cli("api-key", "add", "test", "--role", "admin", "--json")["key"]
    api = http(base_url=f"{live.serve(rate_limits='off')}/admin/api/v1", headers=bearer(key))
    added = live.cli("resource", "add", "wiki", "--upstream", server.url, "--allow-private", "--everyone", "--json")
    url = added["url"]
    visitor = http()

    async def asks_for_a_token():
        return (await visitor.post(url)).status_code == 401

    await eventually(asks_for_a_token)  # A new server is served within 2 seconds, not at once.
    app = static_app(live, http(), url)
    alice = Person(http(), "alice", PASSWORD)
    grants = [await app.connect(alice, scope=None) for _ in range(8)]
    replies = []

    async def call_and_refresh_for_ever(tokens):
        connection = http()
        while True:
            for _ in range(10):
                response = await connection.post(url, json=call("read_note"), headers=bearer(tokens["access_token"]))
                if "an admin has paused this MCP server" in response.text:
                    assert response.status_code in (200, 503)  # 503 if the pause came before the body was read.
                    replies.append("paused")
                else:
                    replies.append(response.raise_for_status().json()["result"]["content"][0]["text"])
            tokens = (await app.refresh(tokens)).raise_for_status().json()

    async def until_a_hundred_in_a_row(reply):
        replies.clear()
        await eventually(lambda: replies[-100:] == [reply] * 100)

    async with asyncio.TaskGroup() as group:
        callers = [group.create_task(call_and_refresh_for_ever(tokens)) for tokens in grants]
        for _ in range(2):
            await until_a_hundred_in_a_row("notes")
            await post(api, "resources/pause", url="wiki")
            await until_a_hundred_in_a_row("paused")
            calls_before = len(server.calls)
            await until_a_hundred_in_a_row("paused")
            assert (len(server.calls), set(replies)) == (calls_before, {"paused"})
            await post(api, "resources/resume", url="wiki")
        await until_a_hundred_in_a_row("notes")
        for caller in callers:
            caller.cancel()

    assert len(live.cli("grant", "list", "--json")) == len(grants)


@pytest.mark.parametrize("workers", [1, 2])
async def test_sighup_reloads_the_file_and_an_edit_needs_no_signal(live, http, stand_in, workers):
    servers = {"wiki": {"url": stand_in().url}}
    (live.folder / "servers.json").write_text(json.dumps({"mcpServers": servers}))
    live.serve("--proxy", "servers.json", workers=workers)
    log = live.logs[live.port]
    connection = http(headers={"connection": "close"})

    async def status_of(name):
        return (await connection.post(f"{live.issuer}/{name}/mcp")).status_code

    async def every_worker_has_reported():
        return live.manage(lambda op: op.db.query(ProxyReport).count()) == workers

    await eventually(every_worker_has_reported)
    live.processes[live.port].send_signal(signal.SIGHUP)
    wait_until(lambda: log.read_text().count("Reloaded") == workers, "a reload")
    assert await status_of("wiki") == 401

    (live.folder / "servers.json").write_text(json.dumps({"mcpServers": {"docs": servers["wiki"]}}))
    wait_until(lambda: log.read_text().count("Reloaded") == 2 * workers, "a second reload")
    assert (await status_of("wiki"), await status_of("docs")) == (404, 401)
    assert "Traceback" not in log.read_text()


def test_an_installation_that_serves_nothing_loads_nothing_of_the_proxy(live):
    live.env["PYTHONPROFILEIMPORTTIME"] = "1"  # Python then names every module that it imports.
    live.serve()

    imported = live.logs[live.port].read_text()

    assert "authsrv.cli.front" in imported
    assert [name for name in ("aiohttp", "rapidjson", "authsrv.proxy", "authsrv.guard") if name in imported] == []
