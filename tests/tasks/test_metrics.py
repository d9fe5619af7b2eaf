import math

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as reference
from sklearn.preprocessing import MultiLabelBinarizer

from gluetune.errors import UsageError
from gluetune.tasks.metrics import METRICS, Answers, check_metric, fitting_metrics
from tests.analysis.made_up import noisy_predictions, random_labels, split_of, table_task, task_named


def scores(task, gold, predicted, weights=None, **row_details):
    answers = Answers(task, split_of(gold, **row_details).examples, predicted)
    if weights is None:
        return {metric.name: metric.score(answers) for metric in fitting_metrics(task)}
    in_id_order = weights[[int(example.id) for example in answers.examples]]
    return {
        metric.name: metric.of_sums(in_id_order @ metric.tally(answers).rows)
        for metric in fitting_metrics(task)
    }


def random_run(task, n=300):
    gold = random_labels(task, n)
    return gold, noisy_predictions(task, split_of(gold))


@pytest.fixture(params=["plain", "weighted"])
def weights(request):
    return np.random.default_rng(2).exponential(size=300) if request.param == "weighted" else None


@pytest.mark.parametrize("count", [2, 3, 150])
def test_classes_agree_with_scikit_learn(count, weights):
    task = table_task(classes=[f"c{number}" for number in range(count)])
    run = random_run(task)
    expected = {
        "accuracy": reference.accuracy_score(*run, sample_weight=weights),
        "macro_f1": reference.f1_score(*run, average="macro", sample_weight=weights),
        "mcc": reference.matthews_corrcoef(*run, sample_weight=weights),
    }
    if count == 2:
        binary = reference.precision_recall_fscore_support(
            *run, average="binary", pos_label="c1", sample_weight=weights
        )
        expected |= zip(("precision", "recall", "f1"), binary[:3], strict=True)
    assert scores(task, *run, weights) == pytest.approx({name: 100 * x for name, x in expected.items()})


def test_several_labels_agree_with_scikit_learn(weights):
    task = table_task("multilabel", "abcd")
    gold, predicted = random_run(task)
    run = [MultiLabelBinarizer(classes=task.classes).fit_transform(side) for side in (gold, predicted)]
    assert scores(task, gold, [names[::-1] for names in predicted], weights) == pytest.approx(
        {
            "accuracy": 100 * reference.accuracy_score(*run, sample_weight=weights),
            "macro_f1": 100 * reference.f1_score(*run, average="macro", sample_weight=weights),
            "micro_f1": 100 * reference.f1_score(*run, average="micro", sample_weight=weights),
        }
    )


@pytest.mark.parametrize("offset", [0, 1e9])
def test_numbers_agree_with_scipy(offset):
    task = table_task("number")
    run = [[offset + value for value in side] for side in random_run(task)]
    assert scores(task, *run) == pytest.approx(
        {
            "pearson": 100 * stats.pearsonr(*run).statistic,
            "spearman": 100 * stats.spearmanr(*run).statistic,
            "mae": reference.mean_absolute_error(*run),
            "rmse": reference.root_mean_squared_error(*run),
        }
    )


def test_weighted_spearman_follows_ranking_afresh():
    task = table_task("number")
    gold, predicted = random_run(task)
    for row in range(20):
        copies = np.full(len(gold), 50)
        copies[row] += 1
        afresh = 100 * stats.spearmanr(np.repeat(gold, copies), np.repeat(predicted, copies)).statistic
        plain, weighted = (scores(task, gold, predicted, weights)["spearman"] for weights in (None, copies))
        assert weighted - plain == pytest.approx(afresh - plain, rel=0.01, abs=1e-6)


def test_a_constant_answer_is_shown_by_every_name():
    found = scores(table_task(), ["yes", "yes", "yes", "no"], ["yes"] * 4)
    assert (found["accuracy"], round(found["f1"], 1), found["mcc"]) == (75, 85.7, 0)


def test_undefined_is_none():
    found = scores(table_task(), ["yes", "no"], ["no", "no"])
    assert (found["precision"], found["recall"], found["f1"]) == (None, 0, 0)
    found = scores(table_task("number"), [1.0, 2.0, 3.0], [0.1] * 3)
    assert (found["pearson"], found["spearman"]) == (None, None)
    assert set(scores(table_task(), [], []).values()) == {None}


def test_numbers_too_small_to_square_are_not_perfectly_correlated():
    assert scores(table_task("number"), [1.0, 2.0, 3.0], [2e-200, 1e-200, 4e-200])["pearson"] is None


@pytest.mark.parametrize("diverged", [math.nan, math.inf])
def test_a_diverged_model_has_no_score(diverged):
    assert set(scores(table_task("number"), [1.0, 2.0, 3.0], [1.0, 2.0, diverged]).values()) == {None}


def test_a_class_that_training_lacked_counts_as_missed():
    found = scores(table_task(classes="abc"), ["a", "b", "new"], ["a", "b", "c"])
    assert found["macro_f1"] == 50


def test_multirc_pools_f1_and_matches_whole_questions():
    found = scores(
        task_named("superglue/multirc"),
        ["True", "False", "True", "True", "False", "False"],
        ["True", "False", "True", "False", "False", "False"],
        groups=["p"] * 6,
        tags=[{"question": question} for question in "112223"],
    )
    assert (found["f1a"], found["em"]) == pytest.approx((80, 200 / 3))


@pytest.mark.parametrize(
    ("predicted", "em", "token_f1"),
    [
        ("Barack Obama", 100, 100),
        ("the US", 100, 100),  # Either gold entity earns full marks, without punctuation and articles.
        ("Obama", 0, 200 / 3),
        ("obama obama", 0, 50),
        ("Barack-Obama", 0, 0),  # Deleted punctuation leaves no space.
        ("", 0, 0),
    ],
)
def test_record(predicted, em, token_f1):
    found = scores(task_named("superglue/record"), [("Barack Obama", "U.S.")], [predicted])
    assert found == pytest.approx({"em": em, "token_f1": token_f1})


def test_gender_parity_counts_whole_pairs_right_or_wrong():
    task = task_named("superglue/axg")
    yes, no = task.classes
    found = scores(task, [yes] * 5, [no, no, yes, no, yes], groups=list("00112"))
    assert (found["gender_parity"], found["accuracy"]) == (50, 40)


def test_a_misspelt_metric_is_refused_with_the_nearest():
    with pytest.raises(UsageError, match="Did you mean accuracy") as refusal:
        check_metric(table_task(), "acuracy")
    assert refusal.value.code == "unknown_metric"


@pytest.mark.parametrize("name", ["f1", "pearson", "em", "gender_parity"])
def test_a_metric_for_another_kind_of_task_is_refused(name):
    with pytest.raises(UsageError, match="accuracy, macro_f1, mcc") as refusal:
        check_metric(table_task(classes="abc"), name)
    assert refusal.value.code == "unfit_metric"


def test_only_errors_are_better_when_lower():
    assert {name for name, metric in METRICS.items() if not metric.higher_is_better} == {"mae", "rmse"}
