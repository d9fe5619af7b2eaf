import pytest
import torch
import transformers
from torch.nn.functional import gelu

from gluetune.methods.peft.adapter import Bottleneck
from tests.support.parts import randomised
from tests.support.tiny import batch_of, build, scores_of, separable

TASK, EXAMPLES = separable()


@pytest.mark.parametrize("family", ["bert", "gpt2", "llama", "t5"])
def test_with_no_way_up_it_is_the_backbone(tiny, family):
    model = randomised(build(tiny(family), TASK, "adapter")[0], "adapter")
    plain = scores_of(build(tiny(family), TASK)[0], EXAMPLES)
    assert not torch.allclose(scores_of(model, EXAMPLES), plain, atol=1e-3)
    for adapter in model.parts["adapter"].adapters.values():
        adapter.up.weight.data.zero_(), adapter.up.bias.data.zero_()
    torch.testing.assert_close(scores_of(model, EXAMPLES), plain)


def test_each_block_has_two_and_the_norms_train(tiny):
    model, _ = build(tiny("t5"), TASK, "adapter")
    assert set(model.parts["adapter"].adapters) == {
        f"{stack}_{layer}_{kind}"
        for stack in ("main", "decoder")
        for layer in (0, 1)
        for kind in ("attention_out", "ffn_out")
    }
    norms = {f"backbone.{name}" for name in model.backbone.weights() if name.endswith("layer_norm.weight")}
    assert len(norms) == 12 and {name for name in model.trained() if name.startswith("backbone.")} == norms


def adapted(adapter, h):
    return h + gelu(h @ adapter.down.weight.T + adapter.down.bias) @ adapter.up.weight.T + adapter.up.bias


def seen_by(module, model):
    """What goes into `module` and what comes out, on one row."""
    calls = []
    model.backbone.skips_unread_tokens = False
    with module.register_forward_hook(lambda _, inputs, output: calls.append((inputs, output))):
        model(batch_of(model, EXAMPLES[:1]))
    return calls[0]


def test_it_comes_before_the_residual_and_the_norm_of_a_post_norm_block(tiny):
    model = randomised(build(tiny("bert"), TASK, "adapter")[0], "adapter")
    (a, x), output = seen_by(model.backbone.hf_model.bert.encoder.layer[0].output, model)
    hf_model = transformers.AutoModel.from_pretrained(tiny("bert")).encoder.layer[0].output
    adapter = model.parts["adapter"].adapters["main_0_ffn_out"]
    torch.testing.assert_close(output, hf_model.LayerNorm(x + adapted(adapter, hf_model.dense(a))))


def test_it_comes_before_the_residual_of_a_pre_norm_block(tiny):
    model = randomised(build(tiny("t5"), TASK, "adapter")[0], "adapter")
    (x,), output = seen_by(model.backbone.hf_model.encoder.block[0].layer[1], model)
    hf_model = transformers.AutoModel.from_pretrained(tiny("t5")).encoder.block[0].layer[1]
    adapter = model.parts["adapter"].adapters["main_0_ffn_out"]
    torch.testing.assert_close(output, x + adapted(adapter, hf_model.DenseReluDense(hf_model.layer_norm(x))))


def test_it_starts_small_and_within_two_deviations():
    torch.manual_seed(0)
    bottleneck = Bottleneck(768, 64)
    for layer in (bottleneck.down, bottleneck.up):
        assert layer.weight.abs().max() <= 0.02 and not layer.bias.any()
        assert layer.weight.std().item() == pytest.approx(0.0088, rel=0.03)
