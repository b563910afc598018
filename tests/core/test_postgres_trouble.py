"""A real PostgreSQL that turns read-only, freezes or fails over, and a real PgBouncer."""

import asyncio
import threading
from contextlib import ExitStack, closing

import pytest
from sqlalchemy import event, text
from sqlalchemy.exc import OperationalError

from authsrv.server.core.db import engine, watchdog
from authsrv.server.core.db.database import Database
from authsrv.server.core.settings import Settings
from tests.support import postgres
from tests.support.apps import refusal
from tests.support.people import PASSWORD, Person
from tests.support.processes import Live, free_port
from tests.support.sdk import static_app
from tests.support.world import RESOURCE

pytestmark = pytest.mark.slow


@pytest.fixture
def database():
    with postgres.running() as server:
        yield server


@pytest.fixture
def connected(database, tmp_path, http):
    """Serve on a database URL, and return a client with its tokens. The server stops before the database does."""
    with ExitStack() as stack:

        async def start(url):
            live = stack.enter_context(Live(tmp_path, {"data_dir": tmp_path, "database_url": url}))
            live.add_user("alice")
            live.add_resource(RESOURCE)
            live.serve()
            app = static_app(live, http(), RESOURCE)
            return app, await app.connect(Person(http(), "alice", PASSWORD))

        yield start


async def readiness(app):
    return (await app.http.get(f"{app.issuer}/readyz")).status_code


async def refresh_once_recovered(app, tokens):
    async with asyncio.timeout(60):
        while (response := await app.refresh(tokens)).status_code == 503:
            await asyncio.sleep(0.2)
    assert response.status_code == 200, response.text
    assert await readiness(app) == 200


async def test_a_read_only_database_gives_503_and_then_recovers(database, connected):
    app, tokens = await connected(database.url)

    # Only new sessions take this setting, and they keep it, as connections to a standby stay with the standby.
    database.execute("ALTER DATABASE postgres SET default_transaction_read_only = on")
    database.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = 'postgres'")
    for _ in range(10):
        assert refusal(await app.refresh(tokens)) == (503, "temporarily_unavailable")
    assert await readiness(app) == 503

    database.execute("ALTER DATABASE postgres RESET default_transaction_read_only")
    await refresh_once_recovered(app, tokens)


@pytest.mark.parametrize("pooled", [False, True])
async def test_a_frozen_database_gives_503_and_then_recovers(database, connected, pooled):
    app, tokens = await connected(database.behind_pgbouncer() if pooled else database.url)

    with database.frozen():
        answers = await asyncio.gather(*(app.refresh(tokens) for _ in range(20)))
        assert {answer.status_code for answer in answers} == {503}
        assert await readiness(app) == 503
        assert (await app.http.get(f"{app.issuer}/healthz")).status_code == 200

    await refresh_once_recovered(app, tokens)


def test_a_connection_that_breaks_as_soon_as_it_is_made_counts_as_an_outage(database):
    pool = engine.connect(engine.locate(Settings(database_url=database.url)), writes=True)

    @event.listens_for(pool, "connect")
    def break_it(connection, _):
        database.execute(f"SELECT pg_terminate_backend({connection.info.backend_pid}, 10000)")

    with pytest.raises(OperationalError):
        pool.connect()


async def test_pgbouncer_in_transaction_mode_serves_every_request(database, connected):
    url = database.behind_pgbouncer()
    app, tokens = await connected(url)

    for _ in range(40):
        refreshed, *others = await asyncio.gather(app.refresh(tokens), *(readiness(app) for _ in range(3)))
        assert refreshed.status_code == 200, refreshed.text
        assert others == [200] * 3
        tokens = refreshed.json()

    for writes in (True, False):
        pool = engine.connect(engine.locate(Settings(database_url=url)), writes=writes)
        with pool.begin() as first, pool.begin() as second:
            assert [one.exec_driver_sql("SHOW lock_timeout").scalar() for one in (first, second)] == ["10s", "10s"]
        pool.dispose()


async def test_a_grant_that_is_locked_holds_up_only_its_own_refresh(database, connected, http):
    app, locked = await connected(database.url)
    alice = Person(http(), "alice", PASSWORD)
    others = [await app.connect(alice, state=str(number)) for number in range(5)]

    with closing(Database(engine.locate(Settings(database_url=database.url)))) as db, db.transaction() as session:
        session.execute(text("SELECT id FROM grants ORDER BY created_at LIMIT 1 FOR UPDATE"))
        held_up = asyncio.create_task(app.refresh(locked))
        responses = await asyncio.gather(*map(app.refresh, others))
        assert [response.status_code for response in responses] == [200] * 5
        assert not held_up.done()

    assert (await held_up).status_code == 200


async def test_a_busy_pgbouncer_costs_no_transaction_that_is_under_way(database, monkeypatch):
    monkeypatch.setattr(watchdog, "ANSWER_WITHIN", 0.3)
    url = engine.locate(Settings(database_url=database.behind_pgbouncer("default_pool_size = 1")))
    with closing(Database(url)) as db:
        await db.watchdog.check()
        begun = threading.Event()

        def long_write(session):
            session.execute(text("SELECT 1"))
            begun.set()
            session.execute(text("SELECT pg_sleep(3)"))
            return "done"

        writing = asyncio.create_task(db.write(long_write))
        await asyncio.to_thread(begun.wait, 30)
        await db.watchdog.check()

        assert db.watchdog.is_frozen
        assert await writing == "done"


async def test_of_several_hosts_the_one_that_takes_writes_is_used(database, connected):
    with postgres.running() as standby:
        standby.execute("ALTER DATABASE postgres SET default_transaction_read_only = on")
        hosts = ",".join(f"127.0.0.1:{port}" for port in (free_port(), standby.port, database.port))
        app, tokens = await connected(f"postgres://postgres:p%40ss,word@{hosts}/postgres")

        assert (await app.refresh(tokens)).status_code == 200


def test_a_urls_own_connect_timeout_counts(database):
    for query, seconds in (("", "5"), ("?connect_timeout=17", "17")):
        reader = engine.connect(engine.locate(Settings(database_url=database.url + query)), writes=False)
        with reader.connect() as connection:
            assert connection.connection.driver_connection.info.get_parameters()["connect_timeout"] == seconds
        reader.dispose()


def test_a_comma_in_a_password_is_no_list_of_hosts():
    assert engine.locate(Settings(database_url="postgresql://user:a,b/c@host/db")).password == "a,b/c"
