"""The default batch sampler."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from gluetune.core.batch import Indices
from gluetune.core.forward import Clock
from gluetune.core.interfaces import BatchSampler
from gluetune.core.seeds import derive
from gluetune.recipes.spec import Options
from gluetune.tasks.task import Example


def shuffled(_: Options, examples: Sequence[Example], batch_size: int, seed: int) -> BatchSampler:
    """Return a sampler that gives every row once per epoch, in a new order each time."""
    steps_per_epoch = math.ceil(len(examples) / batch_size)

    @lru_cache(maxsize=1)
    def order(epoch: int) -> Indices:
        return np.random.default_rng(derive(seed, "order", epoch)).permutation(len(examples))

    def sample(clock: Clock) -> list[Example]:
        epoch, step = divmod(clock.step, steps_per_epoch)
        return [examples[row] for row in order(epoch)[step * batch_size :][:batch_size]]

    return sample
