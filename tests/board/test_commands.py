"""The commands, against a real server on loopback."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gluetune import UsageError, board
from gluetune.board import client
from gluetune.board.server import workers
from gluetune.cli import run
from tests.support.boards import as_zip, read_csv, serving, wait_for, write_csv, write_messages


def test_the_organisers_commands(cli, tmp_path, messages):
    folder, tokens = tmp_path / "board", tmp_path / "tokens.csv"
    status, made = cli(
        "board", "create", folder, messages, "--private", 0.5, "--closes", "2999-01-01 12:00 AoE"
    )
    assert (status, made["tasks"][0]["public_rows"], made["closes"]) == (0, 166, "2999-01-02T00:00:00Z")
    roster = write_csv(tmp_path / "roster.csv", ["name"], [["Ada"]])
    assert cli("board", "invite", folder, roster, "--out", tokens)[1]["names"] == ["Ada"]
    assert cli("board", "reissue", folder, "Ada")[1]["token"] != read_csv(tokens)[0]["token"]
    assert cli("board", "revoke", folder, "Ada")[1]["token"] is None
    ham = write_csv(tmp_path / "ham.csv", ["id", "prediction"], [[row, "ham"] for row in range(333)])
    assert 35 < cli("board", "baseline", folder, "Always ham", ham)[1]["score"] < 65
    assert cli("board", "hide", folder, "Ada")[1]["hidden"]
    assert cli("board", "deadline", folder, "2998-01-01T00:00Z")[1]["time_zone"] == "UTC"
    assert cli("board", "correct", folder, "ham-0=spam", "--own-ids")[1]["changes"][0]["old"] == "ham"
    assert cli("board", "correct", folder, "7")[0] == cli("board", "results", folder, "--private")[0] == 2
    assert cli("board", "close", folder)[1]["closed"]
    (row,) = cli("board", "results", folder, "--private")[1]["rows"]
    assert (row["name"], row["ranks"]) == ("Always ham", [1, 1])
    assert row["interval"][0] < row["score"] < row["interval"][1]
    assert cli("board", "serve", tmp_path)[1]["error"]["code"] == "not_a_board"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert (
            cli("board", "serve", folder, "--port", taken.getsockname()[1])[1]["error"]["code"]
            == "cannot_listen"
        )


def test_an_entrants_mistakes_are_named(cli, messages, monkeypatch):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"

        def code(*arguments):
            return cli("board", "submit", *arguments)[1]["error"]["code"]

        monkeypatch.delenv("GLUETUNE_TOKEN", raising=False)
        assert code(url, messages) == "bad_token"
        monkeypatch.setenv("GLUETUNE_TOKEN", "gt_0")
        assert code(url.removeprefix("http://"), messages) == "bad_url"
        assert code(url, messages.with_name("absent.csv")) == "unreadable_file"
        assert code(url, messages, "--paper", "my paper") == "bad_option"
        assert code(url, messages) == "board_unreachable"


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_a_download_leaves_its_folder_as_it_was_and_writes_nothing_outside(served, tmp_path, monkeypatch):
    made = served()
    monkeypatch.setattr(httpx, "request", lambda *given, timeout, **more: made.http.request(*given, **more))
    (out := tmp_path / "shared").mkdir(mode=0o755)
    before = out.stat().st_mode
    assert board.download("http://localhost", out=out, token=made.tokens["Ada"]).files == ["test.csv"]
    assert (out.stat().st_mode, len(read_csv(out / "test.csv"))) == (before, 333)
    (made.folder / "download.zip").write_bytes(as_zip({"../outside.csv": "x"}))
    with pytest.raises(UsageError, match="does not answer as a board"):
        board.download("http://localhost", out=out, token=made.tokens["Ada"])


@pytest.mark.parametrize(
    ("status", "headers", "code"),
    [
        (301, {"Location": "https://localhost/api/board"}, "board_moved"),
        (200, {}, "not_a_board"),
        (404, {}, "not_a_board"),
        (502, {}, "refused"),
    ],
)
def test_what_a_proxy_answers_is_explained(cli, messages, monkeypatch, status, headers, code):
    proxy = httpx.MockTransport(lambda _: httpx.Response(status, headers=headers, text="<html>"))
    monkeypatch.setattr(httpx, "request", httpx.Client(transport=proxy).request)
    monkeypatch.setenv("GLUETUNE_TOKEN", "gt_0")
    assert cli("board", "submit", "http://localhost", messages)[1]["error"]["code"] == code


@pytest.mark.slow
def test_the_server_needs_no_torch_and_the_client_no_extra():
    script = """
import json, sys
import gluetune.board as board
board.download, board.submit
client = set(sys.modules)
[getattr(board, name) for name in board.__all__]
print(json.dumps([sorted(client), sorted(sys.modules)]))
"""
    client_modules, modules = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert not {"alembic", "fastapi", "sqlalchemy", "uvicorn"} & set(client_modules)
    assert "uvicorn" in modules
    assert not {"torch", "transformers"} & set(modules)


def test_submit_says_what_will_count_and_nominate_changes_it(online, tmp_path, monkeypatch, capsys):
    made = online()
    monkeypatch.setenv("GLUETUNE_TOKEN", made.tokens["Ada"])

    def say(*arguments, status=0):
        assert run(["board", *map(str, arguments)]) == status
        return capsys.readouterr().out

    def submit(errors):
        (tmp_path / "mine.csv").write_bytes(made.file(errors))
        return say("submit", made.url, tmp_path / "mine.csv")

    assert "Submission 1 will count for the final ranking." in submit(40)
    second = submit(38)
    assert all(words in second for words in ("better or worse", "5 points", f"nominate {made.url} 2"))
    assert say("nominate", made.url, 2).startswith("Submission 2 will count")
    third = submit(0)
    assert "Submission 2 will count for the final ranking, because you nominated it." in third
    say(*third.split("instead: gluetune board ")[1].splitlines()[0].split())
    assert [each["nominated"] for each in made.account()["submissions"]] == [True, False, False]
    assert "Even a perfect file" in submit(1) and "Even a perfect file" not in second
    for wrong in ("best", 5):
        say("nominate", made.url, wrong, status=2)


def test_a_missing_extra_is_named(cli, monkeypatch, tmp_path):
    monkeypatch.delitem(sys.modules, "gluetune.board.server.app", raising=False)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    status, output = cli("board", "serve", tmp_path)
    assert (status, 'pip install "gluetune[board]"' in output["error"]["message"]) == (2, True)


@pytest.mark.slow
def test_an_entrant_downloads_and_submits_and_a_killed_server_loses_nothing(
    contest, database, cli, tmp_path, monkeypatch
):
    write_messages(tmp_path / "mail" / "train.csv", 20, 1000)
    write_messages(tmp_path / "mail" / "test.csv", 333)
    made = contest(tmp_path / "mail", database=database, per_day=50)
    monkeypatch.setenv("GLUETUNE_TOKEN", made.tokens["Ada"])
    (tmp_path / "mine.csv").write_bytes(made.file(20))
    with serving(made.folder, tmp_path / "log", "--workers", "1") as (url, server):
        assert cli("board", "download", url, "--out", tmp_path / "data")[1]["files"] == [
            "test.csv",
            "train.csv",
        ]
        assert cli("board", "download", url, "--out", tmp_path / "mail")[1]["error"]["code"] == "file_exists"
        status, output = cli("board", "submit", url, tmp_path / "data" / "train.csv")
        assert (status, output["error"]["code"]) == (2, "unknown_id")

        # The first reply is lost on its way back, so the client sends the file again.
        request = httpx.request

        def losing_a_reply(method, *arguments, **options):
            response = request(method, *arguments, **options)
            if method == "POST":
                monkeypatch.setattr(httpx, "request", request)
                raise httpx.ReadError("reset")
            return response

        monkeypatch.setattr(httpx, "request", losing_a_reply)
        monkeypatch.setattr(client, "_RETRY_SECONDS", [0])
        receipt = cli(
            "board", "submit", f"{url}/", tmp_path / "mine.csv", "--method", "Zoë's", "--extra-data"
        )[1]
        assert (receipt["score"], receipt["remaining"]) == (80, 49)

        acknowledged = []

        def send(number):
            with httpx.Client(base_url=url, timeout=60) as http:
                acknowledged.append(
                    made.send(made.file(), "Boris", http=http, method=number).json()["number"]
                )

        children = psutil.Process(server.pid).children()
        with ThreadPoolExecutor(4) as threads:
            for number in range(12):
                threads.submit(send, str(number))
            wait_for(lambda: len(acknowledged) >= 3)
            server.kill()
        wait_for(lambda: not any(each.is_running() and each.status() != "zombie" for each in children))
    assert not any(token in (tmp_path / "log").read_text() for token in made.tokens.values())
    assert "Recorded submission 1 of 'Ada'" in (tmp_path / "log").read_text()

    with (
        serving(made.folder, tmp_path / "log", "--workers", "0") as (url, _),
        httpx.Client(base_url=url) as made.http,
    ):
        kept = made.account("Boris")["submissions"]
    assert set(acknowledged) <= {each["number"] for each in kept}
    assert len({each["method"] for each in kept}) == len(kept) < 12
    ada = board.results(made.folder).rows[1]
    assert (ada.method, ada.extra_data) == ("Zoë's", True)


@pytest.mark.slow
@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_a_file_that_swells_in_memory_ends_only_its_own_worker(served, tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "MAX_BYTES", 100_000_000)
    made = served(workers=1)
    cells = pa.DictionaryArray.from_arrays([0] * 1000, ["x" * 1_000_000])
    pq.write_table(
        pa.table({"id": range(1000), "prediction": cells}), tmp_path / "a.parquet", compression="zstd"
    )
    response = made.send((tmp_path / "a.parquet").read_bytes(), filename="a.parquet")
    assert (response.status_code, "of memory" in response.text) == (413, True)
    assert made.send(made.file()).json()["remaining"] == 4


def test_a_token_does_not_leave_the_machine_unencrypted_unasked(cli, monkeypatch, tmp_path):
    sent = []
    monkeypatch.setenv("GLUETUNE_TOKEN", "made_up")
    monkeypatch.setattr(
        httpx.Client, "send", lambda _, request, **__: sent.append(request) or httpx.Response(404)
    )
    command = ["board", "download", "http://board.invalid", "--out", tmp_path]
    assert cli(*command)[1]["error"]["code"] == "not_https" and not sent
    assert cli(*command, "--allow-http")[1]["error"]["code"] != "not_https" and sent
