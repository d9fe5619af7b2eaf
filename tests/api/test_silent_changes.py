"""A stored run gives the answers that it gave, or says why it cannot."""

import json
import shutil

import pytest
import torch

import gluetune
from gluetune.analysis.language import is_english
from gluetune.tasks.task import Example
from tests.support import runs
from tests.support.tables import codes, messages, write_csv

TEXTS = ["good film", "bad meal"]


@pytest.fixture
def base(tiny, tmp_path):
    return shutil.copytree(tiny("bert"), tmp_path / "base")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | changes))


@pytest.mark.parametrize(
    ("file", "change"),
    [("config.json", {"hidden_act": "relu"}), ("tokenizer.json", {"normalizer": {"type": "Lowercase"}})],
)
def test_a_changed_base_folder_is_refused_by_the_files_name(train, base, file, change):
    run = train(model=base, method="lora")
    edit_json(base / file, **change)
    with pytest.raises(gluetune.UsageError, match=f"another {file}"):
        gluetune.load(run.path).predict(TEXTS)


def test_runs_on_a_base_folder_that_changed_in_between_are_two_arms(train, base, tmp_path):
    for seed in range(3):
        if seed == 2:
            edit_json(base / "config.json", hidden_act="relu")
        train(model=base, method="lora", seed=seed, out=f"runs/{seed}")
    assert sorted(arm.runs for arm in gluetune.compare(tmp_path / "runs").arms) == [1, 2]


def test_notes_and_reformatted_settings_are_no_change(train, base):
    run = train(model=base, method="lora")
    answers = run.predict(TEXTS)
    edit_json(base / "config.json", transformers_version="99.0")
    (base / "README.md").write_text("Notes.")
    assert gluetune.load(run.path).predict(TEXTS) == answers


def test_a_moved_base_folder_is_named_with_base_model(train, cli, base, tiny, reviews, tmp_path):
    run, other = train(model=base, method="lora"), train(out="other", model=tiny("roberta"))
    answers = run.predict(TEXTS)
    both = gluetune.ensemble(run, other, out=tmp_path / "both")
    moved = base.rename(tmp_path / "moved")
    assert "--base-model" in cli("evaluate", run.path, reviews)[1]["error"]["message"]
    assert (
        cli("evaluate", run.path, reviews, "--base-model", tiny("roberta"))[1]["error"]["code"]
        == "changed_model"
    )
    assert gluetune.load(run.path, base_model=moved).predict(TEXTS) == answers
    for command in (
        ["evaluate", run.path, reviews],
        ["predict", both.path, reviews],
        ["export", run.path, "--format", "transformers", "--out", tmp_path / "export"],
        ["train", reviews, "--init-from", run.path, "--steps", 1, "--out", tmp_path / "warm"],
        [
            "train",
            reviews,
            "--teacher",
            run.path,
            "--model",
            tiny("bert"),
            "--steps",
            1,
            "--out",
            tmp_path / "s",
        ],
    ):
        assert cli(*command, "--base-model", moved)[0] == 0, command


SCALED = """
from gluetune.extend import Part, Spec, register

class Scaled(Part):
    def adjust_logits(self, run):
        return run.scores * {factor}

register(Spec(name="scaled", slot="part", build=Scaled))
"""


def test_an_edited_plugin_is_noticed_everywhere(train, reviews, tmp_path):
    (plugin := tmp_path / "scaled.py").write_text(SCALED.format(factor=1))
    options = {"method": "full+scaled", "plugin": plugin}
    old = train(out="runs/old", **options)
    plugin.write_text(SCALED.format(factor=-1))
    with pytest.raises(gluetune.UsageError, match="has changed") as refusal:
        gluetune.evaluate(old.path, reviews, plugin=plugin)
    kept_copy = refusal.value.message.rpartition("--plugin ")[2].rstrip(".")
    assert gluetune.evaluate(old.path, reviews, plugin=kept_copy).score == old.score
    with pytest.raises(gluetune.UsageError, match="other code for scaled"):
        train(out="runs/old", resume=True, **options)
    train(out="runs/new", seed=1, **options)
    assert len(gluetune.compare(tmp_path / "runs").arms) == 2


def test_an_edited_module_that_a_plugin_imports_is_noticed(train, reviews, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (module := tmp_path / "scaled_settings.py").write_text("FACTOR = 1")
    plugin = tmp_path / "scaled.py"
    plugin.write_text("from scaled_settings import FACTOR" + SCALED.format(factor="FACTOR"))
    run = train(method="full+scaled", plugin=plugin)
    assert gluetune.evaluate(run.path, reviews, plugin=run.path / "plugins" / "scaled.py").score == run.score
    module.write_text("FACTOR = -1")
    with pytest.raises(gluetune.UsageError, match="has changed"):
        gluetune.evaluate(run.path, reviews, plugin=plugin)


STEP = """
import torch
from gluetune.extend import Spec, Step, register

class Mine(Step):
    def __call__(self, loss, batches, clock):
        {setup}
        value = torch.cat([loss(batch, dropout=None) for batch in batches]).mean()
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        return value.detach()

register(Spec(name="mine", slot="step", build=Mine, has={{"updates", "gradients"}}))
"""
STATELESS = "optimizer = torch.optim.SGD(self.parameters.values(), self.rate)"
STATEFUL = "optimizer = self.adam = getattr(self, 'adam', None) or torch.optim.Adam(self.parameters.values())"


@pytest.mark.parametrize(("setup", "resumed_from"), [(STATELESS, 2), (STATEFUL, 0)], ids=["none", "unsaved"])
def test_a_plugin_step_resumes_to_the_same_weights_without_saving_state(train, tmp_path, setup, resumed_from):
    (plugin := tmp_path / "mine.py").write_text(STEP.format(setup=setup))
    options = {"method": "mine", "plugin": plugin, "lr": 0.01, "checkpoint_every": 1, "resume": True}
    with runs.after_step(3, runs.crash), pytest.raises(runs.Crash):
        train(**options)
    resumed = train(**options)
    runs.assert_same_weights(resumed, train(out="unbroken", **options))
    assert resumed.resumed_from_step == resumed_from


def test_a_warm_start_does_not_drop_classes_unasked(train):
    first = train(messages(30), out="first")
    this_month = [row for row in messages(30, start=100) if row["label"] != "login"]
    with pytest.raises(gluetune.UsageError, match=r"no training rows for 1 of them \(login\)"):
        train(this_month, init_from=first)
    with pytest.raises(gluetune.UsageError, match="would forget"):  # Naming a class does not keep it.
        train(this_month, init_from=first, classes="billing,delivery,login")
    assert train(this_month, init_from=first, classes="billing,delivery").n
    other_task = [row | {"label": "xy"[number % 2]} for number, row in enumerate(this_month)]
    assert train(other_task, init_from=first, out="other").n


def test_a_warm_start_by_another_method_keeps_the_answers_that_a_t5_learned(train):
    first = train(family="t5", options={"prompted": {"targets": "digits"}}, out="first")
    second = train(family="t5", method="lora", init_from=first, steps=0)
    assert (
        runs.record(second)["recipe"]["pieces"]["readout"]
        == runs.record(first)["recipe"]["pieces"]["readout"]
    )
    assert runs.record(second)["recipe"]["pieces"]["readout"]["prompted"]["targets"] == "digits"


def test_a_warm_start_keeps_the_head_of_the_known_classes_when_one_is_added(train):
    first = train(messages(30), out="first")
    rows = messages(30, start=100) + [row | {"label": "address"} for row in messages(10, start=200)]
    old, new = (
        runs.weights(run)["readout.layer.weight"] for run in (first, train(rows, init_from=first, steps=0))
    )
    torch.testing.assert_close(new[1:], old)


@pytest.mark.parametrize("method", ["tfidf", "full"])
def test_a_blank_text_gets_no_answer(train, cli, tmp_path, method):
    run = train(messages(30), method=method)
    answers = run.predict(["", " \u00a0\u200b\n", None, "the fee"])
    assert [(answer.prediction, answer.confidence) for answer in answers[:3]] == [(None, None)] * 3
    assert answers[3] == run.predict(["the fee"])[0]
    table = write_csv(tmp_path / "new.csv", [{"n": 1, "text": " "}, {"n": 2, "text": "the fee"}])
    predicted = gluetune.predict(run, table, top_k=2, out=tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().splitlines()[1] == "0,1, ,,,," and "blank_text" in codes(
        predicted
    )


CHINESE = "我的包裹还没有到，请帮我查一下"
GERMAN = "Mein Paket ist leider immer noch nicht bei mir angekommen, bitte helfen Sie mir"
ENGLISH = "I have been waiting for the parcel since Monday and it has still not come to my house"


@pytest.mark.parametrize(
    ("texts", "english"),
    [
        ([CHINESE] * 8 + [ENGLISH] * 2, False),
        ([GERMAN, ENGLISH] * 1000, False),
        (["no me ha llegado el pedido a casa y quiero saber donde esta"] * 3 + [ENGLISH] * 7, False),
        (["mijn bestelling is nog niet in huis en ik was er al over aan het bellen"] * 10, False),
        (["Wo bleibt mein Paket?", "Où est mon colis ?", ENGLISH, ENGLISH], False),
        (["iPhone 15 Pro Max Apple Store 订单没到", ENGLISH, ENGLISH], False),
        ([ENGLISH, "what is the weather in los angeles", "book me a table at la tour for two"], True),
        ([ENGLISH] * 99 + [CHINESE], True),
        ([ENGLISH, "refund please", "café was naïve about it", "🙂"] * 5, True),
    ],
)
def test_the_language_is_judged_row_by_row(texts, english):
    assert is_english([Example("", {"text": text}) for text in texts]) == english


def test_limit_cuts_the_rows_that_zero_shot_scores(train, made_up_data):
    run = train("glue/sst2", family="gpt2", method="zero-shot", limit=3, data_dir=made_up_data)
    assert (run.n, run.partial) == (3, True)
