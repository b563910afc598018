"""Alembic's entry point. authsrv.core.migrate supplies the connection, inside its own transaction."""

from alembic import context

from authsrv.server.core.db.models import Base

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=Base.metadata,
    render_as_batch=True,
)
with context.begin_transaction():
    context.run_migrations()
