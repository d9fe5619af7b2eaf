"""The options that steer a run: the optimiser's settings, evaluations, early stopping and the callback."""

import math

import pytest

from gluetune import UsageError
from tests.support import runs
from tests.support.tiny import SEPARABLE

PRIVATE = {"epsilon": 3, "classes": "great,terrible"}


def logged(run, key):
    return {line["step"]: line[key] for line in runs.lines(run.path / "log.jsonl") if key in line}


def test_a_recipe_holds_only_the_newer_settings_that_it_uses(train):
    recipe = runs.record(train(steps=0))["recipe"]
    assert list(recipe["pieces"]["step"]["adamw"]) == [
        "weight_decay",
        "warmup",
        "schedule",
        "clip",
        "optimiser",
    ]
    assert "select_every" not in recipe
    run = train(steps=0, out="set", options={"adamw.betas": "(0.9, 0.98)", "adamw.eps": "1e-6"})
    stored = runs.record(run)["recipe"]["pieces"]["step"]["adamw"]
    assert (stored["betas"], stored["eps"]) == ([0.9, 0.98], 1e-6)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"options": {"adamw.betas": "0.9"}}, "give two numbers"),
        ({"options": {"adamw.betas": "0.9,1"}}, "less than 1"),
        ({"options": {"adamw.eps": 0}}, "greater than 0"),
        ({"options": {"adamw.betas": "0.9,0.9", "adamw.optimiser": "sgd"}}, "sgd has no betas"),
        ({"select_every": 2}, "--select-every needs --select-on"),
        ({"select_every": "often", "select_on": "holdout"}, "or the word epoch"),
        ({"early_stopping": 2, "eval_every": 0}, "^--eval-every is 0: give a whole number [^.]*.$"),
        ({"early_stopping": 2, "select_on": "validation"}, "Drop --select-on validation"),
        ({"early_stopping": 2} | PRIVATE, "--early-stopping cannot go with --epsilon"),
        ({"early_stopping": 2, "method": "tfidf"}, "so leave out --early-stopping.$"),
        ({"eval_every": 2, "method": None, "model": None}, "Give --model or --method"),
        ({"eval_every": 2, "validation": 0}, "--eval-every needs validation rows"),
        ({"track": "neptune"}, "it should be 'tensorboard', 'mlflow' or 'wandb'"),
        ({"callback": "print"}, "should be a function"),
    ],
)
def test_settings_that_cannot_work_are_refused(train, given, message):
    with pytest.raises(UsageError, match=message):
        train(**given)


@pytest.mark.parametrize(("every", "steps"), [("epoch", [3, 6, 7]), ("5", [5, 7])])
def test_checkpoints_are_compared_as_often_as_asked(train, every, steps):
    run = train(steps=7, select_on="validation", select_every=every)
    assert list(logged(run, "selection_score")) == steps
    assert runs.record(run)["protocol"]["selected_step"] in steps


def test_the_callback_gets_each_line_of_the_log(train):
    lines = []
    run = train(steps=6, lr=0.01, callback=lines.append, options={"adamw.clip": 0})
    assert lines == runs.lines(run.path / "log.jsonl")
    assert [line["epoch"] for line in lines[2::3]] == [1, 2]
    assert [line["lr"] for line in lines] == pytest.approx([0.01 * left / 6 for left in range(6, 0, -1)])
    assert all(line["grad_norm"] > 0 for line in lines)


@pytest.mark.parametrize("step", [2, 6])
def test_a_callback_that_raises_loses_no_training(train, step):
    def prune(line):
        if line["step"] == step:
            raise LookupError

    options = {"steps": 6, "lr": 0.1, "select_on": "validation", "select_every": 1, "resume": True}
    with pytest.raises(LookupError):
        train(callback=prune, **options)
    resumed = train(**options)
    assert resumed.resumed_from_step == step
    runs.assert_same_weights(resumed, train(out="unbroken", **options))


@pytest.mark.parametrize(
    "options",
    [
        {"method": "lora"},
        {"method": "setfit"},
        {"method": "star", "options": {"star.test_time": True}},
        {"select_on": "validation"},
        {"simulate_clients": 2, "local_steps": 2},
    ],
    ids=lambda options: str(next(iter(options.values()))),
)
def test_evaluating_changes_nothing_that_is_saved(train, options):
    options = {"steps": 6, "lr": 0.01} | options
    plain, watched = train(out="plain", **options), train(eval_every=2, **options)
    runs.assert_same_weights(watched, plain)
    assert logged(watched, "loss") == logged(plain, "loss")
    same = ("request", "recipe", "protocol", "result")
    assert [runs.record(watched)[key] for key in same] == [runs.record(plain)[key] for key in same]
    assert list(logged(watched, "validation_loss")) == list(logged(watched, "validation_score")) == [2, 4, 6]


def test_the_validation_loss_and_score_are_those_of_the_predictions(train, made_up_data):
    run = train("glue/rte", data_dir=made_up_data, eval_every="epoch", steps=2)
    rows = runs.lines(run.path / "predictions/validation.jsonl")
    loss = -sum(math.log(row["probabilities"][row["label"]]) for row in rows) / len(rows)
    assert logged(run, "validation_loss")[2] == pytest.approx(loss, rel=1e-4)
    assert logged(run, "validation_score")[2] == pytest.approx(run.score, abs=0.01)


def test_a_private_run_logs_only_what_its_public_rows_show(train, reviews):
    lines = []
    train(method="lora", eval_every=4, callback=lines.append, **PRIVATE)
    assert [set(line) for line in lines] == [{"step"}] * 3 + [{"step", "validation_loss", "validation_score"}]


@pytest.fixture
def scripted(monkeypatch):
    """Make the held-out score follow a script, by step, and return the rows that were asked for it."""
    scores, asked = {2: 50, 4: 40, 6: 70, 8: math.nan, 10: 60, 12: 90}, set()

    def score(job, network, recipe):
        asked.update(row.fields["text"] for split in job.splits[0].selection for row in split.examples)
        return scores[network.model.clock.step + 1]

    monkeypatch.setattr("gluetune.pipeline.scoring.validation_score", score)
    return asked


STOPPING = {"steps": 12, "lr": 0.01, "eval_every": 2, "early_stopping": 2, "resume": True}


def test_early_stopping_goes_by_held_out_training_rows_and_keeps_the_best(train, scripted):
    kept = {}
    with runs.after_step(6, lambda model: kept.update(head=model.readout.layer.weight.detach().clone())):
        run = train(**STOPPING)
    assert scripted and scripted < {row["text"] for row in SEPARABLE}
    assert (run.protocol.selected_on, run.protocol.selected_step, run.protocol.stopped_step) == (
        "holdout",
        6,
        10,
    )
    assert runs.weights(run)["readout.layer.weight"].equal(kept["head"].cpu())
    assert max(logged(run, "loss")) == 10 and "time_limit" not in [each.code for each in run.warnings]


def test_early_stopping_survives_a_resume_before_and_after_it_stops(train, scripted, monkeypatch):
    with runs.after_step(9, runs.crash), pytest.raises(runs.Crash):
        train(checkpoint_every=1, **STOPPING)
    with monkeypatch.context() as patch, pytest.raises(runs.Crash):
        patch.setattr("gluetune.pipeline.scoring.calibrate_and_predict", lambda *_: runs.crash(None))
        train(**STOPPING)
    resumed = train(**STOPPING)
    assert (resumed.resumed_from_step, resumed.protocol.stopped_step) == (10, 10)
    assert list(logged(resumed, "loss")) == list(range(1, 11))
    runs.assert_same_weights(resumed, train(out="unbroken", **STOPPING))


def test_a_score_that_only_ties_is_no_gain(train):
    assert train(**STOPPING | {"lr": 0}).protocol.stopped_step == 6


def test_the_patience_starts_with_the_first_score_that_is_defined(train, monkeypatch):
    scores = iter([-math.inf, -math.inf, 10, 5, 5])
    monkeypatch.setattr("gluetune.pipeline.scoring.validation_score", lambda *_: next(scores))
    protocol = train(**STOPPING).protocol
    assert (protocol.selected_step, protocol.stopped_step) == (6, 10)
