"""A migrated, empty database for each test: SQLite, or PostgreSQL when TEST_POSTGRES_URL names a server."""

import os
import secrets
import shutil
from contextlib import contextmanager

from sqlalchemy import NullPool, create_engine, make_url

from authsrv.core.db import engine, migrate
from authsrv.core.settings import Settings

POSTGRES = os.environ.get("TEST_POSTGRES_URL")


@contextmanager
def factory(tmp_path_factory):
    with (_postgres if POSTGRES else _sqlite)(tmp_path_factory) as make:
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
