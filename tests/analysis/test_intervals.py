import numpy as np
import pytest
from scipy import stats

from gluetune.analysis import bootstrap
from gluetune.analysis.bootstrap import ResamplingUnits, bootstrap_variance
from gluetune.analysis.intervals import clopper_pearson, headline_interval
from gluetune.tasks.metrics import METRICS, Answers
from tests.analysis.made_up import noisy_predictions, random_labels, split_of, table_task, task_named


def interval(name, task, split, predictions):
    metric, answers = METRICS[name], Answers(task, split.examples, predictions)
    return headline_interval(metric.score(answers), [metric], [answers])


def noisy_run(task, n, seed=0, **noise):
    split = split_of(random_labels(task, n, 2 * seed))
    return task, split, noisy_predictions(task, split, seed=2 * seed + 1, **noise)


def test_all_right_and_all_wrong_still_have_width():
    run = table_task(), split_of(["yes"] * 56)
    assert interval("accuracy", *run, ["yes"] * 56) == pytest.approx((93.62, 100), abs=0.005)
    assert interval("accuracy", *run, ["no"] * 56) == pytest.approx((0, 6.38), abs=0.005)


def test_accuracy_agrees_with_scipy():
    assert clopper_pearson(794, 872) == pytest.approx(
        100 * np.array(stats.binomtest(794, 872).proportion_ci())
    )


@pytest.mark.parametrize(("queries_per_passage", "expected"), [(10, (56, 94)), (1, (74, 85))])
def test_passages_are_resampled_whole(queries_per_passage, expected):
    split = split_of([("Paris",)] * 200, groups=[str(row // queries_per_passage) for row in range(200)])
    predictions = ["Paris"] * 160 + ["Rome"] * 40
    assert interval("em", task_named("superglue/record"), split, predictions) == pytest.approx(
        expected, abs=1
    )


def test_accuracy_respects_a_users_groups():
    split = split_of(["yes"] * 200, groups=[str(row // 10) for row in range(200)])
    found = interval("accuracy", table_task(), split, ["yes"] * 160 + ["no"] * 40)
    assert found == pytest.approx(clopper_pearson(16, 20), abs=1)


@pytest.mark.parametrize("name", ["f1", "macro_f1", "mcc"])
def test_a_perfect_count_has_a_lower_limit(name):
    low, high = interval(name, *noisy_run(table_task(), 56, right=1))
    assert 80 < low < 96
    assert high == pytest.approx(100)


def test_pearson_is_near_fishers_interval_on_normal_data():
    gold, noise = np.random.default_rng(0).normal(size=(2, 1500))
    expected = 100 * np.array(stats.pearsonr(gold, gold + noise).confidence_interval())
    found = interval("pearson", table_task("number"), split_of(gold.tolist()), (gold + noise).tolist())
    assert found == pytest.approx(expected, abs=0.25)


@pytest.mark.parametrize(
    ("name", "statistic"),
    [
        ("spearman", lambda x, y: 100 * stats.spearmanr(x, y).statistic),
        ("mae", lambda x, y: abs(x - y).mean()),
    ],
)
def test_numbers_agree_with_the_plain_bootstrap(name, statistic):
    task, split, predictions = noisy_run(table_task("number"), 400)
    pairs = np.array([[row.label for row in split.examples], predictions])
    drawn = [statistic(*pairs[:, rows]) for rows in np.random.default_rng(0).integers(400, size=(600, 400))]
    low, high = interval(name, task, split, predictions)
    assert high - low == pytest.approx(2 * 1.96 * np.std(drawn), rel=0.08)


@pytest.mark.parametrize("name", ["pearson", "spearman", "rmse"])
def test_perfect_numbers_get_no_interval(name):
    assert interval(name, *noisy_run(table_task("number"), 50, right=1)) is None


def test_macro_f1_covers_the_truth_with_many_small_classes(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 500)
    task = table_task(classes=map(str, range(100)))
    truth = 100 * (0.8 + 0.2 / 100)
    found = [interval("macro_f1", *noisy_run(task, 600, seed, right=0.8)) for seed in range(30)]
    assert sum(low <= truth <= high for low, high in found) >= 25


def test_pooling_units_into_blocks_keeps_the_variance(monkeypatch):
    monkeypatch.setattr(bootstrap, "MAX_BLOCKS", 1000)
    # Right and wrong rows alternate by id, which dealing in order would turn into uniform blocks.
    split = split_of(["yes"] * 20_000)
    answers = Answers(table_task(), split.examples, ["yes", "no"] * 10_000)
    units = ResamplingUnits(answers)
    assert units.sums(METRICS["accuracy"], answers).shape == (1000, 2)
    variance = bootstrap_variance(units.resample([(METRICS["accuracy"], answers)]), units.count)
    assert variance == pytest.approx(50 * 50 / 20_000, rel=0.15)


def test_runs_share_weights_and_streams_do_not():
    task, split, predictions = noisy_run(table_task(), 100)
    first, second = (Answers(task, split.examples, run) for run in (predictions, ["yes"] * 100))
    measure = METRICS["accuracy"], first
    alone = ResamplingUnits(first).resample([measure])[0]
    assert ResamplingUnits(second).resample([(METRICS["mcc"], second), measure])[1] == pytest.approx(alone)
    assert abs(np.corrcoef(alone, ResamplingUnits(first, stream=1).resample([measure])[0])[0, 1]) < 0.05
