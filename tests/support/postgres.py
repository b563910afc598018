"""A throwaway PostgreSQL on loopback. `python -m tests.support.postgres COMMAND...` runs a command beside one."""

import glob
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psycopg
import pytest

from tests.support.processes import free_port, listens, stop, wait_until


class Postgres:
    def __init__(self, folder, durable):
        found = shutil.which("pg_ctl") or max(glob.glob("/usr/lib/postgresql/*/bin/pg_ctl"), default=None)
        self.pg_ctl = found or pytest.skip("needs PostgreSQL's pg_ctl")
        self.folder = folder
        self.port = port = free_port()
        self.helpers = ExitStack()
        self.url = f"postgresql://postgres@127.0.0.1:{port}/postgres"
        self.user = "postgres" if os.geteuid() == 0 else None  # It refuses to run as root.
        self.options = f"-p {port} -h 127.0.0.1 -k {folder} -N 300 {'' if durable else '-F'}"
        if self.user:
            shutil.chown(folder, self.user)

    def control(self, *arguments):
        command = [self.pg_ctl, "--silent", "--pgdata", self.folder / "data", *arguments]
        subprocess.run(command, user=self.user, cwd=self.folder, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        self.control("start", "--log", self.folder / "log", "-o", self.options)

    def crash(self):
        self.control("stop", "--mode", "immediate")

    def execute(self, statement):
        """Run it from another database than the one in `url`."""
        with psycopg.connect(self.url, dbname="template1", autocommit=True) as connection:
            connection.execute(statement)

    @contextmanager
    def frozen(self):
        """Stop each of its processes. Their sockets stay open, and the kernel still accepts connections."""
        postmaster = int((self.folder / "data" / "postmaster.pid").read_text().split()[0])
        os.kill(postmaster, signal.SIGSTOP)
        children = subprocess.run(["pgrep", "-P", str(postmaster)], capture_output=True, text=True).stdout.split()
        try:
            for child in children:
                os.kill(int(child), signal.SIGSTOP)
            yield
        finally:
            for pid in (*map(int, children), postmaster):
                os.kill(pid, signal.SIGCONT)

    def behind_pgbouncer(self, setting=""):
        """Start a PgBouncer in transaction mode, which takes its server connections in turn. Return its URL."""
        found = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
        port = free_port()
        (self.folder / "users").write_text('"postgres" ""')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={self.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = trust\nauth_file = users\npool_mode = transaction\nserver_round_robin = 1\n{setting}\n"
        )
        command = [found or pytest.skip("needs PgBouncer"), "--quiet", "pgbouncer.ini"]
        self.helpers.callback(stop, subprocess.Popen(command, user=self.user, cwd=self.folder))
        wait_until(lambda: listens(port), "PgBouncer")
        return self.url.replace(f":{self.port}/", f":{port}/")


@contextmanager
def running(durable=False):
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(Path(folder), durable)
        server.control("initdb", "-o", "--auth trust --username postgres --encoding UTF8 --no-sync")
        server.start()
        try:
            yield server
        finally:
            server.helpers.close()
            server.crash()


if __name__ == "__main__":
    with running() as postgres:
        sys.exit(subprocess.run(sys.argv[1:], env=os.environ | {"TEST_POSTGRES_URL": postgres.url}).returncode)
