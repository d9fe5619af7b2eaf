"""SMART and R3F, which penalise the change in a model's answers when its word embeddings x are perturbed.

SMART (Jiang et al. 2020) is smoothness-inducing adversarial regularisation with a Bregman proximal term. R3F
(Aghajanyan et al. 2021) is its cheaper relative. They add to the loss:

    SMART: λ·D(f(x + δ), f(x)) + μ·D(f(x), f_anchor(x))
    R3F:   λ·D(f(x), f(x + z))

D is the symmetric KL divergence, or the squared difference in regression. δ comes from one step of projected
gradient ascent on the first term, and z is random noise. The anchor is an exponential moving average of the
trained weights. Every pass repeats the first one's dropout masks, so D never measures the masks.

The papers' size of perturbation, 1e-5, leaves D below fp32's resolution, so both defaults scale the
perturbation by each example's embedding RMS.
"""

import torch
from torch import Tensor

from gluetune.backbones.hooks import EMBEDDING_OUTPUT
from gluetune.core.batch import on
from gluetune.core.forward import EMBEDDINGS, Clock, Layer, Pass, Where
from gluetune.core.interfaces import Part
from gluetune.core.model import Model
from gluetune.core.seeds import generator
from gluetune.methods.robust import R3fOptions, SmartOptions
from gluetune.methods.transformer import transformer_of

_AUTHORS_RADIUS = 1e-5
_ASCENT_PER_RADIUS = 100
_CODE_ASCENT, _CODE_EPSILON = 1e-5, 1e-6
_EARLY_FRACTION, _EARLY_DECAY, _LATE_DECAY = 0.1, 0.99, 0.999


@torch.no_grad()
def word_embeddings(model: Model, run: Pass) -> Tensor:
    """Return the word embeddings of the batch of `run`, `[tokens, width]`, without a gradient."""
    return model.backbone.embed(on(model.device, run.batch.source.ids))


def reduce_by_example(values: Tensor, run: Pass, reduction: str) -> Tensor:
    """Reduce `values`, `[tokens]`, over each example, and give each token its example's result.

    Returns:
        `[tokens, 1]`.
    """
    example_index = run.batch.source.example_index
    return run.batch.by_example(values, example_index, reduction)[on(values.device, example_index), None]


def embedding_rms(embedded: Tensor, run: Pass) -> Tensor:
    """Return, for each token, the root mean square of its example's embeddings, `[tokens, 1]`."""
    return reduce_by_example(embedded.square().mean(-1), run, "mean").sqrt()


def perturbed_scores(delta: Tensor, model: Model, run: Pass) -> Tensor:
    """Return the scores with `delta` added to the word embeddings, under the dropout masks of `run`."""

    def perturb(embed: Layer, ids: Tensor, where: Where) -> Tensor:
        return embed(ids) + delta[where.tokens]

    return model(run.batch, dropout=run.dropout, edits={EMBEDDINGS: perturb}).scores


def perturbed_scores_after_norm(delta: Tensor, model: Model, run: Pass) -> Tensor:
    """Return the scores with `delta` added after the embedding LayerNorm, under the dropout masks of `run`.

    In a family without that LayerNorm, `delta` is multiplied by each token's RMS, so that it keeps the
    proportion to the states that it would have in BERT.
    """
    normalised = transformer_of(model).family.normalises_embeddings

    def perturb(_identity: Layer, states: Tensor, where: Where) -> Tensor:
        size = 1.0 if normalised else states.detach().square().mean(-1, keepdim=True).sqrt()
        return states + size * delta[where.tokens]

    return model(run.batch, dropout=run.dropout, edits={EMBEDDING_OUTPUT: perturb}).scores


class Smart(Part):
    """Penalises answers that change under an adversarial perturbation, or drift from the anchor's.

    The `code` form follows the authors' code. It has no anchor and no projection, scales each token's δ to a
    largest entry near 1, and holds the target side of each KL constant. It adds δ after the embedding
    LayerNorm, because the word embeddings before it are so small that δ would erase them.
    """

    options: SmartOptions

    def attach(self, model: Model) -> None:
        anchored = self.options.proximity and self.options.form != "code"
        self.anchor = {name: weight.detach().clone() for name, weight in model.trained().items() if anchored}

    def term(self, model: Model, run: Pass) -> Tensor:
        perturbed = self._perturbed_scores(self.perturbation(model, run), model, run)
        total = self.options.smoothness * self._divergence(model, perturbed, run.scores)
        if self.anchor:
            with torch.no_grad():
                anchored = model(run.batch, dropout=run.dropout, weights=lambda name, _: self.anchor[name])
            drift = model.readout.answer.divergence(run.scores, anchored.scores)
            total = total + self.options.proximity * drift
        return total

    def perturbation(self, model: Model, run: Pass) -> Tensor:
        """Return the adversarial δ, `[tokens, width]`: random noise after one step of gradient ascent."""
        embedded = word_embeddings(model, run)
        if self.options.form == "code":  # ELECTRA's states are wider than its word embeddings.
            embedded = embedded.new_empty(
                len(embedded), transformer_of(model).hf_model.config.get_text_config().hidden_size
            )
        radius: Tensor = embedded.new_tensor(_AUTHORS_RADIUS)
        if self.options.form == "scaled":
            radius = self.options.radius * embedding_rms(embedded, run)
        noise = torch.randn(embedded.shape, generator=generator("smart", run.dropout)).to(embedded)
        start = (radius * noise).requires_grad_()
        divergence = self._divergence(model, self._perturbed_scores(start, model, run), run.scores.detach())
        (gradient,) = torch.autograd.grad(divergence.sum(), start)
        if self.options.form == "code":
            moved = start.detach() + _CODE_ASCENT * gradient
            return moved / (moved.abs().amax(-1, keepdim=True) + _CODE_EPSILON)
        largest = reduce_by_example(gradient.abs().amax(-1), run, "amax")
        direction = torch.where(largest > 0, gradient / largest, 0)
        return (start.detach() + _ASCENT_PER_RADIUS * radius * direction).clamp(-radius, radius)

    def _perturbed_scores(self, delta: Tensor, model: Model, run: Pass) -> Tensor:
        scores = perturbed_scores_after_norm if self.options.form == "code" else perturbed_scores
        return scores(delta, model, run)

    def _divergence(self, model: Model, scores: Tensor, others: Tensor) -> Tensor:
        """Return D for each example. In the `code` form, no gradient reaches the target side of either KL."""
        answer = model.readout.answer
        if self.options.form == "code":
            return answer.distance(scores, others.detach()) + answer.distance(others, scores.detach())
        return answer.divergence(scores, others)

    @torch.no_grad()
    def after(self, model: Model, clock: Clock, forget: object) -> None:
        """Move the anchor towards the updated weights, faster in the first tenth of the run."""
        decay = _EARLY_DECAY if clock.step < _EARLY_FRACTION * clock.total else _LATE_DECAY
        trained = model.trained()
        for name, average in self.anchor.items():
            average.lerp_(trained[name], 1 - decay)

    def state(self) -> dict[str, Tensor]:
        return self.anchor


class R3f(Part):
    """Penalises the change in the model's answers when noise is added to the word embeddings.

    The authors' code also detaches the embeddings in the noisy pass, which this does not.
    """

    options: R3fOptions

    def term(self, model: Model, run: Pass) -> Tensor:
        noisy = perturbed_scores(self.noise(model, run), model, run)
        return self.options.smoothness * model.readout.answer.divergence(run.scores, noisy)

    def noise(self, model: Model, run: Pass) -> Tensor:
        """Draw the noise z, `[tokens, width]`, from the same seed as the pass's dropout."""
        embedded, rng = word_embeddings(model, run), generator("r3f", run.dropout)
        if self.options.form == "code":
            return (2 * torch.rand(embedded.shape, generator=rng) - 1).to(embedded) * _AUTHORS_RADIUS
        gaussian = torch.randn(embedded.shape, generator=rng).to(embedded)
        return gaussian * self.options.noise * embedding_rms(embedded, run)
