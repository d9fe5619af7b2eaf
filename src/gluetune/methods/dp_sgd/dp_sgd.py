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
from gluetune.methods.dp_sgd.per_example import Gradients, in_one_pass, of_one_example
from gluetune.privacy.accounts import sample_rate
from gluetune.recipes.spec import Options
from gluetune.tasks.task import Example


def poisson(_: Options, examples: Sequence[Example], batch_size: int, _seed: int) -> BatchSampler:
    """Return a Poisson sampler, which puts each row into each batch independently, without using the seed."""
    rate = sample_rate(batch_size, len(examples))

    def sample(_: Clock) -> list[Example]:
        drawn = np.random.default_rng().random(len(examples)) < rate
        return [examples[row] for row in np.flatnonzero(drawn).tolist()]

    return sample


class DpSgd(AdamW):
    """Clips each example's gradient and adds Gaussian noise to their sum, before the AdamW update.

    The gradient is `g = (Σ_j g_j · min(1, C / ‖g_j‖) + N(0, σ²C²)) / b`, where b is the expected batch size.

    One norm covers every value that the step moves. An empty batch is a step of noise alone.
    """

    options: DpSgdOptions
    _one_pass_works = True

    def differentiate(self, loss: Loss, batches: Sequence[Batch], clock: Clock) -> None:
        """Put the noisy mean of the clipped gradients in each `.grad`. The loss stays private."""
        assert self.recipe.privacy and self.recipe.privacy.noise_multiplier is not None
        std = self.recipe.privacy.noise_multiplier * self.options.clip
        active = [parameter for parameter in self.parameters.values() if parameter.requires_grad]
        sums = _noise(active, std)
        for index, batch in enumerate(batches):
            for gradients in self._gradients(loss, batch, active, self.dropout_seed(clock, index)):
                clipped = gradients.weighted_sums(_clip_factors(gradients.norms(), self.options.clip))
                for parameter, total in zip(active, sums, strict=True):
                    if parameter in clipped:
                        total += clipped[parameter]
        for parameter, total in zip(active, sums, strict=True):
            parameter.grad = total / self.recipe.batch_size

    def dropout_seed(self, clock: Clock, micro_batch: int) -> int:
        """Return a secret seed. With a known one, adding a row would shift the other rows' masks."""
        return secrets.randbits(62)

    def _gradients(
        self, loss: Loss, batch: Batch, active: Sequence[nn.Parameter], dropout: int
    ) -> Iterable[Gradients]:
        """Return the per-example gradients of `batch`, from one backward pass or else from one each."""
        if self._one_pass_works and not self.model.backbone.recomputes:
            if found := in_one_pass(lambda: loss(batch, dropout=dropout, commit=True), len(batch), active):
                return [found]
            self._one_pass_works = False
        model = self.model.for_task(batch.task)
        singles = (model.batch([row], labelled=True) for row in model.readout.encode(batch.examples))
        losses = (loss(single, dropout=seed, commit=True) for seed, single in enumerate(singles, dropout))
        return (of_one_example(single_loss, active) for single_loss in losses)


def _noise(like: Sequence[Tensor], std: float) -> list[Tensor]:
    """Draw Gaussian noise shaped like each tensor. It uses NumPy, since torch's CPU seed has only 32 bits."""
    sizes = [tensor.numel() for tensor in like]
    drawn = torch.from_numpy(np.random.default_rng().normal(0, std, sum(sizes))).to(like[0])
    return [part.view_as(tensor) for part, tensor in zip(drawn.split(sizes), like, strict=True)]


def _clip_factors(norms: Tensor, bound: float) -> Tensor:
    """Return each example's clipping factor, `[E]`. A non-finite norm gets 0, as an error would leak it."""
    return torch.where(norms.isfinite(), (bound / norms).clamp(max=1), 0)
