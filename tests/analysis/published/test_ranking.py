"""Noise, ranks, and a user's runs among the published ones."""

import csv

import pytest

import gluetune
from gluetune.analysis.published.margins import margin, margin_of_gap
from gluetune.analysis.published.ranking import rank
from gluetune.analysis.published.rows import ResultRow
from gluetune.analysis.scoring import score_result
from gluetune.cli import run as command_line
from gluetune.data.dataset import Split
from gluetune.runs.record import PinnedModel, Protocol
from gluetune.tasks.catalog import BENCHMARKS, SUITES
from gluetune.tasks.task import Example, Prediction
from tests.analysis.made_up import table_task
from tests.analysis.published.made_up_runs import scored_run
from tests.analysis.report.made_up_runs import write_run


def entry(score, task="glue/rte", split="validation", metric="accuracy"):
    return ResultRow(task=task, method="M", metric=metric, score=score, split=split)


def row(result, method, **cells):
    (found,) = (
        each
        for each in result.rows
        if each.method == method and all(getattr(each, name) == cell for name, cell in cells.items())
    )
    return found


def test_the_noise_of_an_accuracy_follows_the_rows_of_its_split():
    assert margin(entry(50)) == pytest.approx(5.85, abs=0.01)  # 196 * sqrt(0.25 / 281)
    assert margin(entry(50, split="half-validation")) == pytest.approx(8.20, abs=0.01)
    assert margin_of_gap(entry(50), entry(50)) == pytest.approx(8.27, abs=0.01)
    assert margin(entry(100)) > 0.9
    assert margin(entry(50, split="unknown")) is None
    assert margin(entry(50, "superglue", "test", "superglue")) is None


def test_the_noise_of_colas_mcc_agrees_with_resampling_predictions():
    task = BENCHMARKS["glue/cola"].task
    cells = {(1, 1): 643, (1, 0): 78, (0, 1): 78, (0, 0): 244}
    pairs = [[task.classes[at] for at in cell] for cell, count in cells.items() for _ in range(count)]
    split = Split("validation", [Example(str(at), {}, gold) for at, (gold, _) in enumerate(pairs)], 1043)
    result, _ = score_result(task, [(split, [predicted for _, predicted in pairs])])
    low, high = result.interval
    assert margin(entry(result.score, task.name, metric="mcc")) == pytest.approx((high - low) / 2, rel=0.07)


def test_ranks_are_ranges_among_scores_on_the_same_rows():
    entries = [entry(80), entry(75), entry(70), entry(50), entry(99, split="test")]
    validation, test = rank(entries)
    assert [each.ranks for each in entries] == [(1, 2), (1, 3), (2, 3), (4, 4), (1, 1)]
    assert (validation.n, validation.gaps, validation.gaps_inside_noise) == (277, 3, 2)
    assert (test.n, test.gaps) == (3000, 0)


def test_a_run_is_placed_among_the_results_of_its_task_with_people(tmp_path):
    backbone = PinnedModel(id="FacebookAI/roberta-large")
    run = scored_run(tmp_path / "mine", "superglue/rte", right=200, backbone=backbone)
    result = gluetune.published(with_=run)
    assert [each.score for each in result.rows] == sorted((each.score for each in result.rows), reverse=True)
    assert len(result.rows) == 19 + 2
    (mine,) = (each for each in result.rows if each.run)
    assert (mine.score, mine.ranks) == (pytest.approx(72.2, abs=0.01), (1, 7))

    people = row(result, "Human baseline")
    assert (people.score, people.comparable, people.gap) == (93.6, False, None)
    assert (row(result, "PEMT").verdict, row(result, "PEMT").differences) == (
        "not comparable",
        ["rows", "backbone"],
    )
    near, far = row(result, "ConMeZO"), row(result, "HiZOO")
    assert (near.verdict, near.gap, near.differences) == ("inside noise", 2.9, [])
    assert (far.verdict, far.gap) == ("lower", -18.0)


def test_another_metric_or_privacy_is_named(tmp_path):
    run = scored_run(tmp_path / "mine", "glue/sst2", right=700, metric="f1")
    result = gluetune.published("sst2", with_=[run])
    assert next(each for each in result.rows if each.run).score == pytest.approx(100 * 700 / 872)
    assert row(result, "Word+ES (Scratch)").differences == ["rows", "metric"]
    private = row(result, "FedTT", epsilon=1)
    assert (private.verdict, private.differences) == ("higher", ["epsilon", "federation"])


def test_a_run_on_part_of_the_split_is_comparable_with_nothing(tmp_path):
    protocol = Protocol(trained_rows=10, available_rows=2490, warm_starts=["full on glue/mnli"])
    protocol.selected_on = "validation"
    result = gluetune.published(with_=scored_run(tmp_path / "mine", "glue/rte", 40, n=50, protocol=protocol))
    assert not any(each.comparable for each in result.rows)
    caveat = next(each.caveat for each in result.rows if each.run)
    for fact in ("50 of the 277", "10 of the 2,490", "full on glue/mnli", "optimistic"):
        assert fact in caveat


def test_a_private_federated_run_differs_in_neither_from_its_like(tmp_path):
    budget = {"privacy": {"epsilon": 1, "delta": 1e-5}}
    run = scored_run(tmp_path / "mine", "glue/sst2", 800, recipe=budget, protocol=Protocol(clients=3))
    result = gluetune.published(with_=run)
    assert row(result, "FedTT", epsilon=1).differences == []
    (mine,) = (each for each in result.rows if each.run)
    assert mine.caveat == "Private at ε = 1 and δ = 1e-05. Federated over 3 clients."


def test_a_run_with_no_score_has_no_place(tmp_path):
    run = write_run(tmp_path / "mine", BENCHMARKS["glue/rte"].task)
    with pytest.raises(gluetune.UsageError, match="no score"):
        gluetune.published(with_=run)


def test_filters_keep_the_run_and_the_people(tmp_path):
    run = scored_run(tmp_path / "mine", "glue/rte", right=200)
    result = gluetune.published(with_=run, where={"method": "PEMT"})
    assert [each.kind for each in result.rows] == ["human", "published", "run"]


def test_runs_of_every_task_get_the_suites_score(tmp_path):
    for benchmark in SUITES["superglue"].benchmarks:
        task = benchmark.task
        gold = ("Ada",) if task.kind == "entity" else task.classes[-1]
        split = Split("validation", [Example("0", {}, gold, "0", tags={"question": "0"})], 1)
        answer = "Bo" if task.kind == "entity" else gold
        write_run(tmp_path / benchmark.title, task, [(split, [Prediction(answer)])], arm="mine")
    rows = [each for each in gluetune.published("superglue", with_=tmp_path).rows if each.task == "superglue"]
    assert [(each.method, each.score) for each in rows if each.kind == "run"] == [("mine", 87.5)]
    assert [each.method for each in rows].count("Human baseline") == 1


def test_a_run_of_another_task_is_refused(tmp_path):
    run = scored_run(tmp_path / "mine", "glue/rte", right=200)
    with pytest.raises(gluetune.UsageError, match=r"glue/rte.*glue/sst2"):
        gluetune.published("sst2", with_=run)
    split = Split("validation", [Example("0", {}, "a")], 1)
    mine = write_run(tmp_path / "own", table_task("class", ["a", "b"]), [(split, [Prediction("a")])])
    with pytest.raises(gluetune.UsageError, match="benchmark"):
        gluetune.published(with_=mine)


def test_a_spreadsheet_gets_names_as_text(tmp_path):
    run = scored_run(tmp_path / "mine", "glue/rte", right=200, arm="=1+1")
    gluetune.published(with_=run, out=tmp_path / "table.csv")
    rows = list(csv.DictReader((tmp_path / "table.csv").read_text(encoding="utf-8").splitlines()))
    assert len(rows) == 21
    assert [each["method"] for each in rows if each["run"]] == ["'=1+1"]


def test_the_terminal_keeps_other_splits_apart(tmp_path, capsys):
    run = scored_run(tmp_path / "mine", "glue/rte", right=200)
    assert command_line(["published", "--with", str(run)]) == 0
    mine, half, people, notes = capsys.readouterr().out.split("\n\n")
    assert "6 of the 7 gaps" in mine
    assert "\n> 72.20" in mine
    assert "+2.90 inside noise" in mine
    assert "Not comparable" in half
    assert "$ gluetune train glue/rte" in half
    assert "93.60" in people
    assert "139 of the 277" in notes


@pytest.mark.parametrize(("split", "filed"), [("validation", "validation"), ("test", "sst-test")])
def test_a_run_of_the_treebank_stands_among_sst2s_scores_on_the_same_rows(tmp_path, split, filed):
    result = gluetune.published(
        "sst/binary", with_=scored_run(tmp_path / "mine", "sst/binary", 800, split=split)
    )
    assert {(each.task, each.split) for each in result.rows if each.comparable} == {("glue/sst2", filed)}
