"""R3F (Aghajanyan et al. 2021)."""

import torch
from torch import Tensor

from gluetune.core.forward import Pass
from gluetune.core.interfaces import Part
from gluetune.core.model import Model
from gluetune.core.seeds import generator
from gluetune.methods.robust import R3fOptions
from gluetune.methods.robust.nudging import embeddings, scores_at, spread

_AUTHORS_BOUND = 1e-5


class R3f(Part):
    """Adds `λ·D(f(x), f(x + z))` for random z, with D the symmetric KL and the same dropout in both.

    The authors' noise is lost in fp32's rounding, so the default takes a share of each example's embedding
    RMS. Their code also detaches the embeddings in the noisy pass, which this does not.
    """

    options: R3fOptions

    def term(self, model: Model, run: Pass) -> Tensor:
        noisy = scores_at(self.noise(model, run), model, run)
        return self.options.smoothness * model.readout.answer.divergence(run.scores, noisy)

    def noise(self, model: Model, run: Pass) -> Tensor:
        embedded, draws = embeddings(model, run), generator("r3f", run.dropout)
        if self.options.form == "code":
            return (2 * torch.rand(embedded.shape, generator=draws) - 1).to(embedded) * _AUTHORS_BOUND
        return (
            torch.randn(embedded.shape, generator=draws).to(embedded)
            * self.options.noise
            * spread(embedded, run)
        )
