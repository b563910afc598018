"""Bring a database to this release's schema."""

from typing import TYPE_CHECKING

from sqlalchemy import URL, Connection, inspect, text

from authsrv import files
from authsrv.core import db
from authsrv.protocol.errors import InputError

if TYPE_CHECKING:
    from alembic.config import Config

_LOCK = 0x61757468  # Any number that all replicas agree on.


def revisions() -> list[str]:
    """Migrations are named NNNN_words.py, so a current database is recognised without loading Alembic."""
    return sorted(path.name[:4] for path in (files.shipped("migrations") / "versions").glob("[0-9]*.py"))


def config(connection: Connection) -> "Config":
    from alembic.config import Config

    alembic = Config(attributes={"connection": connection})
    alembic.set_main_option("script_location", str(files.shipped("migrations")).replace("%", "%%"))
    return alembic


def upgrade(url: URL) -> None:
    """Processes that start together take turns, and all but the first find nothing to do."""
    with db.connect(url, writes=True, migrating=True).begin() as connection:
        if connection.dialect.name == "postgresql":
            connection.execute(text("SELECT pg_advisory_xact_lock(:lock)"), {"lock": _LOCK})
        current = None
        if inspect(connection).has_table("alembic_version"):
            current = connection.scalar(text("SELECT version_num FROM alembic_version"))
        if current is not None and current not in revisions():
            raise InputError(f"the database is from a newer authsrv (schema {current}); upgrade authsrv to open it")
        if current != revisions()[-1]:
            from alembic import command

            command.upgrade(config(connection), "head")
