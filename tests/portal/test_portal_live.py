"""The portal with real processes: published servers, the official clients and Chromium."""

import asyncio
import json
import re
import subprocess

import fastmcp
import mcp_types as types
import pytest
from fastmcp_tasks import call_tool_task
from playwright.async_api import expect

from tests.support.browser import look, sign_in
from tests.support.people import PASSWORD, Person
from tests.support.processes import ROOT, Live, free_port, mcp1_python, script
from tests.support.sdk import Approver, official_client, static_app
from tests.support.stdio import eventually, published

ONE_OF_EACH = {
    "files_read_text_file",
    "memory_create_entities",
    "everything_echo",
    "time_get_current_time",
    "notes_whoami",
    "tracker_connect_account",
}


def entry(command, **options):
    return {"command": command[0], "args": command[1:], "everyone": True} | options


def add_guarded(live, name, module, *python, **env):
    url = live.serve_app(module, *python, **env)
    live.add_resource(url)
    live.cli("resource", "set", url, "--short-name", name, "--portal")


async def once_served(http, url):
    async def asks_for_a_token():
        return (await http.post(url)).status_code == 401

    await eventually(asks_for_a_token)


@pytest.fixture
def vendor(live, new_database, tmp_path_factory):
    """An MCP server with OAuth of its own. On localhost, it would share our cookies."""
    vendor = live.enter_context(Live(tmp_path_factory.mktemp("vendor"), new_database()))
    port = free_port()
    vendor.serve(port=port, issuer=f"http://127.0.0.1:{port}")
    vendor.url = vendor.serve_app("tests.servers.whoami", SDK="mcp")
    vendor.add_resource(vendor.url)
    return vendor


@pytest.fixture
async def portal_url(live, vendor, tmp_path_factory):
    live.notes = tmp_path_factory.mktemp("notes")
    (live.notes / "plan.txt").write_text("the plan")
    servers = {
        "files": entry(published("filesystem", str(live.notes))),
        "memory": entry(published("memory"), env={"MEMORY_FILE_PATH": "{user_dir}/memory.jsonl"}),
        "everything": entry(published("everything")),
        "time": entry([mcp1_python(), "-m", "mcp_server_time", "--local-timezone", "UTC"]),
    }
    (live.folder / "servers.json").write_text(json.dumps({"mcpServers": servers}))
    issuer = live.serve("--proxy", "servers.json")
    assert f"for all servers at once: {issuer}/all/mcp" in live.logs[live.port].read_text()
    add_guarded(live, "notes", "tests.servers.whoami", SDK="mcp")
    live.cli("resource", "set", "notes", "--name", "Notes", "--description", "What the team has written down")
    live.cli("resource", "add", "tracker", "--upstream", vendor.url, "--allow-private", "--everyone")
    live.cli("tool", "rule", "add", "memory", "create_*", "--verdict", "ask")
    await eventually(lambda: all(live.cli("tool", "list", name, "--json") for name in servers))
    return f"{issuer}/all/mcp"


async def use_every_member(live, vendor, page, user, names, says):
    assert set(names) >= ONE_OF_EACH
    assert await says("files_read_text_file", path=str(live.notes / "plan.txt")) == "the plan"
    assert await says("everything_echo", message="hello") == "Echo: hello"
    assert "Europe/Oslo" in await says("time_get_current_time", timezone="Europe/Oslo")
    assert json.loads(await says("notes_whoami"))["username"] == user

    entities = [{"name": f"{user}'s cat", "entityType": "cat", "observations": []}]
    await page.goto(re.search(r"http\S+/approvals/\w+", await says("memory_create_entities", entities=entities))[0])
    await page.get_by_role("button", name="Allow").click()
    await expect(page.get_by_role("button", name="Allow")).to_be_hidden()
    assert f"{user}'s cat" in await says("memory_create_entities", entities=entities)

    vendor.add_user(f"{user}-there")
    await page.goto(re.search(r"http\S+/connect/\w+", await says("tracker_connect_account"))[0])
    await page.get_by_role("button", name="Connect").click()
    await page.wait_for_url(f"{vendor.issuer}/authorize*")
    await sign_in(page, f"{user}-there")
    await page.get_by_role("button", name="Allow").click()
    await page.wait_for_url(f"{live.issuer}/**")
    assert json.loads(await says("tracker_whoami"))["username"] == f"{user}-there"


class InChromium:
    def __init__(self, page, user):
        self.page = page
        self.user = user
        self.tasks = []

    async def __call__(self, url):
        self.tasks.append(asyncio.create_task(self.allow(url)))

    async def allow(self, url):
        await self.page.goto(url)
        await sign_in(self.page, self.user)
        await expect(self.page.get_by_role("checkbox", name="files")).to_be_checked()
        if self.user == "legacy":
            await look(self.page, "portal-consent")
        async with self.page.expect_request(re.compile(r"^[^?]*/callback\?")) as returned:
            await self.page.get_by_role("button", name="Allow").click()
        return (await returned.value).url


async def test_the_official_clients_connect_once_and_use_six_servers(live, browser, vendor, portal_url):
    for user, mode in (("modern", "2026-07-28"), ("legacy", "legacy")):
        live.add_user(user)
        page = await browser.new_page()
        person = InChromium(page, user)
        async with official_client(portal_url, person, seconds=120, mode=mode) as client:

            async def says(name, /, **arguments):
                return (await client.call_tool(name, arguments)).content[0].text

            names = [tool.name for tool in (await client.list_tools()).tools]
            await use_every_member(live, vendor, page, user, names, says)
        assert len(person.tasks) == 1

    for path in ("servers", "account"):
        await page.goto(f"{live.issuer}/{path}")
        await look(page, f"portal-{path}")
    await page.get_by_role("link", name="Change its servers").click()
    await page.get_by_text("Permissions").click()
    await look(page, "portal-change-servers")

    for era in ("legacy", "auto"):
        user = f"typescript-{era}"
        live.add_user(user)
        page = await (await browser.new_context()).new_page()
        async with script("client.mjs", portal_url, CALL="stdin", ERA=era) as talk:
            names = (await talk(await InChromium(page, user).allow(await talk()))).split()

            async def says(name, /, **arguments):
                return await talk(json.dumps({"name": name, "arguments": arguments}))

            await use_every_member(live, vendor, await page.context.new_page(), user, names, says)


async def test_sampling_elicitation_progress_and_resumption_cross(live, http):
    live.serve()
    upstream = live.serve_app("tests.servers.features", BARE="1")
    live.add_user("alice")
    for name in ("one", "two"):
        live.cli("resource", "add", name, "--upstream", upstream, "--allow-private", "--everyone")
    url = f"{live.issuer}/all/mcp"
    await once_served(http(), url)

    async def sample(_, params):
        return types.CreateMessageResult(
            role="assistant", model="m", content=types.TextContent(type="text", text="sun")
        )

    async def elicit(_, params):
        return types.ElicitResult(action="accept", content={"colour": "red", "size": 1})

    releasing = []
    for mode in ("legacy", "2026-07-28"):
        options = {"mode": mode, "sampling_callback": sample, "elicitation_callback": elicit}
        options["sampling_capabilities"] = types.SamplingCapability(tools=types.SamplingToolsCapability())
        async with official_client(url, Approver(Person(http(), "alice", PASSWORD)), **options) as client:

            async def says(name, **options):
                return (await client.call_tool(name, **options)).content[0].text

            async def on_progress(*_):
                releasing.append(asyncio.create_task(says("two_release")))

            assert "sun" in await says("one_sample")
            assert "red" in await says("two_elicit")
            assert await says("one_wait_for_release", progress_callback=on_progress) == "released"
            await asyncio.gather(*releasing)
            assert await says("one_hang_up") == "after the break"


async def test_the_tasks_of_both_eras_cross_and_stay_their_owners(live, http):
    live.serve()
    add_guarded(live, "old", "tests.servers.tasks_2025", mcp1_python())
    add_guarded(live, "new", "tests.servers.tasks_2026")
    url = f"{live.issuer}/all/mcp"
    await once_served(http(), url)
    app = static_app(live, http(), url)
    tokens = []
    for name in ("alice", "bob"):
        live.add_user(name)
        tokens.append((await app.connect(Person(http(), name, PASSWORD)))["access_token"])

    command = [mcp1_python(), "-m", "tests.servers.tasks_2025", url, *tokens, "old_"]
    seen = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True, timeout=60).stdout)

    assert seen == {
        "other": {"error codes": [-32602] * 6, "listed": []},
        "result": "finished",
        "listed": True,
        "same id": True,
        "cancelled": "cancelled",
    }
    async with fastmcp.Client(url, auth=tokens[0]) as owner, fastmcp.Client(url, auth=tokens[1]) as other:
        assert (await (await call_tool_task(owner, "new_work", {"seconds": 0})).result()).data == "alice"
        task = await call_tool_task(owner, "new_work", {"seconds": 60})
        task._client = other
        with pytest.raises(Exception, match="The task was not found"):
            await task.status()
        task._client = owner
        await task.cancel()
