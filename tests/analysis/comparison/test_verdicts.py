import json
import random
import subprocess
import sys
from statistics import fmean

import pytest

import gluetune
from gluetune.analysis.comparison import protocols
from gluetune.analysis.significance.ranks import holm
from gluetune.data.dataset import Split
from gluetune.errors import UsageError
from gluetune.runs.folder import RunFolder
from gluetune.runs.record import Privacy, Protocol, Rows
from gluetune.tasks.catalog import SUITES
from tests.analysis.comparison.made_up_arms import write_arm, write_run
from tests.analysis.made_up import benchmark_split, split_of, table_task, task_named

RTE = task_named("glue/rte")
BUDGET = {"epsilon": 3.0, "delta": 1e-5}


def arm_result(comparison, name, task="glue/rte"):
    return next(each for each in comparison.arms if (each.name, each.task) == (name, task))


def told(comparison, code):
    return " ".join(warning.message for warning in comparison.warnings if warning.code == code)


def recorded(run):
    return RunFolder(run).read().result


@pytest.fixture(scope="module")
def three_arms(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arms")
    for method, right in [("full", 0.8), ("lora", 0.78), ("probe", 0.1)]:
        write_arm(folder, method, range(1, 6), right=right)
    return folder


def test_wins_ties_and_ranks(three_arms, cli):
    status, result = cli("compare", three_arms)
    assert status == 0
    assert [(pair["a"], pair["b"], pair["verdict"]) for pair in result["pairs"]] == [
        ("full", "lora", "undecided"),
        ("full", "probe", "a"),
        ("lora", "probe", "a"),
    ]
    assert [pair["p"] for pair in result["pairs"]] == holm([pair["unadjusted_p"] for pair in result["pairs"]])
    ranks = {arm["name"]: arm["ranks"] for arm in result["arms"]}
    assert ranks == {"full": [1, 2], "lora": [1, 2], "probe": [3, 3]}
    probe = result["arms"][-1]
    assert probe["score"] == pytest.approx(fmean(recorded(run).score for run in three_arms.glob("probe*")))
    assert probe["cost"] == {
        "seconds": 53,
        "peak_memory_mb": 505,
        "trained_values": 100_000,
        "epsilon": None,
        "shared_device": False,
    }
    tie = result["pairs"][0]
    assert tie["detectable"] == pytest.approx(1.43 * (tie["interval"][1] - tie["difference"]))
    assert tie["would_help"] in ("seeds", "rows")


def test_a_baseline_narrows_the_pairs_but_not_the_ranks(three_arms):
    comparison = gluetune.compare(three_arms, baseline="full")
    assert [(pair.a, pair.b, pair.verdict) for pair in comparison.pairs] == [
        ("lora", "full", "undecided"),
        ("probe", "full", "b"),
    ]
    assert comparison.pairs[1].p == 2 * comparison.pairs[1].unadjusted_p
    assert arm_result(comparison, "probe").ranks == (3, 3)
    assert gluetune.compare(three_arms, baseline=three_arms / "full-glue-rte-2") == comparison


def test_one_run_each_is_a_paired_test_of_two_checkpoints(tmp_path):
    task, split = table_task(), split_of(["yes"] * 200)
    only_a, only_b = {0}, set(range(1, 12))
    for method, right in [("a", only_a), ("b", only_b)]:
        answers = ["yes" if row in right or row > 50 else "no" for row in range(200)]
        write_run(tmp_path / method, method, task=task, splits=[split], predicted=answers)
    comparison = gluetune.compare(tmp_path / "a", tmp_path / "b")
    (pair,) = comparison.pairs
    assert [each.score for each in comparison.arms] == [80, 75]
    assert (pair.verdict, pair.difference, pair.p) == ("b", -5, pytest.approx(0.00635, abs=5e-6))
    assert "that checkpoint, not its method" in pair.notes[0]
    assert comparison.arms[0].interval == recorded(tmp_path / "b").interval

    file = RunFolder(tmp_path / "a").predictions("validation")
    file.write_text("".join(random.Random(0).sample(file.read_text().splitlines(keepends=True), 200)))
    assert gluetune.compare(tmp_path / "a", tmp_path / "b") == comparison


def test_a_perfect_run_keeps_its_exact_interval(tmp_path):
    write_run(tmp_path / "run", splits=[benchmark_split(RTE, 56)], right=1, metric="mcc")
    assert gluetune.compare(tmp_path, metric="accuracy").arms[0].interval == pytest.approx(
        (93.62, 100), abs=0.005
    )


def test_another_metric_gives_the_intervals_that_score_would(tmp_path):
    for method in ("full", "lora"):
        write_run(tmp_path / "accuracy" / method, method)
        write_run(tmp_path / "mcc" / method, method, metric="mcc")
    asked, recorded = (
        gluetune.compare(tmp_path / "accuracy", metric="mcc"),
        gluetune.compare(tmp_path / "mcc"),
    )
    assert recorded.tasks[0].metric == "mcc"
    for a, b in zip(asked.arms, recorded.arms, strict=True):
        assert (a.score, *a.interval) == pytest.approx((b.score, *b.interval))
    mixed = gluetune.compare(tmp_path / "accuracy" / "full", tmp_path / "mcc" / "lora")
    assert mixed.tasks[0].metric == "accuracy"
    assert told(mixed, "metrics_differ")


def test_the_lower_error_wins(tmp_path):
    write_arm(tmp_path, "far", task="glue/stsb", right=0.2)
    write_arm(tmp_path, "near", task="glue/stsb", right=0.9)
    comparison = gluetune.compare(tmp_path, metric="mae")
    assert [(each.name, each.ranks) for each in comparison.arms] == [("near", (1, 1)), ("far", (2, 2))]
    assert (comparison.pairs[0].difference > 0, comparison.pairs[0].verdict) == (True, "b")


def test_a_win_can_be_lost_to_the_correction(tmp_path):
    task, split = table_task(), split_of(["yes"] * 60)
    for method, wrong in [("a", 1), ("b", 7), ("c", 4)]:
        write_run(
            tmp_path / method,
            method,
            task=task,
            splits=[split],
            predicted=["no"] * wrong + ["yes"] * (60 - wrong),
        )
    assert gluetune.compare(tmp_path / "a", tmp_path / "b").pairs[0].verdict == "a"
    pair = gluetune.compare(tmp_path).pairs[0]
    assert (pair.verdict, pair.p) == ("undecided", pytest.approx(3 / 32))
    assert "significant alone" in pair.notes[0]


@pytest.mark.parametrize(("task", "constant"), [("glue/rte", "entailment"), ("glue/stsb", 2.5)])
def test_a_collapsed_seed_is_flagged_and_counted(tmp_path, task, constant):
    runs = [
        *write_arm(tmp_path, "full", (1, 2), task=task),
        write_run(tmp_path / "flat", seed=3, task=task, predicted=[constant] * 120),
    ]
    comparison = gluetune.compare(tmp_path)
    (arm,) = comparison.arms
    assert (arm.runs, arm.collapsed) == (3, 1)
    assert arm.score == pytest.approx(fmean(recorded(run).score or 0 for run in runs))
    assert comparison.tasks[0].majority == recorded(runs[0]).majority
    assert "1 of 3 runs collapsed" in told(comparison, "collapsed")
    assert arm.interval[1] <= 100
    json.dumps(comparison.to_json(), allow_nan=False)


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ({"protocol": {"warm_starts": ["full on glue/mnli"]}}, "warm start from full on glue/mnli"),
        ({"training": Rows(n=100, full_size=1000, fingerprint="ab")}, "trained on 100 of the 1,000 rows"),
        ({"protocol": {"selected_on": "validation", "selected_step": 3}}, "selected on the reported split"),
        ({"protocol": {"estimate": "cross-validation"}}, "scored by cross-validation"),
        ({"protocol": {"selected_on": "half"}}, "selected on one half of the validation split"),
        ({"protocol": {"clients": 3}}, "federated over 3 clients"),
        ({"protocol": {"joint_with": ["glue/cb"]}}, "trained jointly with glue/cb"),
        ({"protocol": {"sources": ["glue/mnli", "glue/qqp"]}}, "learned first from glue/mnli, glue/qqp"),
        (
            {"recipe": {"privacy": BUDGET}, "training": Rows(n=1000, full_size=1000, fingerprint="private")},
            "private at ε = 3 and δ = 1e-05",
        ),
        ({"command": "score", "arm": "lora"}, "unknown protocol"),
    ],
)
def test_each_difference_of_protocol_is_named(tmp_path, odd, words):
    write_run(tmp_path / "a", "full")
    write_run(tmp_path / "b", "lora", **odd)
    comparison = gluetune.compare(tmp_path)
    ((difference,),) = [pair.protocol for pair in comparison.pairs]
    assert words in difference.partition("lora: ")[2]
    assert words in told(comparison, "protocol")
    assert words in arm_result(comparison, "lora").notes[0]
    assert arm_result(comparison, "full").notes == []


def test_selection_on_the_reported_split_is_named_even_if_all_share_it(tmp_path):
    for step, method in enumerate(["full", "lora"]):
        write_run(tmp_path / method, method, protocol={"selected_on": "validation", "selected_step": step})
    comparison = gluetune.compare(tmp_path)
    assert comparison.pairs[0].protocol == []
    assert all("optimistic" in each.notes[0] for each in comparison.arms)
    assert "optimistic" in told(comparison, "protocol")


def test_a_new_field_of_the_protocol_is_named_without_wording_of_its_own(tmp_path, monkeypatch):
    class Later(Protocol):
        spare_parts: int = 0

    monkeypatch.setattr(protocols, "Protocol", Later)
    record = RunFolder(write_run(tmp_path / "run")).read()
    arms = {
        name: [record.model_copy(update={"protocol": Later(spare_parts=n)})]
        for name, n in [("a", 0), ("b", 4)]
    }
    assert protocols.Protocols(arms).between("a", "b") == ["a: no spare parts; b: spare parts 4"]


def test_privacy_stands_beside_the_score(tmp_path):
    for seed, epsilon in [(1, 2.9), (2, 3)]:
        spent = Privacy(
            epsilon=epsilon, delta=1e-5, noise_multiplier=1, sample_rate=0.1, steps=9, total_epsilon=8
        )
        write_run(tmp_path / str(seed), seed=seed, privacy=spent)
    assert gluetune.compare(tmp_path).arms[0].cost.epsilon == 3


def test_a_private_model_that_is_scored_later_keeps_its_epsilon(tmp_path):
    write_run(tmp_path / "run", command="evaluate", recipe={"privacy": BUDGET})
    assert gluetune.compare(tmp_path).arms[0].cost.epsilon == 3


def test_a_run_that_selected_on_half_is_told_why_its_rows_differ(tmp_path):
    whole = benchmark_split(RTE, 120)
    write_run(tmp_path / "whole", "full", splits=[whole])
    half = Split("validation", whole.examples[:60], 120)
    write_run(tmp_path / "half", "lora", splits=[half], protocol={"selected_on": "half"})
    with pytest.raises(UsageError, match="--select-on half"):
        gluetune.compare(tmp_path)


def test_different_rows_are_refused(tmp_path, cli):
    whole = benchmark_split(RTE, 120)
    write_run(tmp_path / "whole", "full", splits=[whole])
    write_run(tmp_path / "part", "lora", splits=[Split("validation", whole.examples[:50], 120)])
    write_run(tmp_path / "relabelled", "full", 2, splits=[benchmark_split(RTE, 120, seed=1)])
    for other, cause in [
        ("part", "50 of the 120 rows of validation"),
        ("relabelled", "different gold labels"),
    ]:
        status, result = cli("compare", tmp_path / "whole", tmp_path / other)
        assert (status, result["error"]["code"]) == (2, "different_rows")
        assert cause in result["error"]["message"]


def test_one_arm_on_other_rows_does_not_cost_the_rest_their_table(tmp_path):
    write_run(tmp_path / "a", "full", right=1)
    write_run(tmp_path / "b", "lora", right=0.1)
    write_run(tmp_path / "c", "probe", splits=[benchmark_split(RTE, 50)])
    comparison = gluetune.compare(tmp_path)
    assert [(pair.verdict, pair.p is None) for pair in comparison.pairs] == [("a", False)] + [
        ("incomparable", True)
    ] * 2
    assert arm_result(comparison, "probe").ranks == (1, 3)
    assert "probe and full cannot be compared" in told(comparison, "different_rows")


def test_a_named_arm_on_two_sets_of_rows_is_refused(tmp_path):
    for seed, n in enumerate([120, 50]):
        write_run(tmp_path / str(n), seed=seed, arm="ours", splits=[benchmark_split(RTE, n)])
    with pytest.raises(UsageError, match="cannot be averaged"):
        gluetune.compare(tmp_path)


@pytest.mark.parametrize("suite", SUITES.values(), ids=SUITES)
def test_a_suite_gets_its_score(tmp_path, suite):
    scores = []
    for benchmark in (*suite.benchmarks, *suite.diagnostics):
        splits = [benchmark_split(benchmark.task, 24, name) for name in benchmark.scored]
        runs = write_arm(tmp_path, "full", (1, 2), task=benchmark.task, splits=splits)
        write_arm(tmp_path, "lora", (1, 2), task=benchmark.task, splits=splits, right=0)
        scores += [recorded(run).score for run in runs if benchmark in suite.benchmarks]
    comparison = gluetune.compare(tmp_path)
    (heading,) = [each for each in comparison.tasks if each.mean_of]
    assert (heading.name, heading.official) == (suite.name, True)
    assert arm_result(comparison, "full", suite.name).score == pytest.approx(fmean(scores))
    assert (comparison.pairs[-1].task, comparison.pairs[-1].verdict) == (suite.name, "a")


def test_any_other_mean_is_unofficial_and_needs_every_task_at_every_seed(tmp_path):
    for task in ("glue/rte", "glue/cola"):
        write_arm(tmp_path, "full", task=task)
    write_arm(tmp_path, "lora", task="glue/rte")
    write_arm(tmp_path, "lora", (1, 3), task="glue/cola")
    write_arm(tmp_path, "probe", task="glue/rte")
    comparison = gluetune.compare(tmp_path)
    assert [(each.name, each.official) for each in comparison.tasks] == [
        ("glue/cola", True),
        ("glue/rte", True),
        ("mean", False),
    ]
    (mean,) = [each for each in comparison.arms if each.task == "mean"]
    cola, rte = (arm_result(comparison, "full", task) for task in ("glue/cola", "glue/rte"))
    assert mean.scores == pytest.approx([fmean(seed) for seed in zip(cola.scores, rte.scores, strict=True)])
    assert mean.cost.seconds == cola.cost.seconds + rte.cost.seconds
    assert "lacks seed 2 on glue/cola" in told(comparison, "incomplete_mean")
    assert "lacks glue/cola" in told(comparison, "incomplete_mean")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--baseline", "ful"], "Did you mean full?"),
        (["--metric", "pearson"], "cannot be scored by pearson"),
        (["--out", "table.pdf"], ".html, .md, .tex or .csv"),
        (["--out", "answers.csv/table.md"], "cannot be written"),
        (["nowhere"], "nowhere does not exist"),
        (["answers.csv"], "gluetune score --out"),
        (["empty"], "holds no runs"),
    ],
)
def test_a_mistake_is_named(three_arms, cli, tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "answers.csv").touch()
    (tmp_path / "empty").mkdir()
    status, result = cli("compare", three_arms, *arguments)
    assert status == 2
    assert words in result["error"]["message"]


def test_it_needs_no_torch(three_arms, tmp_path):
    outs = [str(tmp_path / f"table.{suffix}") for suffix in ("html", "csv", "md", "tex")]
    call = f"gluetune.compare({str(three_arms)!r}, out={outs})"
    script = f"import sys, gluetune.cli; {call}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_trained_runs(train, tmp_path):
    runs = [
        train(out=f"{method}-{seed}", method=method, seed=seed)
        for method in ("full", "lora")
        for seed in (1, 2)
    ]
    train(out="warm", init_from=runs[0], limit=4)
    comparison = gluetune.compare(runs, tmp_path / "warm", baseline="full")
    assert {each.name.partition(" ")[0]: each.runs for each in comparison.arms if each.runs > 1} == {
        "full": 2,
        "lora": 2,
    }
    assert arm_result(comparison, "lora", "reviews").scores == [run.score for run in runs[2:]]
    assert "warm start from full on reviews" in " ".join(comparison.pairs[1].protocol)
    assert "4 of the 8 rows" in " ".join(comparison.pairs[1].protocol)
