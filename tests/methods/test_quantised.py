from types import SimpleNamespace

import pytest
import torch

import gluetune
from gluetune.core.forward import Site
from gluetune.methods.quantised.fake_quant import affine, symmetric
from gluetune.methods.quantised.psq import per_sample
from gluetune.methods.quantised.q_bert import top_eigenvalue
from tests.support import runs
from tests.support.tiny import batch_of, build, separable

TASK, EXAMPLES = separable()
SITE = Site("ffn_in")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def layer_of(folder, method, **options):
    """The part, and its stand-in for a layer whose weights are given."""
    part = build(folder, TASK, method, options={method: options})[0].parts[method]
    if method == "q-bert":
        part.bits.fill_(2)

    def layer(x, weight, commit=False):
        return part.product(x, weight, None, SimpleNamespace(site=SITE, commit=commit, places=range(len(x))))

    return part, layer


def test_vectorwise_scales_each_token_and_can_keep_outliers_exact(tiny):
    x, weight = torch.randn(4, 32), torch.randn(8, 32)
    loud = x * torch.tensor([1000, 1, 1, 1])[:, None]
    _, layer = layer_of(tiny("bert"), "int8-vectorwise")
    assert torch.equal(layer(loud, weight)[1:], layer(x, weight)[1:])
    assert 1e-4 < (layer(x, weight) - x @ weight.T).abs().max() < 0.2
    _, mixed = layer_of(tiny("bert"), "int8-vectorwise", outliers=6)
    x[:, 0] = 0
    spike = torch.zeros_like(x).index_fill(1, torch.tensor(0), 77.0)
    torch.testing.assert_close(mixed(x + spike, weight) - mixed(x, weight), spike @ weight.T)


def test_q8bert_has_255_levels_and_still_a_gradient():
    weight = torch.randn(64, 64, requires_grad=True)
    rounded = symmetric(weight, weight.abs().max())
    rounded.sum().backward()
    assert 100 < len(rounded.unique()) <= 255 and weight.grad.eq(1).all()


@pytest.mark.parametrize(("method", "moved"), [("q8bert", 1.0001), ("q-bert", 1.01), ("psq", 1.01)])
@torch.no_grad()
def test_ranges_follow_training_batches_and_are_then_frozen(tiny, method, moved):
    part, layer = layer_of(tiny("bert"), method)
    x, weight = torch.rand(3, 32), torch.randn(8, 32)
    x /= x.max()
    for scale in (1, 2):
        layer(scale * x, weight, commit=True)
    together = layer(torch.cat([x[:1], 1000 * x]), weight)
    torch.testing.assert_close(together[:1], layer(x[:1], weight))
    assert part.ranges.bounds[part.site_index[SITE], 1].item() == pytest.approx(moved)


def test_power_iteration_finds_curvature_where_there_is_no_slope():
    weight, curvatures = torch.zeros(4, requires_grad=True), torch.tensor([1.0, 2, 9, 0.5])
    assert top_eigenvalue(lambda: (curvatures * weight**2).sum() / 2, [weight]) == pytest.approx(9, rel=0.01)


def test_q_berts_groups_each_have_their_own_few_levels(tiny):
    part, _ = layer_of(tiny("bert"), "q-bert", groups=4)
    weight = torch.randn(8, 32)
    rounded = part.rounded(weight, SITE)
    assert [len(group.unique()) for group in rounded.chunk(4)] == [4] * 4
    weight[:2] *= 100
    assert torch.equal(part.rounded(weight, SITE)[2:], rounded[2:])


def test_q_bert_starts_from_a_fine_tuned_run_and_gives_the_sharper_block_more_bits(train, teacher):
    run = train(method="q-bert", source=teacher(), steps=1, lr=0, options={"q-bert.bits": "8,7"})
    found = runs.record(run)["findings"]["q-bert"]
    assert run.score == 100 and min(found["sensitivity"]) > 0
    assert found["bits"] == [8 if value == max(found["sensitivity"]) else 7 for value in found["sensitivity"]]


def test_psq_is_unbiased_and_keeps_each_rows_own_range():
    gradient, example = torch.randn(2, 16) * torch.tensor([[1], [1e6]]), torch.arange(2)
    draws = torch.stack([per_sample(gradient, example, 8, seed) for seed in range(400)])
    step = (gradient.amax(1) - gradient.amin(1))[:, None] / 255
    nearest = affine(gradient, *gradient.aminmax(dim=1, keepdim=True), 8)
    assert ((draws - gradient).abs() <= 1.001 * step).all() and not torch.equal(draws[0], draws[1])
    assert ((draws.mean(0) - gradient) / step).abs().max() < 0.1 < ((nearest - gradient) / step).abs().max()


def test_psq_quantises_the_backward_pass(tiny):
    def gradient(bits):
        model, _ = build(tiny("bert"), TASK, "psq", options={"psq": {"gradient_bits": bits}})
        model.loss(batch_of(model, EXAMPLES), dropout=0).sum().backward()
        return model.backbone.sites("value")[Site("value")].module.bias.grad

    exact = gradient(16)
    assert (gradient(8) - exact).norm() < 0.1 * exact.norm() < (gradient(2) - exact).norm()


@pytest.mark.slow
def test_q8bert_exports_real_integer_products(train, tmp_path):
    onnx = pytest.importorskip("onnx")
    run = train(method="q8bert", steps=20, batch_size=8, lr=3e-3)
    export = gluetune.export(run, format="onnx", out=tmp_path / "export")
    graph = onnx.load(tmp_path / "export" / "model.onnx").graph
    assert (export.agreement, export.quantize) == (100, "int8")
    assert [node.op_type for node in graph.node].count("MatMulInteger") == 12
    with pytest.raises(gluetune.UsageError, match="It can take --format onnx"):
        gluetune.export(run, format="transformers", out=tmp_path / "stock")


def test_q_bert_refuses_a_start_whose_weights_mean_something_else(train, teacher):
    cut = {"method": "layer-cut", "teacher": teacher()}
    faults = [
        ({"source": teacher(), "classes": "terrible,great"}, "its classes in the same order"),
        ({"source": train(out="cut", steps=1, **cut)}, "one run of --method full"),
        (cut | {"method": "layer-cut+q-bert"}, "Cut first"),
    ]
    for options, message in faults:
        with pytest.raises(gluetune.UsageError, match=message):
            train(**{"method": "q-bert"} | options)


def test_q_berts_first_stage_has_the_runs_own_label_words(train):
    train(method="q-bert+dualcl", steps=1, options={"dualcl.words": "good,bad"})
    (stage,) = gluetune.cache().stages
    assert runs.record(gluetune.load(stage.run))["recipe"]["pieces"]["readout"]["dualcl"]["words"] == [
        "good",
        "bad",
    ]
