"""A run that the release stored opens, and gives the answers that it gave then."""

import pytest

import gluetune
from tests.released import observing
from tests.released.expecting import approximately, assert_holds, expected

# These round their activations, so another processor's last digit can move one by a whole step.
_ROUNDING = ("int8-vectorwise", "psq", "q8bert", "q-bert")
#: Between them, these runs have every section of a report.
_REPORTED = ["dynmoe", "pemt", "ffa-lora", "private-scored", "multilabel", "number", "joint", "ensemble"]


@pytest.mark.parametrize("name", expected("runs"))
def test_a_run_gives_its_stored_answers(stored, name):
    recorded, run = expected("runs", stored)[name], stored / "runs" / name
    assert_holds(observing.summary(gluetune.load(run, **recorded["options"])), recorded["summary"])
    for asked in recorded["asked"]:
        answers = observing.answers(run, asked["table"], **asked["options"])
        assert answers == approximately(asked["answers"], 1e-2 if name in _ROUNDING else 2e-4)


@pytest.mark.parametrize(
    "name",
    ["full", "multilabel", "number", "pair", "numeric-classes", "joint", "ensemble", "private"],
)
def test_a_run_gets_its_stored_score_on_new_rows(stored, name):
    for asked in expected("runs", stored)[name]["asked"]:
        evaluation = gluetune.evaluate(
            stored / "runs" / name, asked["table"], device="cpu", **asked["options"]
        )
        assert_holds(observing.scores(evaluation), asked["scores"], 1e-3)


def test_a_stored_run_is_not_scored_on_a_training_row_whose_accents_are_composed(stored):
    (asked,) = expected("runs", stored)["tfidf"]["asked"]
    evaluation = gluetune.evaluate(stored / "runs/tfidf", asked["table"], device="cpu")
    assert (evaluation.n, evaluation.leak) == (asked["scores"]["n"] - 1, 1)


def test_a_short_text_gets_the_same_answer_when_it_is_alone(stored):
    (asked,) = expected("runs", stored)["cnn"]["asked"]
    (answer,) = gluetune.load(stored / "runs/cnn", device="cpu").predict(["good"])
    assert dict(answer.probabilities) == approximately(asked["answers"][0]["probabilities"])


@pytest.mark.parametrize("name", [*_REPORTED, *expected("scored")])
def test_a_report_shows_the_stored_score(stored, tmp_path, name):
    recorded = expected("scored").get(name) or expected("runs")[name]["summary"]
    gluetune.report(stored / "runs" / name, out=tmp_path / "report.html")
    assert f"{abs(recorded['score']):.2f}" in (tmp_path / "report.html").read_text("utf-8")


def test_stored_runs_compare_as_they_did(stored):
    recorded = expected("comparison")
    comparison = gluetune.compare([stored / "runs" / name for name in recorded["runs"]])
    assert not comparison.skipped
    assert observing.standings(comparison) == approximately(recorded["standings"])


def test_a_stored_run_is_still_a_warm_start(stored, tmp_path):
    (asked,) = expected("runs", stored)["lora"]["asked"]
    run = gluetune.train(
        stored / "tables/reviews", init_from=stored / "runs/lora", steps=0, device="cpu", out=tmp_path / "run"
    )
    decisions = [row["prediction"] for row in observing.answers(run.path, asked["table"])]
    assert decisions == [row["prediction"] for row in asked["answers"]]
