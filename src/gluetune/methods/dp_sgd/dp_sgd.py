"""DP-SGD (Abadi et al. 2016).

Whoever knew a seed could find the batches and subtract the noise, so both come from generators that the
operating system seeds afresh for each step, and that nothing keeps.
"""

import secrets
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from gluetune.core.batch import Batch
from gluetune.core.forward import Clock
from gluetune.core.interfaces import BatchSampler, Loss
from gluetune.methods.basic.adamw import AdamW
from gluetune.methods.dp_sgd import DpSgdOptions
from gluetune.methods.dp_sgd.per_example import Gradients, one_at_a_time, together
from gluetune.privacy.accounts import sample_rate
from gluetune.recipes.spec import Options
from gluetune.tasks.task import Example


def poisson(_: Options, examples: Sequence[Example], batch_size: int, _seed: int) -> BatchSampler:
    rate = sample_rate(batch_size, len(examples))

    def feed(_: Clock) -> list[Example]:
        drawn = np.random.default_rng().random(len(examples)) < rate
        return [examples[row] for row in np.flatnonzero(drawn).tolist()]

    return feed


class DpSgd(AdamW):
    """`g = (Σ_j g_j · min(1, C / ‖g_j‖) + N(0, σ²C²)) / b`, where b is the expected batch size.

    One norm covers every value that the step moves. An empty batch is a step of noise alone.
    """

    options: DpSgdOptions
    _separable = True

    def differentiate(self, loss: Loss, batches: Sequence[Batch], clock: Clock) -> None:
        assert self.recipe.privacy and self.recipe.privacy.noise_multiplier is not None
        spread = self.recipe.privacy.noise_multiplier * self.options.clip
        active = [parameter for parameter in self.parameters.values() if parameter.requires_grad]
        sums = _noise(active, spread)
        for index, batch in enumerate(batches):
            for gradients in self._gradients(loss, batch, active, self.dropout_seed(clock, index)):
                clipped = gradients.weighted_sums(_clipping(gradients.norms(), self.options.clip))
                for parameter, total in zip(active, sums, strict=True):
                    if parameter in clipped:
                        total += clipped[parameter]
        for parameter, total in zip(active, sums, strict=True):
            parameter.grad = total / self.recipe.batch_size

    def dropout_seed(self, clock: Clock, micro_batch: int) -> int:
        """Masks go by place in the batch, so with a known seed one row would move the others' gradients."""
        return secrets.randbits(62)

    def _gradients(
        self, loss: Loss, batch: Batch, active: Sequence[nn.Parameter], dropout: int
    ) -> Iterable[Gradients]:
        if self._separable and not self.model.backbone.recomputes:
            if found := together(lambda: loss(batch, dropout=dropout, commit=True), len(batch), active):
                return [found]
            self._separable = False
        model = self.model.facing(batch.task)
        return (
            one_at_a_time(
                loss(model.batch([row], labelled=True), dropout=dropout + index, commit=True), active
            )
            for index, row in enumerate(model.readout.encode(batch.examples))
        )


def _noise(like: Sequence[Tensor], spread: float) -> list[Tensor]:
    """By NumPy on any device, since torch's CPU generator keeps only 32 bits of a seed."""
    sizes = [own.numel() for own in like]
    drawn = torch.from_numpy(np.random.default_rng().normal(0, spread, sum(sizes))).to(like[0])
    return [part.view_as(own) for part, own in zip(drawn.split(sizes), like, strict=True)]


def _clipping(norms: Tensor, bound: float) -> Tensor:
    """A row whose gradient is not finite counts for nothing, since failing on it would give it away."""
    return torch.where(norms.isfinite(), (bound / norms).clamp(max=1), 0)
