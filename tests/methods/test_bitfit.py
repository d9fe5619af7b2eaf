import pytest
import torch

from tests.support.parts import moved_by_a_step
from tests.support.tiny import batch_of, build, scores_of, separable

TASK, EXAMPLES = separable()
FROZEN_HEAD = {"head": {"trains": "none"}}


@pytest.mark.parametrize("family", ["bert", "gpt2", "qwen2", "mpnet", "t5"])
def test_a_step_moves_biases_and_nothing_else(tiny, family):
    model, recipe = build(tiny(family), TASK, "bitfit", options={} if family == "t5" else FROZEN_HEAD)
    moved = moved_by_a_step(model, recipe, EXAMPLES)
    assert moved and all(name.endswith(".bias") for name in moved)
    biases = {name for name in model.tensors() if name.endswith(".bias") and not name.startswith("readout.")}
    assert biases - model.trained().keys() <= {"backbone.classifier.dense.bias"}


@pytest.mark.parametrize("family", ["t5", "llama", "modernbert"])
def test_added_biases_start_silent_and_all_learn(tiny, family):
    model, recipe = build(tiny(family), TASK, "bitfit+prompted" if family != "modernbert" else "bitfit")
    start = scores_of(model, EXAMPLES)
    plain, _ = build(tiny(family), TASK, "full+prompted" if family != "modernbert" else "full")
    torch.testing.assert_close(start, scores_of(plain, EXAMPLES))
    model.loss(batch_of(model, EXAMPLES), dropout=None).sum().backward()
    added = model.parts["bitfit"].added
    # A bias on the keys moves all of a query's scores alike, unless positions rotate it.
    assert added and all(layer.bias.grad.any() for name, layer in added.items() if not name.endswith("key"))
    assert ("vocabulary" in added) == (family != "modernbert")
    moved_by_a_step(model, recipe, EXAMPLES)
    assert not torch.allclose(scores_of(model, EXAMPLES), start)


@pytest.mark.parametrize("method", ["bitfit", "bitfit+prompted"])
@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_a_model_with_biases_gets_no_more(tiny, family, method):
    assert not build(tiny(family), TASK, method)[0].parts["bitfit"].added


def test_the_reduced_form_leaves_a_fused_layers_keys_and_values_alone(tiny):
    model, _ = build(tiny("gpt2"), TASK, "bitfit", options=FROZEN_HEAD | {"bitfit": {"reduced": True}})
    assert set(model.trained()) == {
        name
        for layer in (0, 1)
        for name in (f"bitfit.added.main_{layer}_query.bias", f"backbone.h.{layer}.mlp.c_fc.bias")
    }
