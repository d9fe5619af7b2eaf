import pytest
import torch

from gluetune.methods.routing.head import credit
from gluetune.methods.routing.matrices import MatrixRouting
from gluetune.methods.routing.vectors import VectorRouting
from tests.support.tiny import batch_of, build, separable

TASK, EXAMPLES = separable()
HEADS = ["heinsen-vectors", "heinsen-matrices"]


@pytest.mark.parametrize("inputs", [None, 6])
@pytest.mark.parametrize("kind", [VectorRouting, MatrixRouting])
def test_each_input_shares_out_its_activation_and_iterating_matters(kind, inputs, monkeypatch):
    torch.manual_seed(0)
    layer, x, presence, log = kind(inputs, 3, 8, 4), torch.randn(2, 6, 8), torch.rand(2, 6), []

    def watched(active, *rest):
        used, phi = credit(active, *rest)
        log.append((active, used.expand_as(phi)))
        return used, phi

    def outputs():
        return layer(x, presence) if kind is VectorRouting else layer(presence, x)[1]

    monkeypatch.setattr(f"{kind.__module__}.credit", watched)
    iterated = outputs()
    assert len(log) == layer.iterations
    for active, used in log:
        torch.testing.assert_close(used.sum(-1), active)
    layer.iterations = 1
    assert not torch.allclose(outputs(), iterated, atol=1e-3)


@pytest.mark.parametrize("method", HEADS)
def test_the_head_reads_a_middle_depth_and_the_backbone_stays_frozen(tiny, method):
    model, _ = build(tiny("bert"), TASK, method)
    torch.manual_seed(0)
    for parameter in model.readout.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    batch = batch_of(model, EXAMPLES)
    run = model(batch)
    altered = run.outputs.clone()
    altered[:, 32:64] = altered[:, 32:64].roll(1, 1)
    assert run.outputs.shape == (len(batch.source.ids), 3 * 32)
    assert not torch.allclose(model.readout(altered, batch), run.scores)
    model.loss(batch, dropout=1).sum().backward()
    assert all(weight.grad is None for weight in model.backbone.parameters())


def test_mixup_blends_rows_in_training_only(tiny):
    model, _ = build(tiny("bert", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0), TASK, HEADS[0])
    batch = batch_of(model, EXAMPLES)
    plain = model.loss(batch, dropout=None)
    assert not torch.allclose(model.loss(batch, dropout=1), plain)
    alone = batch_of(model, EXAMPLES[:1])
    torch.testing.assert_close(model.loss(alone, dropout=1), plain[:1], atol=1e-4, rtol=1e-4)
