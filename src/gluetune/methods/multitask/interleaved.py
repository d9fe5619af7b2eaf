"""The batch order of MT-DNN (Liu et al. 2019) and of Snorkel MeTaL.

Each epoch shuffles every task's rows, splits them into single-task batches, and takes all the batches in a
random order. A task is therefore sampled in proportion to its size.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from gluetune.core.forward import Clock
from gluetune.core.interfaces import BatchSampler
from gluetune.core.seeds import derive
from gluetune.recipes.spec import Options
from gluetune.tasks.task import Example


def interleaved(_: Options, examples: Sequence[Example], batch_size: int, seed: int) -> BatchSampler:
    """Return a sampler that gives each step one batch of one task, and every row once per epoch."""
    by_task = defaultdict(list)
    for example in examples:
        by_task[example.task].append(example)
    steps_per_epoch = sum(math.ceil(len(rows) / batch_size) for rows in by_task.values())

    @lru_cache(maxsize=1)
    def batches(epoch: int) -> list[list[Example]]:
        rng = np.random.default_rng(derive(seed, "order", epoch))
        in_order = []
        for rows in by_task.values():
            shuffled = [rows[index] for index in rng.permutation(len(rows))]
            in_order += [shuffled[start : start + batch_size] for start in range(0, len(rows), batch_size)]
        return [in_order[index] for index in rng.permutation(len(in_order))]

    def sample(clock: Clock) -> list[Example]:
        epoch, step = divmod(clock.step, steps_per_epoch)
        return batches(epoch)[step]

    return sample
