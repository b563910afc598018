"""Add services that are MCP servers with an authorization server of their own"""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    for column in (
        sa.Column("mcp", sa.Text(), nullable=False, server_default=""),
        sa.Column("always_register", sa.Boolean(), nullable=False, server_default=sa.false()),
        sa.Column("discovery", sa.JSON(none_as_null=True), nullable=False, server_default="{}"),
        sa.Column("new_server", sa.Text(), nullable=False, server_default=""),
        sa.Column("registration_encrypted", sa.Text(), nullable=True),
        sa.Column("registering_until", sa.Double(), nullable=False, server_default="0"),
    ):
        op.add_column("services", column)
