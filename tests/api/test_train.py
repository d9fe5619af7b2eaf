import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from pydantic import ValidationError

import gluetune
from gluetune import RunError, UsageError
from gluetune.errors import Interrupted
from gluetune.recipes.arguments import TrainArguments
from gluetune.recipes.recipe import Recipe
from gluetune.runs.folder import RunFolder
from gluetune.training import measuring, precision
from gluetune.training.measuring import Pace
from tests.support import runs
from tests.support.tiny import SEPARABLE

EXAMPLES = Path(__file__).parents[2] / "examples"
TEXTS = [row["text"] for row in SEPARABLE]
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def codes(result):
    return [warning.code for warning in result.warnings]


def test_a_run_has_its_files_and_loads_after_it_moves_and_its_data_goes(train, reviews, tmp_path):
    data = shutil.copytree(reviews, tmp_path / "data")
    run = train(data, method="lora")
    expected = runs.saved_probabilities(run)
    shutil.rmtree(data)
    moved = run.path.rename(tmp_path / "moved")
    assert {path.name for path in moved.iterdir()} == {
        "run.json",
        "weights.safetensors",
        "log.jsonl",
        "predictions",
        "text-hashes.safetensors",
    }
    torch.testing.assert_close(runs.probabilities(gluetune.load(moved).predict(TEXTS)), expected)


def test_seeds_change_the_weights_and_only_the_data_seed_changes_the_rows(train):
    rows = [
        {"text": f"{row['text']} {copy}", "label": row["label"]} for row in SEPARABLE for copy in range(4)
    ]
    first, second = (train(rows, out=f"seed{seed}", seed=seed, limit=9) for seed in (1, 2))
    assert runs.record(first)["data"] == runs.record(second)["data"]
    assert runs.record(first)["data"] != runs.record(train(rows, data_seed=1, limit=9))["data"]
    assert not torch.equal(*(runs.weights(run)["readout.layer.weight"] for run in (first, second)))
    assert (first.protocol.trained_rows, first.protocol.available_rows) == (9, 32)


def test_training_leaves_the_global_generator_alone(train):
    state = torch.get_rng_state()
    train()
    assert torch.equal(torch.get_rng_state(), state)


def test_micro_batches_add_up_to_the_whole_batch(train, tiny):
    options = {"model": tiny("bert", **NO_DROPOUT), "batch_size": 8, "lr": 1e-3}
    whole, pieces = train(out="whole", **options), train(micro_batch_size=3, **options)
    torch.testing.assert_close(runs.saved_probabilities(pieces), runs.saved_probabilities(whole))


@pytest.mark.parametrize("family", ["bert", "modernbert", "llama", "t5"])
def test_bf16_learns_and_keeps_trained_values_in_fp32(train, family):
    run = train(family=family, method="lora", precision="bf16", steps=40, batch_size=8, lr=2e-2)
    assert run.score == 100
    assert {tensor.dtype for tensor in runs.weights(run).values()} == {torch.float32}


def test_fast_bf16_is_used_unless_a_piece_bars_it_and_a_resumed_run_keeps_it(train, monkeypatch):
    monkeypatch.setattr(precision, "bf16_is_fast", lambda device: True)
    assert runs.record(train(out="smart", method="smart", precision="auto"))["recipe"]["precision"] == "fp32"
    with pytest.raises(UsageError, match="smart cannot be combined with --precision bf16"):
        train(method="smart", precision="bf16")
    with runs.after_step(2, runs.crash), pytest.raises(runs.Crash):
        train(precision="auto", checkpoint_every=1)
    monkeypatch.setattr(precision, "bf16_is_fast", lambda device: False)
    assert runs.record(train(precision="auto", resume=True))["recipe"]["precision"] == "bf16"


def test_a_checkpoint_stored_in_fp16_is_widened(train, tiny):
    run = train(model=tiny("t5", dtype=torch.float16))
    assert {tensor.dtype for tensor in runs.weights(run).values()} == {torch.float32}


def test_a_non_finite_loss_names_its_step_and_records_no_score(train, tmp_path):
    poison = runs.after_step(2, lambda model: model.readout.layer.bias.data.fill_(torch.nan))
    with poison, pytest.raises(RunError, match="at step 3"):
        train()
    record = RunFolder(tmp_path / "run").read()
    assert (record.status, record.result) == ("failed", None)
    with pytest.raises(UsageError, match="did not finish"):
        gluetune.load(tmp_path / "run")


def test_one_class_and_cut_rows_are_reported(train):
    with runs.after_step(4, lambda model: model.readout.layer.bias.data[0].fill_(50)):
        run = train(max_length=4)
    assert codes(run) == ["truncated", "truncated", "one_class", "no_better_than_majority"]
    assert run.majority == 50 and run.warnings[0].message.startswith("4 training rows")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_a_checkpoint(train, number):
    handler = signal.getsignal(number)
    with (
        runs.after_step(2, lambda _: signal.raise_signal(number)),
        pytest.raises(Interrupted, match="step 2"),
    ):
        train()
    assert signal.getsignal(number) == handler
    resumed = train(resume=True)
    assert resumed.resumed_from_step == 2
    runs.assert_same_weights(resumed, train(out="unbroken"))


@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGKILL")
@pytest.mark.slow
def test_a_killed_process_resumes_to_the_same_weights(train, tiny, reviews, tmp_path):
    options = {"method": "full", "steps": 150, "batch_size": 3, "precision": "fp32", "checkpoint_every": 2}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command = [sys.executable, "-m", "gluetune", "train", reviews, "--model", tiny("bert"), *flags]
    log, step = tmp_path / "run" / "log.jsonl", random.Random(0).randrange(5, 40)
    with subprocess.Popen([*command, "--out", log.parent]) as process:
        while process.poll() is None and not (log.exists() and log.read_bytes().count(b"\n") >= step):
            time.sleep(0.003)
        process.kill()
    resumed = train(resume=True, **options)
    assert step - 2 <= resumed.resumed_from_step < 150
    runs.assert_same_weights(resumed, train(out="unbroken", steps=150))


def test_a_finished_run_is_skipped_kept_or_replaced_only_as_asked(train, tmp_path):
    run = train()
    (run.path / "notes.txt").write_text("mine")
    before = runs.record(run)
    with pytest.raises(UsageError, match="--resume or --overwrite"):
        train()
    with pytest.raises(UsageError, match="was started with --steps 4"):
        train(resume=True, steps=5)
    with pytest.raises(UsageError, match="other rows"):
        train(SEPARABLE, resume=True)
    with pytest.raises(UsageError, match="--max-length"):
        train(overwrite=True, max_length=2)
    assert train(resume=True).score == run.score and runs.record(run) == before
    assert runs.record(train(overwrite=True, steps=5))["recipe"]["steps"] == 5
    assert (run.path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["thesis.tex", "run.json"])
def test_overwrite_refuses_a_folder_that_is_not_a_run(train, tmp_path, name):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / name).write_text("{}")
    with pytest.raises(UsageError, match="Choose"):
        train(overwrite=True)
    assert (tmp_path / "run" / name).read_text() == "{}"


def test_two_writers_cannot_share_a_folder(train, tmp_path):
    with RunFolder(tmp_path / "run").claimed(), pytest.raises(UsageError, match="Another process"):
        train()


def test_without_out_each_run_gets_a_new_folder_and_resume_finds_its_own(
    tiny, reviews, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    options = {"model": tiny("bert"), "method": "lora", "steps": 1}
    paths = [gluetune.train(reviews, seed=seed, **options).path for seed in (1, 2)]
    assert paths == [Path("runs/reviews-lora-1"), Path("runs/reviews-lora-2")]
    assert gluetune.train(reviews, seed=1, resume=True, **options).path == paths[0]


def test_selection_keeps_the_best_checkpoint_across_a_resume_and_is_marked(train):
    options = {"steps": 40, "batch_size": 8, "lr": 3e-3, "select_on": "validation", "checkpoint_every": 30}
    with runs.after_step(31, runs.crash), pytest.raises(runs.Crash):
        train(**options)
    with runs.after_step(31, lambda model: model.readout.layer.bias.data[0].fill_(1e3)):
        run = train(resume=True, **options)
    assert run.score == 100 and run.protocol.selected_step <= 30
    assert codes(run) == ["selected_on_validation"]


def test_a_holdout_comes_out_of_the_training_rows(train):
    run = train(select_on="holdout")
    data = runs.record(run)["data"]
    assert data["train"]["n"] + data["holdout"]["n"] == 8 and run.protocol.selected_on == "holdout"


def test_a_time_limit_fixes_the_step_count_and_its_trial_leaves_no_trace(train, monkeypatch):
    measure = measuring.measure_pace
    monkeypatch.setattr(
        measuring, "measure_pace", lambda *arguments: measure(*arguments) and Pace(1000.0, 0.0)
    )
    limited = train(time_limit="2h", method="smart")
    assert runs.record(limited)["recipe"]["steps"] == 6
    runs.assert_same_weights(limited, train(out="counted", steps=6, method="smart"))


def test_running_out_of_time_still_gives_a_run_and_says_so(train, monkeypatch):
    monkeypatch.setattr("gluetune.pipeline.recipe._steps_in_time", lambda *arguments: 50)
    assert "time_limit" in codes(train(time_limit=1e-3))


@pytest.mark.parametrize(("first", "second"), [("full", "lora"), ("lora", "full"), ("lora", None)])
def test_a_warm_start_begins_where_its_source_ended_and_outlives_it(train, first, second):
    source = train(out="source", method=first, lr=1e-2)
    expected = runs.probabilities(source.predict(TEXTS))
    run = train(init_from=source, model=None, method=second, steps=0, seed=5, classes="terrible,great")
    shutil.rmtree(source.path)
    torch.testing.assert_close(
        runs.probabilities(gluetune.load(run).predict(TEXTS)).flip(1), expected, atol=1e-3, rtol=0
    )
    assert run.protocol.warm_starts == [f"{first} on reviews"]


def test_a_warm_start_refuses_another_backbone(train):
    with pytest.raises(UsageError, match="Drop --model"):
        train(family="roberta", init_from=train(out="source"))


def test_flags_beat_set_which_beats_config(train, tmp_path):
    config = tmp_path / "config.toml"
    config.write_text("epochs = 9\nseed = 3\nlr = 0.5\n[lora]\nrank = 2\nalpha = 3\n")
    recipe = runs.record(train(method="smart+lora", config=config, lr=0.25, options={"lora.rank": "4"}))[
        "recipe"
    ]
    assert (recipe["method"], recipe["steps"], recipe["seed"], recipe["lr"]) == ("lora+smart", 4, 3, 0.25)
    assert recipe["pieces"]["part"]["lora"].items() >= {("rank", 4), ("alpha", 3.0)}


def test_defaults_follow_the_step_the_part_and_the_size_of_the_data(train):
    methods = ("full", "lora", "mezo", "mezo+lora")
    assert len({runs.record(train(out=each, method=each, steps=1))["recipe"]["lr"] for each in methods}) == 4
    assert runs.record(train(steps=None, batch_size=None))["recipe"]["steps"] == 20


def test_the_example_plugin_adds_a_method_that_changes_training(train):
    plugin = EXAMPLES / "r_drop.py"
    assert len(plugin.read_text().splitlines()) < 30
    plain, plugged = train(out="plain", method="lora"), train(method="lora+r-drop", plugin=plugin)
    assert not torch.equal(runs.saved_probabilities(plain), runs.saved_probabilities(plugged))


def test_a_plugged_term_is_refused_where_it_would_do_nothing(train, tmp_path):
    plugin = tmp_path / "idle.py"
    plugin.write_text(
        "from gluetune.extend import Part, Spec, register\n"
        "class Idle(Part):\n    def term(self, model, run): return 0.0\n"
        "register(Spec(name='idle', slot='term', build=Idle))"
    )
    with pytest.raises(UsageError, match="idle needs a step that updates"):
        train(method="probe+idle", steps=None, plugin=plugin)


def test_a_run_never_executes_its_plugin_unasked(train, tmp_path, monkeypatch):
    from gluetune.methods import registry

    plugin = tmp_path / "biases.py"
    plugin.write_text(
        "from gluetune.extend import *\n"
        "class Biases(Part):\n"
        "    def attach(self, model):\n"
        "        for weight in model.backbone.parameters():\n"
        "            weight.requires_grad |= weight.ndim == 1\n"
        "register(Spec(name='biases', slot='part', build=Biases, has={'trains'}))"
    )
    monkeypatch.setattr(registry, "_added", {})
    run = train(method="biases", plugin=plugin)
    registry._added.clear()
    with pytest.raises(UsageError, match="--plugin"):
        gluetune.load(run).predict(TEXTS)
    assert len(gluetune.load(run, plugin=plugin).predict(TEXTS)) == 8


@pytest.mark.parametrize(
    ("file", "damage", "code"),
    [
        ("run.json", lambda content: content[:50], "damaged_run"),
        ("run.json", lambda content: json.dumps(json.loads(content) | {"task": 3}).encode(), "damaged_run"),
        (
            "run.json",
            lambda content: json.dumps(json.loads(content) | {"format": 99}).encode(),
            "newer_format",
        ),
        ("weights.safetensors", lambda content: content[:-9], "damaged_run"),
        ("weights.safetensors", lambda content: content.replace(b"layer.bias", b"layer.gone"), "damaged_run"),
    ],
)
def test_damaged_and_newer_runs_are_refused(train, file, damage, code):
    path = train().path / file
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UsageError) as refusal:
        gluetune.load(path.parent).predict(TEXTS)
    assert refusal.value.code == code


def test_stopping_while_scoring_loses_no_training(train, monkeypatch):
    from gluetune.pipeline import scoring

    with monkeypatch.context() as patch, pytest.raises(runs.Crash):
        patch.setattr(scoring, "calibrate_and_predict", lambda *_: runs.crash(None))
        train(select_on="holdout")
    resumed = train(select_on="holdout", resume=True)
    assert resumed.resumed_from_step == 4
    runs.assert_same_weights(resumed, train(select_on="holdout", out="unbroken"))


def test_a_last_step_that_blows_up_fails_the_run_even_with_nothing_to_score(train):
    poison = runs.after_step(4, lambda model: model.readout.layer.bias.data.fill_(torch.inf))
    with poison, pytest.raises(RunError, match="at step 4"):
        train(validation=0)


def test_no_command_replaces_the_run_that_it_reads(train, reviews):
    run = train()
    mine, saved = (run.path / "predictions" / name for name in ("mine.jsonl", "validation.jsonl"))
    gluetune.predict(run, reviews, out=mine)
    for command in (
        lambda: train(init_from=run, overwrite=True),
        lambda: gluetune.score(reviews, saved, out=run.path, overwrite=True),
        lambda: gluetune.predict(run, reviews, out=run.path / "run.json"),
        lambda: gluetune.predict(run, reviews, out=saved),
    ):
        with pytest.raises(UsageError, match="Choose another"):
            command()
    train(overwrite=True, validation=0)
    assert mine.exists() and not saved.exists()


def test_chosen_validation_rows_never_pass_for_the_official_ones(train, made_up_data, reviews):
    assert train("cb", data_dir=made_up_data, validation=0.3).split == "unofficial"
    assert "leak" in codes(train(out="leaky", validation=reviews / "train.jsonl"))


def test_a_warm_start_keeps_label_words_and_rescales_a_number(train):
    source = train(out="words", method="lora+prompted", options={"prompted.words": "good,bad"})
    run = train(out="again", init_from=source, method="lora+prompted")
    assert runs.record(run)["recipe"]["pieces"]["readout"]["prompted"]["words"] == ["good", "bad"]
    narrow, wide = (
        [{"text": text, "label": scale * at + 0.5} for at, text in enumerate(TEXTS)] for scale in (1, 3)
    )
    source = train(narrow, out="narrow", kind="number")
    answers = [
        each.predict(TEXTS)[0].prediction
        for each in (source, train(wide, init_from=source, kind="number", steps=0))
    ]
    assert answers[1] == pytest.approx(answers[0], abs=1e-4)


def test_a_method_of_no_steps_refuses_the_options_of_steps(train):
    with pytest.raises(UsageError, match="leave out --select-on"):
        train(method="zero-shot", select_on="validation")


@pytest.mark.parametrize(
    ("typed", "meant"), [("learning_rate", "lr"), ("num_train_epochs", "epochs"), ("output_dir", "out")]
)
def test_the_name_of_an_option_in_transformers_points_to_ours(typed, meant):
    with pytest.raises(UsageError, match=f"Unknown option '{typed}'. Use {meant} "):
        gluetune.train("example/tickets", **{typed: 1})


def test_a_recipe_and_the_arguments_cannot_be_changed_in_place(train):
    recipe = Recipe.model_validate(runs.record(train(method="lora"))["recipe"])
    changed = recipe.with_options("lora", {"rank": 1})
    assert (recipe.options_of("lora")["rank"], changed.options_of("lora")["rank"]) == (8, 1)
    for frozen in (recipe, TrainArguments()):
        with pytest.raises(ValidationError, match="frozen"):
            frozen.lr = 1.0


def test_losses_are_read_back_only_when_the_log_is_written(train, monkeypatch):
    events, read = [], torch.Tensor.__float__
    monkeypatch.setattr("gluetune.training.trainer._SECONDS_BETWEEN_LOG_WRITES", 1e9)
    monkeypatch.setattr(torch.Tensor, "__float__", lambda loss: events.append("read") or read(loss))
    with runs.after_step(4, lambda _: events.append("last step")):
        run = train()
    assert events[:9] == ["last step", *["read"] * 8]  # Each step has a loss and a gradient norm.
    assert [json.loads(line)["step"] for line in RunFolder(run.path).log.read_text().splitlines()] == [
        1,
        2,
        3,
        4,
    ]
