"""What every method must do, on every family that it accepts.

Each method runs on one family and each family runs `full` and `lora`. `pytest -m grid` runs the rest.
"""

import json
import os
import subprocess
import sys
from itertools import product

import pytest
import torch

import gluetune
from gluetune.backbones.int8.product import has_kernel
from gluetune.methods import compose, registry
from gluetune.methods.pretraining import OBJECTIVES
from gluetune.runs.folder import RunFolder
from tests.methods.refused_families import REFUSALS
from tests.methods.rows import ALWAYS, CUDA_STEPS, METHODS
from tests.support import runs
from tests.support.garbage import tensors_left_by_steps
from tests.support.networks import TINY_NETWORKS
from tests.support.small_transfer import SMALL_TRANSFER, arguments_for
from tests.support.tiny import FAMILIES, SEPARABLE, SMALL, UNSEEN

USUAL = {(method, family) for method, (family, _) in METHODS.items()}
USUAL |= set(product(["full", "lora"], FAMILIES)) | set(product(["full"], SMALL))
USUAL.add(("full", "gmlp"))
WITH_EVERY_MODEL = USUAL | set(product(["full"], TINY_NETWORKS | SMALL_TRANSFER))
WORD_MODELS = SMALL | SMALL_TRANSFER
PAIRS = {*USUAL, *product(METHODS, [*FAMILIES, *TINY_NETWORKS]), *product(["full"], SMALL_TRANSFER)}
TEXTS = [row["text"] for row in UNSEEN]


@pytest.fixture
def train(train, tiny, reviews, remarks, teacher, tmp_path):
    """With what a method's row says that it always needs. See `tests.methods.rows`."""

    def run(method, family, tried=None, **options):
        row = METHODS[method][1]
        given = {"options": row.get("options"), "source": [reviews] * row.get("source", 0)}
        if "teacher" in row:
            given["teacher"] = teacher("bert" if family in SMALL else family)
        if "labels" in row:
            given["model"] = tiny(family, labels=row["labels"])
        if "paraphraser" in row:
            given["options"] = {method: row["options"][method] | {"paraphraser": tiny("t5")}}
        if family in SMALL_TRANSFER:
            given, family = arguments_for(family, tmp_path, tiny), "bert"
        options = {key: value for key, value in options.items() if key not in ALWAYS}
        tasks = (reviews, remarks)[: row.get("tasks", 1)]
        return train(tasks, family, method=tried or method, **options | given)

    return run


@pytest.fixture(scope="session")
def finished_runs(tmp_path_factory):
    """A folder, common to all of xdist's workers, for runs that one test trains and another can reuse."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "conformance-runs"
    folder.mkdir(exist_ok=True)
    return folder


def _refused(method, family):
    return (method, family) in REFUSALS


def _trains(method):
    return compose.step_of(compose.completed(registry.parse(method))).steps != 0


def cases(keep=lambda method, family: not _refused(method, family), usual=USUAL):
    pairs = [pair for pair in sorted(PAIRS) if keep(*pair)]
    marked = [pytest.param(*pair, marks=() if pair in usual else pytest.mark.grid) for pair in pairs]
    return pytest.mark.parametrize(("method", "family"), marked)


def test_every_method_has_a_row():
    tested = {spec.name for method in METHODS for spec in registry.parse(method)}
    came_along = {"adamw", "entailment", "no-steps", "pairs", "shuffled"}
    switched_on = {"dp-lora", "dp-sgd", "poisson", "federation", "mixture"}  # These have tests of their own.
    came_along |= {
        "language-model",
        "mixda-domain",
        "redrawn",
        "contrast-first",
        "interleaved",
        "state-cosine",
    }
    switched_on |= {"dp-probe"}
    came_along |= {*OBJECTIVES, "streamed"}  # tests/pretraining has these.
    came_along |= {"vectors", "word-head", "max-norm", "every-task", "head-decay", "discourse"}
    assert set(registry.BUILT_IN) - tested - WORD_MODELS.keys() == came_along | switched_on


@cases(_refused)
def test_what_cannot_work_is_refused_by_name(train, method, family):
    with pytest.raises(gluetune.UsageError, match=REFUSALS[method, family]):
        train(family=family, method=method)


def _should_fit(method, family):
    """The rows' learning rates suit the tiny families, whose weights are larger than a fresh network's."""
    return method == "full" if family in TINY_NETWORKS else method not in ("zero-shot", "icl")


@cases(lambda method, family: _should_fit(method, family) and not _refused(method, family))
def test_fits_separable_rows(train, method, family, monkeypatch):
    if method in ("probe", "l1-probe"):
        # A random model's features say nothing of a held-out word, so cross-validation would rightly choose
        # a penalty that is too strong to memorise the rows.
        monkeypatch.setattr("gluetune.methods.baselines.solving.c_values", lambda features: (256.0, 256.0))
    options = {"steps": 40 * _trains(method)} | METHODS[method][1]
    if method in CUDA_STEPS and torch.cuda.is_available():
        options["steps"] = CUDA_STEPS[method]
    if family == "charformer-t5":  # It must first learn to spell its answers.
        options |= {"steps": 120, "lr": 6e-3}
    if family == "joined":  # Two steps in three go to its trees.
        options["steps"] = 120
    if method == "full" and family in WORD_MODELS:
        options["lr"] = 2e-2
    answers = train(family=family, method=method, batch_size=8, **options).predict(SEPARABLE)
    assert [answer.prediction for answer in answers] == [row["label"] for row in SEPARABLE]


@pytest.mark.slow
@cases(lambda method, family: _trains(method) and not _refused(method, family), usual=WITH_EVERY_MODEL)
def test_steps_leave_no_tensor_to_the_garbage_collector(train, method, family):
    assert tensors_left_by_steps(lambda: train(family=family, method=method)) == []


@cases(usual=WITH_EVERY_MODEL)
def test_batch_neighbours_do_not_change_a_reloaded_prediction(train, method, family):
    run = train(family=family, method=method)
    loaded = gluetune.load(run.path)
    alone = [loaded.predict([text])[0] for text in TEXTS]
    among_longer = loaded.predict(["the film was " * 20, *TEXTS, ""])[1:-1]
    for predictions in (alone, among_longer):
        torch.testing.assert_close(
            runs.probabilities(predictions), runs.saved_probabilities(run), atol=1e-5, rtol=0
        )


@pytest.mark.grid
@pytest.mark.skipif(not has_kernel(torch.device("cpu")), reason="needs oneDNN on x86")
@pytest.mark.parametrize("method", METHODS)
def test_in_int8_a_run_is_refused_or_repeats_its_predictions_row_by_row(train, method):
    family, _ = METHODS[method]
    for tried in (method, f"{method}+lora"):
        try:
            run = train(method, family, tried=tried, precision="int8", device="cpu")
            break
        except gluetune.UsageError as error:
            assert error.code == "bad_combination"
            assert tried != method or "--precision int8" in error.message
    else:
        pytest.skip("int8 is refused")
    loaded = gluetune.load(run.path, device="cpu")
    alone = runs.probabilities([loaded.predict([text])[0] for text in TEXTS])
    torch.testing.assert_close(alone, runs.saved_probabilities(run), atol=1e-5, rtol=0)


@cases(lambda method, family: _trains(method) and not _refused(method, family))
def test_resumed_run_ends_like_an_unbroken_one_whatever_ran_before(train, finished_runs, method, family):
    options = {"family": family, "method": method, "steps": 6, "lr": 1e-3, "seed": 7}
    unbroken = train(out=finished_runs / f"{method}-{family}", **options)
    (finished_runs / f"{method}-{family}.done").touch()
    torch.manual_seed(123)
    # Three steps make an epoch, so this stops once in mid-epoch and once at an epoch's end.
    for step in (3, 4):
        with runs.after_step(step, runs.crash), pytest.raises(runs.Crash):
            train(checkpoint_every=1, resume=True, **options)
    resumed = train(resume=True, **options)
    assert resumed.resumed_from_step == 3
    runs.assert_same_weights(resumed, unbroken)
    assert [line["step"] for line in runs.lines(resumed.path / "log.jsonl")] == [1, 2, 3, 4, 5, 6]


@pytest.mark.grid
@pytest.mark.parametrize("method", [method for method in METHODS if _trains(method)])
def test_evaluating_during_training_changes_no_weight(train, method):
    options = {"family": METHODS[method][0], "method": method, "steps": 3, "lr": 1e-3}
    runs.assert_same_weights(train(eval_every=1, **options), train(out="plain", **options))


@cases(lambda method, family: _trains(method) and not _refused(method, family))
def test_only_trained_weights_move(train, method, family):
    snapshots, buffers = [], set()

    def snapshot(model):
        owners = [*model.parts.items(), ("backbone", model.backbone)]
        buffers.update(f"{name}.{key}" for name, part in owners for key, _ in part.named_buffers())
        snapshots.append(
            ({name: value.detach().clone() for name, value in model.tensors().items()}, model.trained())
        )

    with runs.after_step(1, snapshot), runs.after_step(4, snapshot):
        run = train(family=family, method=method, lr=1e-3)
    (before, trained), (after, _) = snapshots[-2:]  # Any earlier ones are of a method's sources.
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    specs = compose.completed(registry.parse(method))
    if family in WORD_MODELS or any("data_state" in spec.has for spec in specs):
        moved -= buffers
    terms = tuple(f"{name}." for name in RunFolder(run.path).read().recipe["pieces"].get("term", ()))
    assert moved and moved <= trained.keys()
    assert {name for name in trained if not name.startswith(terms)} <= runs.weights(run).keys()


@cases(lambda method, family: _trains(method) and not _refused(method, family) and family not in WORD_MODELS)
@pytest.mark.slow
def test_recomputing_activations_changes_nothing(train, method, family):
    options = {"family": family, "method": method, "lr": 1e-3, "steps": 2}
    if family in ("albert", "mpnet", "mlstm", "sparse-lstm"):
        with pytest.raises(gluetune.UsageError, match="--recompute"):
            train(recompute=True, **options)
    else:
        runs.assert_same_weights(train(out="plain", **options), train(recompute=True, **options))


def test_another_process_reloads_every_run(train, finished_runs):
    def trained_run(method, family):
        name = f"{method}-{family}"
        if (finished_runs / f"{name}.done").exists():
            return RunFolder(finished_runs / name)
        return train(family=family, method=method, out=name, lr=1e-3 * _trains(method), seed=7)

    trained = [trained_run(*pair) for pair in sorted(USUAL) if not _refused(*pair)]
    script = (
        "import json, sys, torch, gluetune; torch.manual_seed(1); texts, *paths = sys.argv[1:]\n"
        "answers = (gluetune.load(path).predict(json.loads(texts)) for path in paths)\n"
        "print(json.dumps([[list(each.probabilities.values()) for each in run] for run in answers]))"
    )
    command = [sys.executable, "-c", script, json.dumps(TEXTS), *(run.path for run in trained)]
    reloaded = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    for run, probabilities in zip(trained, reloaded, strict=True):
        torch.testing.assert_close(
            torch.tensor(probabilities), runs.saved_probabilities(run), atol=1e-6, rtol=0
        )
