"""Open a board, which is a folder that never changes and a database that holds everything that does."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError
from sqlalchemy import select, update
from sqlalchemy.orm import Session, undefer

from gluetune.board import database, passwords
from gluetune.board.download_reader import Download
from gluetune.board.hidden_test import HiddenTest, Predictions, unpack_predictions
from gluetune.board.models import BoardState, Submission
from gluetune.board.schemas import Description, Rules
from gluetune.errors import RunError, UsageError
from gluetune.files import replacing
from gluetune.messages import log

MANIFEST, DOWNLOAD = "board.json", "download.zip"


class Manifest(BaseModel):
    """The contents of `board.json`.

    Attributes:
        database: PostgreSQL's address, or None for SQLite in the folder. Only an older board's has a
            password.
    """

    format: Literal[1] = 1
    id: str
    database: str | None


class Board:
    """An open board. Opening it migrates its database, and leaving its `with` block disconnects."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        manifest = _drop_stored_password(_read_manifest(self.folder), self.folder)
        self.id = manifest.id
        self.download = Download(self.folder / DOWNLOAD)
        url = database.database_url(manifest.database, self.folder)
        self._engine = database.connect(url)
        self._exam: tuple[int, HiddenTest] | None = None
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
        """Yield a database session that takes no lock."""
        with database.explain_errors(self._engine), Session(self._engine, expire_on_commit=False) as session:
            yield session

    @contextmanager
    def writing(self) -> Iterator[tuple[Session, BoardState]]:
        """Yield a transaction that excludes every other writer, in any process. Keep slow work out of it."""
        with self.reading() as session, session.begin():
            # A write that changes nothing takes the lock in both databases. SQLite has no FOR UPDATE.
            session.execute(update(BoardState).values(revision=BoardState.revision))
            yield session, session.get_one(BoardState, self.id)

    def state(self) -> BoardState:
        """Read the board's current deadline and revision."""
        with self.reading() as session:
            return session.get_one(BoardState, self.id)

    def rules(self) -> Rules:
        """Return the board's description with its current deadline, contact and other changeable settings."""
        with self.reading() as session:
            state = session.get_one(BoardState, self.id, options=[undefer(BoardState.about)])
        return current_rules(self.description, state)

    def predictions(self, submission_id: int) -> Predictions:
        """Read the predictions of one submission."""
        with self.reading() as session:
            return unpack_predictions(session.get_one(Submission, submission_id).predictions)

    def hidden_test(self) -> tuple[int, HiddenTest]:
        """Return the labels' version and the hidden test set, which is cached until a correction."""
        if self._exam is None or self._exam[0] != self.state().labels_version:
            with self.reading() as session:
                version, packed = session.execute(
                    select(BoardState.labels_version, BoardState.hidden_test)
                ).one()
            self._exam = version, HiddenTest.unpack(packed)
        return self._exam

    def _open(self) -> Description:
        """Migrate the database, check that it holds this board, and return the board's description."""
        with database.explain_errors(self._engine), self._engine.begin() as connection:
            if database.is_empty(connection):
                raise self._not_in_database()
            database.migrate(connection)
            description = connection.scalar(select(BoardState.description).where(BoardState.id == self.id))
        if description is None:
            raise self._not_in_database()
        return Description.model_validate(description)

    def _not_in_database(self) -> UsageError:
        return UsageError(
            "wrong_database",
            f"The database {self._engine.url.set(query={})} does not hold the board in {self.folder}. "
            f"Restore it from a backup, or correct `database` in {self.folder / MANIFEST}.",
        )


def current_rules(description: Description, state: BoardState) -> Rules:
    """Combine the settings that are fixed at creation with those that `state` holds."""
    changeable = {name: getattr(state, name) for name in Rules.model_fields.keys() - dict(description)}
    return Rules(**dict(description), **changeable)


def _drop_stored_password(manifest: Manifest, folder: Path) -> Manifest:
    """Take the password out of an older board's manifest, once the board is seen to open without it."""
    address = passwords.without_password(manifest.database)
    if address == manifest.database:
        return manifest
    path, cleaned = folder / MANIFEST, manifest.model_copy(update={"database": address})
    with suppress(RunError, OSError):
        if passwords.login_needs_no_shell(path):
            with database.transaction(database.database_url(address, folder)) as connection:
                connection.execute(select(BoardState.id))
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
    """Read `board.json`, refusing a folder that is not a board."""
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
