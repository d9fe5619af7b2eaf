"""Add the board's description, contact and privacy, uploads' file names, and each entrant's last refusal."""

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.add_column("board", sa.Column("about", sa.String, nullable=False, server_default=""))
    op.add_column("board", sa.Column("contact", sa.String, nullable=False, server_default=""))
    op.add_column("board", sa.Column("members_only", sa.Boolean, nullable=False, server_default=sa.false()))
    op.add_column("submissions", sa.Column("filename", sa.String, nullable=False, server_default=""))
    op.add_column("entrants", sa.Column("refusal", sa.JSON))
