"""Add apps that have their own login, with their users and organizations"""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("providers", sa.Column("login_url", sa.Text(), nullable=False, server_default=""))
    op.add_column("providers", sa.Column("app_secret_digest", sa.Text(), nullable=True))
    op.add_column("resources", sa.Column("sign_in", sa.Text(), nullable=False, server_default=""))
    op.add_column("users", sa.Column("app", sa.Text(), nullable=True))
    op.add_column("users", sa.Column("external_id", sa.Text(), nullable=True))
    op.create_index(op.f("ix_users_app_external_id"), "users", ["app", "external_id"], unique=True)
    op.add_column("pending_requests", sa.Column("app_login", sa.Text(), nullable=True))
    op.add_column(
        "pending_requests", sa.Column("organizations", sa.JSON(none_as_null=True), nullable=False, server_default="[]")
    )
    op.add_column("calls", sa.Column("organization", sa.Text(), nullable=True))
    for table in ("grants", "connections", "connection_links"):
        for column in ("organization_id", "organization_name"):
            op.add_column(table, sa.Column(column, sa.Text(), nullable=False, server_default=""))
    has_one = sa.text("organization_id <> ''")
    op.create_index(
        op.f("ix_grants_organization_id"), "grants", ["organization_id"], sqlite_where=has_one, postgresql_where=has_one
    )
    with op.batch_alter_table("connections") as connections:
        connections.drop_constraint(op.f("uq_connections_user_id_service_id"), type_="unique")
        connections.create_unique_constraint(
            op.f("uq_connections_user_id_service_id_organization_id"), ["user_id", "service_id", "organization_id"]
        )
    _add_logins()


def _add_logins() -> None:
    op.create_table(
        "app_logins",
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("provider_id", sa.Text(), nullable=False),
        sa.Column("browser_digest", sa.Text(), nullable=False),
        sa.Column("network", sa.Text(), nullable=False),
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("then", sa.Text(), nullable=False),
        sa.Column("answer", sa.Text(), nullable=True),
        sa.Column("subject", sa.Text(), nullable=True),
        sa.Column("code_digest", sa.Text(), nullable=True),
        sa.Column("ticket_digest", sa.Text(), nullable=True),
        sa.Column("signed_in_at", sa.Double(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(
            ["provider_id"], ["providers.id"], name=op.f("fk_app_logins_provider_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("digest", name=op.f("pk_app_logins")),
        sa.UniqueConstraint("ticket_digest", name=op.f("uq_app_logins_ticket_digest")),
    )
    for column in ("provider_id", "network", "expires_at"):
        op.create_index(op.f(f"ix_app_logins_{column}"), "app_logins", [column])
