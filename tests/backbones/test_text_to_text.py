import pytest
import torch
import transformers

from gluetune.core.forward import Site
from gluetune.tasks.task import Example
from tests.support.parts import t5_scores
from tests.support.tiny import batch_of, build, separable

TASK, _ = separable()
ROWS = [Example(str(words), {"text": "very " * words + "good"}, "great") for words in (40, 1, 90, 60, 2, 88)]


# So little dropout that nothing is dropped, and yet the attention of training runs.
@pytest.mark.parametrize("dropout", [None, 0])
def test_rows_of_any_length_score_as_in_transformers(tiny, dropout):
    folder = tiny("t5", dropout_rate=1e-9)
    model, _ = build(folder, TASK)
    expected = t5_scores(transformers.AutoModelForSeq2SeqLM.from_pretrained(folder), model, ROWS)
    torch.testing.assert_close(model(batch_of(model, ROWS), dropout=dropout).scores, expected)


def test_attention_is_dropped_out_in_training(tiny):
    model, _ = build(tiny("t5", dropout_rate=0.3), TASK)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    assert not torch.allclose(*(model(batch_of(model, ROWS), dropout=seed).scores for seed in (0, 1)))


def test_each_token_is_encoded_once_and_the_lm_head_sees_only_scored_positions(tiny):
    model, _ = build(tiny("t5"), TASK)
    batch = batch_of(model, ROWS)
    calls = {site: [] for site in (Site("query"), Site("key", 0, "cross"), Site("query", 0, "decoder"))}
    scored = []

    def count(inner, x, where):
        calls[where.site].append(len(x))
        return inner(x)

    model.backbone.hf_model.lm_head.register_forward_hook(lambda *call: scored.append(len(call[-1])))
    model(batch, edits=dict.fromkeys(calls, count))
    encoder, cross, decoder = calls.values()
    assert sum(encoder) == sum(cross) == len(batch.source.ids)
    assert sum(scored) == sum(decoder) == len(batch.target.read)
    assert len(decoder) < len(encoder)
