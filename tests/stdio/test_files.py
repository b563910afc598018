"""The proxy's file and the command line: what they may say, and what is refused before anything starts."""

import json
import re

import pytest

from authsrv.cli import live_file
from authsrv.protocol.errors import InputError
from authsrv.proxy.app import Proxy
from authsrv.proxy.plan import PlanSource
from authsrv.server.manage.servers import resources
from tests.support.processes import ROOT
from tests.support.world import ISSUER

TIME = '[[upstream]]\nname = "time"\ncommand = "uvx mcp-server-time"\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_desktop_clients_file_is_read_as_it_is(read, encoding):
    servers = {
        "My Notes": {"type": "stdio", "command": "npx", "args": ["-y", "a b", 3], "env": None, "autoApprove": []},
        "off": {"command": "x", "disabled": True},
        "wiki": {"type": "http", "url": "https://wiki.test/mcp?key=secret"},
    }

    notes, wiki = read({"globalShortcut": "", "mcpServers": servers}, encoding)

    assert notes.resource == f"{ISSUER}/my-notes/mcp"
    assert notes.options.name == "My Notes"
    assert notes.command.argv == ("npx", "-y", "a b", "3")
    assert wiki.behind == "https://wiki.test/mcp"


def test_the_manuals_files_are_valid(read):
    manual = (ROOT / "docs/share.md").read_text()

    in_json, in_toml = (read(block) for block in re.findall(r"```(?:json|toml)\n(.*?)```", manual, re.S))

    assert [upstream.path for upstream in in_json + in_toml] == ["/time/mcp", "/memory/mcp", "/notes/mcp", "/code"]


def test_a_proxy_on_its_own_takes_the_json_file_with_flags(tmp_path):
    (tmp_path / "mcp.json").write_text('{"mcpServers": {"time": {"command": "uvx mcp-server-time"}}}')
    flags = {"issuer": ISSUER, "resource": "https://mcp.test/"}

    [upstream] = Proxy(PlanSource(tmp_path / "mcp.json", flags).read().upstreams).upstreams

    assert upstream.resource == "https://mcp.test/time/mcp"
    assert upstream.command.argv == ("uvx", "mcp-server-time")
    with pytest.raises(InputError, match="give --issuer, and --resource"):
        PlanSource(tmp_path / "mcp.json").read()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TIME + 'url = "http://127.0.0.1:1/"', "a url or a command, but not both"),
        (TIME + 'args = ["--key={connection:github}"]', "a credential may stand only in env"),
        (TIME + 'cwd = "/srv/{connection:github}"', "a credential may stand only in env"),
        (TIME + 'args = ["{username}"]', "{username} is not a placeholder"),
        (TIME + 'args = ["${workspaceFolder}"]', "is not filled in here"),
        (TIME.replace("uvx mcp-server-time", "") + 'args = ["a"]', "command is empty"),
        (TIME + 'args = "-y"', "args must be a list"),
        (TIME + 'env = { KEY = "${ABSENT}" }', "needs the variable ABSENT"),
        (TIME + 'env = { "A=B" = "c" }', "is not the name of a variable"),
        (TIME + 'shared = true\nenv = { KEY = "{connection:github}" }', "a shared process serves every user"),
        (TIME + 'shared = true\nargs = ["{user_dir}"]', "a shared process serves every user"),
        (TIME + 'connection = "github"', "connection is for a url"),
        (TIME + 'secret_env = "PATH"', "remove secret_env"),
        (TIME + 'issuer = "https://other.test"', "another issuer"),
        (TIME + 'writable = ["data/users"]', "data/users is among authsrv's own files"),
        (TIME + 'readable = "file"', "file is among authsrv's own files"),
        (TIME + 'readable = ["$HOME/docs"]', "write each one out"),
        (TIME + 'writable = [""]', "is not a path"),
        (TIME + "writable = { a = 1 }", "a dict stands where a string belongs"),
        (TIME + 'unconfined = "perhaps"', "unconfined"),
        (TIME + 'unconfined = true\nwritable = ["/srv"]', "remove unconfined, or readable and writable"),
        (TIME + 'shared = true\nwritable = ["/srv/{user_id}"]', "a shared process serves every user"),
        ('[[upstream]]\nname = "a"\nurl = "https://a.test/"\nwritable = ["/srv"]', "writable is for a command"),
        (TIME + "idle_timeout = 0", "a second or more"),
        (TIME + TIME, "upstream time: its resource has the same path"),
        ("port = 8000\n" + TIME, "remove port"),
        (TIME.replace('time"\nc', '?!"\nc'), "needs a name with letters"),
        (TIME.replace("uvx", "'uvx"), "no closing quotation"),
        ('[[upstream]]\nname = "time"', "give the MCP server's URL, or else a command"),
        ('{"mcpServers": {\n"天气": {"command": "a"} "b"\n\n\n\n}}', "line 2: Missing a comma"),
        ('{"mcpServers": {"a": {"command": "a"}, "a": {}}}', 'Duplicate key "a"'),
        ("{" + '"a": {' * 5000, "nested too deeply"),
        ({"mcpServers": {}}, 'needs "mcpServers"'),
        ({"mcpServers": {"a": {"type": "sse", "url": "https://a.test/sse"}}}, "HTTP+SSE"),
        ({"mcpServers": {"a": {"command": "a", "headers": {"x-key": "k"}}}}, "headers is for a url"),
        ({"mcpServers": {"a": {"comand": "a"}}}, "Did you mean command?"),
    ],
    ids=lambda value: json.dumps(value)[-24:],
)
def test_a_mistake_about_a_command_is_named(read, content, message):
    with pytest.raises(InputError) as raised:
        read(content)

    assert message in str(raised.value)


def test_a_command_is_refused_with_several_workers(read):
    with pytest.raises(InputError, match="needs workers = 1"):
        read(TIME, workers=2)


@pytest.mark.parametrize(
    "argument", [".", "..", "/", "data", "data/users", "~", "link", "--root=.", ".:/projects", "src=.,dst=/a"]
)
def test_an_argument_that_holds_the_data_folder_is_refused(read, tmp_path, monkeypatch, argument):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "link").symlink_to(tmp_path)

    with pytest.raises(InputError, match="with --data-dir"):
        read(TIME + f'args = ["{argument}"]')


def test_a_narrower_folder_is_accepted_unless_it_holds_the_secret_key(read, tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/key").write_text("k" * 40)
    content = TIME + 'args = ["docs", "{user_dir}", "https://api.test/", "docs:/"]'

    assert read(content)
    with pytest.raises(InputError, match="docs/key"):
        read(content, secret_key_file="docs/key")


@pytest.mark.parametrize(
    "path", ["/", "/admin", "/admin/notes", "/token/", "/%74oken", "/.well-known/a", "/scim", "/connect"]
)
async def test_a_path_that_clashes_with_ours_is_refused(world, read, path):
    with pytest.raises(InputError, match="clashes with one of authsrv's own paths"):
        live_file.register(world.instance, read(TIME + f'path = "{path}"'))


async def test_a_restart_adds_what_the_file_needs_and_keeps_what_admins_set(world, read, cli):
    url = f"{ISSUER}/tokens"
    content = TIME + 'path = "/tokens"\nscopes = ["time:read"]\n'
    live_file.register(world.instance, read(content))
    world.manage(resources.change, url, name="Clock", groups=["staff"])

    notes = live_file.register(world.instance, read(content + 'tools = { set = "time:write" }'))

    [stored] = [resource for resource in cli("resource", "list", "--json") if resource["url"] == url]
    assert stored["name"] == "Clock"
    assert stored["groups"] == ["staff"]
    assert list(stored["scopes"]) == ["time:read", "time:write"]
    assert stored["default_scopes"] == ["time:read"]
    assert "has gained time:write" in notes[0]


def test_share_names_a_mistake_before_it_makes_any_data(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    assert "--url: " in cli.fails("share", "--url", "http://mcp.example.com", "--", "true")
    assert "put -- before the command" in cli.fails("share", "npx", "-y", "server")
    assert "no option --prot" in cli.fails("share", "--prot", "80", "--", "true")
    assert "Did you mean http://localhost:3000/mcp?" in cli.fails("share", "localhost:3000/mcp")
    assert "takes no arguments" in cli.fails("share", "http://127.0.0.1:1/mcp", "--env", "A=b")
    assert "needs the variable ABSENT" in cli.fails("share", "--env", "ABSENT", "--", "true")
    assert "with --data-dir" in cli.fails("share", "--data-dir", "new", "--", "server", ".")
    assert not (tmp_path / "new").exists()
