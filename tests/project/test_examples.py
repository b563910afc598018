import re
import shlex
import subprocess
import sys

import pytest
import typer

from authsrv import cli as command_line
from tests import reference
from tests.support.people import PASSWORD, Person
from tests.support.processes import ROOT, free_port, wait_until
from tests.support.sdk import Approver, official_client
from tests.support.world import document


async def test_the_demo_prints_all_that_a_client_needs(live, http):
    port = free_port()
    live.spawn([sys.executable, ROOT / "examples/demo.py", "--port", str(free_port()), "--mcp-port", str(port)], port)
    pattern = r"MCP client: +(\S+).*sign in as +(\S+) +with the password +(\S+)"
    url, name, password = wait_until(lambda: re.search(pattern, live.logs[port].read_text(), re.S), "the demo").groups()

    async with official_client(url, Approver(Person(http(), name, password))) as client:
        await client.call_tool("add_note", {"text": "Buy milk"})
        assert (await client.call_tool("list_notes")).content[0].text == "Buy milk"
        assert (await client.call_tool("whoami")).content[0].text == "demo"


@pytest.mark.essential
async def test_the_readmes_server_works_as_written(live, http):
    readme = (ROOT / "README.md").read_text()
    port = free_port()
    live.add_user("alice")
    host = live.host_documents()
    client_id = f"{host.url}/client.json"
    host.answers["/client.json"] = document(client_id, redirect_uris=["http://127.0.0.1/cimd/callback"])
    readme = readme.replace("http://localhost:9000", live.serve()).replace("localhost:8000", f"localhost:{port}")
    commands = [shlex.split(line) for line in re.findall(r"^authsrv ((?:resource|group|tool|call) .*)", readme, re.M)]
    secret = re.search(r"authsrv_rs_\S+", live.cli(*commands[0]))[0]
    (live.folder / "server.py").write_text(re.search(r"```python\n(.*?)```", readme, re.S)[1])
    url = live.serve_app("server", port=port, AUTHSRV_RESOURCE_SECRET=secret)

    async with official_client(
        url, Approver(Person(http(), "alice", PASSWORD)), {"client_metadata_url": client_id}
    ) as client:
        assert (await client.call_tool("whoami")).content[0].text == "alice"
    assert [client["kind"] for client in live.cli("client", "list", "--json")] == ["document"]
    wait_until(lambda: live.cli("call", "list", "--json"), "the call log")
    assert "whoami" in [live.cli(*command) for command in commands[1:]][-1]
    assert "Score 100" in live.cli(*shlex.split(re.search(r"^authsrv (check .*)", readme, re.M)[1]))


def test_the_reference_is_current():
    assert reference.PAGE.read_text() == reference.page(), "run: python -m tests.reference"


@pytest.mark.parametrize(("title", "stranger"), [("Open", "allow"), ("A company", "deny"), ("Review of", "review")])
async def test_the_policy_pages_set_ups_do_what_they_say(cli, title, stranger):
    commands = re.search(rf"### {title}.*?```sh\n(.*?)```", (ROOT / "docs/policy.md").read_text(), re.S)[1]
    for command in commands.splitlines():
        cli(*shlex.split(command)[1:])

    verdicts = [cli("policy", "test", f"https://{host}/c", "--json")["verdict"] for host in ("claude.ai", "new.test")]
    assert verdicts == ["trust", stranger]


@pytest.mark.parametrize(
    ("module", "sdk"),
    [
        ("examples.with_fastmcp", ""),
        ("examples.with_fastapi", ""),
        ("tests.servers.verified", "mcp"),
        ("tests.servers.verified", "fastmcp"),
    ],
)
async def test_each_way_of_fitting_serves_the_official_client(live, http, module, sdk):
    live.add_user("alice")
    live.serve()
    live.add_resource(url := live.serve_app(module, SDK=sdk))

    async with official_client(url, Approver(Person(http(), "alice", PASSWORD))) as client:
        assert (await client.call_tool("whoami")).content[0].text == "alice"
    assert (await http().post(url, json={}, headers={"authorization": "Bearer forged"})).status_code == 401


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda page: page.name)
def test_every_link_and_command_in_the_manual_exists(page):
    written = page.read_text()
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", written):
        target = page.parent / (path or page.name)
        headings = re.findall("^#+ (.*)", target.read_text(), re.M)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings)], path
    for line in re.findall(
        r"^authsrv (.*)", "".join(re.findall(r"```sh\n(.*?)```", written, re.S)).replace("\\\n", ""), re.M
    ):
        command = typer.main.get_command(command_line.app)
        words = shlex.split(line.partition(" -- ")[0], comments=True)  # The rest is another program's command.
        while hasattr(command, "get_command"):
            command = command.get_command(None, words.pop(0))
        known = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
        assert {word for word in words if word.startswith("--")} <= known, line


def test_the_manuals_tests_pass_and_the_one_of_two_users_has_under_ten_lines(tmp_path):
    server, of_tools, of_guard, *_ = re.findall(r"```python\n(.*?)```", (ROOT / "docs/testing.md").read_text(), re.S)
    for name, code in {"server": server, "test_tools": of_tools, "test_guard": of_guard}.items():
        (tmp_path / f"{name}.py").write_text(code)
    command = [sys.executable, "-m", "pytest", "-q", "--anyio-mode=auto"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert "2 passed" in done.stdout, done.stdout
    assert done.stderr == ""
    assert len([line for line in of_tools.splitlines() if line]) < 10


def test_nothing_reads_as_advice_to_install_a_package_by_our_name():
    """On the public index, that name is a stranger's."""
    advice = re.compile(r"(install|uvx|uv add|pipx run)\s+((either|the package|-\S+)\s+)*[`'\"]?authsrv", re.IGNORECASE)
    folders = ("authsrv", "docs", "examples", "packaging", "templates")
    files = [*ROOT.glob("*.md"), *(path for folder in folders for path in (ROOT / folder).rglob("*.*"))]
    texts = [path for path in files if path.suffix in (".md", ".py", ".html") and path.is_file()]
    assert len(texts) > 300
    assert [path for path in texts if advice.search(path.read_text())] == []
