import shutil
from dataclasses import replace

import pytest
import torch

import gluetune
from gluetune.analysis.averaging import EnsembleAverage
from gluetune.tasks.task import Prediction
from tests.support import runs
from tests.support.tiny import UNSEEN, separable

TASK, _ = separable()
TEXTS = [row["text"] for row in UNSEEN]


def answer(*chances, task=TASK, offsets=None):
    members = [[Prediction("", probabilities={"great": each, "terrible": 1 - each})] for each in chances]
    return EnsembleAverage(task, offsets or {})(members)[0].prediction


def test_probabilities_are_averaged_and_not_logits_or_votes():
    assert (answer(0.9999, 0.1, 0.1), answer(0.95, 0.4, 0.4)) == ("terrible", "great")


def test_class_weights_thresholds_and_numbers_carry_over():
    assert answer(0.4, 0.4, offsets={"great": 1.0}) == "great"
    assert answer(0.4, 0.4, task=replace(TASK, kind="multilabel"), offsets={"great": 1.0}) == TASK.classes
    assert EnsembleAverage(replace(TASK, kind="number"), {})([[Prediction(1.0)], [Prediction(4.0)]]) == [
        Prediction(2.5)
    ]


@pytest.fixture
def members(train):
    return [train(out="bert", lr=1e-3), train(family="cnn", out="cnn", classes="terrible,great")]


def test_an_ensemble_stands_alone_and_predicts_scores_compares_and_teaches(
    members, train, cli, reviews, tmp_path
):
    expected = (runs.saved_probabilities(members[0]) + runs.saved_probabilities(members[1]).flip(1)) / 2
    status, printed = cli("ensemble", *(each.path for each in members), "--out", tmp_path / "both")
    assert status == 0 and printed["n"] == 8
    assert len(gluetune.compare(tmp_path).to_json()["arms"]) == 3
    for member in members:
        shutil.rmtree(member.path)
    both = gluetune.load((tmp_path / "both").rename(tmp_path / "moved"))
    torch.testing.assert_close(runs.saved_probabilities(both), expected)
    torch.testing.assert_close(runs.probabilities(both.predict(TEXTS)), expected)
    assert gluetune.evaluate(both, reviews, out=tmp_path / "scored").score == both.score == printed["score"]
    assert gluetune.report(both)
    assert train(method="distill", teacher=both).protocol.teachers[0].startswith("ensemble of 2 (full)")
    for needs_one_model in (
        lambda: train(out="next", init_from=both),
        lambda: gluetune.export(both, format="onnx", out=tmp_path / "x"),
    ):
        with pytest.raises(gluetune.UsageError, match="is an ensemble"):
            needs_one_model()


def test_runs_that_do_not_belong_together_are_refused(members, train, remarks, tmp_path):
    first, second = members
    faults = [
        ([first], "two or more"),
        ([first, first], "named once"),
        ([first, train(remarks)], "share one task"),
    ]
    for given, message in faults:
        with pytest.raises(gluetune.UsageError, match=message):
            gluetune.ensemble(given, out=tmp_path / "both")
    with pytest.raises(gluetune.UsageError, match="would replace"):
        gluetune.ensemble(first, second, out=first.path, overwrite=True)


def test_members_that_were_scored_on_other_rows_give_no_score(train, reviews, tmp_path):
    members = [
        train(reviews / "train.jsonl", out=str(seed), data_seed=seed, validation=0.5) for seed in (1, 2)
    ]
    both = gluetune.ensemble(members, out=tmp_path / "both")
    assert both.score is None and both.warnings[-1].code == "other_rows" and both.predict(TEXTS)


def test_runs_that_read_other_columns_are_refused(train, tmp_path):
    rows = [row | {"title": f"a {row['text']} film"} for row in UNSEEN]
    members = [train(rows, out=column, text=column, steps=1) for column in ("text", "title")]
    with pytest.raises(gluetune.UsageError, match="read other columns"):
        gluetune.ensemble(members, out=tmp_path / "both")


def test_an_ensembles_copies_can_join_another_and_their_order_makes_no_other_arm(members, tmp_path):
    first, second = (gluetune.ensemble(members[::step], out=tmp_path / f"both{step}") for step in (1, -1))
    assert runs.record(first)["request"] == runs.record(second)["request"]
    assert gluetune.ensemble(first.path / "members" / "1", members[1], out=tmp_path / "again").predict(TEXTS)
