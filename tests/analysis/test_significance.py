import math
from functools import cache
from itertools import product

import numpy as np
import pytest
from scipy import stats

from gluetune.analysis.significance import permutation
from gluetune.analysis.significance.differences import difference, differences, mean_interval
from gluetune.analysis.significance.paired import paired_bootstrap
from gluetune.analysis.significance.ranks import holm, rank_ranges
from gluetune.errors import UsageError
from gluetune.tasks.metrics import METRICS, Answers
from tests.analysis.made_up import benchmark_split, noisy_predictions, split_of, table_task, task_named

TASK = table_task()


def right_on(rows, n, task=TASK, groups=None):
    no, yes = task.classes
    examples = split_of([yes] * n, groups=groups).examples
    right = set(rows)
    return Answers(task, examples, [yes if row in right else no for row in range(n)])


def compared(a, b, metric=None):
    runs = paired_bootstrap([run if isinstance(run, list) else [run] for run in (*a, *b)], metric)
    return difference(runs[: len(a)], runs[len(a) :])


def discordant(only_a, only_b, n=200):
    both = range(only_a + only_b, n - 40)
    return right_on([*range(only_a), *both], n), right_on([*range(only_a, only_a + only_b), *both], n)


def noisy(task, split, seeds, right=0.7):
    return [Answers(task, split.examples, noisy_predictions(task, split, right, seed)) for seed in seeds]


def reach(found):
    return (found.interval[1] - found.interval[0]) / 2


@pytest.mark.parametrize(("only_a", "only_b", "p"), [(11, 1, 0.00635), (5, 0, 0.0625), (3, 3, 1)])
def test_one_run_each_gets_the_exact_paired_test(only_a, only_b, p):
    a, b = discordant(only_a, only_b)
    found = compared([a], [b])
    assert found.difference == pytest.approx((only_a - only_b) / 2)
    assert found.p == pytest.approx(p, abs=5e-6)


def test_identical_runs_still_have_an_interval():
    found = compared([right_on(range(40), 56)], [right_on(range(40), 56)])
    assert (found.difference, found.p) == (0, 1)
    assert reach(found) == pytest.approx(3.58, abs=0.005)


def test_seeds_and_rows_are_weighed_together():
    a, b = ([right_on(range(right), 1000) for right in side] for side in [(800, 820, 840), (780, 790, 800)])
    found = compared(a, b)
    assert found.difference == pytest.approx(3)
    assert found.noise.seed_variance == pytest.approx(1.667, abs=0.001)
    assert found.noise.seed_df == pytest.approx(2.94, abs=0.005)
    assert found.noise.irreducible_variance == pytest.approx(0.09, abs=0.01)
    assert reach(found) == pytest.approx(4.20, abs=0.01)
    assert found.p == pytest.approx(0.107, abs=0.001)


def test_seeds_that_change_nothing_count_as_one_run():
    a, b = discordant(20, 16)
    assert compared([a] * 3, [b] * 3).p == pytest.approx(0.618, abs=0.0005)


def test_the_row_variance_is_that_of_the_paired_marks():
    a, b = discordant(20, 16)
    marks = np.array([100] * 20 + [-100] * 16 + [0] * 164)
    assert compared([a], [b]).noise.row_variance == pytest.approx(stats.sem(marks) ** 2, rel=0.05)


@pytest.mark.parametrize(
    "name", ["glue/rte", "glue/cola", "glue/stsb", "superglue/multirc", "superglue/record"]
)
@pytest.mark.parametrize("seeds", [1, 3])
def test_neither_the_order_of_rows_nor_of_sides_matters(name, seeds):
    task = task_named(name)
    split = benchmark_split(task, 60)
    a, b = noisy(task, split, range(1, 1 + seeds), 0.8), noisy(task, split, range(5, 5 + seeds), 0.6)
    order = np.random.default_rng(0).permutation(60).tolist()
    found, exchanged = compared(a, b), compared(b, a)
    assert compared([run.select(order) for run in a], b) == found
    assert exchanged.difference == -found.difference
    assert exchanged.p == pytest.approx(found.p)
    assert exchanged.interval == pytest.approx((-found.interval[1], -found.interval[0]))


@pytest.mark.parametrize(("kind", "metric"), [("class", "mcc"), ("class", "f1"), ("number", "mae")])
def test_the_permutation_test_matches_trying_every_swap(kind, metric):
    task = table_task(kind)
    gold, *predicted = (
        [task.classes[int(digit) % 2] if task.classes else float(digit) for digit in digits]
        for digits in ("135792468", "135722468", "236822579")
    )
    a, b = (Answers(task, split_of(gold).examples, labels) for labels in predicted)

    @cache
    def score(side):
        return METRICS[metric].score(Answers(task, a.examples, side))

    def gap(swaps):
        rows = [
            pair[::-1] if swap else pair for swap, *pair in zip(swaps, a.predicted, b.predicted, strict=True)
        ]
        first, second = map(score, zip(*rows, strict=True))
        return abs(first - second)

    exact = np.mean([gap(swaps) >= gap([0] * 9) - 1e-9 for swaps in product([0, 1], repeat=9)])
    assert 0 < exact < 0.6
    assert compared([a], [b], metric).p == pytest.approx(exact, abs=0.015)


def test_rows_of_a_group_are_swapped_together():
    groups = [str(row // 10) for row in range(200)]
    found = compared([right_on(range(160), 200, groups=groups)], [right_on(range(130), 200, groups=groups)])
    assert found.p == pytest.approx(2 / 2**3, abs=0.015)


def test_many_pairs_get_enough_permutations_to_survive_the_correction(monkeypatch):
    monkeypatch.setattr(permutation, "RESAMPLES", 500)  # Too few alone: 30 / 501 is above 0.05.
    a, b = paired_bootstrap([[right_on(range(right), 60)] for right in (60, 10)], "f1")
    assert max(holm([found.p for found in differences([([a], [b])] * 30)])) < 0.05


def test_tasks_get_independent_weights():
    tasks = [task_named(name) for name in ("glue/rte", "glue/qnli", "glue/sst2", "glue/wnli")]
    a, b = ([right_on(range(right), 100, task) for task in tasks] for right in (80, 70))
    alone, together = compared(a[:1], b[:1]), compared([a], [b])
    assert together.difference == pytest.approx(10)
    assert together.noise.row_variance == pytest.approx(alone.noise.row_variance / 4, rel=0.06)


def test_runs_resampled_apart_are_still_paired():
    a, b = discordant(20, 16)
    apart = difference(paired_bootstrap([[a]]), paired_bootstrap([[b]]))
    assert apart.interval == pytest.approx(compared([a], [b]).interval)


def test_other_ids_or_labels_are_refused():
    run = right_on(range(8), 10)
    relabelled = Answers(TASK, split_of(["no"] * 10).examples, run.predicted)
    with pytest.raises(UsageError, match="other ids"):
        compared([run], [right_on(range(8), 11)])
    with pytest.raises(UsageError, match="other gold labels"):
        difference(paired_bootstrap([[run]]), paired_bootstrap([[relabelled]]))


def test_a_collapsed_correlation_counts_as_zero():
    task = table_task("number")
    split = benchmark_split(task, 50)
    good, constant = paired_bootstrap(
        [
            [Answers(task, split.examples, answers)]
            for answers in (noisy_predictions(task, split, 0.9), [2.5] * 50)
        ]
    )
    assert constant.score == 0
    assert difference([good], [constant]).p < 0.001


def test_one_unit_decides_nothing():
    found = compared(
        *([right_on(range(right), 9, groups=["one"] * 9) for right in side] for side in [(8, 9), (1, 2)])
    )
    assert (found.interval, found.p) == (None, 1)


def test_a_mean_is_no_surer_than_its_seeds_or_its_rows():
    runs = paired_bootstrap([[right_on(range(right), 1000)] for right in (800, 820, 840)])
    low, high = mean_interval(runs)
    from_seeds, from_rows = (
        stats.t.ppf(0.975, 2) * 2 / math.sqrt(3),
        1.96 * 100 * math.sqrt(0.82 * 0.18 / 1000),
    )
    assert (low + high) / 2 == pytest.approx(82)
    assert (high - low) / 2 == pytest.approx(math.hypot(from_seeds, from_rows), rel=0.02)


def test_more_seeds_help_only_above_the_noise_of_the_rows():
    a, b = ([right_on(range(right), 1000) for right in side] for side in [(800, 820, 840), (780, 790, 800)])
    noise = compared(a, b).noise
    # With 8 a side, 1.43 * sqrt(2.28² * 0.625 + 1.96² * 0.09) is 2.7; with 6 it is 3.3.
    assert noise.seeds_to_detect(2.8) == 8
    assert noise.seeds_to_detect(0.99 * 2.8 * math.sqrt(noise.irreducible_variance)) is None


def test_holm():
    assert holm([0.01, 0.02, 0.04]) == pytest.approx([0.03, 0.04, 0.04])
    assert holm([0.9, 0.01, 0.6]) == pytest.approx([1, 0.03, 1])


def test_ranks_are_ranges():
    p_values = {("A", "B"): 0.04, ("A", "C"): 0.001, ("B", "C"): 0.3}
    assert rank_ranges("ABC", p_values) == {"A": (1, 2), "B": (1, 3), "C": (2, 3)}
