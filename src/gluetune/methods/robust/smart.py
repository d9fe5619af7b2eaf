"""SMART: smoothness-inducing adversarial regularisation, with a Bregman proximal term (Jiang et al. 2020).

The loss gains

    λ·D(f(x + δ), f(x)) + μ·D(f(x), f_anchor(x))

D is the symmetric KL divergence, or the squared difference in regression. The perturbation δ of the word
embeddings x comes from one step of projected gradient ascent on the first term. The anchor is an exponential
moving average of the trained weights. Every pass repeats the first one's dropout masks, so D never measures
the masks.

The paper's radius, 1e-5, leaves D below fp32's resolution, so the default scales it by each example's
embedding RMS. The authors' code has no anchor and no projection, scales each token's δ to a largest entry
near 1, and holds the target side of each KL constant. It adds δ after the embedding LayerNorm, because the
word embeddings before it are so small that δ would erase them.
"""

import torch
from torch import Tensor

from gluetune.core.forward import Clock, Pass
from gluetune.core.interfaces import Part
from gluetune.core.model import Model
from gluetune.core.seeds import generator
from gluetune.methods.robust import SmartOptions
from gluetune.methods.robust.perturbation import (
    embedding_rms,
    perturbed_scores,
    perturbed_scores_after_norm,
    reduce_by_example,
    word_embeddings,
)
from gluetune.methods.transformer import transformer_of

_AUTHORS_RADIUS = 1e-5
_ASCENT_PER_RADIUS = 100
_CODE_ASCENT, _CODE_EPSILON = 1e-5, 1e-6
_EARLY_FRACTION, _EARLY_DECAY, _LATE_DECAY = 0.1, 0.99, 0.999


class Smart(Part):
    """Penalises answers that change under an adversarial perturbation, or drift from the anchor's."""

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
            embedded = embedded.new_empty(len(embedded), transformer_of(model).hf_model.config.hidden_size)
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
