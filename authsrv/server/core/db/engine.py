"""Finding the database and connecting to it."""

import importlib
import os
import re
import sqlite3
import time
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, InvalidatePoolError
from sqlalchemy.pool import ConnectionPoolEntry

from authsrv.protocol.errors import InputError
from authsrv.server.core.settings import Settings

BUSY_SECONDS = 10
"""How long a statement waits for a lock."""
_SEVERAL_HOSTS = re.compile(r"(?P<before>postgres[^:]*://(?:[^@]*@)?+)(?P<hosts>[^/?@]*,[^/?@]*)(?P<after>(?:[/?].*)?)")


def _url_of(settings: Settings) -> URL:
    if settings.database_url is None:
        return URL.create("sqlite", database=str(settings.sqlite_file))
    return _parse_url(settings.database_url.get_secret_value().strip())


def sqlite_files(settings: Settings) -> list[Path]:
    """The database's file and its journals, which need not exist. There are none with PostgreSQL."""
    url = _url_of(settings)
    if url.get_backend_name() != "sqlite" or not url.database:
        return []
    journals = (Path(os.path.realpath(url.database) + suffix) for suffix in ("-wal", "-shm", "-journal"))
    return [Path(url.database), *journals]


def locate(settings: Settings) -> URL:
    url = _url_of(settings)
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
        raise InputError("the database URL must name a PostgreSQL database or a SQLite file")
    try:
        os.makedirs(os.path.dirname(url.database or "") or ".", mode=0o700, exist_ok=True)
        if not os.path.exists(url.database or ""):  # Closing a file drops this process's SQLite locks on it.
            os.close(os.open(url.database or "", os.O_CREAT | os.O_RDWR, 0o600))
    except OSError as error:
        raise InputError(f"cannot create {url.database}: {error.strerror}") from None
    return url


def _parse_url(raw: str) -> URL:
    """SQLAlchemy takes libpq's `host1:5432,host2:5432` only as the parameters `host` and `port`, so it is moved."""
    several = _SEVERAL_HOSTS.fullmatch(raw)
    try:
        if several is None:
            return make_url(raw)
        addresses = [urlsplit(f"//{address.strip()}") for address in several["hosts"].split(",")]
        hosts = ",".join(unquote(address.hostname or "") for address in addresses)
        ports = ",".join(str(address.port or 5432) for address in addresses)
        return make_url(several["before"] + several["after"]).update_query_dict({"host": hosts, "port": ports})
    except (ArgumentError, ValueError):
        raise InputError("the database URL is malformed; write postgresql://USER:PASSWORD@HOST/NAME") from None


def connect(url: URL, *, writes: bool, migrating: bool = False) -> Engine:
    # Statements' parameters stay out of exception messages, and so out of the log.
    options: dict[str, Any] = {"hide_parameters": True}
    if migrating:
        options["poolclass"] = NullPool
    if url.get_backend_name() == "sqlite":
        return _connect_sqlite(url, options, writes=writes, migrating=migrating)
    return _connect_postgresql(url, options, writes=writes, migrating=migrating)


def _connect_postgresql(url: URL, options: dict[str, Any], *, writes: bool, migrating: bool) -> Engine:
    """Nothing is kept in a session, since under PgBouncer's transaction mode each transaction may get another."""
    defaults: dict[str, Any] = {"connect_timeout": 5, "tcp_user_timeout": BUSY_SECONDS * 1000}
    if "," in ",".join(url.normalized_query.get("host", ())):
        defaults["target_session_attrs"] = "read-write"  # Of several hosts, the primary.
    arguments = {name: value for name, value in defaults.items() if name not in url.query}
    arguments["prepare_threshold"] = None
    try:
        engine = create_engine(url, connect_args=arguments, **options)
        importlib.import_module("greenlet")  # For `pipelining.py`.
    except ImportError:
        raise InputError("PostgreSQL needs its driver. In your clone, run: pip install '.[postgres]'") from None
    isolation = "" if writes else " ISOLATION LEVEL REPEATABLE READ"  # A reader sees one moment, as on SQLite.
    beginning = f"BEGIN{isolation}; SET LOCAL lock_timeout = {0 if migrating else BUSY_SECONDS * 1000}"

    @event.listens_for(engine, "checkout")
    def begin_at_once(connection: Any, entry: ConnectionPoolEntry, _: object) -> None:
        """One round trip begins the transaction, limits its waits, and shows that the connection still works."""
        # Through libpq, since psycopg would send a BEGIN of its own first.
        problem = connection.pgconn.exec_(beginning.encode()).error_message.decode(errors="replace")
        if not problem:
            entry.info["has_worked"] = True
        elif entry.info.get("has_worked"):
            raise InvalidatePoolError(problem)  # The pool then connects anew.
        else:  # PgBouncer accepts connections while the database is down.
            raise engine.dialect.loaded_dbapi.OperationalError(problem)

    @event.listens_for(engine, "begin")
    def begin_again(connection: Connection) -> None:
        driver_connection: Any = connection.connection.driver_connection
        if driver_connection.info.transaction_status.name == "IDLE":
            connection.exec_driver_sql(beginning)

    return engine


def _connect_sqlite(url: URL, options: dict[str, Any], *, writes: bool, migrating: bool) -> Engine:
    engine = create_engine(url, connect_args={"timeout": BUSY_SECONDS, "isolation_level": None}, **options)

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        _enter_wal(connection)
        connection.execute("PRAGMA synchronous=FULL")
        # The call log rewrites the same few hundred index pages all the time. With SQLite's defaults they would not
        # stay in the cache, and a checkpoint would copy them twice a second while token requests wait.
        connection.execute("PRAGMA wal_autocheckpoint=10000")
        if writes:
            connection.execute("PRAGMA cache_size=-8192")
        # A migration alters a table by copying and dropping it, which must not cascade.
        connection.execute(f"PRAGMA foreign_keys={'OFF' if migrating else 'ON'}")
        connection.execute(f"PRAGMA query_only={'OFF' if writes else 'ON'}")

    @event.listens_for(engine, "begin")
    def begin(connection: Any) -> None:
        # A plain BEGIN that later writes fails at once if another writer got in between.
        connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")

    return engine


def _enter_wal(connection: sqlite3.Connection) -> None:
    # Of processes that open a new file together, SQLite fails all but one without waiting.
    for tries_left in reversed(range(50)):
        try:
            connection.execute("PRAGMA journal_mode=WAL")
        except sqlite3.OperationalError as error:
            if not tries_left or error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise
            time.sleep(0.05)
        else:
            return
