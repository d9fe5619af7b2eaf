import random
from dataclasses import replace

import pytest
import torch

from gluetune.core import replay
from gluetune.core.passes import Clock
from gluetune.training.assembly import make_step, place
from gluetune.training.loop import fit
from tests.support.tiny import BAD, GOOD, build, save_model, separable

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
PACKED = ["bert", "roberta", "distilbert", "modernbert", "albert", "gpt2", "llama", "qwen2", "qwen3"]
STEPS = 12


def rows_of(clock):
    """Other words, lengths and labels at every step, in two sizes that take turns."""
    draw, (_, examples) = random.Random(clock.step), separable()
    least = 1 + 70 * (clock.step % 2)
    return [
        replace(own, fields={"text": " ".join(draw.choices(GOOD + BAD, k=draw.randint(least, least + 4)))})
        for own in draw.choices(examples, k=8)
    ]


@pytest.fixture
def trained(monkeypatch):
    """The losses of a short run, how far it moved each weight, and how many of its passes were replayed."""
    replays, usual = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(usual(graph)))

    def run(folder, method, *, record, micro_batch_size=None):
        replays.clear()
        monkeypatch.setattr(replay, "_MOST_RECORDINGS", 64 * record)
        # Adam would blow rounding up wherever the loss is flat.
        request = {"precision": "bf16", "lr": 0.05, "options": {"adamw": {"optimiser": "sgd"}}}
        model, recipe = build(folder, separable()[0], method, **request)
        weights = place(model, torch.device("cuda")).trained().values()
        before = torch.nn.utils.parameters_to_vector(weights).detach()
        clocks = [Clock(step, STEPS) for step in range(STEPS)]
        losses = [own.loss for own in fit(model, rows_of, make_step(model, recipe), clocks, micro_batch_size)]
        return losses, torch.nn.utils.parameters_to_vector(weights).detach() - before, len(replays)

    return run


@pytest.mark.parametrize("micro_batch_size", [None, 3])
@pytest.mark.parametrize(
    ("family", "method"),
    [(family, "full") for family in PACKED]
    + [
        (family, method)
        for family in ("roberta", "llama")
        for method in ("lora", "adapter", "bitfit", "quick")
    ],
)
def test_replayed_passes_train_like_ordinary_ones(trained, tiny, family, method, micro_batch_size):
    given = {"folder": tiny(family), "method": method, "micro_batch_size": micro_batch_size}
    losses, moved, replays = trained(record=True, **given)
    expected_losses, expected, none = trained(record=False, **given)
    assert replays >= STEPS / 2 and none == 0
    assert losses == pytest.approx(expected_losses, abs=2e-3)
    assert (moved - expected).norm() < 0.02 * expected.norm()


def test_a_model_that_reads_values_back_trains_without_graphs(trained, tiny, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    folder = save_model(tmp_path, "llama", rope_parameters=rope)
    losses, _, replays = trained(folder, "full", record=True)
    assert replays == 0
    assert losses == pytest.approx(trained(folder, "full", record=False)[0], abs=2e-3)
    assert trained(tiny("llama"), "full", record=True)[2]


@pytest.mark.parametrize(("family", "method"), [("roberta", "lora+smart"), ("mpnet", "full")])
def test_what_has_not_been_declared_replayable_is_not_replayed(trained, tiny, family, method):
    assert trained(tiny(family), method, record=True)[2] == 0
