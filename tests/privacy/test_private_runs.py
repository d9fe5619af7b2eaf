import json

import pytest

import gluetune
from gluetune.backbones.pretrained import Pretrained
from gluetune.privacy.accountant import Event, spent
from gluetune.privacy.ledger import Ledger
from tests.support import runs
from tests.support.tiny import SEPARABLE, separable

PRIVATE = {"method": "dp-lora", "epsilon": 3, "classes": "terrible,great"}
_, EXAMPLES = separable()


def steps_charged():
    return [event.steps for _, _, event in Ledger.of(EXAMPLES).charges()]


def test_a_run_states_what_it_spent_and_the_ledger_adds_reruns(train):
    first, second = (train(out=out, **PRIVATE).privacy for out in ("first", "second"))
    assert (first.sample_rate, first.steps, first.delta) == (3 / 8, 4, 1e-5)
    assert 2.95 < first.epsilon == first.total_epsilon == second.epsilon <= 3
    assert second.total_epsilon == spent((Event(first.noise_multiplier, 3 / 8, 8),), 1e-5).epsilon


def test_steps_redone_after_a_crash_are_charged_again(train):
    with runs.after_step(4, runs.crash), pytest.raises(runs.Crash):
        train(checkpoint_every=2, **PRIVATE)
    run = train(resume=True, **PRIVATE)
    assert (run.resumed_from_step, run.privacy.steps, steps_charged()) == (2, 4, [3, 2])
    assert run.privacy.epsilon <= 3 < run.privacy.total_epsilon


def test_empty_batches_are_charged_and_their_noise_spares_what_is_frozen(train, monkeypatch):
    monkeypatch.setattr("gluetune.methods.dp_sgd.dp_sgd.poisson", lambda *_: lambda _: [])
    before = runs.weights(train(out="start", method="ffa-lora", steps=0))
    after = runs.weights(train(**PRIVATE | {"method": "ffa-lora"}))
    assert steps_charged() == [4]
    still = {(name[-1], after[name].equal(before[name])) for name in after if name.startswith("lora.")}
    assert still == {("a", True), ("b", False)}


def test_the_same_seed_gives_other_weights(train):
    first, second = (runs.weights(train(out=out, **PRIVATE)) for out in ("first", "second"))
    assert not any(first[name].equal(second[name]) for name in first if name.startswith("lora."))


def test_it_learns_when_the_rows_are_many(train, reviews):
    options = {"steps": 30, "batch_size": 200, "lr": 0.03, "validation": reviews}
    assert train(SEPARABLE * 100, **PRIVATE | {"epsilon": 50} | options).score >= 75


def test_nothing_of_the_rows_is_logged_or_stored(train, tmp_path, capsys, monkeypatch):
    """Two tables of one size give the same folder, but for the weights and the time that it took."""
    odd = [
        {"text": "Ein sehr langer Satz " * 200, "label": "Great"},
        *[SEPARABLE[0]] * 7,
        {"text": "x", "label": ""},
    ]
    seen = []
    for rows in (SEPARABLE, [{**row, "label": row["label"].lower()} for row in odd]):
        monkeypatch.setenv("GLUETUNE_HOME", str(tmp_path / f"home-{len(seen)}"))  # The tables share a row.
        (table := tmp_path / "secret.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        run = train(table, overwrite=True, **PRIVATE)
        assert run.score is None and not (run.path / "predictions").exists()
        seen.append(
            [
                runs.record(run) | {"cost": None, "ledger_salt": None},
                runs.lines(run.path / "log.jsonl"),
                capsys.readouterr().err,
            ]
        )
        assert seen[-1][1] == [{"step": step} for step in (1, 2, 3, 4)]
    assert seen[0][:2] == seen[1][:2]
    assert seen[0][2].splitlines()[-1] == seen[1][2].splitlines()[-1] and "Reading" not in seen[1][2]


def test_the_command_says_what_is_protected(tiny, reviews, tmp_path, capsys):
    from gluetune.cli import run

    flags = ["--epsilon", "3", "--classes", "terrible,great", "--steps", "4", "--batch-size", "3"]
    assert run(["train", str(reviews), "--model", tiny("bert"), "--out", str(tmp_path / "run"), *flags]) == 0
    assert "any one training row" in capsys.readouterr().out
    assert gluetune.load(tmp_path / "run").method == "lora"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"epsilon": None}, "needs a privacy budget"),
        ({"epsilon": None, "method": "lora", "delta": 1e-6}, "Give --epsilon too"),
        ({"epsilon": 1e-5, "batch_size": 8}, "No noise keeps"),
        ({"epsilon": 0}, "greater than 0"),
        ({"delta": 0.125}, "not below 1 / 8"),
        ({"classes": None}, "--classes"),
        ({"simulate_clients": 9}, "more than the 8"),
        ({"method": "mezo"}, "cannot use mezo"),
        ({"method": "tfidf"}, "cannot use tfidf"),
        ({"options": {"adamw.warmup": 0}}, "the step is dp-sgd"),
        ({"method": "full+probe"}, "outside the gradient"),
        ({"method": "star"}, "clipped apart"),
        ({"shots": 2}, "private labels"),
        ({"select_on": "holdout"}, "must not choose"),
        ({"time_limit": 60}, "known number of steps"),
    ],
)
def test_what_would_void_the_guarantee_is_refused_before_a_model_loads(train, monkeypatch, options, reason):
    monkeypatch.delattr(Pretrained, "load")
    with pytest.raises(gluetune.UsageError, match=reason):
        train(**PRIVATE | options)
    assert steps_charged() == []


@pytest.mark.parametrize("clients", [None, 2])
def test_a_damaged_ledger_is_found_before_a_model_loads(train, monkeypatch, clients):
    monkeypatch.delattr(Pretrained, "load")
    (ledger := Ledger.of(EXAMPLES)).charges()
    ledger.path.write_bytes(b"not a database" * 20)
    with pytest.raises(gluetune.UsageError, match="cannot be used"):
        train(simulate_clients=clients, **PRIVATE)


def test_a_start_that_saw_the_rows_openly_is_refused(train):
    with pytest.raises(gluetune.UsageError, match="saw 8 of these rows"):
        train(init_from=train(out="open", method="lora"), **PRIVATE)
