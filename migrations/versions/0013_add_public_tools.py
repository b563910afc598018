"""Add the public tools that each resource's guard has reported, and mend restored clients"""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    public_tools = sa.Column("public_tools", sa.JSON(none_as_null=True), nullable=False, server_default="[]")
    op.add_column("resources", public_tools)
    for column in ("only_resources", "only_scopes"):  # A restore by an earlier release wrote JSON's null for NULL.
        op.execute(f"UPDATE clients SET {column} = NULL WHERE CAST({column} AS TEXT) = 'null'")  # noqa: S608
