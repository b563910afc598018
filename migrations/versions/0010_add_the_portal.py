"""Add the portal"""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column("resources", sa.Column("portal", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("grants", sa.Column("version", sa.BigInteger(), nullable=False, server_default="0"))
    op.add_column("grants", sa.Column("awaited_members", sa.JSON(none_as_null=True), nullable=True))
    awaits = sa.text("awaited_members IS NOT NULL")
    op.create_index("ix_grants_awaiting", "grants", ["id"], sqlite_where=awaits, postgresql_where=awaits)
    op.create_table(
        "portal_sessions",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("client_key", sa.Text(), nullable=False),
        sa.Column("user_id", sa.Text(), nullable=False),
        sa.Column("resource_id", sa.Text(), nullable=False),
        sa.Column("session_encrypted", sa.Text(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["user_id"], ["users.id"], name=op.f("fk_portal_sessions_user_id"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_portal_sessions")),
    )
    op.create_index("ix_portal_sessions_client_key", "portal_sessions", ["client_key"])
    op.create_index("ix_portal_sessions_expires_at", "portal_sessions", ["expires_at"])
    op.create_index("ix_portal_sessions_user_id_expires_at", "portal_sessions", ["user_id", "expires_at"])
