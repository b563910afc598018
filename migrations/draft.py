"""Draft the next migration from the models: python migrations/draft.py "Add something"."""

import sys

from alembic import command
from sqlalchemy import create_engine

from authsrv.server.core.db import migrate

if __name__ == "__main__":
    with create_engine("sqlite://").begin() as connection:
        config = migrate.config(connection)
        command.upgrade(config, "head")
        command.revision(config, sys.argv[1], autogenerate=True, rev_id=f"{len(migrate.revisions()) + 1:04}")
