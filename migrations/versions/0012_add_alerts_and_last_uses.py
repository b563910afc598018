"""Add alerts, and the last uses that an access review shows"""

import sqlalchemy as sa
from alembic import op

from authsrv import clock

revision = "0012"
down_revision = "0011"


def _switch(name: str) -> sa.Column[bool]:
    return sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false())


def upgrade() -> None:
    op.add_column("attempts", _switch("is_check"))
    op.add_column("tools", _switch("has_chosen_class"))
    op.add_column("resources", _switch("announced_failing"))
    op.add_column("webhooks", _switch("is_gone"))
    op.add_column("webhooks", sa.Column("events", sa.JSON(none_as_null=True), nullable=False, server_default="[]"))

    op.create_table(
        "alerts",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("event", sa.Text(), nullable=False),
        sa.Column("quiet_until", sa.Double(), nullable=False),
        sa.Column("repeats", sa.BigInteger(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_alerts")),
    )
    op.create_index("ix_alerts_event_quiet_until", "alerts", ["event", "quiet_until"])
    op.create_index("ix_alerts_expires_at", "alerts", ["expires_at"])

    op.create_table(
        "last_uses",
        sa.Column("grant_id", sa.Text(), nullable=False),
        sa.Column("subject", sa.Text(), nullable=False),
        sa.Column("resource_id", sa.Text(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("grant_id", name=op.f("pk_last_uses")),
    )
    op.create_index("ix_last_uses_subject", "last_uses", ["subject"])
    op.create_index("ix_last_uses_expires_at", "last_uses", ["expires_at"])
    # An earlier release forgot a use with its grant, so access that has no known use may still have been used.
    remember = "INSERT INTO state (name, value) SELECT 'uses_known_since', :now WHERE EXISTS (SELECT 1 FROM resources)"
    op.execute(sa.text(remember).bindparams(now=repr(clock.now())))
