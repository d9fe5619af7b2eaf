from random import Random

import pytest

import gluetune
from gluetune.board import scoring
from gluetune.board.hidden_test import HiddenRow, HiddenTask, HiddenTest
from gluetune.tasks.task import Task
from tests.support.boards import write_csv


def hidden_test_of(labels, metric="accuracy"):
    kind = "class" if isinstance(labels[0], str) else "number"
    task = Task("t", kind, ("text",), (metric,), ("{text}",), classes=("a", "b") if kind == "class" else ())
    rows = [HiddenRow(str(row), str(row), label, True) for row, label in enumerate(labels)]
    return HiddenTest(tasks=[HiddenTask(task=task, diagnostic=False, rows={"test": rows})])


def wrong_on(rows, labels):
    rows = set(rows)
    return {"t": [["ab"[(label == "b") ^ (row in rows)] for row, label in enumerate(labels)]]}


LABELS = ["a", "b"] * 450


@pytest.mark.parametrize(
    ("errors", "stands"),
    [
        (range(300), False),
        (range(4, 300), False),  # Four rows are two standard errors, so the plain Ladder would move.
        (range(5, 300), True),
        (range(110, 400), False),  # Ten rows better, but with 210 that differ the standard error is 14.5.
        (range(120, 400), True),
        (range(400), False),
    ],
)
def test_a_gain_must_beat_five_rows_and_its_standard_error(errors, stands):
    hidden_test, standing = hidden_test_of(LABELS), wrong_on(range(300), LABELS)
    assert scoring.beats_standing(hidden_test, wrong_on(errors, LABELS), standing) is stands


def test_a_lower_error_is_a_gain_in_any_unit():
    labels = [row / 1000 for row in range(100)]
    near, far = ({"t": [[label + off for label in labels]]} for off in (0.001, 0.002))
    assert scoring.beats_standing(hidden_test_of(labels, "mae"), near, far)
    assert not scoring.beats_standing(hidden_test_of(labels, "mae"), far, near)
    assert scoring.rank_ranges(hidden_test_of(labels, "mae"), [far, near], "public") == [(2, 2), (1, 1)]


def test_an_undefined_score_is_beaten_by_any_other():
    labels = [float(row) for row in range(50)]
    hidden_test, constant, backwards = (
        hidden_test_of(labels, "pearson"),
        {"t": [[1.0] * 50]},
        {"t": [labels[::-1]]},
    )
    assert scoring.score_part(hidden_test, constant, "public").score is None
    assert scoring.beats_standing(hidden_test, backwards, constant)
    assert not scoring.beats_standing(hidden_test, constant, backwards)


@pytest.mark.parametrize("metric", ["accuracy", "mcc"])
def test_ranks_are_ranges_where_only_the_outer_pair_differs(metric):
    labels = LABELS[:200]
    entries = [wrong_on(range(count), labels) for count in (24, 20, 28)]
    assert scoring.rank_ranges(hidden_test_of(labels, metric), entries, "public") == [(1, 3), (1, 2), (2, 3)]


def test_a_crowd_gets_ranks_without_permutation_tests():
    labels = LABELS[:200]
    entries = [wrong_on(range(count), labels) for count in [10] * 12 + [70] * 12]
    assert (
        scoring.rank_ranges(hidden_test_of(labels, "mcc"), entries, "public")
        == [(1, 12)] * 12 + [(13, 24)] * 12
    )


@pytest.mark.parametrize("metric", ["accuracy", "macro_f1"])
def test_scores_are_those_of_the_score_command(tmp_path, metric):
    labels = LABELS[:100]
    predictions = wrong_on(Random(0).sample(range(100), 23), labels)
    rows = [(row, f"text number {row}", label) for row, label in enumerate(labels)]
    table = write_csv(tmp_path / "t.csv", ("id", "text", "label"), rows)
    theirs = [{"id": row, "prediction": label} for row, label in enumerate(predictions["t"][0])]
    expected = gluetune.score(table, theirs, metric=metric)
    scores = scoring.score_part(hidden_test_of(labels, metric), predictions, "public")
    assert (scores.score, *scores.interval) == pytest.approx((expected.score, *expected.interval), abs=1e-4)
