"""Published servers, and the ways in which people install them, under confinement."""

import asyncio
import base64
import hashlib
import io
import json
import re
import shlex
import shutil
import socketserver
import subprocess
import sys
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest

from tests.support.processes import NODE_DIR, ROOT, mcp1_python, node, stop, wait_until, web_host
from tests.support.stdio import Obedient, Session, install_obedient, published, token_of

OUR_BIN = Path(sys.executable).parent
MEMORY = "@modelcontextprotocol/server-memory"


@pytest.fixture
def home(live, tmp_path_factory):
    """The operator's. It is read-only to every confined process, as under the manual's systemd unit."""
    folder = tmp_path_factory.mktemp("home")
    live.env["HOME"] = str(folder)
    return folder


@pytest.fixture
def serve(live, http):
    """Serve this `mcpServers` file. Return a function that opens a user's session with one of its servers."""
    live.add_user("alice")
    live.add_user("bob")

    def start(servers, **settings):
        (live.folder / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
        live.serve("--proxy", "mcp.json", **settings)

        async def session(server, user="alice", kind=Session):
            url = f"{live.issuer}/{server}/mcp"
            opened = kind(http(), url, await token_of(live, http, url, user))
            assert (await opened.open()).status_code == 200, live.logs[live.port].read_text()
            return opened

        return session

    return start


def needs(program):
    return shutil.which(program) or pytest.skip(f"needs {program}")


def npm_tarball(name):
    """The installed package, with all that it depends on bundled, so that a registry needs no other."""
    packed = io.BytesIO()
    manifest = json.loads((NODE_DIR / "node_modules" / name / "package.json").read_text())
    manifest["bundleDependencies"] = list(manifest["dependencies"])
    bundled = list(manifest["dependencies"])
    with tarfile.open(fileobj=packed, mode="w") as tarball:
        tarball.add(NODE_DIR / "node_modules" / name / "dist", "package/dist")
        for package in bundled:
            folder = NODE_DIR / "node_modules" / package
            tarball.add(folder, f"package/node_modules/{package}", filter=_without_sources)
            for file in (folder / "package.json", *folder.glob("node_modules/*/package.json")):
                wanted = json.loads(file.read_text()).get("dependencies", {})
                bundled += [one for one in wanted if one not in bundled and (NODE_DIR / "node_modules" / one).exists()]
        content = json.dumps(manifest).encode()
        entry = tarfile.TarInfo("package/package.json")
        entry.size = len(content)
        tarball.addfile(entry, io.BytesIO(content))
    return manifest, packed.getvalue()


def _without_sources(entry):
    return None if entry.name.endswith((".map", "ts", ".md")) and entry.isfile() else entry


def with_credential(expected, body, content_type):
    def answer(request):
        is_known = request.headers["authorization"] == expected
        request.reply(200, body, content_type) if is_known else request.reply(401)

    return answer


@pytest.fixture
def npm_registry(live, home):
    """A company's own, with its own certificate authority and a token, as the operator's ~/.npmrc says."""
    needs("npx")
    registry = live.enter_context(web_host(home, "127.0.0.1"))
    manifest, tarball = npm_tarball(MEMORY)
    integrity = "sha512-" + base64.b64encode(hashlib.sha512(tarball).digest()).decode()
    manifest["dist"] = {"tarball": f"{registry.url}/memory.tgz", "integrity": integrity}
    listing = {
        "name": MEMORY,
        "dist-tags": {"latest": manifest["version"]},
        "versions": {manifest["version"]: manifest},
    }
    for path, body in ((f"/{MEMORY.replace('/', '%2f')}", json.dumps(listing).encode()), ("/memory.tgz", tarball)):
        registry.answers[path] = with_credential("Bearer company-token", body, None)
    (home / ".npmrc").write_text(
        f"registry={registry.url}/\ncafile=~/{registry.ca_file.name}\ncache={home}/cache\n"
        f"//127.0.0.1:{registry.port}/:_authToken=company-token\n//publish.test/:_authToken=personal-token\n"
        "audit=false\nupdate-notifier=false\n"
    )
    live.env["PATH"] = f"{Path(node()).parent}:{live.env['PATH']}"
    return registry


async def remember(session, name):
    await session.call("create_entities", entities=[{"name": name, "entityType": "", "observations": []}])


async def remembered(session):
    return [entity["name"] for entity in (await session.call("read_graph"))["entities"]]


async def test_two_users_memories_are_apart_and_come_back_from_a_backup(live, serve, npm_registry, tmp_path_factory):
    servers = {"memory": {"command": "npx", "args": ["-y", MEMORY]}}
    session = serve(servers)
    # Each session is another client's, so Alice's two are first starts in one home.
    alice, alice_again, bob = await asyncio.gather(session("memory"), session("memory"), session("memory", "bob"))
    await remember(alice, "a")
    await remember(bob, "b")
    assert [await remembered(one) for one in (alice_again, bob)] == [["a"], ["b"]]
    data = Path(live.database["data_dir"])
    homes = [Path(path) for row in live.cli("folder", "list", "--json") for path in row["paths"]]
    assert ["personal-token" in (home / ".npmrc").read_text() for home in homes] == [False, False]

    assert re.search(r"files \(.* MB\) in 2 folders of users", live.cli("backup", "backup"))
    stop(live.processes[live.port])
    moved = tmp_path_factory.mktemp("moved")
    key = live.database.get("secret_key") or (data / "secret.key").read_text().strip()
    live.database = {"data_dir": moved, "secret_key": key}
    live.env |= {"AUTHSRV_DATA_DIR": str(moved), "AUTHSRV_SECRET_KEY": key, "AUTHSRV_DATABASE_URL": ""}
    assert [(home / ".npm/_cacache").is_dir() for home in homes] == [True, True]
    shutil.rmtree(data / "homes")
    assert "in 2 folders of users" in live.cli("restore", "backup")
    assert list(moved.glob("homes/*/*/.npm/_cacache")) == []
    for package in moved.glob("homes/*/*/.npm/_npx"):  # As npx does when there is a new release.
        shutil.rmtree(package)
    session = serve(servers, port=live.port)

    assert [await remembered(await session("memory", name)) for name in ("alice", "bob")] == [["a"], ["b"]]


async def test_published_servers_run_from_an_untouched_file(live, serve, home):
    repository = home / "project"
    subprocess.run([needs("git"), "init", "-q", repository], check=True)
    (home / "Desktop").mkdir()
    sqlite = Path(mcp1_python()).with_name("mcp-server-sqlite")
    live.env["PATH"] = f"{OUR_BIN}:{live.env['PATH']}"
    session = serve(
        {
            "files": {"command": node(), "args": [*published("filesystem")[1:], f"{home}/Desktop", str(repository)]},
            "everything": {"command": node(), "args": published("everything")[1:]},
            "git": {"command": "python", "args": ["-m", "mcp_server_git", "--repository", str(repository)]},
            "time": {"command": "mcp-server-time"},
            "sqlite": {"command": str(sqlite), "args": ["--db-path", "~/test.db"]},
            "memory": {"command": published("memory"), "env": {"MEMORY_FILE_PATH": f"{home}/memory.jsonl"}},
        }
    )
    in_repository = {"repo_path": str(repository)}
    entities = [{"name": "Zoë", "entityType": "", "observations": []}]
    steps = [
        ("files", "write_file", {"path": f"{repository}/a.txt", "content": "a"}, "Successfully wrote"),
        ("everything", "echo", {"message": "hello"}, "Echo: hello"),
        ("git", "git_add", in_repository | {"files": ["a.txt"]}, "staged"),
        ("git", "git_commit", in_repository | {"message": "Add a"}, "committed successfully"),
        ("time", "get_current_time", {"timezone": "Asia/Tokyo"}, "+09:00"),
        ("sqlite", "create_table", {"query": "CREATE TABLE t AS SELECT 7 AS n"}, "created"),
        ("sqlite", "read_query", {"query": "SELECT n FROM t"}, "[{'n': 7}]"),
        ("memory", "create_entities", {"entities": entities}, "Zoë"),
        ("memory", "read_graph", {}, "Zoë"),
    ]
    sessions = {server: await session(server) for server in dict.fromkeys(step[0] for step in steps)}

    for server, tool, arguments, expected in steps:
        assert expected in (await sessions[server].try_call(tool, **arguments))["result"]["content"][0]["text"]
    assert f"/sqlite/mcp: All its users can read and change {home}/test.db." in live.logs[live.port].read_text()


def wheel():
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.write(ROOT / "tests/servers/obedient_stdio.py", "obedient_stdio.py")
        for name, content in {
            "METADATA": "Metadata-Version: 2.1\nName: obedient\nVersion: 1\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "entry_points.txt": "[console_scripts]\nobedient = obedient_stdio:main\n",
            "RECORD": "",
        }.items():
            archive.writestr(f"obedient-1.dist-info/{name}", content)
    return packed.getvalue()


async def test_uvx_installs_from_a_companys_index(live, serve, home):
    index = live.enter_context(web_host(home, "127.0.0.1"))
    name = "obedient-1-py3-none-any.whl"
    credential = "Basic " + base64.b64encode(b"team:password").decode()
    index.answers["/simple/obedient/"] = with_credential(credential, f'<a href="/{name}">a</a>'.encode(), "text/html")
    index.answers[f"/{name}"] = with_credential(credential, wheel(), "application/zip")
    (home / ".config/uv").mkdir(parents=True)
    url = index.url.replace("//", "//team:password@")
    (home / ".config/uv/uv.toml").write_text(
        f'cache-dir = "{home}/cache"\npython-downloads = "never"\n[[index]]\nurl = "{url}/simple"\ndefault = true\n'
    )
    live.env |= {"PATH": f"{OUR_BIN}:{live.env['PATH']}", "SSL_CERT_FILE": str(index.ca_file)}
    script = install_obedient(live.folder / "app")
    session = serve({"uvx": {"command": "uvx obedient"}, "plain": {"command": [sys.executable, str(script)]}})

    first, second = await asyncio.gather(*(session("uvx", kind=Obedient) for _ in range(2)))

    for one in (first, second):
        assert "/homes/uvx+mcp/" in await one.value("sys.argv[0]")
    assert await (await session("plain", kind=Obedient)).value("os.listdir(Path.home())") == []


def executable(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    path.chmod(0o755)


async def test_programs_run_from_nvm_pyenv_pipx_and_virtual_environments(live, serve, home):
    """Each is laid out as its tool lays it out. Nothing else of the home can be read."""
    nvm = home / ".nvm/versions/node/v24.0.0"
    (nvm / "bin").mkdir(parents=True)
    shutil.copy(node(), nvm / "bin/node")
    executable(nvm / "lib/node_modules/everything/cli.js", "#!/usr/bin/env node\nrequire('./start.js')")
    relay = "require('child_process').spawn('python3', [__dirname + '/obedient_stdio.py'], {stdio: 'inherit'})"
    install_obedient(nvm / "lib/node_modules/everything").with_name("start.js").write_text(relay)
    (nvm / "bin/from-npm").symlink_to("../lib/node_modules/everything/cli.js")

    pyenv = home / ".pyenv"
    executable(pyenv / "shims/python3", f'#!/usr/bin/env bash\nexec "{pyenv}/libexec/pyenv" "$@"')
    executable(pyenv / "libexec/pyenv", f'#!/usr/bin/env bash\nexec "{pyenv}/versions/3/bin/python" "$@"')
    pipx = home / ".local/share/pipx/venvs/obedient"
    project = home / "project"
    for environment in (pyenv / "versions/3", pipx, project / ".venv"):
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    install_obedient(next(pipx.glob("lib/*/site-packages")))
    executable(pipx / "bin/from-pipx", f"#!{pipx}/bin/python\nimport obedient_stdio\nobedient_stdio.main()")
    (home / ".local/bin").mkdir()
    (home / ".local/bin/from-pipx").symlink_to(pipx / "bin/from-pipx")
    install_obedient(project / "src")
    (next(project.glob(".venv/lib/*/site-packages")) / "editable.pth").write_text(f"{project}/src\n")
    personal = [home / name for name in (".local/share/keyring", ".nvm/token", "project/notes.txt")]
    for file in personal:
        file.write_text("secret")
    live.env["PATH"] = f"{nvm}/bin:{pyenv}/shims:{home}/.local/bin:{OUR_BIN}:/usr/bin:/bin"
    servers = {
        "nvm": {"command": "from-npm"},
        "pyenv": {"command": "python3", "args": [str(install_obedient(live.folder / "app"))]},
        "pipx": {"command": "from-pipx"},
        "venv": {"command": f"{project}/.venv/bin/python", "args": ["-m", "obedient_stdio"]},
    }
    session = serve(servers)

    for server in servers:
        opened = await session(server, kind=Obedient)
        assert await opened.run("open(sys.argv[0], 'a')") == {"error": "EACCES"}
        assert [await opened.run(f"open('{file}')") for file in personal] == [{"error": "EACCES"}] * 3


class DockerDaemon(BaseHTTPRequestHandler):
    """It notes the container that it is asked for, and then fails."""

    def do_GET(self):
        self.send_response(200)
        self.send_header("Api-Version", "1.44")
        self.end_headers()

    def do_POST(self):
        self.server.containers.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        self.send_error(500)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("names_socket", [True, False])
async def test_the_manuals_docker_command_reaches_the_daemon(live, http, tmp_path_factory, names_socket):
    needs("docker")
    path = str(tmp_path_factory.mktemp("s") / "docker.sock")
    daemon = live.enter_context(socketserver.ThreadingUnixStreamServer(path, DockerDaemon))
    daemon.containers = []
    threading.Thread(target=daemon.serve_forever, args=(0.01,), daemon=True).start()
    live.callback(daemon.shutdown)
    manual = (ROOT / "docs/confinement.md").read_text().replace("\\\n", "")
    option, _, *rest = shlex.split(re.search(r"^authsrv share (.*docker run.*)", manual, re.M)[1])
    live.add_user("alice")
    url = live.share("--env", f"DOCKER_HOST=unix://{path}", *([option, path] if names_socket else []), *rest)

    await Session(http(), url, await token_of(live, http, url)).open()

    if names_socket:
        wait_until(lambda: len(daemon.containers) == 2, "a container for learning the tools, and one for alice")
        for_learning, for_alice = sorted(container["HostConfig"]["Binds"][0] for container in daemon.containers)
        assert re.fullmatch(r".*/users/mcp/0+\+\w+:/projects", for_learning)
        assert re.fullmatch(r".*/users/mcp/\w+:/projects", for_alice)
    else:
        remedy = f"It was denied {path}. If all its users should have that socket or device, add it to writable."
        wait_until(lambda: remedy in str(live.cli("attempt", "list", "--json")), "the timeline")
        assert daemon.containers == []
