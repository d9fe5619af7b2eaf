"""MUPPET's pre-finetuning (Aghajanyan et al. 2021)."""

import math

from torch import Tensor

from gluetune.core.forward import Pass
from gluetune.core.interfaces import Part
from gluetune.core.model import Model


class Muppet(Part):
    """Scales each loss so that an even guess costs 1 in every task. A number's loss is near that already.

    The paper's sub-batches are of one task each. Here each row draws its own task.
    """

    def weigh(self, model: Model, run: Pass) -> Tensor | float:
        task = model.readout.task
        if task.kind == "number":
            return 1.0
        if task.kind == "multilabel":
            return 1 / (len(task.classes) * math.log(2))
        return 1 / run.scores.new_tensor([max(2, len(task.answers(row))) for row in run.batch.examples]).log()
