"""The zeroth-order steps on real architectures."""

from pathlib import Path

import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from gluetune.core.forward import Clock, Site
from gluetune.core.interfaces import Part
from gluetune.methods.zeroth_order.directions import LowRank
from gluetune.methods.zeroth_order.noise import Noise, gaussian_pairs
from gluetune.studies.design import read_design
from gluetune.training.build import make_step
from gluetune.training.measuring import measure_rate
from tests.support import runs
from tests.support.tiny import SEPARABLE, batch_of, build, separable

TASK, EXAMPLES = separable()
CLOCK = Clock(3, 10)
STEPS = ["mezo", "lozo", "lozo-m", "hizoo", "conmezo", "agzo", "fzoo"]


def started(folder, method, **request):
    model, recipe = build(folder, TASK, method, **{"lr": 1e-3} | request)
    return model, make_step(model, recipe)


def values(model):
    return {name: weight.detach().clone() for name, weight in model.trained().items()}


def plain_loss(model):
    return model.loss(batch_of(model, EXAMPLES), dropout=None).mean().item()


@pytest.mark.parametrize("kind", ["gaussian", "signs"])
@pytest.mark.parametrize("shape", [(1000, 401), (9, 3, 5)])
def test_rows_of_noise_are_the_same_however_they_are_drawn(kind, shape, monkeypatch):
    noise = Noise(torch.empty(shape), 1, kind)
    whole, ids = noise(), torch.tensor([8, 0, 3, 3])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert whole.shape == shape and torch.equal(noise(), whole)
    assert torch.equal(noise(ids), whole[ids]) and torch.equal(noise(slice(2, 7)), whole[2:7])


def test_noise_is_standard_and_independent():
    gaussian, signs = (Noise(torch.empty(500, 400), 1, kind)() for kind in ("gaussian", "signs"))
    assert stats.kstest(gaussian.flatten(), "norm").pvalue > 0.01
    assert signs.unique().tolist() == [-1, 1] and abs(signs.mean()) < 0.01
    for noise in (gaussian, signs):
        assert torch.linalg.matrix_norm(noise, 2) < 1.05 * (500**0.5 + 400**0.5)


def test_two_values_that_share_a_code_are_independent():
    points = gaussian_pairs().view(torch.float32).view(-1, 2).double()
    assert_close(points.T.cov(), torch.eye(2).double(), rtol=0, atol=1e-3)
    assert points.square().prod(1).mean().item() == pytest.approx(1, abs=0.01)
    cells = torch.histogramdd(torch.special.ndtr(points), [32, 32], range=[0.0, 1, 0, 1]).hist
    assert (cells / 64 - 1).abs().max() < 0.1


@pytest.mark.parametrize(
    ("family", "method"),
    [
        *[("bert", method) for method in STEPS],
        *[(family, method) for family in ("gpt2", "t5", "deberta-v2") for method in ("mezo", "lozo", "agzo")],
        ("gpt2", "mezo+lora"),
        ("llama", "agzo+lora"),
        ("opt", "lozo"),
        ("bert", "lozo+head"),
        ("t5", "mezo+prompt-tuning"),
    ],
)
def test_a_probe_is_the_plain_model_at_the_shifted_weights(tiny, family, method, monkeypatch):
    """This fails if dropout is on, or if any use of a weight, tied or read from afar, escapes the probe."""
    monkeypatch.setattr("gluetune.methods.zeroth_order.directions._BLOCK_VALUES", 1500)
    model, step = started(tiny(family), method)
    model.double().train()
    probe = step.probe(model.loss, [batch_of(model, EXAMPLES[:3]), batch_of(model, EXAMPLES[3:])])
    with torch.no_grad():
        direction = step.direction(probe, 0)
        centre, probed = probe(), probe(direction, 0.01)
        assert centre == pytest.approx(plain_loss(model), abs=1e-6)
        for name, weight in model.trained().items():
            weight += 0.01 * direction[name]()
        assert probed == pytest.approx(plain_loss(model), abs=1e-6)
    assert abs(probed - centre) > 1e-5


def test_a_tied_weight_moves_once(tiny):
    model, step = started(tiny("gpt2"), "mezo")
    tied, batches = model.backbone.hf_model.lm_head.weight, [batch_of(model, EXAMPLES)]
    before, direction = tied.detach().clone(), step.gaussian(CLOCK.step)
    with torch.no_grad():
        slope, _ = step.central_slope(step.probe(model.loss, batches), direction)
    step(model.loss, batches, CLOCK)
    assert_close(tied.data, before - 1e-3 * slope * direction["backbone.wte.weight"]())


@pytest.mark.parametrize("method", STEPS)
def test_no_bit_changes_at_rate_zero_even_from_a_half_precision_checkpoint(tiny, method):
    # With these, a few steps reach every branch, including LOZO's redrawing of its subspace.
    special = {"fzoo": {"directions": 2}, "lozo": {"interval": 5}, "lozo-m": {"interval": 5}}
    options = {method: special.get(method, {})}
    folder = tiny("bert", dtype=torch.bfloat16, num_hidden_layers=1)
    model, step = started(folder, method, lr=0.0, options=options)
    for weight in model.trained().values():
        weight.data.view(-1)[0] = -0.0
    before, batches = values(model), [batch_of(model, EXAMPLES[:1])]
    for index in range(12):
        step(model.loss, batches, Clock(index, 12))
    for name, weight in values(model).items():
        assert torch.equal(weight.view(torch.int32), before[name].view(torch.int32))


@pytest.mark.parametrize("family", ["gpt2", "deberta-v2"])
def test_agzo_guides_every_linear_layer_by_real_tokens_only(tiny, family):
    model, step = started(tiny(family), "agzo")
    batch, reduced, strongest = batch_of(model, EXAMPLES), {}, step.top_directions
    step.top_directions = lambda inputs, step, name: strongest(reduced.setdefault(name, inputs), step, name)
    with torch.no_grad():
        direction = step.direction(step.probe(model.loss, [batch]), 0)
    names = {id(weight): name for name, weight in model.trained().items()}
    for kind in ("value", "ffn_in", "ffn_out"):
        name = names[id(model.backbone.sites(kind)[Site(kind)].module.weight)]
        assert isinstance(direction[name], LowRank) and len(reduced[name]) == len(batch.source.ids)


class Counting(Part):
    """Its term would differ between probes if one of them changed its buffer."""

    def attach(self, model):
        self.register_buffer("count", torch.zeros(()))

    def term(self, model, run):
        seen = self.count.clone()
        self.count += run.commit
        return seen


@pytest.mark.parametrize("method", ["mezo", "agzo"])
def test_buffers_change_once_per_batch_and_never_between_probes(tiny, method):
    (plain, plain_step), (model, step) = (started(tiny("bert"), method) for _ in range(2))
    model.attach("counting", Counting(None))
    for trained, trained_step in ((plain, plain_step), (model, step)):
        trained_step(trained.loss, [batch_of(trained, EXAMPLES[:3]), batch_of(trained, EXAMPLES[3:])], CLOCK)
    assert model.parts["counting"].count == 2
    assert_close(values(model), values(plain), rtol=0, atol=0)


@pytest.mark.parametrize("metric", ["accuracy", "mcc"])
def test_the_metric_is_taken_over_the_whole_step(tiny, train, metric):
    score = train(method="zero-shot", family="llama", metric=metric).score or 0
    model, step = started(tiny("llama"), "mezo", metric=metric, options={"mezo": {"objective": "metric"}})
    measured = step.probe(model.loss, [batch_of(model, [example]) for example in EXAMPLES])()
    assert measured == pytest.approx(1 - score / 100)


@pytest.mark.parametrize("method", STEPS)
def test_every_step_can_follow_the_metric(tiny, method):
    model, step = started(
        tiny("llama"), f"{method}+head", options={method: {"objective": "metric", "scale": 0.1}}
    )
    before, batches = values(model), [batch_of(model, EXAMPLES)]
    errors = [step(model.loss, batches, Clock(index, 3)).item() * 2 * len(EXAMPLES) for index in range(3)]
    assert errors == pytest.approx([round(error) for error in errors])  # Over one pass or two.
    assert not any(torch.equal(weight, before[name]) for name, weight in values(model).items())


def test_the_metric_alone_is_enough_to_get_every_row_right(train):
    options = {"fzoo.objective": "metric", "fzoo.scale": 0.03}
    run = train(method="fzoo", family="llama", options=options, lr=0.02, steps=20, batch_size=8, device="cpu")
    assert [answer.prediction for answer in run.predict(SEPARABLE)] == [row["label"] for row in SEPARABLE]
    assert run.score == 100


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="The test above is stricter on a CPU.")
def test_the_metric_alone_is_enough_to_learn_from_with_an_accelerators_noise(train):
    options = {"fzoo.objective": "metric", "fzoo.scale": 0.03}
    start, end = (
        train(method="fzoo+head", family="llama", options=options, steps=steps, batch_size=8, out=str(steps))
        for steps in (0, 10)
    )
    assert end.score >= start.score + 25


@pytest.mark.parametrize("objective", ["loss", "metric"])
def test_a_step_may_hold_several_tasks(train, reviews, made_up_data, objective):
    options = {"mixture.batches": "several", "agzo.objective": objective, "agzo.scale": 0.1}
    run = train((reviews, "glue/stsb"), method="agzo", options=options, data_dir=made_up_data, lr=1e-4)
    assert len(runs.lines(run.path / "log.jsonl")) == 4


def test_the_default_rate_follows_how_strongly_the_trained_values_act(tiny):
    def rate(method, **request):
        model, recipe = build(tiny("bert"), TASK, method, **{"steps": 1} | request)
        before, found = values(model), measure_rate(model, recipe, EXAMPLES)
        assert_close(values(model), before, rtol=0, atol=0)
        return found

    # A direction of rank r has r times the squared norm.
    assert 4 < rate("lozo", options={"lozo": {"rank": 2}}) / rate("lozo", options={"lozo": {"rank": 32}}) < 32
    usual = rate("mezo")
    assert rate("mezo", steps=100_000) < usual / 2 and rate("mezo", seed=1) == usual < rate("mezo+lora")


def test_a_part_needs_no_rate_of_its_own(train):
    options = {"prompt-tuning.length": 4}
    run = train(method="mezo+prompt-tuning", family="llama", options=options, steps=30, batch_size=8)
    losses = [line["loss"] for line in runs.lines(run.path / "log.jsonl")]
    assert losses[-1] < 0.95 * losses[0]


@pytest.mark.parametrize("name", ["forward-only-rte", "forward-only-rte-masked"])
def test_the_example_studies_compare_every_step_with_the_baselines(name):
    design = read_design(Path(__file__).parents[2] / f"examples/studies/{name}.toml")
    assert {cell.candidates[0]["method"] for cell in design.cells} >= {*STEPS, "zero-shot", "full+prompted"}
