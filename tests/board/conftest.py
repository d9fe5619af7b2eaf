import os
import secrets
import shutil
import socket
import threading
from contextlib import ExitStack, contextmanager
from itertools import count

import httpx
import pytest
import uvicorn
from fastapi.testclient import TestClient
from sqlalchemy import create_engine, make_url

from gluetune.board.server import state
from gluetune.board.server.app import application
from gluetune.board.store import Board
from tests.support.boards import Contest, wait_for, write_messages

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


@contextmanager
def _listening(folder):
    """Serve a board on loopback from a thread, which starts seconds sooner than a process."""
    with Board(folder) as opened, socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = uvicorn.Server(uvicorn.Config(application(opened, 0), log_config=None, lifespan="on"))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            wait_for(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def online(contest):
    """Makes a board on SQLite that a browser can reach at `url`, with `http` as a client of its server."""
    with ExitStack() as stack:

        def make(*tasks, **options):
            made = contest(*tasks, **options)
            made.url = stack.enter_context(_listening(made.folder))
            made.http = stack.enter_context(httpx.Client(base_url=made.url, trust_env=False, timeout=60))
            return made

        yield make


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if chromium is None:
        pytest.skip("Chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        # Playwright turns off the back/forward cache, which people's browsers have.
        launched = driver.chromium.launch(
            executable_path=chromium, ignore_default_args=["--disable-back-forward-cache"]
        )
        yield launched
        launched.close()
