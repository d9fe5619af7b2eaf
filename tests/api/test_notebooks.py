"""Runs and comparisons as a notebook uses them: displayed, as data frames, as torch modules and pickled."""

import copy
import pickle
import shutil
from html.parser import HTMLParser

import pytest
import torch

import gluetune
from tests.analysis.comparison.made_up_arms import write_arm
from tests.support.runs import lines, probabilities
from tests.support.tables import messages

HOSTILE = "<img src=x onerror=alert(1)> $x$ & {{ 7*7 }}"
TEXTS = ["a great film", "a terrible and very dull trip"]


class Shown(HTMLParser):
    def __init__(self, result):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(result._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def run(teacher):
    return teacher(method="lora")


def test_the_torch_model_is_the_one_that_predicts(run):
    loaded = gluetune.load(run, precision="fp32")
    model = loaded.torch_model()
    assert isinstance(model, torch.nn.Module) and not model.training
    logits = model(loaded.torch_batch(TEXTS)).scores
    before = probabilities(loaded.predict(TEXTS))
    # Calibration divides all the logits by one temperature.
    ratios = (logits[:, 1] - logits[:, 0]).detach() / (before[:, 1] / before[:, 0]).log()
    assert ratios[0] > 0 and torch.isclose(ratios[0], ratios[1], rtol=0.01)
    logits.sum().backward()
    assert (
        sum(each.numel() for each in model.parameters() if each.grad is not None) == run.cost.trained_values
    )
    with torch.no_grad():
        for parameter in model.trained().values():
            parameter.zero_()
    assert not torch.allclose(probabilities(loaded.predict(TEXTS)), before)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_the_torch_model_has_weights_of_its_own(run, duplicate):
    loaded = gluetune.load(run, precision="fp32")
    model, batch = loaded.torch_model(), loaded.torch_batch(TEXTS)
    with torch.no_grad():
        logits = model(batch).scores
        copied = duplicate(model)
        for parameter in model.parameters():
            parameter.zero_()
        assert torch.equal(copied(batch).scores, logits)


def test_a_run_that_is_not_one_torch_model_says_so(run, train, tmp_path):
    baseline = train(method="tfidf")
    with pytest.raises(gluetune.UsageError, match="tfidf, which is not one torch model"):
        baseline.torch_model()
    assert baseline.to_pandas().empty
    with pytest.raises(gluetune.UsageError, match="Load one of its members") as refusal:
        gluetune.ensemble(run, baseline, out=tmp_path / "both").torch_model()
    gluetune.load(refusal.value.message.split()[-1].rstrip(".")).torch_model()


def test_a_runs_frame_is_its_log(run):
    frame, logged = run.to_pandas(), [line for line in lines(run.path / "log.jsonl") if "loss" in line]
    assert list(frame.columns[:2]) == ["step", "loss"] and frame["step"].iloc[-1] == 25
    assert frame["loss"].tolist() == [line["loss"] for line in logged]


def test_a_run_pickles_without_its_weights_or_texts(run, tmp_path, monkeypatch):
    expected = run.predict(TEXTS)
    stored = pickle.dumps(run)
    monkeypatch.chdir(tmp_path)
    copy = pickle.loads(stored)
    assert copy == run and copy.predict(TEXTS) == expected
    assert len(stored) < 10_000
    assert run._samples and not any(
        text.encode() in stored for row, _ in run._samples for text in row.fields.values()
    )


def test_a_private_run_pickles_too(train):
    run = train(messages(60), method="lora", epsilon=8, classes="billing,delivery,login", steps=2)
    assert pickle.loads(pickle.dumps(run)).predict(TEXTS) == run.predict(TEXTS)


def test_a_pickled_run_notices_that_its_folder_was_replaced(train, tmp_path):
    stored = pickle.dumps(train(method="tfidf"))
    train(messages(30), method="tfidf", overwrite=True)
    with pytest.raises(gluetune.UsageError, match="holds another run"):
        pickle.loads(stored).predict(TEXTS)
    shutil.rmtree(tmp_path / "run")
    assert pickle.loads(stored).method == "tfidf"


def test_a_run_whose_folder_was_replaced_never_gives_the_new_runs_data(train):
    loaded, unloaded = train(method="tfidf"), gluetune.load(train(method="tfidf", resume=True))
    expected = loaded.predict(TEXTS)
    train(messages(30), method="tfidf", overwrite=True)
    assert loaded.predict(TEXTS) == expected
    for use in (
        loaded.to_pandas,
        lambda: unloaded.predict(TEXTS),
        lambda: gluetune.compare(loaded),
        lambda: gluetune.evaluate(loaded, messages(30)),
    ):
        with pytest.raises(gluetune.UsageError, match="holds another run"):
            use()
    assert gluetune.load(loaded.path).protocol.trained_rows != loaded.protocol.trained_rows


def test_a_run_can_name_the_folder_that_replaces_it(train):
    old = train(method="tfidf")
    assert train(messages(30), method="tfidf", out=old, overwrite=True).path == old.path


def test_a_run_stands_for_its_folder_in_another_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = gluetune.train(messages(60), method="tfidf", out="relative")
    assert str(run.path) == "relative"
    monkeypatch.chdir(tmp_path.parent)
    assert gluetune.compare(run).arms[0].score == run.score


def test_rows_that_were_only_held_out_get_no_footnote(train):
    whole = train(messages(90), epochs=1, batch_size=32, select_on="holdout", out="whole")
    limited = train(messages(90), method="tfidf", limit=30, out="limited")
    assert whole.protocol.trained_rows + whole.protocol.held_out_rows == 90 > whole.protocol.trained_rows
    assert not [note for note in gluetune.compare(whole).arms[0].notes if note.startswith("trained on")]
    assert gluetune.compare(limited).arms[0].notes == ["trained on 30 of the 90 rows"]


def test_displays_keep_users_text_as_text(tmp_path):
    rows = [row | {"label": HOSTILE if row["label"] == "login" else "other"} for row in messages(90)]
    run = gluetune.train(rows, method="tfidf", out=tmp_path / "<b>run\x1b")
    write_arm(tmp_path / "runs", "lora", arm=HOSTILE, right=0.9)
    write_arm(tmp_path / "runs", "full", right=0.2)
    comparison = gluetune.compare(tmp_path / "runs")
    for result in (run, comparison):
        shown = Shown(result)
        assert HOSTILE in shown.text and "mathjax_ignore" in shown.tags[0][1]["class"]
        assert not {"img", "b", "script"} & {tag for tag, _ in shown.tags}
    assert f"{run.score:.2f}" in Shown(run).text
    assert repr(run).startswith("<Run ") and repr(run).isprintable() and f"{run.score:.2f}" in repr(run)
    assert "A wins" in repr(comparison) or "B wins" in repr(comparison)
    assert pickle.loads(pickle.dumps(comparison)) == comparison


def test_a_comparisons_frame_has_a_row_for_each_arm_and_task(tmp_path):
    for task in ("glue/rte", "glue/wnli"):
        write_arm(tmp_path, "lora", arm="=ours", task=task)
        write_arm(tmp_path, "full", task=task, right=0.2)
    comparison = gluetune.compare(tmp_path)
    scores = comparison.to_pandas().pivot(index="arm", columns="task", values="score")
    assert scores.shape == (2, 3)
    assert scores.loc["=ours", "glue/rte"] == comparison.on_task("glue/rte")[0][0].score
