import json
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from zipfile import ZIP_DEFLATED

import pytest

from gluetune import board
from gluetune.board import creation, deadlines, scoring
from gluetune.data.tables.writing import write_table
from tests.support.boards import as_csv, as_zip, read_csv, write_csv, write_messages


def travel(monkeypatch, **span):
    later = deadlines.now() + timedelta(**span)
    monkeypatch.setattr(deadlines, "now", lambda: later)


def test_only_a_clear_gain_stands_and_nothing_else_is_ever_shown(served):
    made = served()
    receipts = [made.send(made.file(errors), method=f"m{errors}").json() for errors in (30, 27, 43, 10)]
    assert [(each["stands"], each["score"], each["remaining"]) for each in receipts] == [
        (True, 70, 4),
        (False, 70, 3),
        (False, 70, 2),
        (True, 90, 1),
    ]
    assert receipts[1]["interval"] == receipts[0]["interval"] == pytest.approx([60.02, 78.76], abs=0.01)
    history = made.account()["submissions"]
    assert [each["marks"] and each["marks"]["score"] for each in history] == [90, None, None, 70]
    assert [each["nominated"] for each in history] == [True, False, False, False]
    ranking = made.ranking()
    assert [(row["name"], row["score"], row["method"]) for row in ranking["rows"]] == [("Ada", 90, "m10")]
    assert [record["score"] for record in ranking["records"]] == [70, 90]
    assert made.account("Boris")["submissions"] == []


def test_every_format_of_predict_and_of_other_tools_scores_alike(served, tmp_path):
    made = served(per_day=50)
    answers = made.answers(25)
    rows = [
        {"id": key, "text": "x", "prediction": label, "confidence": 0.5} for key, label in answers.items()
    ]
    files = {
        "bare.tsv": "".join(
            f"{key}\t{label.upper()}\r\n" for key, label in reversed(answers.items())
        ).encode(),
        "excel.CSV": as_csv(answers).decode().replace(",", ";").encode("utf-16"),
        "packed.zip": as_zip({"out/messages.csv": as_csv(answers), "out/notes.txt": "-"}),
        "any name.zip": as_zip({"mine.csv": as_csv(answers), "__MACOSX/._mine.csv": "-"}),
    }
    for suffix in ("csv", "jsonl", "xlsx", "parquet"):
        write_table(tmp_path / f"p.{suffix}", rows)
        files[f"p.{suffix}"] = (tmp_path / f"p.{suffix}").read_bytes()
    board.invite(made.folder, [{"name": name} for name in files], out=tmp_path / "tokens.jsonl")
    for line in (tmp_path / "tokens.jsonl").read_text().splitlines():
        name, made.tokens[name] = json.loads(line).values()
        assert made.send(files[name], name, filename=name).json()["score"] == 75, name


def test_a_bad_file_is_told_its_row_and_costs_no_quota(served):
    made = served(per_day=2)
    good = made.file()
    cases = {
        "mine.csv, row 9: Unknown label 'eggs'": as_csv(made.answers() | {"7": "eggs"}),
        "mine.csv, row 335: The id '3' is also in row 5": good + b"3,ham\n",
        "mine.csv, row 335: The test split of messages has no id 'ham-0'": good + b"ham-0,ham\n",
        "mine.csv lacks 332 of the 333 ids": b"id,prediction\n0,ham\n",
        "mine.csv, row 335 has 3 cells": good + b"3,ham,ham\n",
        "mine.csv, row 335: a quote mark": good + b'3,"ham\n',
        "mine.csv has no rows": b"",
        "mine.csv is not": b"\x00\x81\x00\x00" * 100,
    }
    for start, content in cases.items():
        response = made.send(content, filename="C:\\Users\\ada/../mine.csv")
        assert response.status_code == 400
        assert response.json()["error"]["message"].startswith(start)
        assert " --" not in response.text
    for name in ("mine.zip", "mine.xlsx", "mine.parquet", "mine.json", "mine.exe", ".csv"):
        response = made.send(good, filename=name)
        assert (response.status_code, "gluetune-" in response.text) == (400, False)
    for fields in (
        {"paper": "javascript:alert(1)"},
        {"code": "//x.org"},
        {"method": "a\0"},
        {"method": "m" * 81},
    ):
        assert made.send(good, **fields).json()["error"]["code"] == "bad_form"
    assert made.account()["remaining"] == 2


def test_predictions_for_the_unshuffled_rows_are_not_scored_as_chance(served, tmp_path):
    rows = [(number, f"=note {number}", ("ham", "spam")[number % 2]) for number in range(60)]
    rows[0] = (0, "ham", "ham")
    made = served(write_csv(tmp_path / "original.csv", ("id", "text", "label"), rows))

    def send(rows):
        path = write_csv(tmp_path / "mine.csv", ("id", "text", "prediction"), rows)
        return made.send(path.read_bytes()).json()

    assert send(rows)["error"]["code"] == "other_ids"
    assert send([(row.id, f"'{rows[int(row.source_id)][1]}", row.label) for row in made.rows])["score"] == 100
    assert send([(row.id, "left out", "ham") for row in made.rows])["number"] == 2


def test_an_error_is_shown_to_six_digits_whatever_its_size(served, tmp_path):
    rows = [(f"a b {number}", number / 7e6) for number in range(40)]
    made = served(write_csv(tmp_path / "small.csv", ("text", "score"), rows), metric="mae")
    # Each digit of this file's error would say whether one row is public.
    huge = made.send(as_csv({row.id: 10 ** int(row.id) for row in made.rows})).json()
    assert all(float(f"{figure:.6g}") == figure for figure in (huge["score"], *huge["interval"]))
    assert made.send(as_csv({row.id: row.label + 2e-6 for row in made.rows})).json()["score"] == 2e-6
    assert "2e-06" in made.http.get("/").text


def test_rejections_have_their_own_limit(served, monkeypatch):
    monkeypatch.setattr(creation, "REJECTIONS_PER_HOUR", 3)
    made = served()
    assert [made.send(b"nonsense").status_code for _ in range(4)] == [400, 400, 400, 429]
    assert made.send(made.file(), "Boris").status_code == 200
    travel(monkeypatch, minutes=20)
    refused = made.send(made.file())
    assert re.search(
        r"Try again after \d+ \w+ \d+, \d\d:\d\d UTC, in (39|40) minutes\.$",
        refused.json()["error"]["message"],
    )
    wait = int(refused.headers["retry-after"])
    assert 2300 < wait <= 2400
    travel(monkeypatch, seconds=wait)
    assert made.send(made.file()).json()["remaining"] == 4


def test_uploads_are_held_to_the_stated_limits(served, tmp_path):
    made = served(max_upload_mb=1)
    assert made.http.get("/api/board").json()["limits"]["unpacked_bytes"] == 5_000_000
    bomb = as_zip({"messages.csv": bytes(5_000_001)}, compression=ZIP_DEFLATED)
    crowd = as_zip({f"{number}.txt": "" for number in range(1001)})
    uploads = {
        "a.csv": bytes(1_000_001),
        "b.csv": bytes(2_000_000),
        "c.zip": bomb,
        "d.xlsx": bomb,
        "e.zip": crowd,
    }
    for name, content in uploads.items():
        assert made.send(content, filename=name).status_code == 413, name
    assert made.account()["remaining"] == 5


def test_the_day_rolls_and_the_total_does_not(served, monkeypatch):
    made = served(per_day=2, total=3)
    assert [made.send(made.file()).status_code for _ in range(3)] == [200, 200, 429]
    travel(monkeypatch, hours=23)
    assert "is free after" in made.send(made.file()).json()["error"]["message"]
    travel(monkeypatch, hours=2)
    assert made.send(made.file()).json()["remaining"] == 0
    travel(monkeypatch, days=9)
    assert "whole quota of 3" in made.send(made.file()).json()["error"]["message"]


def test_of_twenty_at_once_through_two_servers_exactly_the_quota_is_scored(served, connect):
    made = served(per_day=2)
    servers = [made.http, connect(made.folder)]
    with ThreadPoolExecutor(20) as threads:
        replies = list(threads.map(lambda n: made.send(made.file(n), http=servers[n % 2]), range(20)))
    assert Counter(reply.status_code for reply in replies) == {200: 2, 429: 18}
    assert [each["number"] for each in made.account()["submissions"]] == [2, 1]


def test_a_score_that_rests_on_an_old_standing_is_decided_again(served, monkeypatch):
    made = served()
    score_part = scoring.score_part

    def overtaken(*arguments):
        monkeypatch.setattr(scoring, "score_part", score_part)
        assert made.send(made.file(10)).json()["number"] == 1
        return score_part(*arguments)

    monkeypatch.setattr(scoring, "score_part", overtaken)
    receipt = made.send(made.file(30)).json()
    assert (receipt["number"], receipt["stands"], receipt["score"]) == (2, False, 90)


def test_a_crash_in_scoring_costs_nothing_and_tells_nothing(served, monkeypatch):
    made = served()
    monkeypatch.setattr(scoring, "score_part", lambda *_: {}["the label of row 7 is spam"])
    response = made.send(made.file())
    assert (response.status_code, "spam" in response.text) == (500, False)
    assert response.headers["content-security-policy"].startswith("default-src 'none'")
    assert made.account()["remaining"] == 5


def test_sending_a_file_again_under_its_key_counts_once(served):
    made = served(per_day=2)
    numbers = [made.send(made.file(errors), key="k").json()["number"] for errors in (9, 9, 8, 8, 9)]
    assert numbers == [1, 1, 2, 2, 1]
    assert made.send(made.file(9), "Boris", key="k").json()["remaining"] == 1


def test_every_receipt_says_what_stands_and_what_will_count(served):
    made = served()

    def send(errors):
        receipt = made.send(made.file(errors), key="k").json()
        return [
            receipt[name] for name in ("number", "stands", "standing", "nominated", "nomination", "score")
        ]

    assert send(40) == [1, True, 1, 1, None, 60]
    assert send(38) == [2, False, 1, 1, None, 60]
    made.http.put("/api/nomination/2", headers=made.bearer())
    assert send(5) == [3, True, 3, 2, 2, 95]
    assert send(40) == [1, False, 3, 2, 2, 95]  # A retry of the first upload no longer says that it stands.


def test_an_entrant_has_a_position_and_equal_scores_share_one(served, tmp_path):
    made = served(names=["Ada", "Boris", "Chen", "Dora"])
    for name, errors in (("Ada", (30, 0)), ("Boris", (10, 70)), ("Chen", (10, 140)), ("Dora", (0, 7))):
        made.send(made.file(*errors), name)
    assert [row["position"] for row in made.ranking()["rows"]] == [1, 2, 2, 4]
    board.hide(made.folder, "Dora")
    ada = made.account()
    assert (ada["public"]["position"], ada["entries"], ada["final"]) == (3, 3, None)
    board.close(made.folder)
    assert [made.account()["final"][key] for key in ("position", "score")] == [1, 100]
    dora = made.account("Dora")["final"]
    assert (dora["position"], round(dora["score"])) == (None, 97)
    board.results(made.folder, private=True, out=tmp_path / "grades.csv")
    assert [row["position"] for row in read_csv(tmp_path / "grades.csv")] == ["1", "2", "3", ""]


def test_only_its_sender_renames_a_method_and_the_history_keeps_file_names(served):
    made = served()
    made.send(made.file(), filename="C:\\runs\\Zoë's try.csv", method="LoAR", code="https://example.org")

    def rename(number, name="Ada", **form):
        return made.http.patch(f"/api/submissions/{number}", headers=made.bearer(name), data=form)

    assert rename(1, "Boris", method="Mine").json()["error"]["code"] == "unknown_submission"
    assert [rename(1).status_code, rename(1, method="m" * 81).status_code] == [400, 400]
    assert made.ranking()["rows"][0]["method"] == "LoAR"
    (entry,) = rename(1, method=" LoRA ").json()["submissions"]
    assert (entry["filename"], entry["method"], entry["code"]) == (
        "Zoë's try.csv",
        "LoRA",
        "https://example.org",
    )
    assert made.ranking()["rows"][0]["method"] == "LoRA"


def test_before_closing_no_response_depends_on_a_private_label_and_no_error_on_any(served):
    made = served()
    made.send(made.file(20, 50))
    made.send(made.file(5), "Boris")

    def seen():
        made.ranking()
        routes = ("/api/board", "/api/ranking", "/api/ranking/private", "/api/account", "/api/download")
        return [made.http.get(route, headers=made.bearer()).content for route in routes]

    def errors():
        return [
            made.send(bad).text for bad in (b"id,prediction\n0,ham\n", as_csv(made.answers() | {"7": "x"}))
        ]

    before = seen(), errors()
    board.correct(made.folder, {row.id: "ham" for row in made.private})
    assert (seen(), errors()) == before
    board.correct(made.folder, {row.id: "ham" for row in made.public})
    assert errors() == before[1]
    assert seen() != before[0]


def test_several_tasks_take_a_zip_and_are_ranked_by_their_mean(served, tmp_path, messages):
    ratings = write_csv(tmp_path / "ratings.csv", ("text", "score"), [(f"a b {n}", n / 7) for n in range(40)])
    made = served([messages, ratings])
    perfect = as_csv({row.id: row.label for row in made.hidden_test.tasks[1].rows["test"]})
    assert "zip of messages.csv, ratings.csv" in made.send(made.file()).text
    assert "lacks ratings.csv" in made.send(as_zip({"messages.csv": made.file()}), filename="a.zip").text
    broken = as_zip({"messages.csv": made.file(), "ratings.csv": b"id,prediction\n0,nan\n"})
    assert "a.zip/ratings.csv, row 2" in made.send(broken, filename="a.zip").text
    both = as_zip({"messages.csv": made.file(20), "Ratings.csv": perfect})
    receipt = made.send(both, filename="a.zip").json()
    assert (receipt["score"], receipt["tasks"]) == (90, {"messages": 80, "ratings": 100})
    constant = as_zip({"messages.csv": made.file(20), "ratings.csv": as_csv(dict.fromkeys(range(40), 1))})
    receipt = made.send(constant, "Boris", filename="a.zip").json()
    assert (receipt["score"], receipt["tasks"]["ratings"]) == (40, None)
    assert receipt["interval"] == pytest.approx([70.82 / 2, 87.33 / 2], abs=0.01)


@pytest.mark.parametrize(("suite", "human"), [("glue", 87.05), ("superglue", 89.79)])
def test_a_suite_shows_its_mean_its_diagnostics_and_the_human_baseline(served, made_up_data, suite, human):
    made = served(suite, data_dir=made_up_data, private=0)
    files = made.suite_files()
    assert made.send(as_zip(files), filename="all.zip").json()["tasks"] == {
        task.name: 100 for task in made.created.tasks
    }
    required = {name: content for name, content in files.items() if not name.startswith("AX")}
    receipt = made.send(as_zip(required), "Boris", filename="some.zip").json()
    assert (receipt["score"], len(receipt["tasks"])) == (100, len(made.created.ranked_tasks))
    ranking = made.ranking()
    assert ranking["human"]["score"] == pytest.approx(human, abs=0.011)
    assert [row["ranks"] for row in ranking["rows"]] == [[1, 2], [1, 2]]
    assert all(word in made.http.get("/").text for word in ("Human baseline", "RTE", "AX"))


def test_a_board_of_two_rows_works(served, tmp_path):
    made = served(write_messages(tmp_path / "two.csv", 2), metric="mcc", text="text", label="label")
    assert [made.send(made.file(), name).status_code for name in ("Ada", "Ada", "Boris")] == [200] * 3
    assert [row["ranks"] for row in made.ranking()["rows"]] == [[1, 2], [1, 2]]
