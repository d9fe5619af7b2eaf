"""Training on a fake of Apple's GPU, which computes on the CPU and refuses what torch refuses there."""

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from gluetune.core.seeds import seeded
from tests.support.tiny import batch_of, build, separable

TASK, EXAMPLES = separable()
MPS = torch.device("mps")
_PROPERTIES = {Tensor.device.__get__: MPS, Tensor.is_mps.__get__: True, Tensor.is_cpu.__get__: False}


class FakeMps(TorchFunctionMode):
    """Every tensor claims to be on MPS."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in _PROPERTIES:
            return _PROPERTIES[func]
        args, kwargs = tree_map(_on_the_cpu, (args, kwargs or {}))
        if func is torch.nn.functional.scaled_dot_product_attention:
            _check_attention(*args, **kwargs)
        return func(*args, **kwargs)


def _on_the_cpu(value):
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _check_attention(query, key, value, attn_mask=None, dropout_p=0.0, **_):
    """torch takes its MPS kernel unless an input needs a gradient, and that kernel has no dropout."""
    needs_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in (query, key, value))
    if dropout_p and not needs_gradient:
        raise NotImplementedError("scaled_dot_product_attention for MPS does not support dropout.")


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("bert", "smart"),
        ("bert", "adamix"),
        ("bert", "fedtt"),
        ("gpt2", "adapter"),
        ("t5", "smart"),
        ("t5", "adapter"),
        ("t5", "adapter+head"),
        ("bart", "adapter"),
    ],
)
def test_attention_has_dropout_where_no_input_needs_a_gradient(tiny, monkeypatch, family, method):
    model, _ = build(tiny(family, **{"attention_dropout": 0.1} if family == "bart" else {}), TASK, method)
    batch = batch_of(model, EXAMPLES)
    without_dropout = model(batch).scores
    monkeypatch.setattr("gluetune.core.model.seeded", lambda seed, _device: seeded(seed))
    with FakeMps():
        assert model.device == MPS
        loss = model.loss(batch, dropout=1)
        with torch.no_grad():
            repeated = model.loss(batch, dropout=1) if method != "smart" else loss
        predicted = model(batch).scores
    assert loss.requires_grad and loss.isfinite().all()
    torch.testing.assert_close(repeated, loss)
    torch.testing.assert_close(predicted, without_dropout, atol=1e-4, rtol=1e-4)
