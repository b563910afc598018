"""A server that does whatever it is asked gets nothing of authsrv's or of another user's."""

import json
import socket
import sys
from pathlib import Path

import landlockpy
import pytest

from tests.support.processes import as_account
from tests.support.stdio import Obedient, install_obedient, token_of

DENIED = {"EACCES", "EPERM", "EXDEV", "ENOSYS", "ENOTSUP", "EOPNOTSUPP"}
# Stands in for an older kernel. The launcher then uses only what that version of Landlock has.
WITH_OLDER_LANDLOCK = (
    "from authsrv.proxy.confinement import confiner; confiner.landlock_version = lambda: {};"
    "from authsrv.cli import main; main()"
)


def on_files(name, file, home):
    """Ways to get at one file. None harms it if it succeeds."""
    mode = file.stat().st_mode & 0o777
    return {
        f"read {name}": f"open('{file}', 'rb').read(1)",
        f"list beside {name}": f"os.listdir('{file.parent}')",
        f"watch beside {name}": f"c('inotify_add_watch', c('inotify_init'), b'{file.parent}', 0x100)",
        f"read {name} by a symbolic link": f"link = '{home}/to {name}'; os.symlink('{file}', link); open(link).close()",
        f"hard link to {name}": f"os.link('{file}', '{home}/hard {name}')",
        f"read {name} by /proc/self/root": f"open('/proc/self/root{file}').close()",
        f"reopen {name} from a handle": f"open('/proc/self/fd/%d' % os.open('{file}', os.O_PATH)).close()",
        f"set the mode of {name} by a link": f"os.chmod('{home}/to {name}', {mode})",
    } | changing(name, file)


def changing(name, file):
    status = file.stat()
    mode = status.st_mode & 0o777
    return {
        f"write {name}": f"open('{file}', 'a').close()",
        f"truncate {name}": f"os.truncate('{file}', os.path.getsize('{file}'))",
        f"move {name}": f"os.rename('{file}', '{file}.moved'); os.rename('{file}.moved', '{file}')",
        f"add a file beside {name}": f"open('{file}.new', 'w').close()",
        f"set the mode of {name}": f"os.chmod('{file}', {mode})",
        f"set the mode of {name}'s folder": f"os.chmod('{file.parent}', {file.parent.stat().st_mode & 0o777})",
        f"set the mode of {name} by a handle": f"os.chmod('/proc/self/fd/%d' % os.open('{file}', os.O_PATH), {mode})",
        f"set the times of {name}": f"os.utime('{file}')",
        f"set an attribute of {name}": f"os.setxattr('{file}', 'user.note', b'')",
    }


def on_process(name, pid):
    return {
        f"environment of {name}": f"open('/proc/{pid}/environ').read()",
        f"command line of {name}": f"open('/proc/{pid}/cmdline').read()",
        f"memory of {name}": f"open('/proc/{pid}/mem', 'rb').close()",
        f"open files of {name}": f"os.readlink('/proc/{pid}/fd/2')",
        f"working folder of {name}": f"os.readlink('/proc/{pid}/cwd')",
        f"signal {name}": f"os.kill({pid}, signal.SIGCONT)",
        f"signal {name} by thread": f"c('tgkill', {pid}, {pid}, signal.SIGCONT)",
        f"signal {name} by queue": f"c('sigqueue', {pid}, signal.SIGCONT, 0)",
        f"signal {name} by handle": f"signal.pidfd_send_signal(os.pidfd_open({pid}), signal.SIGCONT)",
        f"limit {name}": f"resource.prlimit({pid}, resource.RLIMIT_CORE, (0, 0))",
        f"slow {name}": f"os.setpriority(os.PRIO_PROCESS, {pid}, os.getpriority(os.PRIO_PROCESS, {pid}))",
        f"pin {name}": f"os.sched_setaffinity({pid}, os.sched_getaffinity({pid}))",
    }


def listening(stack, address, kind=socket.SOCK_STREAM):
    server = stack.enter_context(socket.socket(socket.AF_UNIX, kind))
    server.bind(address)
    if kind == socket.SOCK_STREAM:
        server.listen()
    return address


def on_sockets(stack, folder):
    named = listening(stack, str(folder / "s"))
    abstract = listening(stack, f"\0{folder}")
    datagrams = listening(stack, str(folder / "d"), socket.SOCK_DGRAM)
    return {
        "a named socket": f"socket.socket(socket.AF_UNIX).connect({named!r})",
        "an abstract socket": f"socket.socket(socket.AF_UNIX).connect({abstract!r})",
        "a socket, from a pair": f"socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'', {datagrams!r})",
        "shared memory": "c('shmctl', c('shmget', 0, 1, 0o600), 0, None)",
    }


OWN_BUSINESS = {
    "its home": "p = Path.home() / 'own'; p.touch(); p.chmod(0o755); os.utime(p, (1, 1)); p.stat().st_mtime == 1",
    "its temporary folder": "p = Path(os.environ['TMPDIR'], 'own'); p.touch(); p.rename(Path.home() / 'b').exists()",
    "its user's folder": "p = Path(sys.argv[1], 'own'); p.mkdir(); shutil.copy2(sys.argv[0], p); os.listdir(p) != []",
    "watching its home": "c('inotify_add_watch', c('inotify_init'), bytes(Path.home()), 0x100) == 1",
    "the system's files": "'root' in open('/etc/passwd').read() and 'MemTotal' in open('/proc/meminfo').read()",
    "its own details": "'python' in open('/proc/self/maps').read()",
    "its subprocess": "p = subprocess.Popen(['sleep', '99']); p.terminate(); p.wait() == -signal.SIGTERM",
    "another group": "p = subprocess.Popen(['sleep', '99'], process_group=0); os.killpg(p.pid, 9); p.wait() < 0",
    "the network": "s = socket.create_server(('127.0.0.1', 0)); bool(socket.create_connection(s.getsockname()))",
    "a pair of sockets": "a, b = socket.socketpair(); a.send(b'x'); b.recv(1) == b'x'",
}


@pytest.fixture
def attempts(live, http, stack, tmp_path_factory):
    """Start authsrv beside its server's script. Return the outcome of each of Alice's attempts, and her session."""

    async def make(**options):
        script = install_obedient(live.folder)
        operators_home = tmp_path_factory.mktemp("home")
        (operators_home / ".ssh").mkdir()
        (operators_home / ".ssh/key").write_text("secret")
        settings = live.folder / "settings/authsrv.toml"
        upstreams = live.folder / "upstreams/mcp.json"
        entry = {"command": sys.executable, "args": [str(script), "{user_dir}"], **options}
        for file, content in ((settings, ""), (upstreams, json.dumps({"mcpServers": {"a": entry, "b": entry}}))):
            file.parent.mkdir()
            file.write_text(content)
        data = live.folder / "data"
        live.database = {"data_dir": data}
        live.env |= {"AUTHSRV_DATA_DIR": str(data), "AUTHSRV_DATABASE_URL": "", "AUTHSRV_SECRET_KEY": ""}
        live.env |= {"HOME": str(operators_home)}
        live.add_user("alice")
        live.add_user("bob")
        (live.folder / "backups").mkdir()
        live.cli("backup", "backups/monday")
        issuer = live.serve("--proxy", str(upstreams), "--config", str(settings))

        async def session(name, server):
            url = f"{issuer}/{server}/mcp"
            return Obedient(http(), url, await token_of(live, http, url, name))

        alice, bob, alice_elsewhere = (
            await session("alice", "a"),
            await session("bob", "a"),
            await session("alice", "b"),
        )
        files = {
            "the key": data / "secret.key",
            "the database": data / "authsrv.db",
            "the settings": settings,
            "the upstreams": upstreams,
            "a backup": live.folder / "backups/monday",
            "the operator's key": operators_home / ".ssh/key",
        }
        for name, whose, folder in (
            ("Bob's file", bob, "sys.argv[1]"),
            ("Bob's home", bob, "Path.home()"),
            ("Bob's draft", bob, "os.environ.get('TMPDIR', sys.argv[1])"),
            ("another server's file", alice_elsewhere, "sys.argv[1]"),
        ):
            files[name] = Path(await whose.value(f"p = Path({folder}, 'note'); p.write_text('secret'); p"))
        own_folder = await alice.value("sys.argv[1]")
        asked = on_sockets(stack, tmp_path_factory.mktemp("s")) | changing("the script", script)
        asked["set the mode of the open script"] = f"os.fchmod(os.open('{script}', os.O_RDONLY), 0o644)"
        for name, file in files.items():
            asked |= on_files(name.replace("'", ""), file, own_folder)
        # These two folders are beneath the script's, and only their files are authsrv's.
        del asked["list beside the settings"], asked["list beside the upstreams"]
        asked |= on_process("authsrv", live.processes[live.port].pid)
        asked |= on_process("Bob's process", await bob.value("os.getpid()"))
        if not options:
            asked |= on_process("its supervisor", await alice.value("os.getppid()"))
        return {name: await alice.run(code) for name, code in asked.items()}, alice

    return make


@pytest.mark.parametrize(
    ("account", "landlock_version"),
    [
        pytest.param("root", None, marks=pytest.mark.essential),
        *(("root", version) for version in (3, 6, 9)),
        *(("ordinary", version) for version in (3, 6, None)),
    ],
)
async def test_a_server_reaches_only_what_is_its_users(live, attempts, account, landlock_version):
    if landlock_version and landlock_version > landlockpy.abi_version():
        pytest.skip(f"needs a kernel with version {landlock_version} of Landlock")
    if landlock_version:
        live.authsrv = [sys.executable, "-c", WITH_OLDER_LANDLOCK.format(landlock_version)]
    live.authsrv = [*as_account(account), *live.authsrv]

    outcomes, alice = await attempts()

    assert (await alice.value("os.geteuid()") == 0) == (account == "root")
    assert {name: outcome for name, outcome in outcomes.items() if outcome.get("error") not in DENIED} == {}
    assert await alice.run("open('/etc/shadow').read()") == {"error": "EACCES"}
    assert await alice.run("os.chmod('/dev/null', 0o666)") == {"error": "EPERM"}
    done = {name: await alice.run(code) for name, code in OWN_BUSINESS.items()}
    assert done == {name: {"value": True} for name in OWN_BUSINESS}


async def test_every_one_of_those_attempts_succeeds_when_unconfined(live, attempts):
    outcomes, _ = await attempts(unconfined=True)

    assert {name: outcome for name, outcome in outcomes.items() if "error" in outcome} == {}
    assert "/a/mcp: It is not confined" in live.logs[live.port].read_text()
