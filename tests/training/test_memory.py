"""The estimate of a run's peak memory, and what it advises."""

from dataclasses import replace

import pytest
import torch

import gluetune
from gluetune.training import memory
from tests.support.tiny import batch_of, build, separable

TASK, EXAMPLES = separable()
CPU, GPU = torch.device("cpu"), torch.device("cuda")


def sized(folder, method, device=CPU, rows=EXAMPLES, **request):
    model, recipe = build(folder, TASK, method, **request)
    sizes = memory.measure(model, model.backbone, recipe, rows, device)
    return model, memory.estimate(sizes, recipe, device)


@pytest.fixture
def room(tiny, monkeypatch):
    """Sets what is free, and the most that could be, as multiples of the model's weights."""
    weights = sized(tiny("bert"), "mezo")[1].fixed
    monkeypatch.setattr(memory, "_WORKSPACE", 0)

    def leave(free, most=None):
        left = memory.DeviceMemory(CPU, 0, int(free * weights), int((most or free) * weights))
        monkeypatch.setattr(memory.DeviceMemory, "on", lambda device: left)

    return leave


@pytest.mark.parametrize(("free", "with_a_copy"), [(1.5, False), (2.5, True)])
def test_a_run_that_cannot_fit_names_the_methods_that_would(train, room, caplog, free, with_a_copy):
    room(free)
    with pytest.raises(gluetune.UsageError, match=r"would fit: .*mezo, lozo") as refusal:
        train(method="full+prompted", batch_size=1)
    assert ("hizoo" in str(refusal.value)) == with_a_copy and "micro-batch" not in str(refusal.value)
    train(method="mezo", batch_size=1, lr=1e-4, steps=1)
    assert "Expected peak memory" in caplog.text


def test_a_run_that_fits_if_other_programs_give_way_is_only_warned(train, room, caplog):
    room(1.5, most=10)
    assert train(method="full+prompted", batch_size=1, steps=1).score is not None
    assert "would fit" in caplog.text


@pytest.mark.parametrize("private", [False, True])
def test_the_advice_holds_for_the_methods_that_it_names(tiny, room, caplog, private):
    """hizoo would copy all the weights, however few lora trains, and no forward-only step is private."""
    model, recipe = build(tiny("bert"), TASK, "lora", batch_size=8, **{"epsilon": 3} if private else {})
    room(1.9)
    memory.check_fits(model, recipe, EXAMPLES, memory.DeviceMemory.on(CPU))
    assert "--micro-batch-size" in caplog.text and "hizoo" not in caplog.text
    assert ("mezo" in caplog.text) != private


@pytest.mark.parametrize(
    ("method", "copies"), [("mezo", 0), ("hizoo", 1), ("conmezo", 1), ("full+prompted", 3)]
)
def test_the_estimate_counts_each_copy_of_the_trained_values(tiny, method, copies):
    model, need = sized(tiny("bert"), method)
    assert need.fixed == pytest.approx((1 + copies) * 4 * model.trained_values(), abs=100)


def test_frozen_layers_count_half_on_a_device_that_holds_them_in_bf16(tiny):
    model, need = sized(tiny("llama"), "lora", GPU, precision="bf16")
    model.backbone.cast_frozen_weights_to_bf16()
    held = sum(each.nbytes for each in model.tensors().values())
    assert need.fixed == pytest.approx(held + 3 * 4 * model.trained_values(), rel=0.01)


def test_the_estimate_of_activations_is_near_what_backpropagation_keeps(tiny):
    rows = [replace(each, fields={"text": "very good " * 20}) for each in EXAMPLES]
    model, need = sized(tiny("bert", num_hidden_layers=6), "full", rows=rows, batch_size=8)
    weights, kept = {each.data_ptr() for each in model.parameters()}, {}

    def keep(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss = model.loss(batch_of(model, rows), dropout=0)
    assert loss.requires_grad and 0.7 < need.activations / sum(kept.values()) < 1.4
