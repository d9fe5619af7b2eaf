"""The database's tables, as SQLAlchemy models. A change here needs a migration in `migrations/versions`."""

from datetime import UTC, datetime
from typing import Any, ClassVar

from sqlalchemy import JSON, DateTime, Dialect, ForeignKey, MetaData, TypeDecorator, UniqueConstraint
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from gluetune.board import deadlines

Json = dict[str, Any]


class UtcDateTime(TypeDecorator[datetime]):
    """A column type that stores every time as UTC, because SQLite forgets time zones."""

    impl = DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


class Base(DeclarativeBase):
    """The base of all tables. Constraints get fixed names, so that migrations can refer to them."""

    type_annotation_map: ClassVar = {datetime: UtcDateTime, Json: JSON(none_as_null=True)}
    metadata = MetaData(
        naming_convention={
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "fk": "fk_%(table_name)s_%(column_0_N_name)s",
            "pk": "pk_%(table_name)s",
        }
    )


class BoardState(Base):
    """The board's settings and hidden test set. Its table has one row, which every writer locks first.

    Attributes:
        id: A random id, which the board's folder also holds.
        labels_version: Counts corrections to the labels.
        revision: Counts changes to the rankings, so that servers know when their cached copy is stale.
    """

    __tablename__ = "board"

    id: Mapped[str] = mapped_column(primary_key=True)
    description: Mapped[Json] = mapped_column(deferred=True)
    closes: Mapped[datetime | None]
    time_zone: Mapped[str]
    about: Mapped[str] = mapped_column(default="", deferred=True)
    contact: Mapped[str] = mapped_column(default="")
    members_only: Mapped[bool] = mapped_column(default=False)
    hidden_test: Mapped[bytes] = mapped_column("exam", deferred=True)
    labels_version: Mapped[int] = mapped_column("exam_version", default=0)
    revision: Mapped[int] = mapped_column(default=0)

    def closed_at(self, moment: datetime) -> bool:
        return self.closes is not None and self.closes <= moment

    @property
    def closed(self) -> bool:
        return self.closed_at(deadlines.now())


class Entrant(Base):
    """A person, a team or a baseline on the board.

    Attributes:
        folded_name: The normalised name, which must be unique.
        token_hash: None for a baseline, and for an entrant whose token was revoked.
        nominated: The number of the submission for the final ranking. None means the standing one.
        refusal: The last form that was refused, which the page shows after its redirect.
    """

    __tablename__ = "entrants"

    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]
    folded_name: Mapped[str] = mapped_column(unique=True)
    token_hash: Mapped[str | None] = mapped_column(unique=True)
    baseline: Mapped[bool] = mapped_column(default=False)
    hidden: Mapped[bool] = mapped_column(default=False)
    nominated: Mapped[int | None]
    refusal: Mapped[Json | None] = mapped_column(deferred=True)


class Submission(Base):
    """One accepted upload, with its predictions.

    Attributes:
        number: Counts each entrant's submissions from 1.
        key: A hash of the sender's idempotency key and the file, so that a retry counts only once.
        public: The public scores. Only a submission that stood has them, so no other's can leak. An entrant's
            last submission with public scores is the standing one.
        private: The private scores, which are filled in after closing.
    """

    __tablename__ = "submissions"
    __table_args__ = (UniqueConstraint("entrant_id", "number"), UniqueConstraint("entrant_id", "key"))

    id: Mapped[int] = mapped_column(primary_key=True)
    entrant_id: Mapped[int] = mapped_column(ForeignKey("entrants.id"))
    number: Mapped[int]
    key: Mapped[str | None]
    received: Mapped[datetime]
    filename: Mapped[str] = mapped_column(default="")
    details: Mapped[Json]
    public: Mapped[Json | None]
    private: Mapped[Json | None]
    predictions: Mapped[bytes] = mapped_column(deferred=True)
    entrant: Mapped[Entrant] = relationship(lazy="raise")


class Rejection(Base):
    """One refused upload, kept for an hour to enforce the rate limit."""

    __tablename__ = "rejections"

    id: Mapped[int] = mapped_column(primary_key=True)
    entrant_id: Mapped[int] = mapped_column(ForeignKey("entrants.id"), index=True)
    received: Mapped[datetime]
