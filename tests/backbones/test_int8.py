from dataclasses import replace

import pytest
import torch
from torch import nn

import gluetune
from gluetune.backbones.int8 import calibration, product
from gluetune.backbones.int8.layer import Channels, Int8Layer
from gluetune.core.seeds import seeded
from tests.support.tiny import FAMILIES, batch_of, build, scores_of, separable

pytestmark = pytest.mark.skipif(not product.has_kernel(torch.device("cpu")), reason="needs oneDNN on x86")


@torch.no_grad()
def relative_error(found, exact):
    return float((found - exact).norm() / exact.norm())


@pytest.fixture
def layer():
    """A frozen layer, its kernel, and inputs with one channel far larger than the rest."""
    with seeded(0):
        module, x = nn.Linear(64, 48).requires_grad_(False), torch.randn(2, 9, 64)
    x[..., 3] += 200
    return module, Int8Layer("", module, Channels(x.mean((0, 1)), torch.ones(64))), x


def test_the_product_is_that_of_the_rounded_operands_even_at_their_extremes():
    with seeded(0):
        x, weight = torch.randn(7, 256), torch.randn(5, 256)
    x[0], weight[0], x[1] = 1.0, 1.0, 0.0  # Eight-bit weights would saturate AVX2's sums here.

    def rounded(matrix, limit):
        steps = matrix.abs().amax(1, keepdim=True).clamp_min(1e-30) / limit
        return (matrix / steps).round() * steps

    found = product.Int8Matrix(weight).times(*product.quantise_rows(x))
    torch.testing.assert_close(found, rounded(x, 127) @ rounded(weight, 63).T, atol=1e-4, rtol=1e-5)


def test_a_row_that_is_not_finite_stays_so_and_spoils_no_other(layer):
    _, kernel, x = layer
    clean = kernel(x)
    x[0, 0, 5], x[0, 1, 5] = torch.nan, torch.inf
    found = kernel(x)
    assert not found[0, :2].isfinite().any()
    assert torch.equal(found[0, 2:], clean[0, 2:])
    assert kernel(x[:, :0]).shape == (2, 0, 48)


def test_outputs_and_gradients_are_near_those_of_fp32(layer):
    module, kernel, x = layer
    module.bias.requires_grad_(True)
    upstream = torch.randn(2, 9, 48, generator=torch.Generator().manual_seed(0)) * 1e-7
    exact, found = module(x.requires_grad_()), kernel(x).add_(0)
    assert 0 < relative_error(found - exact.mean((0, 1)), exact - exact.mean((0, 1))) < 0.02
    ours, theirs = (torch.autograd.grad(y, [x, module.bias], upstream) for y in (found, exact))
    assert 0 < relative_error(ours[0], theirs[0]) < 0.02
    torch.testing.assert_close(ours[1], theirs[1])


@pytest.mark.parametrize(
    "change", [lambda weight: weight.neg_(), lambda weight: setattr(weight, "data", -weight)]
)
def test_a_changed_weight_is_rounded_again(layer, change):
    module, kernel, x = layer
    kernel(x)
    change(module.weight)
    assert relative_error(kernel(x), module(x)) < 0.01


def test_a_weight_that_trains_gets_its_exact_gradient(layer):
    module, kernel, x = layer
    module.requires_grad_(True)
    ours, theirs = (torch.autograd.grad(run(x).square().sum(), module.weight) for run in (kernel, module))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"albert", "opt"}))
def test_every_family_is_near_fp32_and_answers_alike_in_any_batch(tiny, family):
    task, examples = separable()
    exact, rounded = (build(tiny(family), task, "lora", precision=each)[0] for each in ("fp32", "int8"))
    for model in (exact, rounded):
        with seeded(0):
            for factor in model.parts["lora"].factors("b"):
                nn.init.normal_(factor, std=0.05)
    assert 0 < relative_error(scores_of(rounded, examples), scores_of(exact, examples)) < 0.1

    # A last bit seldom tips a byte in so small a model, so the bits that go into the rounding are compared.
    def last_inputs(rows):
        seen = []
        site = max(rounded.backbone.sites("ffn_out"), key=lambda site: (site.stack == "main", site.layer))

        def watch(inner, x, where):
            seen.append(x[where.example == 0])
            return inner(x)

        with torch.no_grad():
            rounded(batch_of(rounded, rows), edits={site: watch})
        return torch.cat(seen)

    longer = [replace(each, fields={"text": "the film was good " * 3}) for each in examples]
    assert torch.equal(last_inputs(examples[:1]), last_inputs([*examples, *longer]))


def test_a_layer_that_rounds_badly_stays_in_fp32(tiny):
    backbone = build(tiny("bert"), separable()[0], "probe")[0].backbone
    assert "main.1.ffn_out" in (usual := calibration.calibrate(backbone, None))
    # Two equal channels with huge, opposite weights cancel in fp32, but take up the range of the integers.
    first, second = (list(backbone.sites(kind).values())[1] for kind in ("ffn_in", "ffn_out"))
    first.weight[1], first.bias[1] = first.weight[0], first.bias[0]
    second.weight[:, 0], second.weight[:, 1] = 1e3, -1e3
    assert usual.keys() - calibration.calibrate(backbone, None).keys() == {"main.1.ffn_out"}


@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_an_export_says_when_its_run_was_scored_in_int8(train, tmp_path, precision):
    run = train(method="lora", precision=precision, device="cpu", steps=1)
    export = gluetune.export(run.path, format="transformers", out=tmp_path / "export")
    card = (tmp_path / "export" / "README.md").read_text()
    assert export.run_in_int8 == ("scored in int8" in card) == (precision == "int8")
