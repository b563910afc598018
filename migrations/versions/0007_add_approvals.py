"""Add approvals, the conditions of rules that ask for one, and who decided a logged call"""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column(
        "tool_rules", sa.Column("approver_groups", sa.JSON(none_as_null=True), nullable=False, server_default="[]")
    )
    op.add_column("tool_rules", sa.Column("passkey", sa.Boolean(), nullable=False, server_default=sa.false()))
    for column in ("approval", "decided_by", "decided_with"):
        op.add_column("calls", sa.Column(column, sa.Text(), nullable=True))
    _add_approvals()


def _add_approvals() -> None:
    op.create_table(
        "approvals",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("binding", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("grant_id", sa.Text(), nullable=False),
        sa.Column("subject", sa.Text(), nullable=False),
        sa.Column("groups", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("tool", sa.Text(), nullable=False),
        sa.Column("tool_digest", sa.Text(), nullable=False),
        sa.Column("arguments_encrypted", sa.Text(), nullable=True),
        sa.Column("approver_groups", sa.Text(), nullable=False),
        sa.Column("passkey", sa.Boolean(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("decider_id", sa.Text(), nullable=True),
        sa.Column("decided_with", sa.Text(), nullable=True),
        sa.Column("void_because", sa.Text(), nullable=True),
        sa.Column("used_at", sa.Double(), nullable=True),
        sa.Column("step", sa.BigInteger(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.CheckConstraint(
            "(state = 'waiting') = (arguments_encrypted IS NOT NULL)",
            name=op.f("ck_approvals_arguments_only_while_waiting"),
        ),
        sa.CheckConstraint(
            "state IN ('waiting', 'allowed', 'denied', 'used', 'void')", name=op.f("ck_approvals_state")
        ),
        sa.ForeignKeyConstraint(
            ["decider_id"], ["users.id"], name=op.f("fk_approvals_decider_id"), ondelete="SET NULL"
        ),
        sa.ForeignKeyConstraint(["grant_id"], ["grants.id"], name=op.f("fk_approvals_grant_id"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_approvals")),
    )
    for column in ("binding", "subject", "grant_id", "decider_id", "expires_at"):
        op.create_index(op.f(f"ix_approvals_{column}"), "approvals", [column])
    for columns in (["state", "created_at", "id"], ["state", "approver_groups", "expires_at"]):
        op.create_index(op.f(f"ix_approvals_{'_'.join(columns)}"), "approvals", columns)
