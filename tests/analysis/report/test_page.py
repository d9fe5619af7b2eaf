import json
import re
import subprocess
import sys

import pytest

import gluetune
from gluetune import cli
from gluetune.runs.record import Candidate, Protocol
from gluetune.tasks.task import Prediction
from tests.analysis.made_up import benchmark_split, split_of, table_task, task_named
from tests.analysis.report.made_up_runs import confident_predictions, sections, write_run


@pytest.mark.parametrize(
    ("task", "own_sections"),
    [
        (table_task("multilabel", "abc"), ["classes", "confidence"]),
        (table_task("number"), ["numbers"]),
        (task_named("superglue/copa"), ["classes", "confidence"]),
        (task_named("superglue/record"), ["confidence"]),
    ],
    ids=["multilabel", "number", "choice", "entity"],
)
def test_each_kind_of_answer_gets_its_sections(task, own_sections, tmp_path):
    split = benchmark_split(task)
    page = sections(write_run(tmp_path, task, [(split, confident_predictions(task, split))]))
    assert list(page) == ["score", *own_sections, "errors", "recipe"]
    assert re.search(r"text \d+", page["errors"])


def test_the_score_comes_with_its_baselines_and_caveats(tmp_path):
    split = split_of(["yes"] * 6 + ["no"] * 4, full_size=20)
    predictions = [Prediction("yes")] * 8 + [Prediction("no")] * 2
    candidates = [
        Candidate(method="tfidf", model=None, score=None, n=7, seconds=1),
        Candidate(method="probe", model="tiny", score=71.5, n=7, seconds=75, chosen=True),
    ]
    protocol = Protocol(estimate="cross-validation", selected_on="validation")
    run = write_run(tmp_path, table_task(), [(split, predictions)], candidates=candidates, protocol=protocol)
    score = sections(run)["score"]
    for words in [
        "80.00 accuracy on 10 rows of validation partial 95% interval 44.39 to 97.48",
        "Only 10 of the 20 rows",
        "Always the commonest label 60.00",
        "These scores are on the held-out rows",
        "probe chosen tiny 71.50 7 1 min 15 s",
        "By cross-validation",
        "optimistic",
    ]:
        assert words in score


def test_two_splits_may_share_ids(tmp_path):
    answered = [
        (split_of(["neutral", "entailment"], name=f"validation_{name}"), [Prediction(guess)] * 2)
        for name, guess in [("matched", "neutral"), ("mismatched", "contradiction")]
    ]
    page = sections(write_run(tmp_path, task_named("glue/mnli"), answered))
    assert re.search(r"validation_matched 50\.00 .* validation_mismatched 0\.00", page["score"])
    assert "Wrong on 3 of 4 rows" in page["errors"]
    assert "text 0 validation_mismatched, id 0" in page["errors"]


def test_a_run_without_scored_rows_still_shows_its_training(tmp_path):
    run = write_run(tmp_path, table_task(), log=[{"step": 1, "loss": 0.7}], recipe={"lr": 3e-5})
    page = sections(run)
    assert list(page) == ["score", "learning", "recipe"]
    assert "No rows were scored" in page["score"]
    assert "lr 3e-05" in page["recipe"]
    assert gluetune.report(run).read_bytes() == gluetune.report(run, out=tmp_path / "again.html").read_bytes()


def test_another_tools_predictions_are_reported_once_the_data_is_gone(tmp_path):
    data, guesses = tmp_path / "data.csv", tmp_path / "guesses.csv"
    data.write_text("id,text,label\n1,a fine film,good\n2,a dull film,bad\n3,a great film,good\n")
    guesses.write_text("id,prediction\n1,good\n2,good\n3,good\n")
    gluetune.score(data, guesses, out=tmp_path / "run")
    data.unlink()
    page = sections(tmp_path / "run")
    assert "came from a file" in page["score"]
    assert "need a confidence" in page["confidence"]
    assert "a dull film id 2 Label bad Prediction good" in page["errors"]


def test_the_command_needs_no_torch(tmp_path):
    run, out = write_run(tmp_path / "run", table_task()), tmp_path / "new" / "page.html"
    script = "import sys; sys.modules['torch'] = None; from gluetune.cli import main; main()"
    command = [sys.executable, "-c", script, "report", run, "--out", out, "--json"]
    printed = subprocess.run(command, capture_output=True, check=True).stdout
    assert json.loads(printed) == {"run": str(run), "out": str(out)}
    assert out.is_file()


@pytest.mark.parametrize(
    ("arguments", "log", "code"),
    [
        (["nowhere"], [], "unknown_run"),
        (["run", "--out", "run/run.json"], [], "bad_output"),
        (["run", "--out", "run/run.json/page.html"], [], "bad_output"),
        (["run"], [{"loss": 1}], "damaged_run"),
    ],
)
def test_mistakes_are_refused(arguments, log, code, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "run", table_task(), log=log)
    assert cli.run(["report", *arguments, "--json"]) == 2
    assert json.loads(capsys.readouterr().out)["error"]["code"] == code
    assert not list(tmp_path.rglob("*.html"))
