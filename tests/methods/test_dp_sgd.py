import numpy as np
import pytest
import torch

from gluetune.core.forward import Clock, tracking_examples
from gluetune.methods.dp_sgd.dp_sgd import poisson
from gluetune.methods.dp_sgd.per_example import in_one_pass
from gluetune.tasks.catalog import find
from gluetune.tasks.task import Example
from gluetune.training.build import make_step
from tests.support.tiny import batch_of, build, separable

TASK, EXAMPLES = separable()
CLOCK = Clock(0, 1)


def private(folder, method="lora", noise=0.0, task=TASK, options=None, **request):
    """A model in float64 whose trained values are all away from zero, and its private step."""
    model, recipe = build(folder, task, method, epsilon=1, lr=1.0, options=options or {}, **request)
    recipe.privacy.noise_multiplier = noise
    draws = torch.Generator().manual_seed(0)
    for parameter in model.double().trained().values():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=draws)
    return model, make_step(model, recipe)


def without_dropout(model):
    return lambda batch, dropout, **rest: model.loss(batch, dropout=None, **rest)


def gradient(model, step, examples):
    step.differentiate(without_dropout(model), [batch_of(model, examples)] if examples else [], CLOCK)
    return torch.cat([parameter.grad.ravel() for parameter in model.trained().values()])


def separately(model, examples):
    """[E, values], by one ordinary backward pass per example."""
    parameters = list(model.trained().values())
    losses = [model.loss(batch_of(model, [example]), dropout=None).sum() for example in examples]
    each = [torch.autograd.grad(loss, parameters, materialize_grads=True) for loss in losses]
    return torch.stack([torch.cat([part.ravel() for part in gradients]) for gradients in each])


def assert_one_pass_tells_examples_apart(model, examples):
    parameters, batch = list(model.trained().values()), batch_of(model, examples)
    found = in_one_pass(lambda: model.loss(batch, dropout=None), len(examples), parameters)
    expected = separately(model, examples)
    torch.testing.assert_close(found.norms(), expected.norm(dim=1), rtol=1e-4, atol=1e-6)
    for row, weights in enumerate(torch.eye(len(examples), dtype=torch.float64)):
        sums = found.weighted_sums(weights)
        ours = torch.cat([sums.get(weight, torch.zeros_like(weight)).ravel() for weight in parameters])
        torch.testing.assert_close(ours, expected[row], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("roberta", "lora"),
        ("gpt2", "lora"),
        ("llama", "lora+prompted"),
        ("t5", "lora"),
        ("mpnet", "lora"),
        ("modernbert", "lora"),
        ("roberta", "fedtt"),
        ("bert", "full"),
        ("gpt2", "full"),
        ("llama", "full"),
    ],
)
def test_per_example_gradients_are_those_of_separate_passes(tiny, monkeypatch, family, method):
    monkeypatch.setattr("gluetune.methods.dp_sgd.per_example._THIN", 8)  # A tiny model has no wide side.
    assert_one_pass_tells_examples_apart(private(tiny(family), method)[0], EXAMPLES[2:6])


def test_an_example_of_several_sequences_is_one_example(tiny):
    task = find("superglue/copa").task
    examples = [
        Example(
            str(row),
            dict.fromkeys(task.fields, "very " * row + "good"),
            task.classes[row % 2],
            choices=("a film", "bad"),
        )
        for row in range(3)
    ]
    assert_one_pass_tells_examples_apart(private(tiny("bert"), task=task)[0], examples)


@pytest.mark.parametrize(
    ("family", "method", "more"),
    [
        ("bert", "lora", {}),
        ("bert", "lora", {"recompute": True}),
        ("deberta-v2", "lora", {}),  # Its query projects the relative positions that all rows share.
        ("t5", "full", {}),
        ("bert", "full+prompted", {}),  # Tied weights.
        ("albert", "full", {}),
    ],
)
def test_each_row_is_clipped_as_a_whole_however_its_gradient_is_found(tiny, family, method, more):
    model, step = private(tiny(family), method, options={"dp-sgd": {"clip": 0.01}}, batch_size=5, **more)
    each = separately(model, EXAMPLES[:4])
    assert (each.norm(dim=1) > 0.01).all()
    expected = (0.01 * each / each.norm(dim=1, keepdim=True)).sum(0) / 5
    whole = gradient(model, step, EXAMPLES[:4])
    torch.testing.assert_close(whole, expected, rtol=1e-4, atol=1e-8)
    assert (whole - gradient(model, step, EXAMPLES[:3])).norm() <= 0.01 / 5 * (1 + 1e-4)


@pytest.mark.parametrize("overflow", [False, True])
def test_one_norm_spans_the_tensors_and_an_overflowing_row_is_left_out(tiny, overflow):
    model, step = private(tiny("bert"), batch_size=2)
    first, second = (torch.nn.Parameter(torch.zeros(1, 1)) for _ in range(2))
    step.parameters = {"first": first, "second": second}
    rows = torch.tensor([[3.0, 4.0], [0.0, -0.5], *[[torch.inf, 1.0]] * overflow])

    def loss(batch, **_):
        with tracking_examples(np.arange(len(rows))):
            return (
                torch.nn.functional.linear(rows[:, :1], first)
                + torch.nn.functional.linear(rows[:, 1:], second)
            )[:, 0]

    step.differentiate(loss, [batch_of(model, EXAMPLES[: len(rows)])], CLOCK)
    assert (first.grad.item(), second.grad.item()) == pytest.approx((0.3, 0.15))


def test_an_empty_batch_is_fresh_noise_whatever_the_seeds(tiny):
    model, step = private(tiny("bert"), "full", noise=3.0, options={"dp-sgd": {"clip": 2.0}}, batch_size=4)
    draws = []
    for _ in range(2):
        torch.manual_seed(0)
        np.random.seed(0)
        draws.append(gradient(model, step, []))
    assert draws[0].std() == pytest.approx(3.0 * 2.0 / 4, rel=0.03)
    assert abs(torch.corrcoef(torch.stack(draws))[0, 1]) < 0.05


def test_dropout_masks_are_not_those_of_the_seed(tiny):
    model, step = private(tiny("bert"))
    seen = []
    for _ in range(2):
        step.differentiate(model.loss, [batch_of(model, EXAMPLES)], CLOCK)
        seen.append(model.readout.layer.weight.grad)
    assert not torch.allclose(*seen)


def test_la_lora_filters_after_the_noise(tiny):
    options = {"lora": {"rank": 256}, "dp-sgd": {"optimiser": "sgd", "weight_decay": 0}}
    model, step = private(tiny("bert"), "la-lora", noise=2.0, options=options, batch_size=2)
    factors = model.parts["lora"].factors("b")
    before = torch.cat(factors, 1).detach()
    with model.at(CLOCK):
        step(model.loss, [], CLOCK)
    noise = (torch.cat(factors, 1).detach() - before)[2:-2]
    assert noise.var() == pytest.approx(70 / 256, rel=0.08)
    assert (noise[1:] * noise[:-1]).mean() / noise.var() == pytest.approx(0.8, abs=0.04)


def test_poisson_batches_vary_in_size_and_ignore_the_seed():
    feed = poisson(None, list(range(10)), 0.5, 0)
    sizes = np.array([len(feed(CLOCK)) for _ in range(4000)])
    assert sizes.mean() == pytest.approx(0.5, abs=0.07)
    assert (sizes == 0).mean() == pytest.approx(0.95**10, abs=0.05)
