"""Bring a database to this release's schema."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from sqlalchemy import URL, Connection, inspect, text

from authsrv import files
from authsrv.protocol.errors import InputError
from authsrv.server.core.db import engine, locks

if TYPE_CHECKING:
    from alembic.config import Config


log = logging.getLogger(__name__)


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
                f"the database is from a newer authsrv (schema {_current(connection)}); upgrade authsrv to open it, "
                "or restore a backup that this release made into a new database"
            )
        yield connection


def _current(connection: Connection) -> str | None:
    has_one = inspect(connection).has_table("alembic_version")
    return connection.scalar(text("SELECT version_num FROM alembic_version")) if has_one else None


def to(connection: Connection, revision: str) -> None:
    from alembic import command

    command.upgrade(config(connection), revision)
    _leave_room_in_pages(connection)


def stored_revision(url: URL) -> str | None:
    """None for a new database."""
    with engine.connect(url, writes=False, migrating=True).connect() as connection:
        return _current(connection)


def upgrade(url: URL) -> None:
    """A database that is current is only read, so that a command need not wait for a writer."""
    if stored_revision(url) == revisions()[-1]:
        return
    with locked(url) as connection:
        found = _current(connection)
        if found == revisions()[-1]:
            return
        to(connection, "head")
    if found is not None:
        log.warning("Upgraded the database from schema %s. Earlier releases of authsrv can no longer use it.", found)


def _leave_room_in_pages(connection: Connection) -> None:
    """Have PostgreSQL fill the pages of `grants` less than half, unless an operator has set the table's options.

    A revoked row's new version then fits beside the old one, and none of the table's ten indexes has to be written.
    This is tuning and not part of the schema, so it is not a migration.
    """
    if connection.dialect.name != "postgresql":
        return
    is_untuned = (
        "SELECT reloptions IS NULL AND pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = 'grants'::regclass"
    )
    if connection.scalar(text(is_untuned)):
        connection.execute(text("ALTER TABLE grants SET (fillfactor = 45)"))
