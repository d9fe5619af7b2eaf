import pytest
import torch

from gluetune.core.forward import Clock, Site
from gluetune.methods.robust.perturbation import perturbed_scores
from tests.support.tiny import batch_of, build, separable

TASK, EXAMPLES = separable()


def start(folder, dtype=torch.float64, **options):
    model, _ = build(folder, TASK, "smart", options={"smart": options})
    return model.to(dtype), model.parts["smart"], model(batch_of(model, EXAMPLES))


def radii(model, run):
    tokens = run.batch.source
    lines = model.backbone.embed(torch.from_numpy(tokens.ids)).split(tokens.lengths.tolist())
    return torch.cat([0.01 * line.square().mean().sqrt().expand(len(line), 1) for line in lines]).detach()


def divergence(model, smart, run, delta):
    return model.readout.answer.divergence(perturbed_scores(delta, model, run), run.scores).sum()


def test_the_perturbation_stays_in_its_ball_and_beats_noise(tiny):
    model, smart, run = start(tiny("bert"))
    delta, radius = smart.perturbation(model, run), radii(model, run)
    assert (delta.abs() <= radius * (1 + 1e-9)).all()
    torch.manual_seed(0)
    noise = [divergence(model, smart, run, radius * torch.randn_like(delta).sign()) for _ in range(10)]
    assert divergence(model, smart, run, delta) > 3 * max(noise)


def test_the_radius_follows_the_size_of_the_embeddings(tiny):
    model, smart, run = start(tiny("bert"))
    before = smart.perturbation(model, run).abs().max()
    model.backbone.hf_model.get_input_embeddings().weight.data *= 10
    assert (smart.perturbation(model, model(run.batch)).abs().max() / before).item() == pytest.approx(10)


def test_fp32_resolves_the_default_radius_and_not_the_papers(tiny):
    def error(form):
        model, smart, run = start(tiny("bert"), form=form)
        delta, gradients = smart.perturbation(model, run), []
        for dtype in (torch.float64, torch.float32):
            term = divergence(model.to(dtype), smart, model(run.batch), delta.to(dtype))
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
    assert smart.term(model, model(run.batch, dropout=5)).abs().max() < 1e-12
    model.readout.layer.bias.data[0] += 1
    assert (smart.term(model, model(run.batch, dropout=5)) > 0.1).all()


def test_the_authors_code_scales_each_token_to_one_and_has_no_anchor(tiny):
    model, smart, run = start(tiny("bert"), form="code")
    largest = smart.perturbation(model, run).abs().amax(-1)
    assert ((largest > 0.9) & (largest < 1)).all() and not smart.anchor


def first_block_inputs(model, smart, run):
    """Return δ, and the states that enter the first block in the clean pass and in the perturbed one."""
    delta, seen = smart.perturbation(model, run), []

    def watch(states, where):
        if where.site == Site("depth", 0):
            where.record(states)
            seen.append(where.run)

    model.backbone.watch_blocks(watch)
    clean = model(run.batch, dropout=run.dropout)
    smart.term(model, clean)
    return delta, clean.recorded(Site("depth", 0)), seen[-1].recorded(Site("depth", 0))


@pytest.mark.parametrize(
    "family", ["bert", "distilbert", "modernbert", "electra", "deberta-v2", "mpnet", "big_bird", "bart"]
)
def test_the_authors_code_adds_its_perturbation_after_the_embedding_layer_norm(tiny, family):
    model, smart, run = start(tiny(family), torch.float32, form="code")
    delta, clean, perturbed = first_block_inputs(model, smart, model(run.batch, dropout=3))
    torch.testing.assert_close(perturbed, clean + delta)


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_without_that_layer_norm_the_perturbation_follows_the_size_of_each_token(tiny, family):
    delta, clean, perturbed = first_block_inputs(*start(tiny(family), torch.float32, form="code"))
    torch.testing.assert_close(perturbed, clean + delta * clean.square().mean(-1, keepdim=True).sqrt())


@pytest.mark.parametrize(
    ("method", "form"),
    [("smart", "scaled"), ("smart", "paper"), ("smart", "code"), ("r3f", "scaled"), ("r3f", "code")],
)
def test_no_perturbation_erases_word_embeddings_of_a_real_size(tiny, method, form):
    model, _ = build(tiny("bert", initializer_range=0.02), TASK, method, options={method: {"form": form}})
    seen = []
    model.backbone.watch_blocks(lambda states, where: seen.append(states) if not where.site.layer else None)
    model.loss(batch_of(model, EXAMPLES), dropout=None)
    assert len(seen) > 1 and all(torch.cosine_similarity(seen[0], states).min() > 0.8 for states in seen)


def test_the_authors_code_has_the_same_gradient_with_recomputed_activations(tiny):
    def gradient(recompute):
        options = {"smart": {"form": "code"}}
        model, _ = build(tiny("bert"), TASK, "smart", options=options, recompute=recompute)
        model.loss(batch_of(model, EXAMPLES), dropout=1).sum().backward()
        return model.backbone.word_embeddings.weight.grad

    torch.testing.assert_close(gradient(recompute=True), gradient(recompute=False))
