"""The command line's lists, with many rows behind them and a writer beside them."""

import gc

import pytest
from sqlalchemy import Engine, event

from authsrv.server.core.db import engine, state
from authsrv.server.manage import kinds
from benchmarks.population import populate

pytestmark = pytest.mark.sql


def test_a_long_list_takes_a_few_statements_a_page(world, cli):
    world.manage(populate, 1200, 1200, 0, rules=1)
    statements = []

    def count(connection, cursor, statement, *_):
        statements.append(statement)

    event.listen(Engine, "before_cursor_execute", count)
    try:
        users = cli("user", "list", "--json")
        grant_lines = cli("grant", "list").splitlines()
    finally:
        event.remove(Engine, "before_cursor_execute", count)

    assert len({user["name"] for user in users}) == 1201
    assert [user["name"] for user in users if not user["is_invited"]] == ["alice"]
    assert len(grant_lines) == 1 + 1200
    assert len(statements) < 60


def test_every_list_takes_a_limit_and_waits_for_no_writer(world, cli, monkeypatch):
    world.manage(populate, 30, 30, 30)
    world.add_rule("app.test", "allow")
    monkeypatch.setattr(engine, "BUSY_SECONDS", 1)

    with world.instance.database.transaction() as db:
        state.put(db, "held", "until the lists are done")
        lengths = {
            command: len(cli(*command.split(), "report" if command == "access" else "list", "--limit", 2, "--json"))
            for command in kinds.MODULES
        }

    gc.collect()  # On PostgreSQL, a cursor that a limit left open warns when it is collected.
    assert max(lengths.values()) == 2
    assert {lengths[command] for command in ("user", "grant", "policy", "client", "audit", "group")} == {2}
