import pytest
import torch

from gluetune.core.passes import Clock
from gluetune.methods.forward_only import MezoOptions
from gluetune.methods.forward_only.mezo import Mezo
from gluetune.training.assembly import make_step
from tests.support.tiny import batch_of, build, separable

TASK, EXAMPLES = separable()
CLOCK = Clock(3, 10)


def step_on(function, theta, rate, **options):
    calls = []

    def loss(batch, *, dropout, weights):
        calls.append(dropout)
        return function(weights("theta", theta))[None]

    step = Mezo(MezoOptions(**options), {"theta": theta}, rate, seed=0)
    step(loss, [None], CLOCK)
    return step.direction("theta", CLOCK), calls


@pytest.mark.parametrize("scale", [1e-3, 0.5])
def test_the_slope_of_a_quadratic_is_exact_at_any_scale(scale):
    a, b, start = (
        torch.tensor([[2.0, 1], [1, 3]]).double(),
        torch.tensor([1.0, -1]).double(),
        torch.tensor([1.0, 2]).double(),
    )
    theta = torch.nn.Parameter(start.clone())
    z, _ = step_on(lambda x: x @ a @ x / 2 + b @ x, theta, 0.1, scale=scale)
    torch.testing.assert_close(theta.data, start - 0.1 * (z @ (a @ start + b)) * z)


def test_two_passes_without_dropout_or_gradients_descend_a_staircase():
    theta = torch.nn.Parameter(torch.zeros(4))
    _, calls = step_on(lambda x: (1e4 * x.sum()).round(), theta, 1e-6)
    assert calls == [None, None] and theta.grad is None and theta.sum() < 0


@pytest.mark.parametrize(
    ("family", "method"), [("bert", "mezo"), ("gpt2", "mezo+lora"), ("t5", "mezo"), ("deberta-v2", "mezo")]
)
def test_a_models_slope_is_its_gradient_along_the_direction(tiny, family, method):
    """This fails if any use of a weight, tied or read from outside its module, escapes the probe."""
    model, recipe = build(tiny(family), TASK, method, lr=1.0, options={"mezo": {"scale": 1e-5}})
    step, batch = make_step(model.double().train(), recipe), batch_of(model, EXAMPLES)
    trained = model.trained()
    gradients = torch.autograd.grad(
        model.loss(batch, dropout=None).mean(), [*trained.values()], materialize_grads=True
    )
    slope = sum(
        (step.direction(name, CLOCK) * own).sum() for name, own in zip(trained, gradients, strict=True)
    )
    expected = {name: weight.data - slope * step.direction(name, CLOCK) for name, weight in trained.items()}
    step(model.train().loss, [batch_of(model, EXAMPLES[:3]), batch_of(model, EXAMPLES[3:])], CLOCK)
    for name, weight in trained.items():
        torch.testing.assert_close(weight.data, expected[name], rtol=0, atol=0.05 * abs(slope.item()))


def test_tensors_of_one_shape_and_steps_get_different_noise():
    step = Mezo(MezoOptions(), {name: torch.nn.Parameter(torch.zeros(5)) for name in "ab"}, 0.1, seed=0)
    assert not torch.equal(step.direction("a", CLOCK), step.direction("b", CLOCK))
    assert not torch.equal(step.direction("a", CLOCK), step.direction("a", Clock(4, 10)))


def test_nothing_drifts_at_rate_zero_even_from_a_half_precision_checkpoint(tiny):
    model, recipe = build(tiny("bert", dtype=torch.bfloat16), TASK, "mezo", lr=0.0)
    before = {name: weight.detach().clone() for name, weight in model.trained().items()}
    step, batch = make_step(model, recipe), batch_of(model, EXAMPLES[:2])
    for index in range(100):
        step(model.loss, [batch], Clock(index, 100))
    assert all(torch.equal(weight, before[name]) for name, weight in model.trained().items())
