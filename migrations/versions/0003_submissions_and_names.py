"""Keep the answers to forms, name resources and webhooks, and index the audit log by time"""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "submissions",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("answer_encrypted", sa.Text(), nullable=True),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_submissions")),
    )
    op.create_index(op.f("ix_submissions_expires_at"), "submissions", ["expires_at"])
    op.add_column("resources", sa.Column("name", sa.Text(), nullable=False, server_default=""))
    op.add_column("resources", sa.Column("description", sa.Text(), nullable=False, server_default=""))
    op.add_column("resources", sa.Column("tick_all", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("webhooks", sa.Column("name", sa.Text(), nullable=False, server_default=""))
    op.add_column("webhooks", sa.Column("format", sa.Text(), nullable=False, server_default=""))
    for column in ("actor", "action", "target"):
        op.create_index(op.f(f"ix_audit_{column}_at_id"), "audit", [column, "at", "id"])
