from dataclasses import replace

import pytest
import torch

from gluetune.backbones import attention
from gluetune.core.forward import Clock
from gluetune.training.build import make_step, move_to_device
from tests.support.tiny import batch_of, build, separable

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CUDA = torch.device("cuda")


@pytest.mark.parametrize("family", ["bert", "distilbert", "modernbert", "gpt2", "llama", "qwen2"])
def test_flash_attention_gives_the_scores_and_gradients_of_padded_blocks(tiny, family, monkeypatch):
    task, examples = separable()
    examples = [
        replace(example, fields={"text": "a good film " * (row + 1)}) for row, example in enumerate(examples)
    ]
    model = move_to_device(build(tiny(family), task, precision="bf16")[0], CUDA)
    calls, attend = [], attention.Packing._flash_attend
    monkeypatch.setattr(attention.Packing, "_flash_attend", lambda *args: calls.append(1) or attend(*args))

    def scores_and_gradient():
        model.zero_grad()
        (scores := model(batch_of(model, examples)).scores).square().sum().backward()
        return scores, torch.cat(
            [weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]
        )

    fused = scores_and_gradient()
    monkeypatch.setattr(attention, "_flash_supports", lambda *_: False)
    padded = scores_and_gradient()
    assert len(calls) == 2
    for ours, expected in zip(fused, padded, strict=True):
        assert (ours - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("family", ["roberta", "llama"])
def test_a_step_never_waits_for_the_device(tiny, family, method):
    task, examples = separable()
    model, recipe = build(tiny(family), task, method, precision="bf16")
    step = make_step(move_to_device(model, CUDA), recipe)
    step(model.loss, [batch_of(model, examples)], Clock(0, 2))
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = step(model.loss, [batch_of(model, examples)], Clock(1, 2))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
