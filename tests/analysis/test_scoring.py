import math
import os
import random
import subprocess
import sys
from dataclasses import replace

import pytest

from gluetune.analysis.intervals import clopper_pearson
from gluetune.analysis.scoring import MAX_SLICES, headline, score_result, selection_score
from gluetune.analysis.submitted.suite_scoring import suite_score
from gluetune.data.benchmarks import open_benchmark
from gluetune.errors import UsageError
from gluetune.tasks.catalog import BENCHMARKS, SUITES
from tests.analysis.made_up import (
    benchmark_split,
    gold_predictions,
    noisy_predictions,
    split_of,
    table_task,
    task_named,
)

needs_real_data = pytest.mark.skipif(not os.environ.get("GLUETUNE_DATA"), reason="GLUETUNE_DATA is unset")


def codes(notices):
    return [notice.code for notice in notices]


@pytest.mark.parametrize("name", BENCHMARKS)
def test_gold_scores_100(name):
    task = task_named(name)
    split = benchmark_split(task)
    result, _ = score_result(task, [(split, gold_predictions(task, split))])
    assert result.score == 100
    assert [result.metrics[metric] for metric in task.metrics] == [100] * len(task.metrics)


@needs_real_data
@pytest.mark.parametrize("name", BENCHMARKS)
def test_gold_scores_100_on_the_real_files(name):
    dataset = open_benchmark(BENCHMARKS[name])
    scored = [(split, gold_predictions(dataset.task, split)) for split in dataset.labelled_splits()]
    assert headline(dataset.task, scored) == 100


@pytest.mark.parametrize("name", ["glue/cola", "glue/stsb", "superglue/multirc", "superglue/axg"])
def test_shuffling_rows_changes_nothing(name):
    task = task_named(name)
    split = benchmark_split(task, 60)
    predictions = noisy_predictions(task, split)
    examples, shuffled = zip(
        *random.Random(0).sample(list(zip(split.examples, predictions, strict=True)), 60), strict=True
    )
    reordered = replace(split, examples=examples)
    assert score_result(task, [(reordered, shuffled)]) == score_result(task, [(split, predictions)])


def test_the_headline_is_the_mean_of_the_official_metrics_unless_one_is_named():
    task = task_named("glue/mrpc")
    no, yes = task.classes
    scored = [(split_of([yes, yes, yes, no]), [yes, yes, no, no])]
    result, notices = score_result(task, scored)
    assert (result.metric, result.score) == ("mean(f1, accuracy)", 77.5)
    assert codes(notices) == ["no_better_than_majority"]
    assert result.majority == pytest.approx((600 / 7 + 75) / 2)
    assert headline(task, scored) == 77.5

    result, _ = score_result(task, scored, metric="accuracy")
    assert (result.metric, result.score, result.majority) == ("accuracy", 75, 75)
    assert result.interval == clopper_pearson(3, 4)


def test_two_splits_count_equally():
    task = task_named("glue/mnli")
    matched = split_of(["neutral"] * 100, name="validation_matched")
    mismatched = split_of(["neutral"] * 300, name="validation_mismatched", full_size=301)
    scored = [
        (matched, ["neutral"] * 80 + ["entailment"] * 20),
        (mismatched, ["neutral"] * 180 + ["entailment"] * 120),
    ]
    result, notices = score_result(task, scored)
    assert (result.split, result.n, result.score, result.metrics["accuracy"]) == ("validation", 400, 70, 70)
    assert [(split.score, split.partial) for split in result.splits.values()] == [(80, False), (60, True)]
    reach = 1.96 * math.sqrt(80 * 20 / 100 + 60 * 40 / 300) / 2
    assert result.interval == pytest.approx((70 - reach, 70 + reach), abs=0.9)
    assert result.partial
    assert codes(notices) == ["no_better_than_majority", "partial", "no_better_than_majority"]
    assert "300 of the 301" in notices[1].message


def test_one_class_is_flagged_beside_the_majority():
    _, notices = score_result(table_task(), [(split_of(["yes", "yes", "yes", "no"]), ["no"] * 4)])
    assert codes(notices) == ["one_class", "no_better_than_majority"]
    assert "'no'" in notices[0].message
    assert "75.00" in notices[0].message


def test_a_constant_number_has_no_score():
    task, scored = table_task("number"), [(split_of([1.0, 2.0, 4.0]), [2.5] * 3)]
    result, notices = score_result(task, scored)
    assert (result.score, result.interval, result.majority) == (None, None, None)
    assert codes(notices) == ["one_class"]
    assert selection_score(task, scored) == -math.inf


@pytest.mark.parametrize(("n", "expected"), [(299, ["few_rows"]), (300, [])])
def test_correlations_warn_of_few_rows(n, expected):
    task = table_task("number")
    split = benchmark_split(task, n)
    assert codes(score_result(task, [(split, noisy_predictions(task, split))])[1]) == expected


def test_goodness_turns_errors_round():
    task, scored = table_task("number"), [(split_of([1.0, 2.0]), [2.0, 5.0])]
    assert (headline(task, scored, "mae"), selection_score(task, scored, "mae")) == (2, -2)
    assert selection_score(task, scored) == 100


def test_the_majority_of_several_labels_ignores_their_order():
    gold = [("a", "b"), ("b", "a"), ("a",), ()]
    result, _ = score_result(table_task("multilabel", "ab"), [(split_of(gold), gold)], metric="accuracy")
    assert result.majority == 50


def test_diagnostics_are_scored_by_category():
    task = task_named("superglue/axb")
    yes, no = task.classes
    tags = [{"logic": "Negation;Conjunction"}] * 2 + [{"logic": "Negation"}] * 2 + [None]
    result, _ = score_result(task, [(split_of([yes, no, yes, no, no], tags=tags), [yes, no, no, yes, no])])
    found = {name: (score.n, score.score) for name, score in result.by["logic"].items()}
    assert found == {"Negation": (4, 0), "Conjunction": (2, 100)}


def test_slices_by_tag_and_by_label():
    split = split_of(["yes", "yes", "no"], tags=[{"site": "a;b"}, {"site": "c"}, {"site": ""}])
    scored = [(split, ["yes", "no", "no"])]

    def slices(by):
        result, _ = score_result(table_task(), scored, by=by)
        return {
            column: {key: part.score for key, part in parts.items()} for column, parts in result.by.items()
        }

    assert slices(None) == {}
    assert slices("site") == {"site": {"a;b": 100, "c": 0, "(none)": 100}}
    assert slices("label") == {"label": {"yes": 50, "no": 100}}
    with pytest.raises(UsageError, match="Did you mean site"):
        slices("sites")


def test_slicing_by_free_text_is_cut_short():
    split = benchmark_split(table_task(), MAX_SLICES + 1)
    result, notices = score_result(table_task(), [(split, gold_predictions(table_task(), split))], by="text")
    assert (len(result.by["text"]), codes(notices)) == (MAX_SLICES, ["many_slices"])


def suite_run(suite):
    scored = {}
    for seed, benchmark in enumerate(suite.benchmarks + suite.diagnostics, 2):
        splits = [benchmark_split(benchmark.task, 120, name) for name in benchmark.scored]
        scored[benchmark.name] = [
            (split, noisy_predictions(benchmark.task, split, seed=seed)) for split in splits
        ]
    return scored


@pytest.mark.parametrize(("name", "tasks", "splits"), [("glue", 9, 10), ("superglue", 8, 8)])
def test_a_suite_is_the_plain_mean_without_diagnostics(name, tasks, splits):
    suite = SUITES[name]
    scored = suite_run(suite)
    by_task = [score_result(benchmark.task, scored[benchmark.name])[0] for benchmark in suite.benchmarks]
    found = suite_score(suite, scored)
    assert found.score == pytest.approx(sum(result.score for result in by_task) / tasks)
    assert (found.n, len(found.metrics)) == (120 * splits, tasks)
    # Independent errors add in squares. The tasks' own intervals are a little wider, for their pseudo-counts.
    width = math.hypot(*(result.interval[1] - result.interval[0] for result in by_task)) / tasks
    assert 0.8 * width < found.interval[1] - found.interval[0] < 1.05 * width


@pytest.mark.parametrize(("name", "expected"), [("glue", 87.05), ("superglue", 89.79)])
def test_the_suites_hold_the_tasks_that_give_the_human_baselines(name, expected):
    human = [benchmark.human for benchmark in SUITES[name].benchmarks]
    assert sum(human) / len(human) == pytest.approx(expected, abs=0.005)


def test_a_suite_needs_every_task():
    scored = suite_run(SUITES["glue"])
    del scored["glue/wnli"]
    with pytest.raises(UsageError, match="glue/wnli"):
        suite_score(SUITES["glue"], scored)


def test_scoring_imports_nothing_heavy():
    check = (
        "import sys, gluetune.analysis.scoring, gluetune.analysis.submitted;"
        "assert not {'torch', 'sklearn', 'scipy.stats'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", check], check=True)
