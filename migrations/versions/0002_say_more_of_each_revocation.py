"""Say more of each revocation"""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("revocations", sa.Column("resource_key", sa.Text(), nullable=True))
    op.add_column("revocations", sa.Column("renewed_as", sa.Text(), nullable=True))
