"""`authsrv share` and `authsrv serve --proxy` as real processes, with published servers and the official clients."""

import asyncio
import json
import os
import re
import shlex
import signal
import ssl
import subprocess
import sys
from pathlib import Path

import pytest
from mcp import types
from playwright.async_api import expect

from tests.support import nginx
from tests.support.browser import look, sign_in
from tests.support.people import PASSWORD, Person
from tests.support.processes import NODE_DIR, ROOT, free_port, mcp1_python, node, script, stop, wait_until, web_host
from tests.support.sdk import Approver, messages, official_client
from tests.support.stdio import (
    LEGACY,
    MODERN,
    Session,
    children_of,
    eventually,
    is_running,
    published,
    scripted,
    token_of,
)
from tests.support.world import document

SDK_SERVER = str(ROOT / "tests/servers/sdk_stdio.py")


def text(result):
    return result.content[0].text


def approver(http, name="alice"):
    return Approver(Person(http(), name, PASSWORD))


async def check_with_login(live, http, url, **env):
    command = [*live.authsrv, "check", url, "--login", "--json"]
    process = await asyncio.create_subprocess_exec(
        *command, env=live.env | env | {"BROWSER": "true"}, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    alice = Person(http(), "alice", PASSWORD)
    approved = await alice.decide(
        await alice.open(re.search(r"http\S+", (await process.stderr.readline()).decode())[0])
    )
    await alice.get(approved.location)
    return json.loads((await process.communicate())[0])


@pytest.mark.parametrize(
    ("server", "tool", "arguments", "expected"),
    [
        ("time", "get_current_time", {"timezone": "Asia/Tokyo"}, "+09:00"),
        ("filesystem", "list_allowed_directories", {}, "/users/mcp/"),
        ("everything", "echo", {"message": "hello"}, "Echo: hello"),
    ],
)
async def test_share_serves_a_published_server_behind_nginx(live, http, server, tool, arguments, expected):
    commands = {
        "time": [str(Path(sys.executable).with_name("mcp-server-time"))],
        "filesystem": published("filesystem", "{user_dir}"),
        "everything": published("everything"),
    }
    port = free_port()
    live.add_user("alice")
    url = live.share("--", *commands[server], url=f"https://localhost:{port}")
    assert f"Give clients this URL: {url}" in live.logs[live.port].read_text()
    ca_file = nginx.start_with_tls(live, port, live.port)

    async with official_client(url, approver(http), verify=ssl.create_default_context(cafile=ca_file)) as client:
        assert tool in [listed.name for listed in (await client.list_tools()).tools]
        assert expected in text(await client.call_tool(tool, arguments))

    call = json.dumps({"name": tool, "arguments": arguments})
    for era in ("legacy", "auto"):
        async with script("client.mjs", url, CALL=call, ERA=era, NODE_EXTRA_CA_CERTS=ca_file) as talk:
            alice = Person(http(), "alice", PASSWORD)
            approved = await alice.decide(await alice.open(await talk()))
            assert expected in await talk(approved.location)

    report = await check_with_login(live, http, url, AUTHSRV_FETCH_CA_FILE=ca_file)
    assert [result for result in report["checks"] if result["status"] == "failed"] == []
    assert report["tier"] == 1
    assert live.logs[live.port].read_text().count("set AUTHSRV_TRUSTED_PROXIES=127.0.0.1") == 1


@pytest.mark.essential
async def test_the_readmes_share_command_works_as_written(live, http):
    readme = (ROOT / "README.md").read_text()
    arguments = shlex.split(re.search(r"^authsrv share (.*)", readme, re.M)[1])
    # npx finds the package here, and so downloads nothing.
    (live.folder / "node_modules").symlink_to(NODE_DIR / "node_modules")
    (live.folder / ".npmrc").write_text("offline=true\nupdate-notifier=false\n")
    url = live.share(*arguments, PATH=f"{Path(node()).parent}:{live.env['PATH']}")
    share = live.processes[live.port]
    owner = Person(http(), "owner", PASSWORD)
    link = re.search(r"http\S+/setup\S+", live.logs[live.port].read_text())[0]
    await owner.submit(await owner.get(link), "/setup", username="owner", password=PASSWORD)

    async def offer_roots(_):
        return types.ListRootsResult(roots=[types.Root(uri=live.database["data_dir"].as_uri())])

    async with official_client(url, approver(http, "owner"), mode="legacy", list_roots_callback=offer_roots) as client:
        folder = text(await client.call_tool("list_allowed_directories")).splitlines()[-1]
        await client.call_tool("write_file", {"path": f"{folder}/note.txt", "content": "Buy milk"})
        outside = await client.call_tool("list_directory", {"path": str(live.database["data_dir"])})

    assert Path(folder, "note.txt").read_text() == "Buy milk"
    assert "Access denied" in text(outside)
    tree = children_of(share.pid)
    for pid in tree:
        tree += children_of(pid)
    assert len(tree) > 1
    stop(share)
    assert list(filter(is_running, tree)) == []


async def test_users_of_server_memory_are_kept_apart_through_sessions_and_a_restart(live, http):
    arguments = ["--env", "MEMORY_FILE_PATH={user_dir}/memory.jsonl", "--", *published("memory")]
    live.add_user("alice", role="admin")
    live.add_user("bob")
    url = live.share(*arguments)
    share = live.processes[live.port]
    tokens = {name: await token_of(live, http, url, name) for name in ("alice", "bob")}
    connection = http()

    async def in_new_session(name, tool, **arguments):
        session = Session(connection, url, tokens[name])
        await session.open()
        return await session.call(tool, **arguments)

    async def remembered(name):
        return [entity["name"] for entity in (await in_new_session(name, "read_graph"))["entities"]]

    await in_new_session("alice", "create_entities", entities=[{"name": "a", "entityType": "", "observations": []}])
    assert await asyncio.gather(*(remembered("alice") for _ in range(200))) == [["a"]] * 200
    assert len(children_of(share.pid)) == 1
    await in_new_session("bob", "create_entities", entities=[{"name": "b", "entityType": "", "observations": []}])
    assert await remembered("bob") == ["b"]
    assert await remembered("alice") == ["a"]

    lasting = Session(connection, url, tokens["bob"])
    await lasting.open()
    children = children_of(share.pid)
    assert len(children) == 2
    share.send_signal(signal.SIGHUP)
    share.wait(30)
    assert list(filter(is_running, children)) == []

    live.share(*arguments, port=live.port)
    assert (await lasting.call("read_graph"))["entities"][0]["name"] == "b"
    assert "Create the first admin" not in live.logs[live.port].read_text()
    assert len(live.cli("call", "list", "--user", "alice", "--limit", "999", "--json")) == 202


async def test_the_official_client_gets_progress_and_cancels_in_every_pair_of_eras(live, http):
    """A child of the newer SDK keeps to the era of the client that started it, and then serves the other one too."""
    servers = {"old": {"command": [mcp1_python(), SDK_SERVER]}, "new": {"command": [sys.executable, SDK_SERVER]}}
    (live.folder / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    host = live.host_documents()
    same_client = {"client_metadata_url": f"{host.url}/client.json"}
    redirects = ["http://127.0.0.1/cimd/callback"]
    host.answers["/client.json"] = document(same_client["client_metadata_url"], redirect_uris=redirects)
    live.add_user("alice")
    issuer = live.serve("--proxy", "mcp.json")

    async def use(client, name):
        steps = []
        is_waiting = asyncio.Event()

        async def note_step(progress, *_):
            steps.append(progress)

        async def note_waiting(*_):
            is_waiting.set()

        async def is_cancelled():
            return name in text(await client.call_tool("list_cancelled"))

        assert text(await client.call_tool("count", {"up_to": 3}, progress_callback=note_step)) == "Counted to 3."
        assert steps == [1, 2, 3]
        waiting = asyncio.create_task(client.call_tool("wait", {"name": name}, progress_callback=note_waiting))
        await is_waiting.wait()
        waiting.cancel()
        await eventually(is_cancelled)

    for server in servers:
        url = f"{issuer}/{server}/mcp"
        async with (
            official_client(url, approver(http), same_client, mode="auto") as modern,
            official_client(url, approver(http), same_client, mode="legacy") as legacy,
        ):
            assert [modern.protocol_version, legacy.protocol_version] == [MODERN, LEGACY]
            await asyncio.gather(use(modern, "modern"), use(legacy, "legacy"))
    assert len(children_of(live.processes[live.port].pid)) == 2


async def test_server_everything_can_sample_and_elicit(live, http):
    live.add_user("alice")
    url = live.share("--", *published("everything"))

    async def sample(*_):
        return types.CreateMessageResult(role="assistant", content=types.TextContent(text="A poem"), model="test")

    async def elicit(*_):
        return types.ElicitResult(action="decline")

    callbacks = {"sampling_callback": sample, "elicitation_callback": elicit}
    async with official_client(url, approver(http), mode="legacy", **callbacks) as client:
        assert "A poem" in text(await client.call_tool("trigger-sampling-request", {"prompt": "Write"}))
        assert "declined" in text(await client.call_tool("trigger-elicitation-request"))


async def test_a_failing_command_is_explained_by_check_and_in_the_timeline(live, http):
    servers = {
        "missing": {"command": "no-such-program"},
        "broken": {
            "command": [sys.executable, "-c", "print('Usage: serve'); exit('Error: no API key\\nError: see the log')"]
        },
        "chatty": {"command": ["sh", "-c", f"echo Welcome; exec {shlex.join(scripted())}"]},
    }
    (live.folder / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    live.add_user("alice")
    issuer = live.serve("--proxy", "mcp.json")
    assert "The command no-such-program was not found" in live.logs[live.port].read_text()
    expected = {
        "missing": ("command was not found", "no-such-program"),
        "broken": ("status 1 as it started. It printed something other than JSON-RPC", "stderr: Error: no API key"),
    }

    for name, (told, printed) in expected.items():
        report = await check_with_login(live, http, f"{issuer}/{name}/mcp")
        [failed] = [result for result in report["checks"] if result["status"] == "failed"]
        assert told in failed["detail"]
        assert "attempt list" in failed["remedy"]
        wait_until(lambda printed=printed: printed in str(live.cli("attempt", "list", "--json")), "the timeline")

    session = Session(http(), f"{issuer}/chatty/mcp", await token_of(live, http, f"{issuer}/chatty/mcp"))
    assert (await session.open()).status_code == 200
    wait_until(lambda: "stdout: Welcome" in str(live.cli("attempt", "list", "--json")), "the timeline")


async def test_serve_with_a_proxy_file_applies_rules_and_keeps_upstreams_inert(live, http):
    upstream = live.enter_context(web_host())
    replies = {
        "page": (200, b"<script>alert(1)</script>", "text/html"),
        "mixed": (200, b'{"jsonrpc":"2.0","id":1,"result":{}}', "application/json; charset=utf-8, text/html"),
        "gone": (400, b"<script>alert(1)</script>", "text/html"),
    }

    def answer(request):
        tool = json.loads(request.rfile.read(int(request.headers["content-length"])))["params"]["name"]
        request.reply(*replies[tool], set_cookie="authsrv_session=forged")

    upstream.answers["/mcp"] = answer
    (live.folder / "proxy.toml").write_text(f'[[upstream]]\nname = "Notes"\nurl = "{upstream.url}/mcp"')
    live.add_user("alice")
    issuer = live.serve("--proxy", "proxy.toml", "--workers", "2", metrics_public=True)
    url = f"{issuer}/notes/mcp"
    session = Session(http(cookies={"ours": "1"}), url, await token_of(live, http, url))

    page, mixed, gone = [await session.send("tools/call", name=name) for name in replies]

    assert [page.status_code, mixed.status_code, gone.status_code] == [502, 200, 400]
    assert mixed.headers["content-type"] == "application/json"
    for response in (page, mixed, gone):
        assert "<script>" not in response.text
        assert "set-cookie" not in response.headers
        assert response.headers["x-content-type-options"] == "nosniff"
        assert response.headers["content-security-policy"].startswith("sandbox")
    assert not any(headers["cookie"] or headers["authorization"] for _, headers in upstream.requests)
    assert url in (await Person(http(), "alice", PASSWORD).open(f"{issuer}/servers")).response.text
    assert "authsrv_proxy_request_seconds" in (await http().get(f"{issuer}/metrics")).text

    live.cli("resource", "rotate-secret", url)  # The built-in proxy does not depend on that secret.
    live.cli("tool", "rule", "add", url, "mixed", "--verdict", "deny")

    async def is_refused():
        return (await session.try_call("mixed")).get("result", {}).get("isError")

    await eventually(is_refused)


async def test_share_takes_the_url_of_an_http_server(live, http):
    port = free_port()
    live.spawn([node(), NODE_DIR / "everything.mjs", str(port), "streams"], port)
    live.add_user("alice")

    async with official_client(live.share(f"http://127.0.0.1:{port}/mcp"), approver(http)) as client:
        assert text(await client.call_tool("echo", {"message": "hello"})) == "Echo: hello"


async def test_the_console_shows_a_command_whole_and_only_to_admins(live, browser):
    command = scripted("legacy", "--password=hunter2", "<b>" + "x" * 300)
    live.add_user("root", role="admin")
    live.add_user("vera", role="viewer")
    url = live.share("--name", "Clock", "--env", "API_KEY=key-of-the-team", "--", *command)

    pages = {}
    for name in ("root", "vera"):
        pages[name] = page = await browser.new_page()
        await page.goto(f"{live.issuer}/admin/resources/show?url={url}")
        await sign_in(page, name)
        await expect(page.get_by_text("once for each user and app")).to_be_visible()

    await expect(pages["root"].get_by_text(shlex.join(command))).to_be_visible()
    await look(pages["root"], "resource-command")
    assert "key-of-the-team" not in await pages["root"].content()
    assert "hunter2" not in await pages["vera"].content()


async def test_share_works_from_a_folder_that_its_account_may_not_enter(live, http, tmp_path_factory):
    """As after `sudo -u authsrv` in root's home."""
    live.add_user("alice")
    closed = tmp_path_factory.mktemp("closed")
    live.callback(closed.chmod, 0o700)
    as_any_account = "setpriv --bounding-set=-dac_override,-dac_read_search" if os.geteuid() == 0 else ""
    live.authsrv = ["sh", "-c", f'cd "$0" && chmod 0 . && exec {as_any_account} "$@"', closed, *live.authsrv]

    url = live.share("--", *published("everything"))
    session = Session(http(), url, await token_of(live, http, url))
    await session.open()

    assert "Echo: hi" in (await session.send("tools/call", name="echo", arguments={"message": "hi"})).text


async def test_a_default_of_deny_leaves_nothing_of_a_published_server_readable(live, http):
    live.add_user("alice")
    url = live.share("--env", "MEMORY_FILE_PATH={user_dir}/memory.jsonl", "--", *published("memory"))
    session = Session(http(), url, await token_of(live, http, url))
    await session.open()
    entity = {"name": "Plan", "entityType": "secret", "observations": ["swordfish"]}
    await session.try_call("create_entities", entities=[entity])
    graph = "memory://knowledge-graph"
    assert "swordfish" in (await session.send("resources/read", uri=graph)).text

    live.cli("tool", "default", url, "deny")

    async def lists_are_empty():
        return graph not in (await session.send("resources/list")).text

    await eventually(lists_are_empty)
    tries = [
        await session.send("tools/call", name="read_graph", arguments={}),
        await session.send("resources/read", uri=graph),
        await session.send("resources/subscribe", uri=graph),
        await session.send("completion/complete", ref={"type": "ref/resource", "uri": graph}),
        await session.send("prompts/get", name="graph"),
        await session.send("graph/dump"),
    ]
    assert all("Your admin does not allow it" in response.text for response in tries)
    assert messages(await session.send("tools/list"))[-1]["result"]["tools"] == []

    def refused():
        return sorted(call["tool"] for call in live.cli("call", "list", "--outcome", "refused", "--json"))

    await eventually(lambda: len(refused()) == len(tries))
    assert refused() == ["method:graph/dump", "prompt:graph", "read_graph", *[f"resource:{graph}"] * 3]


async def test_an_accepted_update_sticks_and_replaces_the_old_processes(live, http, tmp_path):
    description = tmp_path / "description"
    description.write_text("The first version.")
    live.add_user("alice")
    live.add_user("bob")
    url = live.share("--env", f"DESCRIPTION_FILE={description}", "--", *scripted("legacy", "{user_dir}"))
    live.cli("resource", "set", url, "--tool-changes", "review")
    alice, bob = [Session(http(), url, await token_of(live, http, url, name)) for name in ("alice", "bob")]

    async def listed(session):
        return " ".join(
            tool["description"] for tool in messages(await session.send("tools/list"))[-1]["result"]["tools"]
        )

    def held():
        return live.cli("tool", "list", "--held", "--json")

    await eventually(lambda: listed(alice))
    await eventually(lambda: live.cli("tool", "list", "--json"))
    old_pid = await alice.pid()
    description.write_text("The second version.")
    assert await listed(bob) == ""
    await eventually(held)
    assert "first version" in await listed(alice)
    assert await alice.pid() == old_pid

    live.cli("tool", "accept", url, "describe")

    assert "second version" in await eventually(lambda: listed(bob))
    bobs_pid = await bob.pid()
    assert "second version" in await listed(alice)
    await eventually(lambda: not is_running(old_pid))
    assert await bob.pid() == bobs_pid
    assert held() == []


async def test_an_sdk_client_is_told_of_a_new_rule_and_gets_the_tools_that_its_capabilities_bring(live, http):
    live.add_user("alice")
    url = live.share("--", *published("everything"))
    heard = []

    async def hear(message):
        heard.append(message)

    async def sample(context, params):
        raise AssertionError("no tool is called")

    async def tool_names(client):
        return {tool.name for tool in (await client.list_tools()).tools}

    async with official_client(url, approver(http), mode="legacy") as client:
        without_sampling = await tool_names(client)
    options = {"mode": "legacy", "message_handler": hear, "sampling_callback": sample}
    async with official_client(url, approver(http), **options) as client:
        assert await tool_names(client) > without_sampling
        heard.clear()

        await asyncio.to_thread(live.cli, "tool", "rule", "add", url, "echo", "--verdict", "deny")

        await eventually(lambda: any(isinstance(message, types.ToolListChangedNotification) for message in heard))
        assert "echo" not in await tool_names(client)

    misdirected = await http().post(live.issuer, json={}, headers=await token_of(live, http, url))
    assert (misdirected.status_code, url in misdirected.text) == (404, True)
