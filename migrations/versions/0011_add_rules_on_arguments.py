"""Add rules on arguments, remembered approvals and shared limits"""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def _list(name: str) -> sa.Column[object]:
    return sa.Column(name, sa.JSON(none_as_null=True), nullable=False, server_default="[]")


def upgrade() -> None:
    op.add_column("tools", sa.Column("arguments", sa.JSON(none_as_null=True), nullable=True))
    op.add_column("tools", _list("former_arguments"))
    for name in ("when", "unless", "record", "vary"):
        op.add_column("tool_rules", _list(name))
    op.add_column("tool_rules", sa.Column("remember", sa.BigInteger(), nullable=False, server_default="0"))
    op.add_column("tool_rules", sa.Column("per_day", sa.BigInteger(), nullable=True))
    op.add_column("calls", sa.Column("arguments", sa.Text(), nullable=True))

    op.add_column("approvals", sa.Column("remember", sa.BigInteger(), nullable=False, server_default="0"))
    op.add_column("approvals", _list("vary"))
    op.add_column("approvals", _list("causes"))
    op.add_column("approvals", sa.Column("conditions_digest", sa.Text(), nullable=False, server_default=""))
    op.add_column("approvals", sa.Column("like_binding", sa.Text(), nullable=True))
    op.add_column("approvals", sa.Column("is_remembered", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.create_index("ix_approvals_like_binding", "approvals", ["like_binding"])

    op.create_table(
        "minute_counts",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("resource_id", sa.Text(), nullable=False),
        sa.Column("position", sa.BigInteger(), nullable=False),
        sa.Column("sender", sa.Text(), nullable=False),
        sa.Column("counts", sa.Text(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_minute_counts")),
    )
    op.create_index("ix_minute_counts_expires_at", "minute_counts", ["expires_at"])
    op.create_index("ix_minute_counts_resource_id_position", "minute_counts", ["resource_id", "position"])
    op.create_table(
        "daily_counts",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("count", sa.BigInteger(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_daily_counts")),
    )
    op.create_index("ix_daily_counts_expires_at", "daily_counts", ["expires_at"])
