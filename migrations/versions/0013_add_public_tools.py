"""Add the public tools that each resource's guard has reported"""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    public_tools = sa.Column("public_tools", sa.JSON(none_as_null=True), nullable=False, server_default="[]")
    op.add_column("resources", public_tools)
