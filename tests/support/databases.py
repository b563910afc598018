"""A migrated, empty database for each test: SQLite, or PostgreSQL when TEST_POSTGRES_URL names a server."""

import os
import secrets
import shutil
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

from sqlalchemy import NullPool, create_engine, make_url

from authsrv.server.core.db import engine, migrate
from authsrv.server.core.settings import Settings

POSTGRES = os.environ.get("TEST_POSTGRES_URL")


class SharedStatementCache(dict):
    """Compiled SQL for all engines. Each test has new ones, and compiling for each takes a fifth of the run.

    SQLAlchemy's key begins with the engine's own dialect object, which is replaced here by the dialect's name.
    """

    def get(self, key):
        return super().get((key[0].name, *key[1:]))

    def __setitem__(self, key, compiled):
        super().__setitem__((key[0].name, *key[1:]), compiled)


@contextmanager
def factory(tmp_path_factory):
    """Yield a function that makes a database, and returns the settings that name it."""
    sharing_engine = partial(create_engine, execution_options={"compiled_cache": SharedStatementCache()})
    databases = _postgres if POSTGRES else _sqlite
    with patch.object(engine, "create_engine", sharing_engine), databases(tmp_path_factory) as make:
        yield make


@contextmanager
def _sqlite(tmp_path_factory):
    template = tmp_path_factory.mktemp("template")
    migrate.upgrade(engine.locate(Settings(data_dir=template)))

    def make(empty=False):
        folder = tmp_path_factory.mktemp("data")
        return {"data_dir": folder if empty else shutil.copytree(template, folder, dirs_exist_ok=True)}

    yield make


@contextmanager
def postgres_databases(server_url):
    server = make_url(server_url).set(drivername="postgresql+psycopg")
    made = []
    with create_engine(server, isolation_level="AUTOCOMMIT", poolclass=NullPool).connect() as admin:

        def create(template="template1"):
            made.append(f"authsrv_test_{secrets.token_hex(6)}")
            admin.exec_driver_sql(f"CREATE DATABASE {made[-1]} TEMPLATE {template}")
            return server.set(drivername="postgresql", database=made[-1]).render_as_string(hide_password=False)

        try:
            yield create
        finally:
            for name in made:
                admin.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")


@contextmanager
def _postgres(tmp_path_factory):
    with postgres_databases(POSTGRES) as create:
        template = create()
        migrate.upgrade(engine.locate(Settings(database_url=template)))
        yield lambda empty=False: {
            "data_dir": tmp_path_factory.mktemp("data"),
            "database_url": create() if empty else create(make_url(template).database),
        }
