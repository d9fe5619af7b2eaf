"""SMART (Jiang et al. 2020)."""

import torch
from torch import Tensor

from gluetune.core.forward import Clock, Pass
from gluetune.core.interfaces import Part
from gluetune.core.model import Model
from gluetune.core.seeds import generator
from gluetune.methods.robust import SmartOptions
from gluetune.methods.robust.nudging import embeddings, over_example, scores_after_norm, scores_at, spread
from gluetune.methods.transformer import transformer_of

_AUTHORS_RADIUS = 1e-5
_ASCENT_PER_RADIUS = 100
_CODE_ASCENT, _CODE_FLOOR = 1e-5, 1e-6
_EARLY_SHARE, _EARLY_DECAY, _LATE_DECAY = 0.1, 0.99, 0.999


class Smart(Part):
    """Adds `λ·D(f(x + δ), f(x)) + μ·D(f(x), f_anchor(x))`, where δ is one step of ascent on the first term.

    D is the symmetric KL, or the squared difference of numbers. The anchor is a moving average of
    the trained weights. Every pass repeats the first one's dropout masks, so D measures δ or the
    weights and never the masks.

    The paper's radius, 1e-5, leaves D below fp32's resolution, so the default takes a share of each
    example's embedding RMS. The authors' code has no anchor and no ball, scales each token's δ to a
    largest entry near 1, and holds the target side of each KL constant. It adds that δ after the embedding
    LayerNorm. The word embeddings before it are so much smaller that δ would erase them.
    """

    options: SmartOptions

    def attach(self, model: Model) -> None:
        anchored = self.options.proximity and self.options.form != "code"
        self.anchor = {name: weight.detach().clone() for name, weight in model.trained().items() if anchored}

    def term(self, model: Model, run: Pass) -> Tensor:
        nudged = self._scores_at(self.perturbation(model, run), model, run)
        total = self.options.smoothness * self._divergence(model, nudged, run.scores)
        if self.anchor:
            with torch.no_grad():
                anchored = model(run.batch, dropout=run.dropout, weights=lambda name, _: self.anchor[name])
            drift = model.readout.answer.divergence(run.scores, anchored.scores)
            total = total + self.options.proximity * drift
        return total

    def perturbation(self, model: Model, run: Pass) -> Tensor:
        """δ, `[tokens, width]`."""
        embedded = embeddings(model, run)
        if self.options.form == "code":  # ELECTRA's states are wider than its word embeddings.
            embedded = embedded.new_empty(len(embedded), transformer_of(model).hf_model.config.hidden_size)
        radius: Tensor = embedded.new_tensor(_AUTHORS_RADIUS)
        if self.options.form == "scaled":
            radius = self.options.radius * spread(embedded, run)
        noise = torch.randn(embedded.shape, generator=generator("smart", run.dropout)).to(embedded)
        start = (radius * noise).requires_grad_()
        gap = self._divergence(model, self._scores_at(start, model, run), run.scores.detach())
        (slope,) = torch.autograd.grad(gap.sum(), start)
        if self.options.form == "code":
            moved = start.detach() + _CODE_ASCENT * slope
            return moved / (moved.abs().amax(-1, keepdim=True) + _CODE_FLOOR)
        steepest = over_example(slope.abs().amax(-1), run, "amax")
        direction = torch.where(steepest > 0, slope / steepest, 0)
        return (start.detach() + _ASCENT_PER_RADIUS * radius * direction).clamp(-radius, radius)

    def _scores_at(self, delta: Tensor, model: Model, run: Pass) -> Tensor:
        return (scores_after_norm if self.options.form == "code" else scores_at)(delta, model, run)

    def _divergence(self, model: Model, scores: Tensor, others: Tensor) -> Tensor:
        answer = model.readout.answer
        if self.options.form == "code":
            return answer.distance(scores, others.detach()) + answer.distance(others, scores.detach())
        return answer.divergence(scores, others)

    @torch.no_grad()
    def after(self, model: Model, clock: Clock, forget: object) -> None:
        decay = _EARLY_DECAY if clock.step < _EARLY_SHARE * clock.total else _LATE_DECAY
        trained = model.trained()
        for name, average in self.anchor.items():
            average.lerp_(trained[name], 1 - decay)

    def state(self) -> dict[str, Tensor]:
        return self.anchor
