"""A throwaway PostgreSQL on loopback. `python -m tests.support.postgres COMMAND...` runs a command beside one."""

import glob
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.processes import free_port


class Postgres:
    def __init__(self, folder, durable):
        found = shutil.which("pg_ctl") or max(glob.glob("/usr/lib/postgresql/*/bin/pg_ctl"), default=None)
        self.pg_ctl = found or pytest.skip("needs PostgreSQL's pg_ctl")
        self.folder = folder
        port = free_port()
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


@contextmanager
def running(durable=False):
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(Path(folder), durable)
        server.control("initdb", "-o", "--auth trust --username postgres --encoding UTF8 --no-sync")
        server.start()
        try:
            yield server
        finally:
            server.crash()


if __name__ == "__main__":
    with running() as postgres:
        sys.exit(subprocess.run(sys.argv[1:], env=os.environ | {"TEST_POSTGRES_URL": postgres.url}).returncode)
