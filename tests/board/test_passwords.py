import json
import os

import pytest
from sqlalchemy import make_url

from gluetune import board

on_postgres = pytest.mark.parametrize("database", ["postgres"], indirect=True)
in_either_place = pytest.mark.parametrize("place", ["after the user", "in the query"])


@pytest.fixture
def password(database, monkeypatch, tmp_path):
    """The test server's password, which is then in neither the environment nor the home folder."""
    if not (secret := os.environ["PGPASSWORD"]):
        pytest.skip("The test server asks for no password")
    monkeypatch.delenv("PGPASSWORD")
    monkeypatch.delenv("PGPASSFILE", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    return secret


def with_password(address, password, place="after the user"):
    url = make_url(address)
    url = url.update_query_dict({"password": password}) if "query" in place else url.set(password=password)
    return url.render_as_string(hide_password=False)


def older_board(folder, messages, address):
    """Make a board whose manifest holds `address` as it was given, and return the manifest's path."""
    board.create(folder, messages, database=address)
    manifest = folder / "board.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"database": address}))
    return manifest


def write_pgpass(home, password):
    (home / ".pgpass").write_text(f"*:*:*:*:{password}\n")
    (home / ".pgpass").chmod(0o600)


@on_postgres
@in_either_place
def test_a_new_board_neither_stores_nor_prints_its_password(
    database, password, place, messages, tmp_path, cli, monkeypatch
):
    folder = tmp_path / "course"
    status, made = cli(
        "board", "create", folder, messages, "--database", with_password(database, password, place)
    )
    assert status == 0 and password not in json.dumps(made)
    assert not any(password.encode() in path.read_bytes() for path in folder.iterdir())
    assert "password_not_stored" in [notice["code"] for notice in made["warnings"]]

    status, refused = cli("board", "results", folder)
    assert status == 1 and "PGPASSWORD or ~/.pgpass" in refused["error"]["message"]
    monkeypatch.setenv("PGPASSWORD", password)
    assert board.results(folder).rows == []


@on_postgres
@in_either_place
def test_an_older_board_loses_its_password_once_pgpass_has_it(
    database, password, place, messages, tmp_path, capsys
):
    manifest = older_board(tmp_path / "course", messages, with_password(database, password, place))
    manifest.chmod(0o600)
    write_pgpass(tmp_path, password)
    assert board.results(manifest.parent).rows == []
    assert json.loads(manifest.read_text())["database"] == database
    assert manifest.stat().st_mode & 0o777 == 0o600
    said = capsys.readouterr().err
    assert "has been removed" in said and password not in said
    assert board.results(manifest.parent).rows == [] and not capsys.readouterr().err


@on_postgres
@pytest.mark.parametrize("elsewhere", ["nowhere", "in this shell", "mistyped in pgpass", "another user's"])
def test_an_older_board_keeps_a_password_that_its_server_may_need(
    database, password, elsewhere, messages, tmp_path, capsys, monkeypatch
):
    manifest = older_board(tmp_path / "course", messages, with_password(database, password))
    before = manifest.read_bytes()
    if elsewhere == "in this shell":
        monkeypatch.setenv("PGPASSWORD", password)
    elif elsewhere == "mistyped in pgpass":
        write_pgpass(tmp_path, password[1:])
    elif elsewhere == "another user's":
        write_pgpass(tmp_path, password)
        monkeypatch.setattr(os, "geteuid", lambda: manifest.stat().st_uid + 1)
    assert board.results(manifest.parent).rows == [] and manifest.read_bytes() == before
    said = capsys.readouterr().err
    assert "~/.pgpass" in said and password not in said


@on_postgres
@in_either_place
def test_a_wrong_password_is_not_repeated(database, password, place, messages, tmp_path, cli):
    address = with_password(database, "hunter2", place)
    status, refused = cli("board", "create", tmp_path / "course", messages, "--database", address)
    assert status == 1 and "password" in refused["error"]["message"]
    assert "hunter2" not in json.dumps(refused)


@pytest.mark.parametrize(
    "address",
    [
        "postgresql://ada:hun@ter2@localhost/course",
        "postgresql://ada:hun@t/ter2@localhost/course",
        "postgresql://ada@localhost:5432/course?password=hun@ter2",
        "postgresql://ada:hunter2/course",
        "mysql://ada:hunter2@localhost/course",
        "host=localhost password=hunter2",
    ],
)
def test_no_part_of_a_password_in_a_malformed_address_is_shown(address, messages, tmp_path, cli, monkeypatch):
    def connect(url):
        raise AssertionError(f"It would have connected to {url}")

    monkeypatch.setattr("gluetune.board.database.connect", connect)
    status, refused = cli("board", "create", tmp_path / "course", messages, "--database", address)
    assert (status, refused["error"]["code"]) == (2, "bad_database")
    assert "ter2" not in json.dumps(refused)
