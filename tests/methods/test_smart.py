import pytest
import torch

from gluetune.core.passes import Clock
from gluetune.methods.robust.nudging import scores_at
from tests.support.tiny import batch_of, build, separable

TASK, EXAMPLES = separable()


def start(folder, dtype=torch.float64, **options):
    model, _ = build(folder, TASK, "smart", options={"smart": options})
    return model.to(dtype), model.parts["smart"], model(batch_of(model, EXAMPLES))


def radii(model, run):
    tokens = run.batch.source
    lines = model.backbone.embed(torch.from_numpy(tokens.ids)).split(tokens.lengths.tolist())
    return torch.cat([0.01 * line.square().mean().sqrt().expand(len(line), 1) for line in lines]).detach()


def gap(model, smart, run, delta):
    return model.readout.answer.divergence(scores_at(delta, model, run), run.scores).sum()


def test_the_perturbation_stays_in_its_ball_and_beats_noise(tiny):
    model, smart, run = start(tiny("bert"))
    delta, radius = smart.perturbation(model, run), radii(model, run)
    assert (delta.abs() <= radius * (1 + 1e-9)).all()
    torch.manual_seed(0)
    noise = [gap(model, smart, run, radius * torch.randn_like(delta).sign()) for _ in range(10)]
    assert gap(model, smart, run, delta) > 3 * max(noise)


def test_the_radius_follows_the_size_of_the_embeddings(tiny):
    model, smart, run = start(tiny("bert"))
    before = smart.perturbation(model, run).abs().max()
    model.backbone.stock.get_input_embeddings().weight.data *= 10
    assert (smart.perturbation(model, model(run.batch)).abs().max() / before).item() == pytest.approx(10)


def test_fp32_resolves_the_default_radius_and_not_the_papers(tiny):
    def error(form):
        model, smart, run = start(tiny("bert"), form=form)
        delta, gradients = smart.perturbation(model, run), []
        for dtype in (torch.float64, torch.float32):
            term = gap(model.to(dtype), smart, model(run.batch), delta.to(dtype))
            each = torch.autograd.grad(term, list(model.trained().values()), materialize_grads=True)
            gradients.append(torch.cat([gradient.flatten().double() for gradient in each]))
        return (gradients[0] - gradients[1]).norm() / gradients[0].norm()

    assert error("scaled") < 0.01 < error("paper")


def test_the_anchor_is_a_moving_average(tiny):
    model, smart, _ = start(tiny("bert"), torch.float32)
    name, weight = next(iter(model.trained().items()))
    first = weight.detach().clone()
    weight.data += 1
    for step in range(12):
        smart.after(model, Clock(step, 100), None)
    kept = 0.99**10 * 0.999**2
    torch.testing.assert_close(smart.anchor[name], kept * first + (1 - kept) * weight.detach())


def test_the_anchor_term_measures_weights_and_not_dropout(tiny):
    model, smart, run = start(tiny("bert"), torch.float32, smoothness=0)
    assert not smart.term(model, model(run.batch, dropout=5)).any()
    model.readout.layer.bias.data[0] += 1
    assert (smart.term(model, model(run.batch, dropout=5)) > 0.1).all()


def test_the_authors_code_scales_each_token_to_one_and_has_no_anchor(tiny):
    model, smart, run = start(tiny("bert"), form="code")
    largest = smart.perturbation(model, run).abs().amax(-1)
    assert ((largest > 0.9) & (largest < 1)).all() and not smart.anchor
