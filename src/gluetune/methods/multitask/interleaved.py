"""The feed of MT-DNN (Liu et al. 2019) and of Snorkel MeTaL."""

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
    by_task = defaultdict(list)
    for example in examples:
        by_task[example.task].append(example)
    per_epoch = sum(math.ceil(len(rows) / batch_size) for rows in by_task.values())

    @lru_cache(maxsize=1)
    def batches(epoch: int) -> list[list[Example]]:
        draws = np.random.default_rng(derive(seed, "order", epoch))
        shuffled = [[rows[at] for at in draws.permutation(len(rows))] for rows in by_task.values()]
        cut = [
            rows[start : start + batch_size] for rows in shuffled for start in range(0, len(rows), batch_size)
        ]
        return [cut[at] for at in draws.permutation(len(cut))]

    def feed(clock: Clock) -> list[Example]:
        epoch, place = divmod(clock.step, per_epoch)
        return batches(epoch)[place]

    return feed
