import pytest
import torch
from torch.testing import assert_close

from gluetune.core.batch import Encoded, TokenSequence
from gluetune.core.forward import Pass
from tests.support.tiny import build, separable

TASK, EXAMPLES = separable()


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen2"])
@pytest.mark.parametrize("prefix", [(), (20, 21, 22)])
@torch.no_grad()
def test_branches_give_the_outputs_of_separate_sequences(tiny, family, prefix):
    model, _ = build(tiny(family), TASK, "zero-shot")

    def outputs(*sequences):
        batch = model.batch([Encoded(EXAMPLES[0], sequences)] * 2)
        return model.backbone(Pass(batch, None, {}, False))

    tree = TokenSequence(
        [5, 6, 7, 8, 9, 10, 11],
        read=[3, 4, 5, 6],
        prefix=prefix,
        positions=[0, 1, 2, 3, 4, 3, 4],
        branches=[0, 0, 0, 1, 1, 2, 2],
    )
    apart = [
        TokenSequence([5, 6, 7, *answer], read=[3, 4], prefix=prefix).without_prefix()
        for answer in ([8, 9], [10, 11])
    ]
    assert_close(outputs(tree), outputs(*apart), rtol=0, atol=1e-4)
    assert_close(outputs(tree.without_prefix()), outputs(*apart), rtol=0, atol=1e-4)
