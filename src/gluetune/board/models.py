"""The database's tables. A change here needs a migration in `migrations/versions`."""

from datetime import UTC, datetime
from typing import Any, ClassVar

from sqlalchemy import JSON, DateTime, Dialect, ForeignKey, MetaData, TypeDecorator, UniqueConstraint
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

Json = dict[str, Any]


class Moment(TypeDecorator[datetime]):
    """SQLite forgets time zones, so every time is kept as UTC."""

    impl = DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


class Base(DeclarativeBase):
    type_annotation_map: ClassVar = {datetime: Moment, Json: JSON(none_as_null=True)}
    metadata = MetaData(
        naming_convention={
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "fk": "fk_%(table_name)s_%(column_0_N_name)s",
            "pk": "pk_%(table_name)s",
        }
    )


class State(Base):
    """The only row of its table. Every writer locks it first."""

    __tablename__ = "board"

    #: Random, and also in the board's folder.
    id: Mapped[str] = mapped_column(primary_key=True)
    description: Mapped[Json] = mapped_column(deferred=True)
    closes: Mapped[datetime | None]
    time_zone: Mapped[str]
    exam: Mapped[bytes] = mapped_column(deferred=True)
    #: Counts corrections to `exam`.
    exam_version: Mapped[int] = mapped_column(default=0)
    #: Counts changes to the rankings, so that servers know when their copy is old.
    revision: Mapped[int] = mapped_column(default=0)

    def closed_at(self, moment: datetime) -> bool:
        return self.closes is not None and self.closes <= moment


class Entrant(Base):
    __tablename__ = "entrants"

    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]
    #: What makes two names the same.
    folded_name: Mapped[str] = mapped_column(unique=True)
    #: Null for a baseline, and once revoked.
    token_hash: Mapped[str | None] = mapped_column(unique=True)
    baseline: Mapped[bool] = mapped_column(default=False)
    hidden: Mapped[bool] = mapped_column(default=False)
    #: A submission's number. Null means the standing one.
    nominated: Mapped[int | None]


class Submission(Base):
    __tablename__ = "submissions"
    __table_args__ = (UniqueConstraint("entrant_id", "number"), UniqueConstraint("entrant_id", "key"))

    id: Mapped[int] = mapped_column(primary_key=True)
    entrant_id: Mapped[int] = mapped_column(ForeignKey("entrants.id"))
    #: From 1, for each entrant.
    number: Mapped[int]
    #: A hash of the sender's key and the file, so that sending them again counts nothing twice.
    key: Mapped[str | None]
    received: Mapped[datetime]
    details: Mapped[Json]
    #: Only a submission that stood has public marks, so no other's can leak. An entrant's last one stands.
    public: Mapped[Json | None]
    #: Filled in after closing.
    private: Mapped[Json | None]
    predictions: Mapped[bytes] = mapped_column(deferred=True)


class Rejection(Base):
    __tablename__ = "rejections"

    id: Mapped[int] = mapped_column(primary_key=True)
    entrant_id: Mapped[int] = mapped_column(ForeignKey("entrants.id"), index=True)
    received: Mapped[datetime]
