"""Each zeroth-order step against formulas that a look-alike would fail."""

import math

import pytest
import torch
from torch.nn.functional import linear
from torch.testing import assert_close

from gluetune import RunError
from gluetune.core.forward import Clock
from gluetune.core.interfaces import Findings
from tests.support.forward import Toy, drawn

A, B = torch.tensor([[2.0, 1], [1, 3]]).double(), torch.tensor([1.0, -1]).double()
G = drawn(8, 9)
PASSES = {"mezo": 2, "lozo": 2, "lozo-m": 2, "hizoo": 3, "conmezo": 2, "agzo": 2, "fzoo": 9}


def quadratic(x):
    return x @ A @ x / 2 + B @ x


def tilted(w):
    return (G * w).sum()


def bowl(w, v):
    return (w - G).square().sum() + v.cos().sum()


def path(method, steps=3, **options):
    return Toy(method, bowl, drawn(8, 9, seed=1), drawn(4), rate=1e-3, **options).advance(steps)


@pytest.mark.parametrize("scale", [1e-3, 0.5])
def test_mezo_finds_the_slope_of_a_quadratic_exactly_at_any_scale(scale):
    toy = Toy("mezo", quadratic, [1.0, 2], scale=scale)
    (change,), (z,) = toy.advance(), toy.probed()
    assert_close(change, -0.1 * (z @ (A @ torch.tensor([1.0, 2]).double() + B)) * z)


def test_mezo_gives_each_tensor_and_each_step_its_own_noise():
    toy = Toy("mezo", lambda a, b: 0.0, torch.zeros(5), torch.zeros(5))
    draws = [z for _ in range(2) for z in (toy.advance() and toy.probed())]
    assert len({tuple(z.tolist()) for z in draws}) == 4


@pytest.mark.parametrize("method", ["mezo", "lozo", "lozo-m", "hizoo"])
def test_weight_decay_shrinks_matrices_only(method):
    matrix, vector = Toy(method, lambda w, v: 0.0, G, B, weight_decay=0.5).advance()
    assert_close(matrix, -0.05 * G)
    assert not vector.any()


@pytest.mark.parametrize(("method", "passes"), PASSES.items())
def test_a_step_counts_its_passes_and_descends_a_staircase_without_gradients(method, passes):
    toy = Toy(method, lambda x: (1e6 * x.sum()).round(), torch.zeros(4), rate=1e-7)
    (change,) = toy.advance(10)
    assert toy.passes == passes and toy.tensors[0].grad is None and change.sum() < 0


@pytest.mark.parametrize("method", PASSES)
def test_a_parameter_that_sits_a_step_out_is_neither_probed_nor_moved(method):
    toy = Toy(method, bowl, G + 1, drawn(4), rate=1e-3)
    toy.advance()
    toy.tensors[0].requires_grad_(False)
    kept = {slot: tensor.clone() for slot, tensor in toy.step.buffers["a"].items()}
    idle, busy = toy.advance()
    assert busy.all() and not idle.any()
    assert all(torch.equal(seen[0], toy.tensors[0]) for seen in toy.seen)
    assert_close(toy.step.buffers["a"], kept, rtol=0, atol=0)


@pytest.mark.parametrize("method", PASSES)
def test_keeping_the_noise_changes_nothing(method, monkeypatch):
    monkeypatch.setattr("gluetune.methods.zeroth_order.base._MAX_CACHED_SIZE", 0)
    monkeypatch.setattr("gluetune.methods.zeroth_order.directions._BLOCK_VALUES", 20)
    redrawn = path(method)
    monkeypatch.undo()
    assert_close(redrawn, path(method, keep_noise=True))


@pytest.mark.parametrize(("windows", "rank"), [(1, 2), (2, 4)])
def test_lozo_stays_in_one_subspace_per_window(windows, rank):
    toy = Toy("lozo", tilted, torch.zeros(8, 9), rank=2, interval=5)
    (change,) = toy.advance(5 * windows)
    held = torch.cat([toy.step.right_factor("a", 5 * window) for window in range(windows)], 1)
    assert torch.linalg.matrix_rank(change, rtol=1e-9) == rank
    assert_close(change @ held @ held.pinverse(), change)


def test_lozo_moves_along_what_it_probed_also_when_it_redraws():
    toy = Toy("lozo", tilted, torch.zeros(8, 9), interval=2)
    for _ in range(3):
        (change,), (delta,) = toy.advance(), toy.probed()
        assert_close(change, -0.1 * tilted(delta) * delta)


def test_lozo_m_without_momentum_is_lozo():
    assert_close(path("lozo-m", momentum=0, interval=2), path("lozo", interval=2))


@pytest.mark.parametrize("sits_out", [0, 2])
def test_lozo_m_carries_its_momentum_into_a_new_subspace(sits_out):
    toy = Toy("lozo-m", tilted, torch.zeros(8, 9), interval=1)
    toy.advance()
    first = tilted(*toy.probed()) * toy.step.left_factor("a", 0)
    assert_close(toy.step.buffers["a"]["momentum"], first)
    toy.function, toy.steps = lambda w: 0.0, 1 + sits_out
    (change,) = toy.advance()
    old, new = toy.step.right_factor("a", 0), toy.step.right_factor("a", 1 + sits_out)
    assert_close(change, -0.1 * (0.9 * first @ old.T @ new / 9) @ new.T)


def test_hizoo_without_smoothing_is_mezo():
    assert_close(path("hizoo", smoothing=0), path("mezo"))


@pytest.mark.parametrize("sign", [1, -1])
def test_hizoo_updates_its_curvature_and_then_uses_it(sign):
    toy = Toy("hizoo", lambda x: sign * 1.5 * x.square().sum(), [1.0], rate=0.01, scale=0.1, smoothing=0.5)
    toy.step.curvatures("a").fill_(4)
    (change,) = toy.inject([2.0]).advance()
    assert toy.step.curvatures("a").item() == pytest.approx(14)
    assert change.item() == pytest.approx(sign * (0.98396433 - 1), abs=1e-8)


def test_hizoo_forgets_curvature_on_a_linear_loss():
    toy = Toy("hizoo", tilted, torch.zeros(8, 9), rate=1e-3, scale=0.1, smoothing=0.25)
    toy.advance(5)
    assert_close(toy.step.curvatures("a"), torch.full_like(G, 0.75**5))


def test_conmezo_at_a_right_angle_is_mezo():
    assert_close(path("conmezo", angle=math.pi / 2), path("mezo"))


def test_conmezo_normalises_its_momentum_over_all_tensors():
    toy = Toy("conmezo", bowl, G, drawn(4), angle=0)
    toy.step.momentum("a").mul_(100)
    momenta = [toy.step.momentum(name).clone() for name in "ab"]
    toy.advance()
    norm = torch.cat([m.flatten() for m in momenta]).norm()
    assert_close(toy.probed(), [math.sqrt(76) * m / norm for m in momenta])


def test_conmezo_ignores_the_size_of_its_momentum_and_averages_its_estimates_into_it():
    toys = [Toy("conmezo", tilted, torch.zeros(8, 9)) for _ in range(2)]
    start = toys[0].step.momentum("a").clone()
    toys[1].step.momentum("a").mul_(10)
    assert_close(toys[0].advance(), toys[1].advance())
    (delta,) = toys[0].probed()
    assert_close(toys[0].step.momentum("a"), 0.1 * start + 0.9 * tilted(delta) * delta)


def test_conmezo_without_a_momentum_probes_noise():
    toy = Toy("conmezo", tilted, torch.zeros(8, 9))
    toy.step.momentum("a").zero_()
    assert_close(toy.advance(), Toy("mezo", tilted, torch.zeros(8, 9)).advance())


def test_conmezo_warms_its_momentum_up():
    step = Toy("conmezo", tilted, G).step
    betas = [step.beta(Clock(at, 10_000)) for at in (0, 100, 550, 1000, 1001)]
    assert betas == pytest.approx([0.1, 0.1, 0.965176, 0.988779, 0.99], abs=1e-6)


@pytest.mark.parametrize("transposed", [False, True])
def test_agzo_moves_a_layer_along_its_strongest_uncentred_input_in_each_batch(transposed):
    inputs = torch.tensor([[10.0, 1, 0], [10, -1, 0]]).double()

    def layer(w):
        return (torch.addmm(torch.zeros(4).double(), inputs, w) if transposed else linear(inputs, w)).sum()

    toy = Toy("agzo", layer, torch.zeros((3, 4) if transposed else (4, 3)))
    for strongest in (0, 1):
        (change,) = toy.advance(watch=False)
        along = (change.T if transposed else change).norm(dim=0)
        assert_close(along / along.norm(), torch.eye(3).double()[strongest], rtol=0, atol=1e-4)
        inputs = inputs.roll(1, 1)


def test_agzo_has_an_orthonormal_basis_that_pools_inputs_which_come_in_pieces():
    pieces = [torch.eye(5).double()[[axis]] * size for axis, size in enumerate([1, 7, 2, 5])]
    toy = Toy("agzo", lambda w: sum(linear(x, w).sum() for x in pieces), torch.zeros(4, 5), rank=2)
    toy.advance(watch=False)
    with torch.no_grad():
        basis = toy.step.direction(toy.step.probe(toy.loss, [toy.rows]), 0)["a"].right
    assert_close(basis.T @ basis, torch.eye(2).double())
    assert_close(basis @ basis.T, torch.tensor([0.0, 1, 0, 1, 0]).double().diag())


def test_agzo_gives_dense_noise_to_a_matrix_that_is_also_an_embedding():
    toy = Toy("agzo", lambda w: linear(torch.nn.functional.embedding(torch.tensor([0]), w), w).sum(), G)
    assert torch.linalg.matrix_rank(*toy.advance(watch=False)) == 8


@pytest.mark.parametrize(("difference", "bias", "passes"), [("one-sided", 0.25, 2), ("central", 0, 3)])
def test_agzo_takes_a_one_sided_difference(difference, bias, passes):
    toy = Toy("agzo", quadratic, [0.0, 0], scale=0.5, difference=difference)
    (change,) = toy.advance()
    delta = toy.seen[1][0] / 0.5
    assert_close(change, -0.1 * (B @ delta + bias * delta @ A @ delta) * delta)
    assert toy.passes == passes


@pytest.mark.parametrize("scale", [1e-4, 0.3])
def test_fzoo_divides_by_the_spread_and_not_by_the_scale(scale):
    toy = Toy("fzoo", lambda x: x[0] + 2 * x[1], [0.0, 0], directions=2, scale=scale)
    (change,) = toy.inject([1.0, 1], [1.0, -1]).advance()
    assert change.tolist() == pytest.approx([-0.05, -0.1])


def test_fzoo_probes_signs_and_ignores_the_unit_of_the_loss():
    plain, scaled = (Toy("fzoo", loss, torch.zeros(8, 9)) for loss in (tilted, lambda w: 10 * tilted(w) + 3))
    assert_close(plain.advance(), scaled.advance())
    probes = torch.stack([seen for (seen,) in plain.seen[1:]])
    assert len(probes.unique(dim=0)) == 8 and (probes.abs() == 1e-4).all()


@pytest.mark.parametrize("function", [lambda x: 0.7, lambda x: x.square().sum()])
def test_fzoo_skips_and_reports_a_step_whose_probes_tie(function):
    toy, findings = Toy("fzoo", function, torch.zeros(6)), Findings()
    assert not toy.advance(3)[0].any()
    toy.step.report(findings)
    assert findings.figures == {"fzoo": {"tied_steps": 3}}
    assert "Raise fzoo.scale" in findings.warnings[0].message


def test_probes_that_always_tie_are_reported_long_before_the_run_ends(caplog):
    Toy("mezo", lambda x: x.sum(), [0.0], rate=1e-9).advance(30)
    assert not caplog.text
    Toy("mezo", lambda x: 0.5, [0.0]).advance(30)
    assert caplog.text.count("Raise mezo.scale") == 1


def test_a_run_that_diverges_stops_early_and_one_that_converges_does_not():
    def run(rate):
        toy = Toy("mezo", lambda x: x.square().sum().log1p(), drawn(20) / 10, rate=rate)
        toy.advance(100)

    run(0.01)
    with pytest.raises(RunError, match=r"by step 21, .* Lower --lr from 3, to 1 "):
        run(3)


@pytest.mark.parametrize(("drift", "advice"), [(1e-3, ["Lower"]), (0, ["Raise"]), (-1e-3, [])])
def test_a_finished_run_says_which_way_to_move_the_rate(drift, advice):
    toy, findings = Toy("mezo", None, [0.0], rate=1e-9), Findings()
    toy.function = lambda x: 0.5 + drift * toy.steps + 0.01 * (-1) ** toy.steps + x.sum()
    toy.advance(400)
    toy.step.report(findings)
    assert [
        word for word in ("Lower", "Raise") for notice in findings.warnings if word in notice.message
    ] == advice
