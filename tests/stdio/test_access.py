"""What a confined server may do with the paths that its command names, and how a refusal is explained."""

import asyncio
import logging
import os
import socket
import subprocess
import sys
from pathlib import Path

import nono_py
import pytest

from authsrv.protocol.errors import InputError
from authsrv.proxy.backends.stdio import process
from authsrv.proxy.confinement import confiner, seatbelt
from authsrv.proxy.confinement.spec import Permission, Spec
from tests.support.stdio import Obedient, eventually, install_obedient, is_running, published
from tests.support.world import ISSUER, RESOURCE

DENIED = {"error": "EACCES"}
DONE = {"value": None}


@pytest.fixture
def script(tmp_path, monkeypatch):
    """It lies in app/. authsrv runs in the folder above, which has the data folder too."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(make(tmp_path, "home/.ssh/key").parents[1]))
    return install_obedient(tmp_path / "app")


@pytest.fixture
def obey(bridged, script):
    """Serve the script with these arguments. Return a function that gives a user's session."""

    async def start(*arguments, **options):
        options.setdefault("command", [sys.executable, "-S", str(script), *map(str, arguments)])
        served = await bridged(**options)

        def session(user="alice", **claims):
            return Obedient(served.http, served.url, served.issuer.headers(user, **claims))

        session.served = served
        session.notes = " ".join(served.proxy.upstreams[0].notes)
        return session

    return start


def make(folder, name, content="text"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(content)
    return folder / name


def open_to_read(path):
    return f"open('{path}').close()"


def open_to_write(path):
    return f"open('{path}', 'a').close()"


async def test_each_user_and_organization_has_a_home_which_their_clients_share(obey, tmp_path):
    session = await obey(env={"HOME": "${HOME}"})
    where = "[os.environ['HOME'], os.environ['TMPDIR'], os.getcwd()]"

    home, temporary, cwd = await session().value(where)

    assert home == cwd == f"{tmp_path}/data/homes/mcp/alice"
    assert temporary == f"{tmp_path}/data/tmp/mcp/alice"
    assert (await session(client_id="other").value(where))[0] == home
    assert await session(organization="7").run(f"os.listdir('{home}')") == DENIED
    assert await session("bob").run(f"os.listdir('{home}')") == DENIED


async def test_a_shared_process_has_one_home(obey, tmp_path):
    session = await obey(shared=True)

    assert await session("bob").value("os.environ['HOME']") == f"{tmp_path}/data/homes/mcp/+shared"


@pytest.mark.parametrize("spelling", ["{}", "--root={}", "notes", "/absent,{}", "file://{}"])
async def test_a_folder_that_an_argument_names_is_shared_and_listed(obey, tmp_path, spelling):
    note = make(tmp_path, "notes/old")
    session = await obey(spelling.format(note.parent))

    assert await session().run(open_to_write(note.with_name("new"))) == DONE
    assert await session("bob").value(f"sorted(os.listdir('{note.parent}'))") == ["new", "old"]
    assert await session().run(open_to_read(make(tmp_path, "beside"))) == DENIED
    assert f"All its users can read and change {note.parent}." in session.notes


@pytest.mark.parametrize("journal", ["delete", "wal"])
async def test_a_database_can_be_made_in_a_folder_that_stays_closed(obey, tmp_path, journal):
    session = await obey("--db-path", "~/test.db")
    home = tmp_path / "home"
    connect = f"db = sqlite3.connect('{home}/test.db'); db.execute('PRAGMA journal_mode = {journal}'); "

    await session().value(connect + "db.execute('CREATE TABLE t AS SELECT 7').fetchall()")

    assert await session("bob").value(connect + "db.execute('SELECT * FROM t').fetchall()") == [[7]]
    for beside in (make(home, "test.db.bak"), make(home, "diary"), make(home, "other/test.db")):
        assert await session().run(open_to_read(beside)) == DENIED
        assert await session().run(f"os.rename('{beside}', '{home}/test.db')") == DENIED
        assert await session().run(f"os.unlink('{beside}')") == DENIED
    assert await session().run(open_to_write(home / ".bashrc")) == DENIED
    assert await session().run(f"os.symlink('diary', '{home}/test.db.lock')") == DENIED


async def test_a_data_file_can_be_replaced_by_a_draft(obey, tmp_path):
    file = make(tmp_path, "memory.jsonl")
    session = await obey(env={"MEMORY_FILE_PATH": str(file)})
    assert await session("bob").value(f"open('{file}').read()") == "text"

    await session().value(f"draft = Path('{file}.5f3a.tmp'); draft.write_text('new'); draft.rename('{file}')")

    assert await session("bob").value(f"open('{file}').read()") == "new"


async def test_a_path_with_the_users_id_is_theirs_alone(obey, script):
    (script.parent / "notes").mkdir()
    session = await obey(script.parent / "notes/{user_id}/all.json", env={"LOG": f"{script.parent}/{{user_id}}.log"})
    alices = [script.parent / "notes/alice/all.json", script.parent / "alice.log"]
    assert await session("bob").value("1") == 1

    assert [await session().run(open_to_write(file)) for file in alices] == [DONE, DONE]
    for name in ("bob", "carol"):
        assert [await session(name).run(open_to_read(file)) for file in alices] == [DENIED, DENIED]


@pytest.mark.parametrize("named_by", ["argument", "readable"])
async def test_a_wider_folder_does_not_cover_users_own_places(obey, tmp_path, named_by):
    files = make(tmp_path, "files/common/note").parents[1]
    (files / "users").mkdir()
    own = [files / "users/{user_id}", files / "{user_id}.db"]
    session = await (obey(*own, files) if named_by == "argument" else obey(*own, readable=[str(files)]))
    bobs = [files / "users/bob/note", files / "bob.db", files / "bob.db-wal"]
    assert [await session("bob").run(open_to_write(file)) for file in bobs] == [DONE] * 3
    await session("bob").value(f"[open(f'{files}/bob.db.{{n}}{'x' * 200}.tmp', 'w').close() for n in range(700)]")

    assert [await session().run(open_to_read(file)) for file in bobs] == [DENIED] * 3
    assert await session().run(f"os.listdir('{files}/users')") == DENIED
    assert await session().run(open_to_read(files / "common/note")) == DONE


@pytest.mark.parametrize(
    ("command", "shared"),
    [
        ("server --db ./new.sqlite --out notes notes/todo.txt", ["new.sqlite", "notes", "notes/todo.txt"]),
        ("npx -y @scope/server-filesystem notes", ["notes"]),
        ("uvx --python 3.12 mcp-server-git --repository project", ["project"]),
        ("uv --directory project run main.py {}/notes", ["notes"]),
        ("python project/main.py project/notes", ["project/notes"]),
        ("server sqlite:///new.db", ["new.db"]),
        ("uvx --from ./project server", []),
        ("npx -y ./project", []),
        ("go run ./project", []),
        ("timeout 1h node project", []),
        ("npx dotenv-cli -- node project", []),
        ("sh -c 'cd project && pip install -r requirements.txt && python main.py'", []),
        ("server --executable-path browser.AppImage --key=id_ed25519 -c config.json --ca notes/todo.txt", []),
        # A package in either folder would be imported in place of a module.
        ("python project/main.py project/main project/json", []),
    ],
)
def test_only_data_is_shared_for_writing(read, tmp_path, command, shared):
    for name in ("main.py", "requirements.txt", "main/a.txt", "json/a.txt", "notes/a.txt"):
        make(tmp_path, f"project/{name}")
    for name in ("notes/todo.txt", "browser.AppImage", "id_ed25519", "config.json"):
        make(tmp_path, name)
    not_folders = {"BASE_PATH": "/", "PREFIX": "/var", "MODE": "notes"}

    [upstream] = read({"mcpServers": {"a": {"command": command.format(tmp_path), "env": not_folders}}})

    assert upstream.confinement.shared == [str(tmp_path / name) for name in shared]


def test_no_folder_opens_our_own_packages_the_devices_or_our_variables(read, tmp_path, monkeypatch):
    package = make(tmp_path, "opt/packages/library/module.py")
    make(tmp_path, "opt/packages/library-1.dist-info/METADATA")
    variables = make(tmp_path, "opt/app/.env", "# A comment.\n" * 1000 + "AUTHSRV_SECRET_KEY=k")
    monkeypatch.syspath_prepend(package.parents[1])
    entry = {"command": "server", "writable": ["/"], "env": {"PYTHONPATH": str(variables.parent)}}

    [upstream] = read({"mcpServers": {"a": entry}})

    asked = (package, variables, "/dev/vda", "/proc/1/cmdline", tmp_path / "opt/other", tmp_path / "authsrv.toml")
    assert [upstream.confinement.access_to(str(path)) for path in asked] == ["read", None, None, None, "full", None]


async def test_readable_makes_a_named_folder_read_only(obey, tmp_path):
    manual = make(tmp_path, "manuals/first")
    session = await obey(manual.parent, readable=[str(manual.parent)])

    assert [await session().run(use(manual)) for use in (open_to_read, open_to_write)] == [DONE, DENIED]


async def test_code_that_a_user_saves_does_not_lock_a_shared_folder_for_the_others(obey, script):
    notes = make(script.parent, "notes/old.txt").parent
    session = await obey(notes)
    await session().value(open_to_write(notes / "example.py"))

    assert await session("bob").run(open_to_write(notes / "new.txt")) == DONE


async def test_a_built_script_can_read_its_project(obey, tmp_path):
    project = make(tmp_path, "project/package.json").parent
    session = await obey(command=[sys.executable, str(install_obedient(project / "build"))])

    assert await session().run(open_to_read(make(project, ".env", "API_KEY=k"))) == DONE
    assert await session().run(open_to_write(project / "package.json")) == DENIED


async def test_what_readable_names_in_the_operators_home_is_found_in_each_users(obey, tmp_path):
    make(tmp_path, "home/.config/server/settings.json")
    session = await obey(readable=["~/.config/server"], env={"HOME": os.environ["HOME"]})

    assert await session().value("(Path.home() / '.config/server/settings.json').read_text()") == "text"
    assert "It is not given your HOME" in session.notes


async def test_java_is_told_of_its_home_and_temporary_folder(obey, tmp_path):
    options = await (await obey("java"))().value("os.environ['JAVA_TOOL_OPTIONS']")

    assert f'"-Djava.io.tmpdir={tmp_path}/data/tmp/mcp/alice"' in options


@pytest.mark.parametrize("cause", ["exit", "stop"])
async def test_a_process_that_leaves_the_group_ends_with_the_server(obey, monkeypatch, cause):
    session = await obey()
    monkeypatch.setattr(process, "GRACE", 2)
    stubborn = "['sh', '-c', 'trap \"\" TERM; echo; exec sleep 99'], start_new_session=True, stdout=subprocess.PIPE"
    runaway = await session().value(f"p = subprocess.Popen({stubborn}); p.stdout.readline(); p.pid")

    if cause == "exit":
        await session().try_call("run", code="os._exit(1)")
    else:
        await session().value("import threading; threading.Timer(99, print).start(); signal.signal(15, signal.SIG_IGN)")
        await session.served.proxy.aclose()

    await eventually(lambda: not is_running(runaway))


async def test_on_an_older_kernel_a_process_cannot_kill_its_supervisor(obey, monkeypatch):
    monkeypatch.setattr(confiner, "landlock_version", lambda: 3)
    session = await obey()

    assert await session().run("os.killpg(0, signal.SIGKILL)") == {"error": "EPERM"}
    assert await session().run("os.killpg(0, signal.SIGCONT)") == DONE


async def test_a_users_credential_is_never_taken_for_a_path(obey, tmp_path):
    session = await obey(env={"TOKEN": "{connection:crm}"})
    session.served.issuer.connect("alice", "crm", str(tmp_path / "home/.ssh"))

    assert await session().run(open_to_read(tmp_path / "home/.ssh/key")) == DENIED


@pytest.mark.parametrize("named_by", ["argument", "writable"])
async def test_a_script_and_its_folder_are_never_written(obey, script, named_by):
    helper = make(script.parent, "lib/helper.py")
    named = [str(script), str(script.parent)]
    session = await (obey(*named, helper.parent) if named_by == "argument" else obey(writable=named))

    for file in (script, helper, script.with_name("json.py")):
        assert await session().run(open_to_write(file)) == DENIED
    assert await session().run(open_to_read(helper)) == DONE
    assert f"It can only read {script.parent}, which belongs to a program" in session.notes


async def test_data_beside_a_script_can_be_named(obey, script):
    note = make(script.parent, "notes/old.txt")
    session = await obey(note.parent, script.with_name("state.json"))

    assert await session().run(open_to_write(note.with_name("new"))) == DONE
    assert await session().run(open_to_write(script.with_name("state.json"))) == DONE


async def test_a_shared_folder_does_not_cover_what_another_server_runs_or_is_set_up_by(obey, script, tmp_path):
    files = [make(tmp_path, f"work/{name}") for name in ("tool/server.js", "ca.pem", "bin/tool", "docs/note")]
    session = await obey(tmp_path / "work")
    ours = {"issuer": ISSUER, "resource": RESOURCE, "command": [sys.executable, "-S", str(script), f"{tmp_path}/work"]}
    other = {"issuer": ISSUER, "resource": f"{RESOURCE}2", "command": ["node", str(files[0])], "unconfined": True}
    other["env"] = {"SSL_CERT_FILE": str(files[1]), "PATH": str(files[2].parent)}
    session.served.proxy.replace_upstreams([ours | {"secret_env": "SECRET"}, other])

    assert [await session().run(open_to_write(file)) for file in files] == [DENIED, DENIED, DENIED, DONE]
    assert await session().run(f"os.rename('{tmp_path}/work/tool', '{tmp_path}/work/docs/tool')") == DENIED
    assert await session().value(f"len(os.listdir('{tmp_path}/work'))") == 4
    assert "nothing can be added to the folders on the way" in str(session.served.proxy.upstreams[0].notes)


async def test_a_script_beside_the_data_folder_imports_its_neighbours(obey, tmp_path):
    install_obedient(tmp_path)
    make(tmp_path, "server.py", "import obedient_stdio; obedient_stdio.main()")
    private = [make(tmp_path, name, "AUTHSRV_SECRET_KEY=k") for name in ("data/secret.key", ".env")]
    old_backup = tmp_path / "monday"
    old_backup.write_bytes((Path(__file__).parents[1] / "releases/0.2.0/backup.gz").read_bytes())
    session = await obey(command=[sys.executable, "server.py"])

    assert "data" in await session().value("os.listdir('.')")
    assert await session().run("os.listdir('data')") == DENIED
    assert await session().run("os.open('data', os.O_RDONLY, dir_fd=os.open('.', os.O_DIRECTORY))") == DENIED
    assert [await session().run(open_to_read(file)) for file in (*private, old_backup)] == [DENIED] * 3


async def test_a_script_in_the_operators_home_opens_only_the_code_there(obey, tmp_path):
    home = tmp_path / "home"
    install_obedient(home)
    make(home, "server.py", "import obedient_stdio; obedient_stdio.main()")
    personal = [home / ".ssh/key", make(home, "diary"), make(home, "src/other/main.py")]
    session = await obey(command=[sys.executable, "~/server.py"])

    assert [await session().run(open_to_read(file)) for file in personal] == [DENIED] * 3


async def test_an_argument_that_names_the_operators_home_leaves_out_its_hidden_files(obey, tmp_path):
    home = tmp_path / "home"
    letter = make(home, "Documents/letter")
    session = await obey("~")

    assert await session().run(open_to_write(letter)) == DONE
    assert await session().run(open_to_read(home / ".ssh/key")) == DENIED
    assert await session().run(open_to_write(home / ".bashrc")) == DENIED


async def test_readable_and_writable_widen_it_but_never_to_our_files(obey, tmp_path):
    key = make(tmp_path, "data/secret.key")
    manual = make(tmp_path, "manuals/first")
    settings = make(tmp_path, "out/settings.yaml")
    session = await obey(settings, readable=["/"], writable=[str(tmp_path), str(settings)])
    bobs = await session("bob").value("p = Path.home() / 'note'; p.touch(); p")

    assert await session().run(open_to_write(manual)) == DONE
    assert await session().run(open_to_write(settings)) == DONE
    assert await session().run(open_to_read(__file__)) == DONE
    assert await session().run(open_to_write(__file__)) == DENIED
    assert await session().run(open_to_read(key)) == DENIED
    assert await session().run(open_to_read(bobs)) == DENIED
    assert await session().run(f"os.listdir('{key.parent}')") == DENIED
    assert await session().run(f"os.rename('{key.parent}', '{manual.parent}/data')") == DENIED
    assert await session().run(open_to_read(f"/proc/{os.getpid()}/environ")) == DENIED


async def test_a_child_keeps_no_capability_but_to_pass_over_the_modes_of_files(obey):
    session = await obey()

    status = await session().value("Path('/proc/self/status').read_text()")

    permitted = status.partition("CapPrm:")[2].split()[0]
    assert int(permitted, 16) == (2 if os.geteuid() == 0 else 0)


async def test_a_link_that_a_user_leaves_in_a_shared_folder_opens_nothing_at_the_next_start(obey, tmp_path):
    inner = make(tmp_path, "work/out/report").parent
    session = await obey(inner.parent, inner)
    await session().value(f"shutil.rmtree('{inner}'); os.symlink('{tmp_path}/home/.ssh', '{inner}')")

    assert await session("bob").run(open_to_read(tmp_path / "home/.ssh/key")) == DENIED


async def test_a_long_chain_of_links_stops_neither_a_start_nor_an_answer(obey, tmp_path):
    inner = make(tmp_path, "work/0/report").parent
    session = await obey(inner.parent, inner)
    chain = f"[os.symlink(str(n + 1), f'{inner.parent}/{{n}}') for n in range(3000)]"
    await session().value(f"shutil.rmtree('{inner}'); {chain}")

    assert await session("bob").run(f"print('Permission denied: {inner}', file=sys.stderr)") == DONE


async def test_a_link_that_a_user_leaves_in_their_home_is_not_written_through(obey, script, tmp_path):
    make(tmp_path, "home/.config/uv/uv.toml", "offline = true")
    target = make(tmp_path, "elsewhere/uv/uv.toml")
    session = await obey("uvx")
    await session().value(f"shutil.rmtree('.config'); os.symlink('{target.parents[1]}', '.config')")

    await session(client_id="other").open()

    assert target.read_text() == "text"


@pytest.mark.parametrize("landlock_version", [3, None])
async def test_only_writable_opens_a_socket(obey, stack, monkeypatch, tmp_path_factory, landlock_version):
    if landlock_version:
        monkeypatch.setattr(confiner, "landlock_version", lambda: landlock_version)
    path = tmp_path_factory.mktemp("s") / "s"
    listener = stack.enter_context(socket.socket(socket.AF_UNIX))
    listener.bind(str(path))
    listener.listen()
    connect = f"socket.socket(socket.AF_UNIX).connect('{path}')"

    by_argument = await obey(path, path.parent)
    assert await by_argument().run(connect) == DENIED
    assert f"It cannot use the socket or device {path}, unless writable names it" in by_argument.notes
    by_option = await obey(writable=str(path))
    assert await by_option().run(connect) == DONE
    assert ("opens all of them" in by_option.notes) == (confiner.landlock_version() < 9)


async def test_a_process_cannot_answer_in_place_of_its_supervisor(obey):
    session = await obey()
    new_listener = "c('syscall', {'x86_64': 317, 'aarch64': 277}[os.uname().machine], 1, 8, None)"

    assert await session().run(new_listener) == {"error": "EPERM"}


async def test_a_signal_to_the_logged_process_reaches_the_server(obey):
    session = await obey()
    server, supervisor = await session().value("[os.getpid(), os.getppid()]")

    subprocess.run(["sh", "-c", f"kill {supervisor}"], check=True)

    await eventually(lambda: not is_running(server) and not is_running(supervisor))


async def test_a_server_that_is_killed_is_reported_so(obey):
    session = await obey()

    answer = await session().try_call("run", code="os.abort()")

    assert "was ended by a signal (Aborted)" in answer["error"]["message"]


async def test_two_processes_of_one_user_do_not_start_at_once(obey, script):
    installing = "mkdir installing || touch clashed; sleep 0.3; rmdir installing"
    session = await obey(command=["sh", "-c", f"{installing}; exec {sys.executable} -S {script}"])

    homes = await asyncio.gather(*(session(client_id=client).value("os.listdir('.')") for client in "ab"))

    assert ["clashed" in home for home in homes] == [False, False]


@pytest.mark.parametrize(
    ("printed", "remedy"),
    [
        ("PermissionError: [Errno 13] Permission denied: '/srv/a b'", "denied /srv/a b. If all its users should have"),
        ("Error: EACCES: permission denied, mkdir '/var/cache/x'", "denied /var/cache/x. If all"),
        ("/usr/bin/cat: /var/log/x: Permission denied", "denied /var/log/x. If all"),
        ("error: failed to read `/srv/x`\\n  Caused by: Permission denied (os error 13)", "denied /srv/x. If all"),
        ("open /etc/passwd: permission denied", "It may not change /etc/passwd"),
        ("EACCES: permission denied, open '../bob/note'", "/data/homes/mcp/bob/note, which is authsrv's own or"),
        ("Error: EACCES: permission denied, uv_resident_set_memory", "Adding /proc to readable"),
        ("error: failed to create directory `{app}/.venv`: Permission denied", "Install it first"),
        ("sh: 1: {app}/../other/index.js: Permission denied", "/other to readable"),
        ("Error: ENOENT: no such file or directory, open '.ssh/key'", "Its home is its own, and lacks"),
        ("Permission denied: '{app}/cache.db'", "Have it keep its data in {user_dir}"),
    ],
)
async def test_a_denied_path_on_stderr_is_reported_with_its_remedy(obey, script, printed, remedy):
    session = await obey()
    reports = []
    session.served.proxy.guards[0].link.reporter.report_upstream_failure = lambda _, failure: reports.append(failure)
    printed = printed.replace("{app}", str(script.parent))

    await session().value("print('Permission denied: ./own', file=sys.stderr)")
    await session().value(f'print("{printed}", file=sys.stderr)')

    await eventually(lambda: reports)
    assert remedy in reports[0].remedy


async def test_a_denied_path_in_a_tools_result_accepts_reportso(bridged):
    served = await bridged(command=published("memory"))
    reports = []
    served.proxy.guards[0].link.reporter.report_upstream_failure = lambda _, failure: reports.append(failure)

    await (await served.session()).try_call("create_entities", entities=[])

    [report] = reports
    assert "server-memory/dist/memory.jsonl" in report.remedy
    assert "Have it keep its data in {user_dir}" in report.remedy
    assert report.detail == ""


async def test_a_start_that_fails_on_a_path_names_it_to_the_operator_alone(obey, tmp_path, caplog):
    caplog.set_level(logging.INFO, "authsrv.proxy")
    hidden = make(tmp_path, "elsewhere/settings")
    session = await obey(command=[sys.executable, "-c", open_to_read(hidden)])

    response = await session().open()

    assert str(hidden) not in response.text
    assert (
        f"as it started. It was denied {hidden}. If all its users should have that, add it to readable" in caplog.text
    )


async def test_where_the_system_cannot_confine_only_an_unconfined_command_is_served(obey, monkeypatch):
    without_landlock = "import landlockpy; landlockpy.abi_version = lambda: 2; from authsrv"
    monkeypatch.setattr(confiner, "_START_LAUNCHER", confiner._START_LAUNCHER.replace("from authsrv", without_landlock))
    monkeypatch.setattr(confiner, "landlock_version", confiner.landlock_version.__wrapped__)

    with pytest.raises(InputError, match=r"has version 2 of Landlock, and version 3 is needed.*give --unconfined"):
        await obey()
    session = await obey(unconfined=True)

    assert await session().value("os.environ['HOME']") == os.environ["HOME"]
    assert "It is not confined" in session.notes


def test_the_rules_for_macos_are_well_formed():
    """Only their syntax can be tried here: nono checks it on any system."""
    odd = '/Users/Zoë/a "b" (c)\\'
    permissions = [Permission("/", "read", [odd]), Permission("/srv", "full", ["/srv/app/data"])]
    permissions.append(Permission("/files", "read", ["/files/{user_id}.db"]))
    rules = list(seatbelt.rules(Spec([], {}, "/", 0, permissions, data_files=[f"{odd}/a.db"], listable=[odd])))

    for rule in rules:
        nono_py.CapabilitySet().platform_rule(rule)
    assert '(allow file-write* (require-all (subpath "/srv") (require-not (subpath "/srv/app/data"))))' in rules
    assert '(require-not (regex "^/files/[^/]+\\\\.db"))' in " ".join(rules)
    assert '(deny file-write-unlink (literal "/srv/app"))' in rules
