"""Provision users by SCIM, let invitations be claimed, and pass claims to tools"""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

# An account is claimable only if the audit log still reaches back to its invitation, and nothing shows any use.
# A reset was audited as user.invite too, so only an entry that came with the account counts.
_MARK_CLAIMABLE = """
UPDATE users SET claimable = true
WHERE password_hash IS NULL
AND EXISTS (
    SELECT 1 FROM audit WHERE target = users.name AND action = 'user.invite' AND abs(at - users.created_at) < 1
)
AND NOT EXISTS (SELECT 1 FROM audit WHERE actor = 'user:' || users.name)
AND NOT EXISTS (
    SELECT 1 FROM audit WHERE target = users.name AND action IN ('user.sign_in', 'user.password', 'identity.link')
)
AND NOT EXISTS (SELECT 1 FROM identities WHERE user_id = users.id)
AND NOT EXISTS (SELECT 1 FROM passkeys WHERE user_id = users.id)
AND NOT EXISTS (SELECT 1 FROM authenticators WHERE user_id = users.id)
AND NOT EXISTS (SELECT 1 FROM sessions WHERE user_id = users.id)
AND NOT EXISTS (SELECT 1 FROM grants WHERE user_id = users.id)
AND NOT EXISTS (SELECT 1 FROM connections WHERE user_id = users.id)
"""


def upgrade() -> None:
    _add_columns()
    _create_scim_tables()
    _fill_keys("users", "email")
    _fill_keys("identities", "label")
    op.execute(_MARK_CLAIMABLE)


def _text(name: str) -> sa.Column[str]:
    return sa.Column(name, sa.Text(), nullable=False, server_default="")


def _switch(name: str) -> sa.Column[bool]:
    return sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false())


def _add_columns() -> None:
    for table in ("sessions", "pending_requests", "grants"):
        op.add_column(table, _text("passed_claims"))
    op.add_column("users", _text("display_name"))
    op.add_column("users", sa.Column("email_key", sa.Text()))
    op.add_column("users", _switch("disabled_by_provider"))
    op.add_column("users", _switch("claimable"))
    op.create_index(op.f("ix_users_email_key"), "users", ["email_key"])
    op.add_column("identities", sa.Column("external_id", sa.Text()))
    op.add_column("identities", _switch("provisioned"))
    op.add_column("identities", _switch("scim_confirms"))
    op.add_column("identities", _text("label_key"))
    op.create_index(op.f("ix_identities_provider_id_label_key"), "identities", ["provider_id", "label_key"])
    op.create_index(op.f("ix_identities_provider_id_external_id"), "identities", ["provider_id", "external_id"])
    op.add_column("providers", sa.Column("pass_claims", sa.JSON(), nullable=False, server_default="[]"))
    op.add_column("providers", _text("scim_claim"))
    op.add_column("providers", sa.Column("scim_confirmed_at", sa.Double(), nullable=False, server_default="0"))
    op.add_column("resources", _switch("pass_email"))


def _reference(table: str, column: str, target: str) -> sa.ForeignKeyConstraint:
    return sa.ForeignKeyConstraint([column], [target], name=op.f(f"fk_{table}_{column}"), ondelete="CASCADE")


def _create_provisioned(table: str, *own: sa.schema.SchemaItem) -> None:
    op.create_table(
        table,
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("provider_id", sa.Text(), nullable=False),
        sa.Column("name_key", sa.Text(), nullable=False),
        sa.Column("external_id", sa.Text()),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("modified_at", sa.Double(), nullable=False),
        *own,
        sa.PrimaryKeyConstraint("id", name=op.f(f"pk_{table}")),
        _reference(table, "provider_id", "providers.id"),
        sa.UniqueConstraint("provider_id", "name_key", name=op.f(f"uq_{table}_provider_id_name_key")),
        sa.UniqueConstraint("provider_id", "external_id", name=op.f(f"uq_{table}_provider_id_external_id")),
    )
    op.create_index(op.f(f"ix_{table}_provider_id_created_at_id"), table, ["provider_id", "created_at", "id"])


def _create_scim_tables() -> None:
    op.create_table(
        "scim_tokens",
        sa.Column("provider_id", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("used_at", sa.Double()),
        sa.Column("last_request", sa.Text(), nullable=False),
        sa.Column("failed_at", sa.Double()),
        sa.Column("last_failure", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("provider_id", name=op.f("pk_scim_tokens")),
        _reference("scim_tokens", "provider_id", "providers.id"),
        sa.UniqueConstraint("digest", name=op.f("uq_scim_tokens_digest")),
    )
    _create_provisioned(
        "scim_users",
        sa.Column("identity_id", sa.Text(), nullable=False),
        sa.Column("attributes", sa.JSON(), nullable=False),
        sa.Column("email_keys", sa.Text(), nullable=False),
        sa.Column("active", sa.Boolean(), nullable=False),
        sa.Column("version", sa.BigInteger(), nullable=False),
        _reference("scim_users", "identity_id", "identities.id"),
        sa.UniqueConstraint("identity_id", name=op.f("uq_scim_users_identity_id")),
    )
    _create_provisioned(
        "scim_groups",
        sa.Column("display_name", sa.Text(), nullable=False),
        sa.Column("group_name", sa.Text(), nullable=False),
        _reference("scim_groups", "group_name", "groups.name"),
        sa.UniqueConstraint("group_name", name=op.f("uq_scim_groups_group_name")),
    )
    op.create_table(
        "scim_members",
        sa.Column("group_id", sa.Text(), nullable=False),
        sa.Column("user_id", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("group_id", "user_id", name=op.f("pk_scim_members")),
        _reference("scim_members", "group_id", "scim_groups.id"),
        _reference("scim_members", "user_id", "scim_users.id"),
    )
    op.create_index(op.f("ix_scim_members_user_id"), "scim_members", ["user_id"])
    op.create_table(
        "former_scim_users",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("provider_id", sa.Text(), nullable=False),
        sa.Column("external_id", sa.Text()),
        sa.Column("subject", sa.Text()),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_former_scim_users")),
        _reference("former_scim_users", "provider_id", "providers.id"),
    )
    for column in ("provider_id", "external_id", "subject"):
        op.create_index(op.f(f"ix_former_scim_users_{column}"), "former_scim_users", [column])


def _fill_keys(table_name: str, column: str) -> None:
    """The databases' own `lower` functions differ on letters outside ASCII, which must be left as they are."""
    connection = op.get_bind()
    table = sa.table(table_name, sa.column("id"), sa.column(column), sa.column(f"{column}_key"))
    rows = connection.execute(sa.select(table.c.id, table.c[column]).where(table.c[column].is_not(None))).all()
    keys = [{"row_id": row_id, f"{column}_key": value.encode().lower().decode()} for row_id, value in rows]
    if keys:
        connection.execute(table.update().where(table.c.id == sa.bindparam("row_id")), keys)
