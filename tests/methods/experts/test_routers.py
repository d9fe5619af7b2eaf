"""Each router against its formulas, in float64."""

import math

import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from gluetune.core.forward import Clock
from gluetune.methods.experts.cosine import CosineRouter, squared_variation
from gluetune.methods.experts.dynmoe import DynMoeRouter
from gluetune.methods.experts.options import CosineOptions, DynMoeOptions, StarOptions
from gluetune.methods.experts.star import StarRouter

CLOCK = Clock(0, 1)


@pytest.fixture(autouse=True)
def exact():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def cosine(**options):
    return CosineRouter(CosineOptions(**options), 6).eval()


def dynmoe(width=3, **options):
    return DynMoeRouter(DynMoeOptions(**options), width)


def star(width=6, **options):
    return StarRouter(StarOptions(**{"experts": 3, "active": 2} | options), width)


@torch.no_grad()
def assign(parameters, values):
    for parameter, value in zip(parameters, values, strict=False):
        parameter.copy_(torch.as_tensor(value))


@torch.no_grad()
def step(router, x, clock=CLOCK, forget=lambda _: None):
    weights, totals = router.train()(x)
    return router.after(
        {**totals, "tokens": torch.tensor(len(x)), "load": (weights != 0).sum(0)}, clock, forget
    )


@torch.no_grad()
def test_cosine_ignores_the_lengths_of_embeddings_and_tokens():
    router, x = cosine(), torch.randn(9, 6)
    router.projection.bias.zero_()
    logits = router.logits(x)
    router.embeddings[2] *= 7
    assert_close(router.logits(3 * x), logits)


@torch.no_grad()
def test_cosine_scale_starts_at_2_and_stops_at_100():
    router, x = cosine(), torch.randn(9, 6)
    router.embeddings[0] = router.projection(x[0])
    first = router.logits(x)
    assert first.abs().max().item() == pytest.approx(2)
    router.log_scale.fill_(10)
    assert_close(router.logits(x), 50 * first)
    assert sum(weight.numel() for weight in router.parameters()) == 256 * (6 + 1 + 8) + 1


def test_cosine_loss_is_the_sample_variation_of_importance_and_load():
    assert squared_variation(torch.tensor([3.0, 1.0])).item() == pytest.approx(0.5)
    router, x = cosine(experts=4, active=2).train(), torch.randn(9, 6)
    torch.manual_seed(1)
    loss = router.loss(router(x).totals)
    torch.manual_seed(1)
    logits = router.logits(x)
    second = (logits + torch.randn(9, 4) / 4).sort().values[:, [-2]]
    load = torch.distributions.Normal(0, 1 / 4).cdf(logits.softmax(-1) - second).sum(0)
    assert_close(loss, (squared_variation(logits.softmax(-1).sum(0)) + squared_variation(load)) / 2)
    assign([router.embeddings], [torch.ones(4, 256)])
    assert router.loss(router.eval()(x).totals).item() == pytest.approx(0)


@pytest.mark.parametrize("active", [1, 3])
def test_cosine_fires_k_experts_and_is_noisy_only_in_training(active):
    router, x = cosine(active=active), torch.randn(9, 6)
    weights = router(x).weights
    assert (weights != 0).sum(-1).tolist() == [active] * 9
    assert_close(weights.sum(-1), torch.ones(9) if active > 1 else router.logits(x).softmax(-1).amax(-1))
    assert torch.equal(router(x).weights, weights)
    assert not torch.equal(router.train()(x).weights, weights)


def test_cosine_capacity_serves_first_choices_and_sure_tokens_first():
    router = cosine(experts=4, active=2, capacity=1)  # Two places each, for four tokens.
    logits = torch.tensor([[3, 2, 0, 0], [5, 2, 0, 0], [4, 0, 2, 0], [8, 9, 0, 0.0]])
    router.logits = lambda _: logits
    weights = router(torch.zeros(4, 6)).weights
    assert (weights != 0).int().tolist() == [[0, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [0, 1, 0, 0]]
    assert weights[3, 1].item() == pytest.approx(1 / (1 + math.exp(-1)))


def test_dynmoe_takes_the_plain_mean_and_trains_only_the_thresholds_that_fired():
    router, cosines = dynmoe(2, experts=3, pool=3), (0.5, 0.2, -0.1)
    assign(router.vectors, [(cosine, math.sqrt(1 - cosine**2)) for cosine in cosines])
    assign(router.thresholds, (0, 0.3, -0.2))
    (weights,) = router(torch.tensor([[4.0, 0]])).weights
    assert weights.tolist() == [0.5, 0, 0.5]
    (weights @ torch.tensor([1.0, 2, 5])).backward()
    slope = math.exp(0.2) / (1 + math.exp(0.2)) ** 2
    # ∂y/∂g_e is (E_e − y) / k, because the count has a gradient too.
    assert [threshold.grad.item() for threshold in router.thresholds] == pytest.approx([0.25, 0, -slope])


def test_dynmoe_drops_an_unclaimed_token_in_training_and_gives_it_the_best_live_expert_otherwise():
    router, x = dynmoe(experts=2, pool=3), torch.tensor([[1.0, 2, 9]])
    assign(router.vectors, torch.eye(3))
    assign(router.thresholds, (2, 2, 2))
    assert router(x).weights.tolist() == [[0, 0, 0]]
    assert router.eval()(x).weights.tolist() == [[0, 1, 0]]


def test_dynmoe_adapts_once_an_epoch_from_its_third_quarter():
    router, forgotten = dynmoe(experts=3, pool=4), []
    assign(router.vectors, torch.eye(3))
    assign(router.thresholds, (0, 0.1, 0, 0))
    outside, first, second = [0.0, 1, 0], [-1.0, -2, 0], [-2.0, 0, -1]
    rows = [outside] * 4 + [[1.0, 0, 1], first, second, outside]
    changes = [
        step(router, torch.tensor([row]), Clock(8 + at, 16, 8), forgotten.append)
        for at, row in enumerate(rows)
    ]
    assert changes == [None] * 6 + [([1], [1]), None]
    assert router.live_slots() == [0, 1, 2]
    assert_close(router.vectors[1], normalize(torch.tensor([-3.0, -2, -1]), dim=0))
    assert router.thresholds[1] == 0
    assert set(forgotten) == {router.vectors[1], router.thresholds[1]}


def test_dynmoe_takes_a_run_shorter_than_an_epoch_for_one():
    router = dynmoe(experts=2, pool=3)
    assign(router.vectors, torch.eye(3))
    changes = [step(router, torch.tensor([[1.0, -1, 0]]), Clock(at, 4, 100)) for at in range(4)]
    assert changes == [None, None, None, ([], [1])]


def test_dynmoe_adds_nobody_without_unrouted_tokens_or_a_free_slot():
    router = dynmoe(experts=3, pool=3)
    assign(router.vectors, torch.eye(3))
    assert step(router, torch.zeros(0, 3)) is None
    assert step(router, torch.tensor([[1.0, 1, 1], [-1, -1, -1]])) == ([], [])
    assert step(router, torch.tensor([[1.0, 1, -1]])) == ([], [2])


def test_dynmoe_loss_keeps_live_vectors_apart():
    assert dynmoe(32).loss({}).item() == pytest.approx(1)
    router = dynmoe(experts=2, pool=3)
    assign(router.vectors, torch.eye(3))
    router.loss({}).backward()
    assert_close(router.vectors[0].grad, torch.tensor([1 / 3, 0, 0]))
    assign(router.vectors, torch.eye(3)[[0, 0, 0]])
    assert router.loss({}).item() == pytest.approx(1 + math.sqrt(2))


@pytest.mark.parametrize("copies", [1, 2])
def test_star_makes_sangers_update_and_routes_with_it(copies):
    router, x = star(3, experts=2, basis_rate=0.1), torch.tensor([[1.0, 2, 3]] * copies)
    router.basis.copy_(torch.eye(3)[:2])
    expected = normalize(torch.tensor([[1, 0.2, 0.3], [0, 1, 0.6]]))
    assert_close(router(x).weights, router.logits(x, expected).softmax(-1))
    assert torch.equal(router.basis, torch.eye(3)[:2])
    step(router, x)
    assert_close(router.basis, expected)


def test_star_finds_the_uncentred_eigenvectors_in_order():
    x = torch.randn(200, 6) * torch.tensor([3, 2, 1, 0.5, 0.3, 0.1]) + torch.tensor([0, 1, 0, 4, 0, 0])
    router = star(basis_rate=0.02, iterations=1000)
    step(router, x)
    leading = torch.linalg.eigh(x.T @ x).eigenvectors.flip(1)[:, :3]
    assert_close((router.basis @ leading).abs(), torch.eye(3), atol=1e-6, rtol=0)


@pytest.mark.parametrize("test_time", [False, True])
def test_star_adapts_to_test_rows_only_if_asked_and_then_forgets_them(test_time):
    router, x = star(basis_rate=0.1, test_time=test_time).eval(), torch.randn(9, 6)
    before = {name: value.clone() for name, value in router.state_dict().items()}

    def changed():
        return [name for name, value in router.state_dict().items() if not torch.equal(value, before[name])]

    with torch.no_grad(), router.predicting():
        first, second = router(x).weights, router(x).weights
        assert changed() == ["basis"] * test_time
    assert torch.equal(first, second) != test_time
    assert not changed()


def test_star_blends_logits_and_each_ablation_removes_its_own_piece():
    x = torch.randn(9, 6)
    whole, no_r, no_gate, random = (
        star(basis_rate=0.1, **ablation)
        for ablation in ({}, {"mixing": False}, {"interpolation": False}, {"basis": "random"})
    )
    assert_close(whole.logits(x, whole.basis), (x @ whole.gate.T + x @ (whole.mixing @ whole.basis).T) / 2)
    assert_close(whole.mixing @ whole.mixing.T, torch.eye(3))
    for router in (no_r, no_gate, random):
        router(x).weights.square().sum().backward()
        torch.optim.SGD(router.parameters(), 0.1).step()
        step(router, x)
    blend = no_r.blend.sigmoid()
    assert_close(no_r.logits(x, no_r.basis), blend * (x @ no_r.gate.T) + (1 - blend) * (x @ no_r.basis.T))
    assert_close(no_gate.logits(x, no_gate.basis), x @ (no_gate.mixing @ no_gate.basis).T)
    assert [name for name, _ in no_gate.named_parameters()] == ["mixing"]
    assert_close(random.basis @ random.basis.T, torch.eye(3))
