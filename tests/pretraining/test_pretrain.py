"""`gluetune pretrain` as a whole: what it writes, resuming, the clock, and what later runs are told."""

import shutil
import time

import pytest
import torch
import transformers
from safetensors.torch import load_file

import gluetune
from gluetune.data.sources import open_dataset
from gluetune.methods.basic.adamw import _FusedAdamW
from gluetune.pipeline.privacy import check_upstream
from gluetune.recipes.arguments import TrainArguments
from tests.pretraining.conftest import random_texts
from tests.support import runs
from tests.support.boards import write_csv
from tests.support.tiny import AUTO_CLASSES, FAMILIES, build, separable
from tests.training.test_torchrun import NO_DROPOUT, torchrun


def weights(folder):
    return load_file(f"{getattr(folder, 'path', folder)}/model.safetensors")


def codes(result):
    return [warning.code for warning in result.warnings]


@pytest.fixture
def table(tmp_path):
    rows = [(text, "ab"[at % 2]) for at, text in enumerate(random_texts(60))]
    write_csv(tmp_path / "notes.csv", ("text", "label"), rows)
    return tmp_path / "notes.csv"


@pytest.mark.parametrize(
    ("family", "objective"), [("roberta", "clear"), ("bert", "structbert"), ("llama", None), ("t5", None)]
)
def test_transformers_loads_the_model_and_fine_tuning_starts_from_its_weights(
    pretrain, tiny, family, objective
):
    result = pretrain(family=family, objective=objective, lr=1e-3)
    model, report = AUTO_CLASSES[FAMILIES[family][0]].from_pretrained(result.out, output_loading_info=True)
    assert not any(report.values()) and model.config.use_cache
    assert transformers.AutoTokenizer.from_pretrained(result.out)("good").input_ids
    before, after = weights(tiny(family)), weights(result)
    assert before.keys() == after.keys()
    assert sum(not torch.equal(before[name], after[name]) for name in before) > 0.9 * len(before)
    started = build(result.out, separable()[0])[0].backbone.hf_model.base_model.state_dict()
    for name, value in model.base_model.state_dict().items():
        assert torch.equal(started[name], value), name
    assert [file.name for file in result.path.glob("*.safetensors")] == ["model.safetensors"]


def test_lora_is_merged_into_the_saved_model(pretrain, tiny):
    result = pretrain(family="llama", method="lora", steps=5, lr=1e-2)
    before, after = weights(tiny("llama")), weights(result)
    assert {name.split(".")[-2] for name in before if not torch.equal(before[name], after[name])} == {
        "q_proj",
        "v_proj",
    }
    assert pretrain(model=result, out="again", steps=0).initial_loss == pytest.approx(result.loss, abs=1e-4)


def test_the_command_prints_both_losses(cli, tiny, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(random_texts(40)))
    flags = (
        "--steps",
        3,
        "--eval-every",
        2,
        "--lr",
        1e-2,
        "--set",
        "masked.fraction=0.3",
        "--out",
        tmp_path / "m",
    )
    status, result = cli("pretrain", tmp_path / "a.txt", "--model", tiny("bert"), *flags)
    assert (status, result["objective"], result["steps"], result["text"]["held_out"]) == (0, "masked", 3, 2)
    assert result["loss"] < result["initial_loss"]
    first, second, last = (line.get("validation_loss") for line in runs.lines(tmp_path / "m/log.jsonl"))
    assert (first, last) == (None, pytest.approx(result["loss"])) and second > last


@pytest.mark.parametrize("objective", ["masked", "clear"])
def test_a_resumed_run_ends_like_an_unbroken_one(pretrain, train, objective):
    options = {"objective": objective, "steps": 8, "lr": 1e-3, "checkpoint_every": 1}
    unbroken = pretrain(out="unbroken", **options)
    for step in (3, 6):  # Five steps make an epoch.
        with runs.after_step(step, runs.crash), pytest.raises(runs.Crash):
            pretrain(resume=True, **options)
    with pytest.raises(gluetune.UsageError, match="did not finish"):
        train(model=unbroken.path.with_name("model"))
    for other, words in [({"source": random_texts(41)}, "other text"), ({"seed": 1}, "no --seed")]:
        with pytest.raises(gluetune.UsageError, match=words):
            pretrain(resume=True, **options | other)
    resumed = pretrain(resume=True, **options)
    assert (resumed.resumed_from_step, resumed.initial_loss) == (5, pytest.approx(unbroken.initial_loss))
    torch.testing.assert_close(
        weights(resumed), weights(unbroken), rtol=0, atol=1e-4 * torch.cuda.is_available()
    )
    assert [line["step"] for line in runs.lines(resumed.path / "log.jsonl")] == list(range(1, 9))
    with runs.after_step(1, runs.crash):
        assert pretrain(resume=True, **options).loss == resumed.loss


@pytest.mark.parametrize("changed", ["entities.csv", "base"])
@pytest.mark.parametrize("is_finished", [True, False])
def test_resuming_refuses_a_changed_input_of_the_network(pretrain, tiny, tmp_path, changed, is_finished):
    (entities := tmp_path / "entities.csv").write_text("name,x\nfilm,1\n")
    base = shutil.copytree(tiny("bert"), tmp_path / "base")
    ernie = {"base": str(base), "entities": str(entities)}
    options = {"model": "ernie", "options": {"ernie": ernie}, "steps": 3, "checkpoint_every": 1}
    if is_finished:
        pretrain(**options)
    else:
        with runs.after_step(2, runs.crash), pytest.raises(runs.Crash):
            pretrain(**options)
    file = base / "model.safetensors" if changed == "base" else entities
    original = file.read_bytes()
    file.write_bytes(original[:-2] + b"2\n")
    with pytest.raises(gluetune.UsageError, match=f"other contents in .*{changed}"):
        pretrain(resume=True, **options)
    file.write_bytes(original)
    assert pretrain(resume=True, **options).steps == 3


def test_overwriting_keeps_the_old_model_until_the_new_one_is_whole(pretrain):
    old = pretrain()
    before, files = {name: value.clone() for name, value in weights(old).items()}, sorted(old.path.iterdir())
    with pytest.raises(gluetune.UsageError, match="--resume or --overwrite"):
        pretrain()
    (old.path / "mine.txt").write_text("kept")
    options = {"family": "gpt2", "steps": 3, "checkpoint_every": 1}
    with runs.after_step(2, runs.crash), pytest.raises(runs.Crash):
        pretrain(overwrite=True, **options)
    torch.testing.assert_close(weights(old), before)
    new = pretrain(resume=True, **options)
    assert (new.resumed_from_step, new.objective, "transformer.wte.weight" in weights(new)) == (
        1,
        "causal",
        True,
    )
    assert {file.name for file in new.path.iterdir()} == {
        *(file.name for file in files),
        "mine.txt",
        "generation_config.json",
    }


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"objective": "causal"}, "can learn masked, spans"),
        ({"objective": "cloze"}, "cannot learn the objective cloze"),
        ({"objective": "maskd"}, "Did you mean masked"),
        ({"objective": "masked+smart"}, "smart cannot be added"),
        ({"family": "bart"}, "no language model"),
        ({"family": "xlnet"}, "sees the tokens that follow"),
        ({"objective": "clear", "micro_batch_size": 1}, "batch size of 1"),
        ({"model": "cnn"}, "learns from labels"),
        ({"options": {"clear.swaps": 1}}, "does not use clear"),
        ({"max_length": 3}, "no room"),
        ({"epochs": 1, "steps": 1}, "Give one"),
        ({"epsilon": 8}, "Unknown option"),
        ({"source": [" ", ""]}, "has no text"),
        ({"source": "nowhere.txt"}, "no file nowhere.txt"),
        ({"exclude": "nowhere.csv"}, "no file nowhere.csv"),
        ({"time_limit": 0.001}, "--time-limit"),
    ],
)
def test_a_mistake_is_refused_and_leaves_nothing(pretrain, tmp_path, options, words):
    with pytest.raises(gluetune.UsageError, match=words):
        pretrain(**options)
    assert not (tmp_path / "model").exists()


def test_no_input_and_no_other_tools_folder_is_replaced(pretrain, tiny, tmp_path):
    shutil.copytree(tiny("bert"), tmp_path / "theirs")
    with pytest.raises(gluetune.UsageError, match="did not write it"):
        pretrain(out="theirs", overwrite=True)
    with pytest.raises(gluetune.UsageError, match="would replace"):
        pretrain(model=pretrain(), overwrite=True)


def test_an_objective_is_no_method_of_train(train):
    with pytest.raises(gluetune.UsageError, match="gluetune pretrain"):
        train(method="masked")


class FakeTime:
    """A clock that only the steps move, each by its own number of seconds. It notes their learning rates."""

    def __init__(self, monkeypatch, seconds):
        self.now, self.rates, seconds = 1000.0, [], iter(seconds)

        def step(optimiser):
            self.rates.append(optimiser.param_groups[0]["lr"])
            self.now += next(seconds)

        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        monkeypatch.setattr(_FusedAdamW, "step", step)


#: Of this limit, 1,000 seconds are left for the steps.
LIMIT = 1000 / 0.98


@pytest.mark.parametrize("seconds", [[30, 30, 470, 471], [10, 20, 30, 170, 300, 100, 500]])
def test_the_rate_follows_the_clock_whatever_the_step_count(pretrain, monkeypatch, seconds):
    clock = FakeTime(monkeypatch, seconds)
    assert pretrain(time_limit=LIMIT, lr=1.0).steps == len(seconds)
    by_time = {sum(seconds[:step]): rate for step, rate in enumerate(clock.rates)}
    assert [by_time[0], by_time[30], by_time[60], by_time[530]] == pytest.approx([0, 0.5, 1, 0.5])


def test_a_resumed_run_keeps_its_elapsed_time(pretrain, monkeypatch):
    clock = FakeTime(monkeypatch, [60, 470, 1, 471])
    with runs.after_step(3, runs.crash), pytest.raises(runs.Crash):
        pretrain(time_limit=LIMIT, lr=1.0, checkpoint_every=1)
    clock.now += 10_000
    assert pretrain(time_limit=LIMIT, lr=1.0, resume=True).steps == 3
    assert clock.rates == pytest.approx([0, 1, 0.5, 0.5])


def test_the_rate_also_falls_to_zero_if_the_steps_run_out_first(pretrain, monkeypatch):
    clock = FakeTime(monkeypatch, [0.001] * 10)
    pretrain(time_limit=LIMIT, steps=10, lr=1.0, options={"adamw.warmup": 0})
    assert clock.rates == pytest.approx([1 - step / 10 for step in range(10)])


def test_a_run_is_given_up_if_its_loss_is_high_after_an_eighth(pretrain):
    with pytest.raises(gluetune.RunError, match="at step 2, above --give-up-above 1"):
        pretrain(steps=16, give_up_above=1)
    assert pretrain(steps=8, give_up_above=20).steps == 8


def test_later_runs_leave_out_the_rows_that_were_pretrained_on(pretrain, train, table, tmp_path):
    """The texts come as lines of one document, in capitals, and the model is then pretrained further."""
    texts = random_texts(60)
    first = pretrain(["\n".join(texts[:30]).upper()], validation=0, out="first")
    model = pretrain(random_texts(20, seed=5), model=first)
    write_csv(
        tmp_path / "scored.csv",
        ("text", "label"),
        [(text, "a") for text in [*texts[20:30], *random_texts(5, seed=9)]],
    )
    write_csv(
        tmp_path / "other.csv",
        ("text", "label"),
        [(text, "ab"[at % 2]) for at, text in enumerate(texts[30:])],
    )
    run = train(tmp_path / "other.csv", model=model, validation=tmp_path / "scored.csv")
    for result in (run, gluetune.evaluate(run.path, tmp_path / "scored.csv")):
        assert (result.leak, result.n) == (10, 5)
        assert any(
            "pretrain --exclude" in warning.message for warning in result.warnings if warning.code == "leak"
        )


def test_excluding_the_table_itself_keeps_exactly_the_rows_that_train_scores(pretrain, train, table):
    plain = train(table, out="plain", data_seed=3)
    model = pretrain(table, exclude=table, data_seed=3, validation=0)
    run = train(table, model=model, data_seed=3)
    assert (model.text.excluded, model.text.texts, run.leak, run.n) == (plain.n, 60 - plain.n, 0, plain.n)
    assert "scored_rows_learned" not in codes(model)
    assert "scored_rows_learned" in codes(pretrain(table, out="all", steps=0))


def test_excluding_a_benchmark_leaves_the_warning_about_a_labelled_table(pretrain, table, made_up_data):
    assert "scored_rows_learned" in codes(pretrain(table, exclude="sst2", data_dir=made_up_data, steps=0))


def test_a_row_that_recurs_in_an_unlabelled_test_file_leaves_the_warning(pretrain, tmp_path):
    (folder := tmp_path / "contest").mkdir()
    texts = random_texts(60)
    write_csv(
        folder / "train.csv", ["text", "label"], [[text, "ab"[at % 2]] for at, text in enumerate(texts)]
    )
    write_csv(folder / "test.csv", ["text"], [texts[:1]])
    model = pretrain(folder, steps=0)
    assert model.text.excluded == 1 and "scored_rows_learned" in codes(model)


def test_a_test_file_without_labels_does_not_stand_for_the_scored_rows(pretrain, train, table, tmp_path):
    (folder := tmp_path / "contest").mkdir()
    shutil.copy(table, folder / "train.csv")
    write_csv(folder / "test.csv", ["text"], [[text] for text in random_texts(5, seed=9)])
    assert "scored_rows_learned" in codes(pretrain(folder, out="all", steps=0))
    run = train(folder, model=pretrain(folder, exclude=folder, steps=0), steps=1)
    assert run.n > 0 and run.leak == 0


def test_a_benchmarks_scored_rows_are_excluded_or_else_reported(pretrain, train, made_up_data):
    dev = [line.split("\t")[0] for line in (made_up_data / "glue/SST-2/dev.tsv").read_text().splitlines()[1:]]
    options = {"source": [*dev, *random_texts(9)], "validation": 0, "steps": 0, "data_dir": made_up_data}
    clean, leaky = pretrain(exclude="sst2", out="clean", **options), pretrain(out="leaky", **options)
    assert (clean.text.excluded, clean.text.texts) == (len(dev), 9)
    for model, is_leaky in ((clean, False), (leaky, True)):
        run = train("glue/sst2", model=model, data_dir=made_up_data, steps=1, out=f"{is_leaky}")
        assert (("leak" in codes(run)), run.n) == (is_leaky, len(dev))


def test_a_private_run_refuses_a_model_that_was_pretrained_on_its_rows(pretrain, train, table):
    private = {"epsilon": 8, "classes": "a,b", "method": "lora", "steps": 1}
    exposed = pretrain([*random_texts(1), *random_texts(9, seed=4)], validation=0, steps=0)
    with pytest.raises(gluetune.UsageError, match="saw 1 of these rows"):
        train(table, model=exposed, public_start=True, **private)
    (exposed.path / "text-hashes.dat").unlink()
    with pytest.raises(gluetune.UsageError, match="--public-start"):
        train(table, model=exposed, **private)
    public = pretrain(random_texts(9, seed=4), validation=0, steps=0, out="public")
    rows = open_dataset(table)
    check_upstream(TrainArguments(model=public.out, epsilon=8), rows.task, rows.corpus())  # No refusal.


@pytest.mark.parametrize(
    ("pretrained_on", "trained_on"), [(["body"], ["title", "body"]), (["title", "body"], ["body"])]
)
def test_rows_are_recognised_whichever_columns_are_joined(
    pretrain, train, tmp_path, pretrained_on, trained_on
):
    rows = zip(random_texts(40, 3, seed=1), random_texts(40), "ab" * 20, strict=True)
    write_csv(table := tmp_path / "mails.csv", ("title", "body", "label"), rows)
    model = pretrain(table, text=pretrained_on, validation=0, steps=1)
    run = train(table, text=trained_on, model=model, steps=1)
    assert run.leak > 0 and not run.n
    with pytest.raises(gluetune.UsageError, match="saw 40 of these rows"):
        train(table, text=trained_on, model=model, epsilon=8, classes="a,b", validation=0, out="private")


def test_a_model_that_an_option_names_passes_on_what_it_saw(pretrain, train, table, tmp_path):
    exposed = pretrain(table, validation=0, steps=1, out="exposed")
    (entities := tmp_path / "entities.csv").write_text("name,x\nfilm,1\n")
    options = {"ernie": {"base": exposed.out, "entities": str(entities)}}
    ernie = pretrain(random_texts(9, seed=4), model="ernie", options=options, validation=0, steps=0)
    words = train(table, family="swem", options={"vectors": {"source": exposed.out}}, out="words")
    for run in (words, train(table, model=ernie, steps=1)):
        assert run.leak > 0 and not run.n


def test_text_that_the_model_cannot_use_gets_a_warning(pretrain, tiny, tmp_path):
    (entities := tmp_path / "entities.csv").write_text("name,x\nfilm,1\n")
    ernie = {"model": "ernie", "options": {"ernie": {"entities": str(entities)}}, "validation": 0, "steps": 0}
    assert "no_mentions" not in codes(pretrain(["a good film"], out="some", **ernie))
    assert "no_mentions" in codes(pretrain(["a good meal"], out="none", **ernie))
    english = shutil.copytree(tiny("bert"), tmp_path / "english")
    words = ["[CLS]", "[PAD]", "[SEP]", "[MASK]", "[UNK]", "good", "film"]
    transformers.BertTokenizer(vocab={word: id for id, word in enumerate(words)}).save_pretrained(english)
    for text, is_unknown in (("good film", False), ("good อาหาร", True)):
        model = pretrain([text], model=english, validation=0, steps=0, out=f"{is_unknown}")
        assert ("unknown_words" in codes(model)) == is_unknown


@pytest.mark.slow
def test_two_processes_continue_a_pretraining_and_end_like_one(pretrain, tiny, tmp_path):
    (text := tmp_path / "a.txt").write_text("\n".join(random_texts(10, 5) + random_texts(6, 30)))
    options = {
        "model": tiny("bert", **NO_DROPOUT),
        "steps": 6,
        "batch_size": 7,
        "lr": 1e-3,
        "precision": "fp32",
    }
    alone = pretrain(text, out="alone", **options)
    with runs.after_step(2, runs.crash), pytest.raises(runs.Crash):
        pretrain(text, checkpoint_every=1, **options)
    flags = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]
    result = torchrun("pretrain", text, *flags, "--out", tmp_path / "model", "--resume")
    assert (result["resumed_from_step"], result["loss"]) == (1, pytest.approx(alone.loss, abs=1e-4))
    losses = [
        [line["loss"] for line in runs.lines(tmp_path / name / "log.jsonl")] for name in ("model", "alone")
    ]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)
