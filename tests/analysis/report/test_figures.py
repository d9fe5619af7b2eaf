import numpy as np
import pytest
from sklearn.calibration import calibration_curve
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support
from sklearn.preprocessing import MultiLabelBinarizer

from gluetune.analysis.report.calibration import Calibration
from gluetune.analysis.report.confusion import ConfusionMatrix
from gluetune.analysis.report.history import read_history
from gluetune.analysis.report.rows import read_rows, worst_rows
from gluetune.runs.folder import RunFolder
from gluetune.tasks.task import Prediction
from tests.analysis.made_up import benchmark_split, split_of, table_task, task_named
from tests.analysis.report.made_up_runs import confident_predictions, write_run


def rows_of(path, task, split, predictions):
    folder = RunFolder(write_run(path, task, [(split, predictions)]))
    return read_rows(folder, folder.read())


@pytest.mark.parametrize("kind", ["class", "multilabel"])
def test_class_scores_match_scikit_learn(kind, tmp_path):
    task = table_task(kind, "abcd")
    split = benchmark_split(task, 200)
    rows = rows_of(tmp_path, task, split, confident_predictions(task, split))
    gold, predicted = [row.example.label for row in rows], [row.answer.prediction for row in rows]
    confusion = ConfusionMatrix(task.classes, rows)
    if kind == "class":
        matrix = [[confusion.count(label, other) for other in "abcd"] for label in "abcd"]
        assert matrix == confusion_matrix(gold, predicted).tolist()
    expected = precision_recall_fscore_support(
        *map(MultiLabelBinarizer(classes=task.classes).fit_transform, (gold, predicted))
    )
    ours = [(s.precision / 100, s.recall / 100, s.f1 / 100, s.rows) for s in sorted(confusion.scores())]
    assert np.transpose(ours) == pytest.approx(np.array(expected))


def test_among_many_classes_the_most_confused_come_first(tmp_path):
    task = table_task("class", [f"c{number}" for number in range(30)])
    split = split_of([*task.classes, "c9", "c20", "c20", "unseen"])
    predictions = [Prediction(name) for name in [*task.classes, "c3", "c7", "c7", "c3"]]
    confusion = ConfusionMatrix(task.classes, rows_of(tmp_path, task, split, predictions))
    assert confusion.names[:6] == ["c20", "c7", "c9", "c3", "unseen", "c0"]
    assert (0, 1, 2) in confusion.cells()
    assert confusion.scores()[0] == ("unseen", 1, 0, None, 0, 0)


def test_reliability_matches_scikit_learn():
    rng = np.random.default_rng(0)
    stated = np.append(rng.uniform(0.3, 1, 500), 1)
    true = (rng.random(501) < stated**2).astype(float)
    ours = [(each.accuracy / 100, each.confidence) for each in Calibration(stated, true).bins()]
    assert np.transpose(ours) == pytest.approx(np.array(calibration_curve(true, stated, n_bins=10)))


def test_calibration_error_and_coverage_by_hand():
    calibration = Calibration(np.array([0.9, 0.9, 0.9, 0.55]), np.array([1.0, 0, 1, 1]))
    assert calibration.calibration_error() == pytest.approx(0.75 * (90 - 200 / 3) + 0.25 * (100 - 55))
    assert np.array(calibration.coverage_curve()) == pytest.approx(np.array([[75, 100], [200 / 3, 75]]))
    assert [each[:4] for each in calibration.thresholds()] == [
        (0, 4, 100, 75),
        (0.6, 3, 75, pytest.approx(200 / 3)),
    ]


def test_several_labels_are_calibrated_one_by_one(tmp_path):
    answer = Prediction(("a",), 0.75, {"a": 0.875, "b": 0.25})
    rows = rows_of(tmp_path, table_task("multilabel", "ab"), split_of([("b",)]), [answer])
    calibration = Calibration.of_labels(rows)
    assert (calibration.probabilities.tolist(), calibration.outcomes.tolist()) == ([0.875, 0.25], [0, 1])


def test_an_entity_is_right_when_the_metric_says_so(tmp_path):
    predictions = [Prediction("the Beatles!", 0.9), Prediction("Wings", 0.6), Prediction("Queen", 0.8)]
    rows = rows_of(tmp_path, task_named("superglue/record"), split_of([("Beatles",)] * 3), predictions)
    assert [row.answer.prediction for row in worst_rows(rows)] == ["Queen", "Wings"]


def test_an_error_metric_gets_its_sign_back(tmp_path):
    log = [{"step": 1, "loss": 2.0}, {"step": 2, "loss": 1.0, "selection_score": -0.5}]
    folder = RunFolder(write_run(tmp_path, table_task("number"), log=log, recipe={"metric": "mae"}))
    assert read_history(folder, folder.read()) == ({1: 2, 2: 1}, {2: 0.5}, {})
