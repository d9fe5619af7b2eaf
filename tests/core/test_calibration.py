import pytest
import torch

from gluetune.analysis.scoring import headline
from gluetune.core.calibration import calibrate, cross_fitted, fit_temperature
from gluetune.core.deciders import decider_for
from gluetune.data.dataset import Split
from gluetune.data.tables.declaration import declare
from gluetune.tasks.task import Example
from tests.support import runs
from tests.support.tiny import SEPARABLE

CLASSES = ("a", "b", "c")


def drawn(kind, bias=(0.0, 0.0, 0.0), rows=3000):
    """A decider, true logits, and labels that follow them."""
    torch.manual_seed(0)
    logits = torch.randn(rows, 3) + torch.tensor(bias)
    if kind == "class":
        labels = [CLASSES[index] for index in torch.multinomial(logits.softmax(-1), 1)]
    else:
        labels = [tuple(CLASSES[index] for index in row.nonzero()) for row in logits.sigmoid().bernoulli()]
    task = declare("made-up", kind, CLASSES, {"text": ("text",)})
    return (
        decider_for(task),
        logits.numpy(),
        [Example(str(row), {}, label) for row, label in enumerate(labels)],
    )


def macro_f1(decider, predictions, examples):
    scored = [(Split("rows", examples, len(examples)), [each.prediction for each in predictions])]
    return headline(decider.task, scored, "macro_f1")


@pytest.mark.parametrize("kind", ["class", "multilabel"])
def test_the_temperature_undoes_overconfidence(kind):
    decider, logits, examples = drawn(kind)
    assert fit_temperature(decider, 4 * logits, examples)[0].temperature == pytest.approx(4, rel=0.1)


def test_a_few_right_answers_do_not_become_certainty():
    decider, _, examples = drawn("class", rows=8)
    scores = decider.gold(examples).astype("float32")
    decider, _ = fit_temperature(decider, scores, examples)
    assert 0.85 < decider.predictions(scores, examples)[0].confidence < 0.97


@pytest.mark.parametrize("kind", ["class", "multilabel"])
def test_weights_and_thresholds_help_rare_labels_on_rows_that_did_not_set_them(kind):
    decider, logits, examples = drawn(kind, bias=(0, -3, -3))
    plain = macro_f1(decider, decider.predictions(logits, examples), examples)
    assert macro_f1(decider, cross_fitted(decider, logits, examples, "macro_f1"), examples) > plain + 2
    assert not decider.offsets.any()


def test_accuracy_takes_no_class_weights():
    decider, logits, examples = drawn("class", bias=(0, -3, -3))
    assert not calibrate(decider, logits, examples, None).offsets.any()


def test_thresholds_come_from_training_rows_and_a_temperature_from_any_held_out_ones(train):
    rows = [
        {"text": f"{row['text']} {copy}", "labels": [row["label"]]} for row in SEPARABLE for copy in range(5)
    ]
    several = train(rows, out="several", kind="multilabel")
    assert several.protocol.calibrated_on == "holdout" and runs.record(several)["data"]["holdout"]["n"] > 0
    single = train()
    assert (
        single.protocol.calibrated_on == "validation"
        and runs.weights(single)["readout.answer.temperature"] != 1
    )
