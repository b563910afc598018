"""Add tools, tool rules and the call log"""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

JSON = sa.JSON(none_as_null=True)


def upgrade() -> None:
    _add_tools()
    _add_call_log()
    op.add_column("resources", sa.Column("tool_default", sa.Text(), nullable=False, server_default="allow"))
    op.add_column("resources", sa.Column("tool_changes", sa.Text(), nullable=False, server_default="accept"))
    op.add_column("resources", sa.Column("tool_groups", JSON, nullable=False, server_default="[]"))
    op.add_column("resources", sa.Column("tools_version", sa.Text(), nullable=False, server_default=""))
    op.add_column("resources", sa.Column("first_listed_at", sa.Double(), nullable=True))
    op.add_column("resources", sa.Column("confirmed_version", sa.Text(), nullable=True))
    op.add_column("resources", sa.Column("confirmed_at", sa.Double(), nullable=True))
    op.add_column("resources", sa.Column("old_guard_heard_at", sa.Double(), nullable=True))
    op.add_column("grants", sa.Column("read_only", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("grants", sa.Column("joined_group_at", sa.Double(), nullable=True))
    # Any user may have joined a group since their last token was made.
    op.execute("UPDATE grants SET joined_group_at = last_used_at WHERE user_id IS NOT NULL AND revoked_at IS NULL")
    op.add_column("audit", sa.Column("position", sa.BigInteger(), nullable=True))
    _index("audit", "position", "id")


def _index(table: str, *columns: str, **options: object) -> None:
    op.create_index(op.f(f"ix_{table}_{'_'.join(columns)}"), table, list(columns), **options)


def _owned_by_resource(table: str) -> sa.ForeignKeyConstraint:
    return sa.ForeignKeyConstraint(
        ["resource_id"], ["resources.id"], name=op.f(f"fk_{table}_resource_id"), ondelete="CASCADE"
    )


def _add_tools() -> None:
    op.create_table(
        "tools",
        sa.Column("resource_id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("tool_class", sa.Text(), nullable=False),
        sa.Column("hinted", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("held", sa.Boolean(), nullable=False),
        sa.Column("confirmed", sa.Boolean(), nullable=False),
        sa.Column("definition", sa.Text(), nullable=False),
        sa.Column("earlier_definition", sa.Text(), nullable=False),
        sa.Column("changed_at", sa.Double(), nullable=False),
        sa.Column("audited_changes", JSON, nullable=False),
        sa.CheckConstraint("tool_class IN ('read', 'write', 'destructive')", name=op.f("ck_tools_tool_class")),
        _owned_by_resource("tools"),
        sa.PrimaryKeyConstraint("resource_id", "name", name=op.f("pk_tools")),
    )
    _index("tools", "held")
    op.create_table(
        "tool_rules",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("resource_id", sa.Text(), nullable=False),
        sa.Column("pattern", sa.Text(), nullable=False),
        sa.Column("verdict", sa.Text(), nullable=True),
        sa.Column("groups", JSON, nullable=False),
        sa.Column("except_groups", JSON, nullable=False),
        sa.Column("clients", JSON, nullable=False),
        sa.Column("per_minute", sa.BigInteger(), nullable=True),
        _owned_by_resource("tool_rules"),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_tool_rules")),
    )
    _index("tool_rules", "resource_id", "pattern", "id")


def _add_call_log() -> None:
    op.create_table(
        "calls",
        sa.Column(
            "position", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), autoincrement=False, nullable=False
        ),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("subject", sa.Text(), nullable=False),
        sa.Column("user", sa.Text(), nullable=True),
        sa.Column("client_id", sa.Text(), nullable=False),
        sa.Column("grant_id", sa.Text(), nullable=True),
        sa.Column("resource", sa.Text(), nullable=False),
        sa.Column("tool", sa.Text(), nullable=False),
        sa.Column("outcome", sa.Text(), nullable=False),
        sa.Column("cause", sa.Text(), nullable=True),
        sa.Column("rule", sa.Text(), nullable=True),
        sa.Column("reference", sa.Text(), nullable=True),
        sa.Column("duration_ms", sa.Double(), nullable=False),
        sa.Column("trace_id", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("position", name=op.f("pk_calls")),
    )
    _index("calls", "at", "position")
    _index("calls", "client_id", "at", "position")
    _index("calls", "resource", "at", "position")
    _index("calls", "user", "at", "position", "tool", "outcome")
    _index("calls", "tool", "at", "position", "outcome")
    _index("calls", "outcome", "at", "position", "tool")
    has_reference = sa.text("reference IS NOT NULL")
    _index("calls", "reference", sqlite_where=has_reference, postgresql_where=has_reference)
    op.create_table(
        "call_senders",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("next_number", sa.BigInteger(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_call_senders")),
    )
    _index("call_senders", "expires_at")
    op.create_table(
        "call_tallies",
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("resource", sa.Text(), nullable=False),
        sa.Column("day", sa.BigInteger(), nullable=False),
        sa.Column("outcome", sa.Text(), nullable=False),
        sa.Column("count", sa.BigInteger(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("key", name=op.f("pk_call_tallies")),
    )
    _index("call_tallies", "day")
    _index("call_tallies", "expires_at")
    _index("call_tallies", "resource", "day")
