from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gluetune.core.batch import Line, Tokens
from tests.support.tiny import batch_of, build, separable


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=8))
def test_filler_is_short_lines_up_to_a_round_size(lengths):
    tokens = Tokens.join([[Line([7] * length)] for length in lengths])
    filled = tokens.filled()
    size, filler = len(filled.ids), filled.lengths[len(lengths) :]
    assert size % 256 == 0 and size == filled.lengths.sum() == len(filled.owners)
    assert size <= max(sum(lengths) + 260, 1.13 * sum(lengths))
    assert filler.min() >= 1 and filler.max() <= 65
    assert filled.room >= max(lengths)


@pytest.mark.parametrize("pooling", [{}, {"pooling": "mean"}])
@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert", "llama"])
def test_filler_changes_neither_scores_nor_gradients(tiny, family, pooling):
    task, examples = separable()
    model, _ = build(tiny(family), task, options={"head": pooling})

    def scores_and_gradients(batch):
        scores = model(batch).scores
        return scores, torch.autograd.grad(
            scores.square().sum(), list(model.trained().values()), materialize_grads=True
        )

    batch = batch_of(model, examples)
    torch.testing.assert_close(
        scores_and_gradients(model.backbone.steadied(batch)), scores_and_gradients(batch)
    )


def test_batches_of_similar_size_share_an_outline(tiny):
    task, examples = separable()
    model, _ = build(tiny("bert"), task)

    def outline(words, rows):
        own = [replace(example, fields={"text": "good " * words}) for example in examples[:rows]]
        return model.backbone.steadied(batch_of(model, own)).outline

    assert outline(3, 8) == outline(9, 8)
    assert len({outline(3, 8), outline(3, 7), outline(60, 8)}) == 3
