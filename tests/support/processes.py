"""Real processes and sockets on loopback, and the outside tools that some tests need."""

import asyncio
import json
import os
import shutil
import socket
import ssl
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import trustme

from authsrv.server.core.instance import open_instance
from authsrv.server.core.settings import Settings
from authsrv.server.manage.people import users
from authsrv.server.manage.servers import resources
from tests.support import operations
from tests.support.people import PASSWORD
from tests.support.world import SCOPES, password_hash

ROOT = Path(__file__).parents[2]
NODE_DIR = ROOT / "tests" / "node"


def free_port():
    """A port on which nothing listens, and which the system gives to nobody else for a minute.

    A server takes seconds to start, and meanwhile another test could be given its port. Closing a connection from the
    listening side leaves the port in TIME_WAIT. Only a server that names the port and sets SO_REUSEADDR then gets it.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        accepted, _ = listener.accept()
        accepted.close()
        return listener.getsockname()[1]


def node():
    found = NODE_DIR / "node_modules" / ".bin" / "node"
    if not found.exists():
        pytest.skip("needs Node: install npm, then run `make test`")
    return str(found)


def chromium():
    names = (os.environ.get("CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip("needs Chromium on PATH, or in $CHROMIUM")


def mcp1_python():
    found = ROOT / ".venv-mcp1" / "bin" / "python"
    return str(found) if found.exists() else pytest.skip("needs mcp 1.x: run `make test`")


def released_python(release):
    found = ROOT / f".venv-{release}" / "bin" / "python"
    return str(found) if found.exists() else pytest.skip(f"needs release {release}: run `make test-slow`")


def as_account(account):
    """In a user namespace, the account that runs the tests can be root or an ordinary user."""
    if (os.geteuid() == 0) == (account == "root"):
        return []
    number = 0 if account == "root" else 1000
    prefix = ["unshare", f"--map-user={number}", f"--map-group={number}"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    return prefix


def wait_until(condition, what, seconds=60):
    """The limit only ends a test that has hung; it measures nothing."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.03)
    return found


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Live(ExitStack):
    def __init__(self, folder, database):
        super().__init__()
        self.folder = folder
        self.database = database
        self.logs = {}
        self.env = os.environ | {f"AUTHSRV_{name.upper()}": str(value) for name, value in database.items()}
        self.env |= {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": ""}  # Else every start compiles anew.
        self.authsrv = [sys.executable, "-m", "authsrv"]
        self.processes = {}

    def spawn(self, command, port, cwd=None, **env):
        assert not listens(port), f"something else listens on port {port}"
        self.logs[port] = log = self.folder / f"{port}.log"
        with log.open("ab") as output:
            process = subprocess.Popen(
                command, cwd=cwd or self.folder, env=self.env | env, stdout=output, stderr=subprocess.STDOUT
            )
        self.callback(stop, process)
        self.processes[port] = process
        wait_until(lambda: listens(port) or process.poll() is not None, command)
        assert process.poll() is None, log.read_text()
        return process

    def print_ended(self):
        """Print the last output of each server that has ended. pytest shows it if the test has failed."""
        for port, process in self.processes.items():
            if process.poll() is not None:
                print(f"The server on port {port} ended with status {process.returncode}:")
                print(self.logs[port].read_text(errors="replace")[-3000:])

    def serve(self, *flags, port=None, **settings):
        port = port or free_port()
        env = {f"AUTHSRV_{name.upper()}": str(value) for name, value in settings.items()}
        self.spawn([*self.authsrv, "serve", "--port", str(port), *flags], port, **env)
        self.port = port
        self.issuer = settings.get("issuer", f"http://localhost:{port}")
        return self.issuer

    def share(self, *arguments, port=None, url=None, **env):
        """`authsrv share`. Returns its resource URL."""
        self.port = port or free_port()
        flags = ["--port", str(self.port), *(["--url", url] if url else [])]
        self.spawn([*self.authsrv, "share", *flags, *arguments], self.port, **env)
        self.issuer = url or f"http://localhost:{self.port}"
        return f"{self.issuer}/mcp"

    def serve_app(self, module, python=sys.executable, port=None, workers=1, **env):
        """An MCP server, given as a module with `app`. Returns its resource URL."""
        port = port or free_port()
        env = {"ISSUER": self.issuer, "RESOURCE": f"http://localhost:{port}/mcp"} | env
        flags = ["--port", str(port), "--workers", str(workers), "--timeout-graceful-shutdown", "1"]
        self.spawn([python, "-m", "uvicorn", f"{module}:app", *flags], port, **env)
        return env["RESOURCE"]

    def serve_copy(self, path, python, **options):
        """Like `serve_app`, for a Python that must import its own authsrv and not this checkout's."""
        shutil.copy(ROOT / path, self.folder)
        return self.serve_app(Path(path).stem, python, PYTHONPATH="", **options)

    def run(self, *arguments, stdin="", **env):
        command = [*self.authsrv, *arguments]
        options = {"cwd": self.folder, "env": self.env | env, "capture_output": True, "text": True, "timeout": 120}
        return subprocess.run(command, input=stdin, **options)

    def cli(self, *arguments, stdin=""):
        done = self.run(*arguments, stdin=stdin)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout) if "--json" in arguments else done.stdout

    def manage(self, function, *args, **kwargs):
        """Quicker than the command line, for arranging a test."""
        with open_instance(Settings(**self.database)) as instance:
            return operations.manage(instance, function, *args, **kwargs)

    def add_user(self, name, **options):
        self.manage(users.add, name, password_hash(PASSWORD), **options)

    def add_resource(self, url):
        return self.manage(resources.add, resources.NewResource(url, SCOPES, ["notes:read"]))[1]

    def real_provider(self, redirect_uri):
        """node-oidc-provider. Returns its issuer."""
        port = free_port()
        self.spawn([node(), NODE_DIR / "provider.mjs", str(port), redirect_uri], port)
        return f"http://127.0.0.1:{port}"

    def host_documents(self):
        """A TLS server for documents, and the settings that let authsrv fetch from it."""
        host = self.enter_context(web_host(self.folder, "127.0.0.1"))
        self.env |= {"AUTHSRV_FETCH_ALLOW_NETWORKS": "127.0.0.1/32", "AUTHSRV_FETCH_CA_FILE": str(host.ca_file)}
        return host


def stop(process):
    process.terminate()
    try:
        process.wait(15)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        answer = self.server.answers.get(self.path.partition("?")[0], {})
        if callable(answer):
            return answer(self)
        is_page = isinstance(answer, str)
        self.reply(200, (answer if is_page else json.dumps(answer)).encode(), "text/html" if is_page else None)

    do_CONNECT = do_POST = do_HEAD = do_OPTIONS = do_DELETE = do_GET

    def reply(self, status, body=b"", content_type=None, **headers):
        self.send_response(status)
        headers |= {"content-type": content_type or "application/json", "content-length": str(len(body))}
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def web_host(folder=None, *names):
    """A web server that records requests; with names, it serves TLS for them under a CA of its own."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.answers = {}
        server.requests = []
        server.port = server.server_address[1]
        server.url = f"{'https' if names else 'http'}://127.0.0.1:{server.port}"
        server.handle_error = lambda *_: None  # Several tests hang up on purpose.
        if names:
            authority = trustme.CA()
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert(*names).configure_cert(context)
            server.authority = authority
            server.ca_file = folder / f"ca-{server.port}.pem"
            authority.cert_pem.write_to_path(server.ca_file)
            server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@asynccontextmanager
async def script(name, *arguments, **env):
    """A Node script, and a function that sends it a line, if given one, and returns its next."""
    process = await asyncio.create_subprocess_exec(
        node(), NODE_DIR / name, *arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | env
    )

    async def talk(line=None):
        if line:
            process.stdin.write(f"{line}\n".encode())
        return (await asyncio.wait_for(process.stdout.readline(), 60)).decode().strip()

    try:
        yield talk
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.communicate()
