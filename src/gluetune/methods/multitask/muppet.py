"""MUPPET: multi-task pre-finetuning (Aghajanyan et al. 2021).

Every update mixes the tasks in proportion to their sizes, adds R3F's term, and divides the cross-entropy of a
task with n classes by ln n. This module holds that loss scaling. The paper's sub-batches are of one task
each, whereas here each row draws its own task.
"""

import math

from torch import Tensor

from gluetune.core.forward import Pass
from gluetune.core.interfaces import Part
from gluetune.core.model import Model


class Muppet(Part):
    """Scales each task's loss so that a uniform guess costs 1. A regression loss is near 1 already."""

    def weigh(self, model: Model, run: Pass) -> Tensor | float:
        task = model.readout.task
        if task.kind == "number":
            return 1.0
        if task.kind == "multilabel":
            return 1 / (len(task.classes) * math.log(2))
        return 1 / run.scores.new_tensor([max(2, len(task.answers(row))) for row in run.batch.examples]).log()
