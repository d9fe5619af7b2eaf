"""How MT-DNN and MUPPET balance several tasks in one run.

MT-DNN (Liu et al. 2019) interleaves them, as Snorkel MeTaL does. Each epoch shuffles every task's rows,
splits them into single-task batches, and takes all the batches in a random order.

MUPPET's pre-finetuning (Aghajanyan et al. 2021) mixes the tasks within every update, in proportion to their
sizes. It divides the cross-entropy of a task with n classes by ln n, and adds R3F's term. The paper's
sub-batches are of one task each, whereas here each row draws its own task.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from torch import Tensor

from gluetune.core.forward import Clock, Pass
from gluetune.core.interfaces import BatchSampler, Part
from gluetune.core.model import Model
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


class Muppet(Part):
    """Scales each task's loss so that a uniform guess costs 1. A regression loss is near 1 already."""

    def weigh(self, model: Model, run: Pass) -> Tensor | float:
        task = model.readout.task
        if task.kind == "number":
            return 1.0
        if task.kind == "multilabel":
            return 1 / (len(task.classes) * math.log(2))
        return 1 / run.scores.new_tensor([max(2, len(task.answers(row))) for row in run.batch.examples]).log()
