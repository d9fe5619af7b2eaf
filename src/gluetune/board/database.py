"""Connect to SQLite or PostgreSQL, and migrate the tables to the current schema."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import URL, Connection, Engine, create_engine, event, exc, make_url

from gluetune.errors import RunError, UsageError, needing_extra

_TIMEOUT_SECONDS = 30
#: The statement that keeps two processes from migrating at once, by database.
_MIGRATION_LOCK = {
    # The write also makes the driver begin a transaction, so an interrupted migration changes nothing.
    "sqlite": "UPDATE board SET revision = revision",
    # A lock on the row would deadlock, since ALTER TABLE waits for every process that is waiting for the row.
    "postgresql": "LOCK TABLE board IN ACCESS EXCLUSIVE MODE",
}


def database_url(given: str | None, folder: Path) -> URL:
    """Return the SQLAlchemy URL of the PostgreSQL address `given` or, without one, of SQLite in `folder`."""
    if given is None:
        return URL.create("sqlite", database=str(folder.absolute() / "board.sqlite"))
    try:
        url = make_url(given)
    except (exc.ArgumentError, ValueError):
        url = None
    if url is None or url.get_backend_name() not in ("postgresql", "postgres"):
        raise UsageError(
            "bad_database",
            "--database takes PostgreSQL's address, such as postgresql://user@localhost/name. Leave it out "
            "for SQLite in the board's folder.",
        )
    return url.set(drivername="postgresql+psycopg")


def connect(url: URL) -> Engine:
    """Return an engine for `url`, set up for durable commits and concurrent readers."""
    # `hide_parameters` keeps labels and predictions out of the logs.
    if url.get_backend_name() == "sqlite":
        engine = create_engine(url, connect_args={"timeout": _TIMEOUT_SECONDS}, hide_parameters=True)
        event.listen(engine, "connect", _configure_sqlite)
        return engine
    with needing_extra("board", "PostgreSQL"):
        return create_engine(
            url,
            connect_args={"connect_timeout": _TIMEOUT_SECONDS},
            isolation_level="READ COMMITTED",  # A writer must see what the last holder of its lock wrote.
            pool_pre_ping=True,
            hide_parameters=True,
        )


def _configure_sqlite(connection: Any, _: Any) -> None:
    # Readers never wait for a writer, and a commit is on the disk before it returns.
    for setting in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
        connection.execute(f"PRAGMA {setting}")


@contextmanager
def explain_errors(engine: Engine) -> Iterator[None]:
    """Turn the database driver's errors into a `RunError` that names the cause and the remedy."""
    try:
        yield
    except (exc.DBAPIError, exc.TimeoutError) as error:
        cause = str(getattr(error, "orig", error)).strip().partition("\n")[0]
        remedy = "Check that it is running, that its address is right and that its disk has room."
        if "password" in cause:
            remedy = "Put its password in PGPASSWORD or ~/.pgpass."
        raise RunError(
            "database_failed", f"The database {engine.url.set(query={})} failed: {cause}. {remedy}"
        ) from None


@contextmanager
def transaction(url: URL) -> Iterator[Connection]:
    """Yield a one-off connection in a transaction, for work that is done before a board is open."""
    engine = connect(url)
    try:
        with explain_errors(engine), engine.begin() as connection:
            yield connection
    finally:
        engine.dispose()


def is_empty(connection: Connection) -> bool:
    """Return whether the database has never been migrated, and so holds no board."""
    return MigrationContext.configure(connection).get_current_revision() is None


def migrate(connection: Connection) -> None:
    """Run the Alembic migrations that the database lacks, or refuse one from a newer gluetune."""
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "gluetune.board:migrations")
    scripts = ScriptDirectory.from_config(config)
    version = MigrationContext.configure(connection).get_current_revision()
    if version == scripts.get_current_head():
        return
    if version is not None and version not in (script.revision for script in scripts.walk_revisions()):
        raise UsageError(
            "newer_format",
            f"The board's database has format {version}, which is newer than this gluetune. Upgrade it.",
        )
    if version is not None:
        connection.exec_driver_sql(_MIGRATION_LOCK[connection.dialect.name])
    command.upgrade(config, "head")
