"""Upgrading a database that an earlier release itself has made and served, with kills on the way."""

import signal
import subprocess
import sys
from unittest.mock import ANY

import pytest
from sqlalchemy import MetaData, NullPool, create_engine, select

from authsrv.server.core.db import engine, migrate
from authsrv.server.core.settings import Settings
from tests.support import postgres
from tests.support.apps import CALLBACK, App
from tests.support.guarded import bearer
from tests.support.people import PASSWORD, Person
from tests.support.processes import Live, released_python, stop
from tests.support.services import submit_link
from tests.support.world import RESOURCE

pytestmark = pytest.mark.slow
UPGRADE_AND_DIE = """
import os, signal, sys
from sqlalchemy import Engine, event
from authsrv import cli

last_statement = sys.argv.pop()

@event.listens_for(Engine, "after_cursor_execute")
def die(connection, cursor, statement, *_):
    if last_statement in statement:
        os.kill(os.getpid(), signal.SIGKILL)

cli.main()
"""


def contents(database):
    """Every table with its columns and rows."""
    with create_engine(engine.locate(Settings(**database)), poolclass=NullPool).connect() as connection:
        tables = MetaData()
        tables.reflect(connection)
        return {
            name: (table.columns.keys(), sorted(map(repr, connection.execute(select(table)))))
            for name, table in tables.tables.items()
        }


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
async def test_a_kill_during_the_upgrade_loses_nothing(stack, tmp_path, http, kind, release):
    database = {"data_dir": tmp_path / "data"}
    if kind == "postgresql":
        database["database_url"] = stack.enter_context(postgres.running()).url
    live = stack.enter_context(Live(tmp_path, database))
    del live.env["PYTHONPATH"]  # Each Python must find its own authsrv.
    live.authsrv = [released_python(release), "-m", "authsrv"]
    secret = live.cli("resource", "add", RESOURCE, "--scope", "notes:read", "--json")["secret"]
    live.cli("user", "add", "alice", "--password-stdin", stdin=PASSWORD)
    live.cli("service", "add", "weather", "--api-key", "--resource", RESOURCE)
    client_id = live.cli("client", "add", "Test", "--public", "--redirect-uri", CALLBACK, "--json")["client_id"]
    app = App(http(), live.serve(), RESOURCE, client_id)
    alice = Person(http(), "alice", PASSWORD)
    tokens = await app.connect(alice)

    async def connection():
        form = {"service": "weather", "token": tokens["access_token"]}
        return (await http().post(f"{live.issuer}/connections", data=form, headers=bearer(secret))).json()

    await submit_link(alice, (await connection())["url"], api_key="alice's key")
    stop(live.processes[live.port])
    before = contents(database)

    # In the first migration, in a later one, and at the very end.
    rebuilding = "DROP TABLE connections" if kind == "sqlite" else "ALTER TABLE connections DROP CONSTRAINT"
    in_the_middle = rebuilding if release == "0.1.0" else "CREATE TABLE portal_sessions"
    for last_statement in ("ALTER TABLE", in_the_middle, f"SET version_num='{migrate.revisions()[-1]}'"):
        command = [sys.executable, "-c", UPGRADE_AND_DIE, "user", "list", last_statement]
        assert subprocess.run(command, cwd=tmp_path, env=live.env).returncode == -signal.SIGKILL, last_statement
        assert contents(database) == before, last_statement

    live.authsrv = [sys.executable, "-m", "authsrv"]
    live.serve(port=live.port)
    tokens = (await app.refresh(tokens)).json()
    assert await connection() == {"credential": "alice's key", "keep_for": 900, "ends_with": [ANY, ANY]}
    assert "Connected apps" in (await alice.get(f"{live.issuer}/account")).text
