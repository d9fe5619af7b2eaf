import os
import secrets
from contextlib import ExitStack
from itertools import count

import pytest
from fastapi.testclient import TestClient
from sqlalchemy import create_engine, make_url

from gluetune.board.server import state
from gluetune.board.server.app import application
from gluetune.board.store import Board
from tests.support.boards import Contest, write_messages

POSTGRES = os.environ.get("GLUETUNE_TEST_POSTGRES")


def pytest_runtest_setup(item):
    """Skipped from here, and not by a mark, they make one line in the summary."""
    if not POSTGRES and hasattr(item, "callspec") and item.callspec.params.get("database") == "postgres":
        pytest.skip("GLUETUNE_TEST_POSTGRES does not name a PostgreSQL server (see .ci/postgres)")


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, monkeypatch):
    """The `database` option of `create`. In PostgreSQL, each test has a schema of its own."""
    if request.param == "sqlite":
        yield None
        return
    url, schema = make_url(POSTGRES), f"test_{secrets.token_hex(8)}"
    monkeypatch.setenv("PGPASSWORD", url.password or os.environ.get("PGPASSWORD", ""))
    engine = create_engine(url.set(drivername="postgresql+psycopg"), isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        connection.exec_driver_sql(f"CREATE SCHEMA {schema}")
        address = url.update_query_dict({"options": f"-csearch_path={schema}"})._replace(password=None)
        yield address.render_as_string()
        connection.exec_driver_sql(f"DROP SCHEMA {schema} CASCADE")
    engine.dispose()


@pytest.fixture(scope="session")
def messages(tmp_path_factory):
    """With the default share, 100 of its rows are public."""
    return write_messages(tmp_path_factory.mktemp("data") / "messages.csv", 333)


@pytest.fixture
def contest(tmp_path, messages):
    """Makes a board, without a server."""
    numbers = count()
    return lambda tasks=messages, **options: Contest(tmp_path / f"board{next(numbers)}", tasks, **options)


@pytest.fixture
def connect(database, monkeypatch):
    """Starts one more server in this process, and returns its client."""
    monkeypatch.setattr(state, "_POLL_SECONDS", 0.05)
    with ExitStack() as servers:
        yield lambda folder, workers=0: servers.enter_context(
            TestClient(
                application(servers.enter_context(Board(folder)), workers), raise_server_exceptions=False
            )
        )


@pytest.fixture
def served(contest, database, connect):
    """Makes a board in either database, with `http` as a client of its server."""

    def make(*tasks, workers=0, **options):
        made = contest(*tasks, database=database, **options)
        made.http = connect(made.folder, workers)
        return made

    return make
