"""The board that commit ada8fe7 made migrates whole, on SQLite and on PostgreSQL."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.operations import Operations
from sqlalchemy import MetaData, func, select

from gluetune import board
from gluetune.board.database import database_url, transaction
from gluetune.board.models import Base
from gluetune.board.store import Board
from tests.released import observing
from tests.released.expecting import approximately, assert_holds, expected
from tests.support.boards import read_csv

TABLES = ("board", "entrants", "submissions", "rejections")


def contents(folder, database):
    """Return every row of the board's tables, without opening or migrating the board."""
    with transaction(database_url(database, folder)) as connection:
        (schema := MetaData()).reflect(connection)
        queries = {name: select(schema.tables[name]).order_by("id") for name in TABLES}
        return {
            name: [dict(row) for row in connection.execute(query).mappings()]
            for name, query in queries.items()
        }


@pytest.fixture
def released(database, tmp_path):
    """The release's board. For PostgreSQL, its rows are copied into the tables of the release's migration."""
    folder = shutil.copytree(observing.FIXTURES / "board", tmp_path / "board", copy_function=shutil.copyfile)
    if database is None:
        return folder
    with transaction(database_url(database, folder)) as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "gluetune.board:migrations")
        command.upgrade(config, "1")
        (schema := MetaData()).reflect(connection)
        for name, rows in contents(folder, None).items():
            if rows:
                connection.execute(schema.tables[name].insert(), rows)
            if rows and name != "board":
                connection.execute(
                    select(func.setval(func.pg_get_serial_sequence(name, "id"), rows[-1]["id"]))
                )
    (folder / "board.sqlite").unlink()
    manifest = folder / "board.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"database": database}))
    return folder


def test_every_row_and_every_answer_survives_and_the_new_features_work(released, database, connect):
    before = contents(released, database)
    assert len(before["submissions"]) == 4 and "about" not in before["board"][0]
    assert observing.ranking(board.results(released)) == approximately(expected("board")["public"])
    for name, rows in contents(released, database).items():
        assert all(old.items() <= new.items() for old, new in zip(before[name], rows, strict=True))
    with Board(released) as opened, opened.reading() as session:
        assert compare_metadata(MigrationContext.configure(session.connection()), Base.metadata) == []

    tokens = {row["name"]: row["token"] for row in read_csv(observing.FIXTURES / "board-tokens.csv")}
    north, west = ({"Authorization": f"Bearer {tokens[name]}"} for name in ("north", "west"))
    http = connect(released)
    assert_holds(http.get("/api/account", headers=north).json(), expected("board")["account"])
    assert len(http.get("/api/ranking").json()["rows"]) == 3
    assert "submission 1 will count" in http.post("/sign-in", data={"token": tokens["north"]}).text
    board.edit(released, contact="Room 4")
    assert all("Room 4" in http.get(route).text for route in ("/", "/rules", "/entry"))
    answers = (observing.FIXTURES / "tables/board-answers.csv").read_bytes()
    assert (
        http.post("/api/submissions", headers=west, files={"file": ("a.csv", answers)}).json()["score"] == 100
    )

    board.hide(released, "west")
    board.close(released)
    assert observing.ranking(board.results(released, private=True)) == approximately(
        expected("board")["private"]
    )


def test_an_interrupted_migration_changes_nothing(released, database, monkeypatch):
    before, add_column = contents(released, database), Operations.add_column

    def fail_at_the_last(self, table, column, **options):
        if table == "entrants":
            raise KeyboardInterrupt
        add_column(self, table, column, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Operations, "add_column", fail_at_the_last)
        board.results(released)
    assert contents(released, database) == before
    assert len(board.results(released).rows) == 3


def test_servers_that_start_together_migrate_once(released):
    with ThreadPoolExecutor(3) as threads:
        assert [len(each.rows) for each in threads.map(board.results, [released] * 3)] == [3] * 3
