"""The leaderboard's other backbones, with their traps."""

import pytest
import torch
import transformers

import gluetune
from gluetune.backbones.packed import PackedTransformer
from gluetune.backbones.pretrained import Pretrained
from gluetune.recipes.arguments import Runtime
from gluetune.training.saved import load_classifier
from tests.support import runs
from tests.support.tiny import RARER, SEPARABLE, scores_of, separable

TASK, EXAMPLES = separable()
#: What stock transformers must be told for a lone row to get its proper answer.
PROPER = {"fnet": {"padding": "max_length", "max_length": 48}}


@pytest.mark.parametrize("family", RARER)
@torch.no_grad()
def test_logits_in_a_batch_equal_the_hf_models_on_each_row_alone(tiny, family):
    folder = tiny(family, labels=TASK.classes)
    ours, _ = load_classifier(Pretrained.find(folder), TASK, Runtime(device="cpu", precision="fp32"))
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(folder).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    lines = (tokenizer(row.fields["text"], return_tensors="pt", **PROPER.get(family, {})) for row in EXAMPLES)
    expected = torch.cat([theirs(input_ids=line.input_ids).logits for line in lines])
    torch.testing.assert_close(scores_of(ours, EXAMPLES), expected, atol=1e-5, rtol=1e-4)
    assert isinstance(ours.backbone, PackedTransformer) == (family in ("electra", "ernie"))


@pytest.mark.parametrize("family", RARER)
def test_trains_reloads_and_predicts_whatever_the_neighbours(train, family):
    run = train(family=family, steps=30, batch_size=8, lr=3e-3)
    assert run.score == 100
    predictions = gluetune.load(run.path).predict(["the film was " * 9, *(row["text"] for row in SEPARABLE)])
    torch.testing.assert_close(
        runs.probabilities(predictions[1:]), runs.saved_probabilities(run), atol=1e-5, rtol=0
    )
