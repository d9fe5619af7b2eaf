import math
from dataclasses import replace

import pytest
import torch

from gluetune.core.forward import Clock, Site
from gluetune.training.build import make_step
from gluetune.training.loop import fit
from gluetune.training.measuring import measure_pace
from tests.support import runs
from tests.support.parts import randomised
from tests.support.tiny import batch_of, build, scores_of, separable

TASK, EXAMPLES = separable()
LONG = replace(EXAMPLES[0], fields={"text": "the film was " * 20})


def seen_at(model, sites, examples):
    found = {}

    def watch(inner, x, where):
        return found.setdefault(where.site, inner(x))

    model.backbone.skips_unread_tokens = False
    model(batch_of(model, examples), edits=dict.fromkeys(sites, watch))
    return [found[site] for site in sites]


@pytest.mark.parametrize(
    ("method", "family"), [("floater", "bert"), ("floater", "t5"), ("realformer", "qwen2")]
)
def test_a_graft_starts_as_its_backbone(tiny, method, family):
    grafted, plain = (
        scores_of(build(tiny(family), TASK, name)[0], [*EXAMPLES, LONG]) for name in (method, "full")
    )
    torch.testing.assert_close(grafted, plain)


def test_a_run_says_that_it_is_a_graft(train):
    run = train(method="realformer", options={"realformer.alpha": "ramp"})
    assert "graft" in [warning.code for warning in run.warnings]
    assert runs.record(run)["findings"]["realformer"] == {"alpha": [1]}


def test_floater_learns_both_matrices_and_a_bias_that_varies(tiny):
    model, recipe = build(tiny("bert"), TASK, "floater", lr=1e-2, options={"adamw": {"weight_decay": 0}})
    part = model.parts["floater"]
    assert sum(weight.numel() for weight in part.parameters()) == 2 * 32 * 34 + 3 * 2 * 32
    before = [layer.weight.detach().clone() for layer in part.dynamics.children()]
    list(fit(model, lambda _: EXAMPLES, make_step(model, recipe), [Clock(step, 9) for step in range(3)]))
    assert not any(
        torch.equal(old, new.weight) for old, new in zip(before, part.dynamics.children(), strict=True)
    )
    assert not torch.allclose(*part.solve(2))


def test_floater_solves_by_the_midpoint_rule(tiny, monkeypatch):
    part = build(tiny("bert"), TASK, "floater")[0].parts["floater"]
    monkeypatch.setattr(part.dynamics, "forward", lambda biases, _: biases)
    part.start.data.fill_(1)
    assert part.solve(101)[100, 0, 0].item() == pytest.approx(math.e, abs=1e-4)


def test_floater_shifts_each_projection_by_its_own_bias_whatever_the_length(tiny):
    model = randomised(build(tiny("bert"), TASK, "floater")[0], "floater")
    sites, path = [Site(kind) for kind in ("query", "key", "value")], model.parts["floater"].solve(64)
    for rows in ([EXAMPLES[0]], [LONG]):
        shifted, plain = (seen_at(each, sites, rows) for each in (model, build(tiny("bert"), TASK)[0]))
        for row, ours, theirs in zip((0, 2, 4), shifted, plain, strict=True):
            torch.testing.assert_close((ours - theirs)[:4], path[:4, row], atol=1e-5, rtol=1e-4)


def test_every_alpha_of_realformer_has_a_gradient_at_the_start(tiny):
    model, _ = build(tiny("bert", num_hidden_layers=3), TASK, "realformer")
    model.loss(batch_of(model, EXAMPLES), dropout=None).sum().backward()
    assert model.parts["realformer"].alpha.grad.count_nonzero() == 2


def test_realformer_passes_on_the_running_sum(tiny):
    model, _ = build(tiny("bert", num_hidden_layers=3), TASK, "realformer")
    model.parts["realformer"].alpha.data.fill_(1)
    for layer in (1, 2):
        for parameter in model.backbone.sites("query")[Site("query", layer)].module.parameters():
            parameter.data.zero_()
    first, *later = seen_at(model, [Site("scores", layer) for layer in range(3)], EXAMPLES)
    assert first.any() and all(torch.equal(first, scores) for scores in later)


@pytest.mark.parametrize("alpha", [0, 1, -2])
def test_padding_does_not_reach_realformer(tiny, alpha):
    model, _ = build(tiny("bert", num_hidden_layers=3), TASK, "realformer")
    model.parts["realformer"].alpha.data.fill_(alpha)
    torch.testing.assert_close(scores_of(model, [*EXAMPLES, LONG])[:1], scores_of(model, EXAMPLES[:1]))


@torch.no_grad()
def test_the_scores_site_shows_each_lines_real_pairs_in_order(tiny):
    model, _ = build(tiny("bert"), TASK)
    rows = [EXAMPLES[0], LONG, EXAMPLES[2]]
    query, key, scores = seen_at(model, [Site("query"), Site("key"), Site("scores")], rows)
    lengths = batch_of(model, rows).source.lengths.tolist()
    lines = zip(query.view(-1, 4, 8).split(lengths), key.view(-1, 4, 8).split(lengths), strict=True)
    expected = torch.cat([torch.einsum("ihd,jhd->ijh", *line).flatten(0, 1) for line in lines]) / 8**0.5
    torch.testing.assert_close(scores, expected)


def test_the_ramp_starts_at_zero_after_a_timing_and_never_falls(tiny):
    model, recipe = build(tiny("bert"), TASK, "realformer", options={"realformer": {"alpha": "ramp"}})
    part = model.parts["realformer"]
    measure_pace(model, recipe, EXAMPLES, 0)
    assert part.alpha == 0
    for step, alpha in ((0, 0.25), (5, 1), (0, 1)):
        part.after(model, Clock(step, 8), None)
        assert part.alpha == alpha
