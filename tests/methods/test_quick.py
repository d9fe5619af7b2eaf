import pytest
import torch

from gluetune.methods.baselines import solving
from tests.support import runs
from tests.support.tiny import BAD, GOOD, batch_of, build, separable

ROWS = [
    {"text": f"{word} {word} {row}", "label": "great" if word in GOOD else "terrible"}
    for row, word in enumerate((GOOD + BAD) * 40)
]


@pytest.fixture
def solved_on(monkeypatch):
    seen, fit_head = [], solving.fit_head
    monkeypatch.setattr(solving, "fit_head", lambda *given: seen.extend(given[2]) or fit_head(*given))
    return seen


def test_it_solves_on_a_sample_and_then_reads_each_row_once(train, solved_on):
    run = train(ROWS, method="quick", steps=None, batch_size=32, validation=0)
    assert len(solved_on) == 128
    assert (runs.record(run)["recipe"]["steps"], run.protocol.trained_rows) == (10, 320)


def test_with_few_rows_per_class_the_solved_head_is_the_answer(train):
    run = train(family="mpnet", method="quick", steps=None)
    assert (runs.record(run)["recipe"]["steps"], run.score, run.protocol.trained_rows) == (0, 100, 8)


@pytest.mark.parametrize(("rows", "steps"), [(128, 0), (129, 5)])
def test_it_trains_only_if_the_sample_left_rows_out(train, rows, steps):
    run = train(ROWS[:rows], method="quick", steps=None, batch_size=32, validation=0)
    assert runs.record(run)["recipe"]["steps"] == steps


def test_the_sample_misses_no_rare_class(train, solved_on):
    rare = [{"text": f"a meal {row}", "label": f"rare {row // 2}"} for row in range(12)]
    train(ROWS + rare, method="quick", steps=0, validation=0, options={"probe.rows_per_class": 1})
    assert sum(row.label.startswith("rare") for row in solved_on) == 12
    assert len(solved_on) <= 128 + 12


@pytest.mark.parametrize(("depth", "trained"), [(1, {0}), (4, {2, 3}), (5, {2, 3, 4})])
def test_only_the_upper_blocks_train(tiny, depth, trained):
    model, _ = build(tiny("bert", num_hidden_layers=depth), separable()[0], "quick")
    assert {int(name.split("_")[1]) for name in model.parts["lora"].updates} == trained


@pytest.mark.parametrize(("method", "drops"), [("quick", False), ("lora", True)])
def test_it_alone_has_no_dropout(tiny, method, drops):
    task, examples = separable()
    model, _ = build(tiny("roberta"), task, method)
    first, second = (model(batch_of(model, examples), dropout=seed).scores for seed in (1, 2))
    assert torch.equal(first, second) != drops
