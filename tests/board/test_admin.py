import shutil
import sqlite3
from contextlib import closing
from datetime import timedelta

import pytest

from gluetune import UsageError, board
from gluetune.board import deadlines, scoring, submissions
from gluetune.board.accounts import authenticate
from gluetune.board.schemas import Details
from gluetune.board.store import Board
from gluetune.board.uploads import read_upload
from tests.support.boards import read_csv

PRIVATE = "/api/ranking/private"


def scores(ranking):
    return [(row["name"], round(row["score"])) for row in ranking["rows"]]


def test_private_results_come_after_closing_from_the_nominated_submissions(served, tmp_path):
    made = served()
    made.send(made.file(0, 140))
    made.send(made.file(20, 0), method="=HYPERLINK(1)")
    made.send(made.file(30, 70), "Boris")
    assert made.http.put("/api/nomination/2", headers=made.bearer("Boris")).status_code == 400
    assert made.http.put("/api/nomination/2", headers=made.bearer()).json()["nomination"] == 2
    assert made.http.get(PRIVATE).status_code == 403
    with pytest.raises(UsageError, match="only after the board has closed"):
        board.results(made.folder, private=True)

    board.close(made.folder)
    assert made.send(made.file()).json()["error"]["code"] == "closed"
    assert made.http.delete("/api/nomination", headers=made.bearer()).json()["error"]["code"] == "closed"
    assert scores(made.ranking()) == [("Ada", 100), ("Boris", 70)]
    assert scores(made.ranking(PRIVATE)) == [("Ada", 100), ("Boris", 70)]
    assert made.ranking(PRIVATE)["rows"][0]["method"] == "=HYPERLINK(1)"
    ranking = board.results(made.folder, private=True, out=tmp_path / "grades.csv")
    assert ranking.model_dump(mode="json") == made.ranking(PRIVATE)
    assert [
        (row["name"], row["score"], row["best_rank"], row["status"], row["method"])
        for row in read_csv(tmp_path / "grades.csv")
    ] == [
        ("Ada", "100", "1", "ranked", "'=HYPERLINK(1)"),
        ("Boris", "69.9571", "2", "ranked", ""),
        ("Chen", "", "", "no submission", ""),
    ]


def test_the_deadline_closes_the_board_by_itself_and_can_be_moved(served, monkeypatch):
    start = deadlines.now()
    made = served(closes=start + timedelta(hours=1))
    made.send(made.file(0, 140))
    made.send(made.file(20, 0))
    made.http.put("/api/nomination/2", headers=made.bearer())
    made.http.delete("/api/nomination", headers=made.bearer())
    board.deadline(made.folder, start + timedelta(hours=3))
    monkeypatch.setattr(deadlines, "now", lambda: start + timedelta(hours=2))
    assert made.send(made.file(50, 0), "Boris").status_code == 200
    monkeypatch.setattr(deadlines, "now", lambda: start + timedelta(hours=3))
    assert made.send(made.file(), "Boris").status_code == 403
    assert scores(made.ranking(PRIVATE)) == [("Boris", 100), ("Ada", 40)]

    with pytest.raises(UsageError, match="--reopen"):
        board.deadline(made.folder, start + timedelta(hours=4))
    board.deadline(made.folder, start + timedelta(hours=4), reopen=True)
    assert made.http.get(PRIVATE).status_code == 403
    assert made.send(made.file(), "Boris").status_code == 200


def test_an_upload_that_arrived_in_time_counts_though_it_is_scored_late(served, monkeypatch):
    made = served()
    score_part = scoring.score_part

    def late(*arguments):
        monkeypatch.setattr(scoring, "score_part", score_part)
        board.close(made.folder)
        return score_part(*arguments)

    monkeypatch.setattr(scoring, "score_part", late)
    assert made.send(made.file(0, 70)).status_code == 200
    assert scores(made.ranking(PRIVATE)) == [("Ada", 70)]


def test_baselines_are_ranked_and_replaced_and_entries_hidden(served, tmp_path):
    made = served()
    made.send(made.file(10))
    made.send(made.file(20), "Boris")
    for errors in (5, 50):
        (tmp_path / "base.csv").write_bytes(made.file(errors))
        board.baseline(made.folder, "TF-IDF", tmp_path / "base.csv")
    with pytest.raises(UsageError, match="is an entrant"):
        board.baseline(made.folder, "ada", tmp_path / "base.csv")
    with pytest.raises(UsageError, match="is a baseline"):
        board.reissue(made.folder, "TF-IDF")
    assert scores(made.ranking()) == [("Ada", 90), ("Boris", 80), ("TF-IDF", 50)]

    board.hide(made.folder, "Ada")
    assert [(row["name"], row["ranks"]) for row in made.ranking()["rows"]] == [
        ("Boris", [1, 1]),
        ("TF-IDF", [2, 2]),
    ]
    assert "Ada" not in made.http.get("/").text
    board.results(made.folder, out=tmp_path / "grades.csv")
    assert [row["status"] for row in read_csv(tmp_path / "grades.csv")][:3] == [
        "ranked",
        "baseline",
        "hidden",
    ]
    board.hide(made.folder, "Ada", undo=True)
    assert scores(made.ranking())[0] == ("Ada", 90)


def test_a_correction_decides_scores_and_standings_again(served):
    made = served()
    made.send(made.file(0, 0))
    made.send(made.file(10, 7))
    flipped = made.answers(10, 7)
    with pytest.raises(UsageError, match="Unknown label"):
        board.correct(made.folder, {made.public[0].id: flipped[made.public[0].id], "1": "eggs"})
    with pytest.raises(UsageError, match="--own-ids"):
        board.correct(made.folder, {"ham-0": "spam"})
    assert scores(made.ranking()) == [("Ada", 100)]

    done = board.correct(
        made.folder, {row.source_id: flipped[row.id] for row in made.public[:10]}, own_ids=True
    )
    assert (len(done.changes), done.rescored) == (10, 2)
    assert [each["marks"]["score"] for each in made.account()["submissions"]] == [100, 90]
    assert made.send(made.file(0), "Boris").json()["score"] == 90
    board.close(made.folder)
    assert scores(made.ranking(PRIVATE)) == [("Boris", 100), ("Ada", 97)]
    board.correct(made.folder, {row.id: flipped[row.id] for row in made.private[:7]})
    assert scores(made.ranking(PRIVATE)) == [("Ada", 100), ("Boris", 97)]


def test_a_submission_that_arrives_during_a_correction_is_scored_again_too(served, monkeypatch):
    made = served()
    made.send(made.file())
    score_part = scoring.score_part

    def interrupted(*arguments):
        monkeypatch.setattr(scoring, "score_part", score_part)
        assert made.send(made.file(), "Boris").json()["score"] == 100
        return score_part(*arguments)

    monkeypatch.setattr(scoring, "score_part", interrupted)
    board.correct(made.folder, {made.public[0].id: made.answers(1)[made.public[0].id]})
    assert scores(made.ranking()) == [("Ada", 99), ("Boris", 99)]


def test_a_backup_of_an_open_board_restores_anywhere(contest, tmp_path):
    made = contest()
    (tmp_path / "mine.csv").write_bytes(made.file(10))
    with Board(made.folder) as live:
        upload = submissions.Upload(authenticate(live, made.tokens["Ada"]), deadlines.now(), Details())
        submissions.record(live, upload, read_upload(live, tmp_path / "mine.csv", "mine.csv"))
        shutil.copytree(made.folder, tmp_path / "backup", ignore=shutil.ignore_patterns("board.sqlite*"))
        with closing(sqlite3.connect(made.folder / "board.sqlite")) as connection:
            connection.execute("VACUUM INTO ?", [str(tmp_path / "backup" / "board.sqlite")])
    shutil.rmtree(made.folder)
    assert [(row.name, row.score) for row in board.results(tmp_path / "backup").rows] == [("Ada", 90)]
