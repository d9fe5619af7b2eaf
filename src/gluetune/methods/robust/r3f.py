"""R3F: robust representations through regularised fine-tuning (Aghajanyan et al. 2021).

The loss gains `λ·D(f(x), f(x + z))`, where z is random noise on the word embeddings x and D is the symmetric
KL divergence. Both passes use the same dropout masks.

The authors' noise is so small that fp32 rounding hides it, so the default scales it by each example's
embedding RMS. Their code also detaches the embeddings in the noisy pass, which this does not.
"""

import torch
from torch import Tensor

from gluetune.core.forward import Pass
from gluetune.core.interfaces import Part
from gluetune.core.model import Model
from gluetune.core.seeds import generator
from gluetune.methods.robust import R3fOptions
from gluetune.methods.robust.perturbation import embedding_rms, perturbed_scores, word_embeddings

_AUTHORS_BOUND = 1e-5


class R3f(Part):
    """Penalises the change in the model's answers when noise is added to the word embeddings."""

    options: R3fOptions

    def term(self, model: Model, run: Pass) -> Tensor:
        noisy = perturbed_scores(self.noise(model, run), model, run)
        return self.options.smoothness * model.readout.answer.divergence(run.scores, noisy)

    def noise(self, model: Model, run: Pass) -> Tensor:
        """Draw the noise z, `[tokens, width]`, from the same seed as the pass's dropout."""
        embedded, rng = word_embeddings(model, run), generator("r3f", run.dropout)
        if self.options.form == "code":
            return (2 * torch.rand(embedded.shape, generator=rng) - 1).to(embedded) * _AUTHORS_BOUND
        gaussian = torch.randn(embedded.shape, generator=rng).to(embedded)
        return gaussian * self.options.noise * embedding_rms(embedded, run)
