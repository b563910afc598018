"""Bring a database to this release's schema."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from sqlalchemy import URL, Connection, inspect, text

from authsrv import files
from authsrv.core.db import engine, locks
from authsrv.protocol.errors import InputError

if TYPE_CHECKING:
    from alembic.config import Config


def revisions() -> list[str]:
    """Migrations are named NNNN_words.py, so a current database is recognised without loading Alembic."""
    return sorted(path.name[:4] for path in (files.shipped("migrations") / "versions").glob("[0-9]*.py"))


def config(connection: Connection) -> "Config":
    from alembic.config import Config

    alembic = Config(attributes={"connection": connection})
    alembic.set_main_option("script_location", str(files.shipped("migrations")).replace("%", "%%"))
    return alembic


@contextmanager
def locked(url: URL) -> Iterator[Connection]:
    """One transaction. Processes that start together take turns, and all but the first find nothing to do."""
    with engine.connect(url, writes=True, migrating=True).begin() as connection:
        locks.wait_to_migrate(connection)
        if _current(connection) not in (None, *revisions()):
            raise InputError(
                f"the database is from a newer authsrv (schema {_current(connection)}); upgrade authsrv to open it"
            )
        yield connection


def _current(connection: Connection) -> str | None:
    has_one = inspect(connection).has_table("alembic_version")
    return connection.scalar(text("SELECT version_num FROM alembic_version")) if has_one else None


def to(connection: Connection, revision: str) -> None:
    from alembic import command

    command.upgrade(config(connection), revision)


def upgrade(url: URL) -> None:
    with locked(url) as connection:
        if _current(connection) != revisions()[-1]:
            to(connection, "head")
