"""Create the tables for the board, its entrants, their submissions and their rejected uploads."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "board",
        sa.Column("id", sa.String, nullable=False),
        sa.Column("description", sa.JSON, nullable=False),
        sa.Column("closes", sa.DateTime),
        sa.Column("time_zone", sa.String, nullable=False),
        sa.Column("exam", sa.LargeBinary, nullable=False),
        sa.Column("exam_version", sa.Integer, nullable=False),
        sa.Column("revision", sa.Integer, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_board"),
    )
    op.create_table(
        "entrants",
        sa.Column("id", sa.Integer, nullable=False),
        sa.Column("name", sa.String, nullable=False),
        sa.Column("folded_name", sa.String, nullable=False),
        sa.Column("token_hash", sa.String),
        sa.Column("baseline", sa.Boolean, nullable=False),
        sa.Column("hidden", sa.Boolean, nullable=False),
        sa.Column("nominated", sa.Integer),
        sa.PrimaryKeyConstraint("id", name="pk_entrants"),
        sa.UniqueConstraint("folded_name", name="uq_entrants_folded_name"),
        sa.UniqueConstraint("token_hash", name="uq_entrants_token_hash"),
    )
    op.create_table(
        "submissions",
        sa.Column("id", sa.Integer, nullable=False),
        sa.Column("entrant_id", sa.Integer, nullable=False),
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("key", sa.String),
        sa.Column("received", sa.DateTime, nullable=False),
        sa.Column("details", sa.JSON, nullable=False),
        sa.Column("public", sa.JSON),
        sa.Column("private", sa.JSON),
        sa.Column("predictions", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_submissions"),
        sa.ForeignKeyConstraint(["entrant_id"], ["entrants.id"], name="fk_submissions_entrant_id"),
        sa.UniqueConstraint("entrant_id", "number", name="uq_submissions_entrant_id_number"),
        sa.UniqueConstraint("entrant_id", "key", name="uq_submissions_entrant_id_key"),
    )
    op.create_table(
        "rejections",
        sa.Column("id", sa.Integer, nullable=False),
        sa.Column("entrant_id", sa.Integer, nullable=False),
        sa.Column("received", sa.DateTime, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_rejections"),
        sa.ForeignKeyConstraint(["entrant_id"], ["entrants.id"], name="fk_rejections_entrant_id"),
    )
    op.create_index("ix_rejections_entrant_id", "rejections", ["entrant_id"])
