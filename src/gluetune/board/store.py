"""An open board: a folder that never changes, and a database that holds all that does."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError
from sqlalchemy import select, update
from sqlalchemy.orm import Session

from gluetune.board import database, deadlines, passwords
from gluetune.board.exam import Exam
from gluetune.board.models import State
from gluetune.board.views import Description, Rules
from gluetune.errors import RunError, UsageError
from gluetune.files import replacing
from gluetune.messages import log

MANIFEST, DOWNLOAD = "board.json", "download.zip"


class Manifest(BaseModel):
    format: Literal[1] = 1
    id: str
    #: PostgreSQL's address, or null for SQLite beside this file. Only an older board's has a password.
    database: str | None


class Board:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        manifest = _drop_stored_password(_read_manifest(self.folder), self.folder)
        self.id = manifest.id
        url = database.database_url(manifest.database, self.folder)
        self._engine = database.connect(url)
        self._exam: tuple[int, Exam] | None = None
        try:
            if manifest.database is None and not Path(str(url.database)).is_file():
                raise self._not_in_database()
            self.description = self._open()
        except BaseException:
            self._engine.dispose()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._engine.dispose()

    @contextmanager
    def reading(self) -> Iterator[Session]:
        with database.explained(self._engine), Session(self._engine, expire_on_commit=False) as session:
            yield session

    @contextmanager
    def writing(self) -> Iterator[tuple[Session, State]]:
        """A transaction that excludes every other writer, in any process. Keep slow work out of it."""
        with self.reading() as session, session.begin():
            # A write that changes nothing takes the lock in both databases. SQLite has no FOR UPDATE.
            session.execute(update(State).values(revision=State.revision))
            yield session, session.get_one(State, self.id)

    def state(self) -> State:
        with self.reading() as session:
            return session.get_one(State, self.id)

    def rules(self) -> Rules:
        state = self.state()
        return Rules(
            **dict(self.description),
            closes=state.closes,
            time_zone=state.time_zone,
            closed=state.closed_at(deadlines.now()),
        )

    def exam(self) -> tuple[int, Exam]:
        """The hidden rows, with their version."""
        if self._exam is None or self._exam[0] != self.state().exam_version:
            with self.reading() as session:
                version, packed = session.execute(select(State.exam_version, State.exam)).one()
            self._exam = version, Exam.unpack(packed)
        return self._exam

    def _open(self) -> Description:
        with database.explained(self._engine), self._engine.begin() as connection:
            if database.is_empty(connection):
                raise self._not_in_database()
            database.migrate(connection)
            description = connection.scalar(select(State.description).where(State.id == self.id))
        if description is None:
            raise self._not_in_database()
        return Description.model_validate(description)

    def _not_in_database(self) -> UsageError:
        return UsageError(
            "wrong_database",
            f"The database {self._engine.url.set(query={})} does not hold the board in {self.folder}. "
            f"Restore it from a backup, or correct `database` in {self.folder / MANIFEST}.",
        )


def _drop_stored_password(manifest: Manifest, folder: Path) -> Manifest:
    """Take the password out of an older board's manifest, once the board is seen to open without it."""
    address = passwords.without_password(manifest.database)
    if address == manifest.database:
        return manifest
    path, cleaned = folder / MANIFEST, manifest.model_copy(update={"database": address})
    with suppress(RunError, OSError):
        if passwords.login_will_last(path):
            with database.transaction(database.database_url(address, folder)) as connection:
                connection.execute(select(State.id))
            with replacing(path) as draft:
                draft.write_text(cleaned.model_dump_json(indent=2), encoding="utf-8")
            log.warning(
                "The board opens without the password that %s held, so it has been removed from that file. "
                "Backups and other copies of the file still hold it.",
                path,
            )
            return cleaned
    log.warning(
        "%s holds the database's password in clear. Put the password in ~/.pgpass and unset PGPASSWORD, and "
        "the next command removes it. Or delete it from `database` in that file, and set PGPASSWORD.",
        path,
    )
    return manifest


def _read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        return Manifest.model_validate_json(path.read_bytes())
    except OSError as error:
        raise UsageError(
            "not_a_board",
            f"{path} cannot be read ({error.strerror}). Name a folder that `gluetune board create` made.",
        ) from None
    except ValidationError:
        raise UsageError(
            "bad_board",
            f"{path} is damaged, or was written by a newer gluetune. Restore it, or upgrade gluetune.",
        ) from None
