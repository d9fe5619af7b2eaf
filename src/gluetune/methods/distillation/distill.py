"""Distillation from soft targets (Hinton et al. 2015), or from logits (Tang et al. 2019)."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from gluetune.core.forward import Pass
from gluetune.core.interfaces import Part
from gluetune.core.model import Model
from gluetune.methods.distillation import DistillOptions
from gluetune.methods.distillation.augmentation import altered_copies
from gluetune.recipes.stages import StageRunner
from gluetune.tasks.task import Example, Prediction


def taught_rows(options: DistillOptions, lab: StageRunner) -> list[Example]:
    """Each row with its teacher's answer. A row that has no label of its own takes the teacher's."""
    further = altered_copies(lab.rows, options.copies, lab.recipe.data_seed)
    further += lab.unlabelled(options.unlabelled) if options.unlabelled else []
    answers = zip([*lab.rows, *further], [*lab.taught(lab.rows), *lab.taught(further)], strict=True)
    return [
        row if answer is None else _with_answer(row, answer)
        for row, answer in answers
        if answer or row.label is not None
    ]


def _with_answer(row: Example, answer: Prediction) -> Example:
    label = answer.prediction if row.label is None else row.label
    return replace(row, label=label).noting(taught=answer, labelled=row.label is not None)


class Distill(Part):
    """`hard · loss(label) + soft · T² · KL(teacher / T ‖ student / T)`.

    The teacher's logits are those of its own predictions, matched by name, so its calibration carries over.
    For one class per row they are centred on zero. A task with no teacher keeps its plain loss.
    """

    options: DistillOptions

    def weigh(self, model: Model, run: Pass) -> Tensor | float:
        rows = run.batch.examples
        if not _taught(rows):
            return 1.0
        return self.options.hard and run.scores.new_tensor(
            [self.options.hard * row.note("labelled") for row in rows]
        )

    def term(self, model: Model, run: Pass) -> Tensor | float:
        rows, answer, temperature = run.batch.examples, model.readout.answer, self.options.temperature
        if not _taught(rows):
            return 0.0
        target = answer.scores_for([row.note("taught") for row in rows], rows).to(run.scores)
        if self.options.loss == "logits":
            return self.options.soft * (run.scores - target).square().sum(-1)
        return (
            self.options.soft
            * temperature**2
            * answer.distance(run.scores / temperature, target / temperature)
        )


def _taught(rows: Sequence[Example]) -> bool:
    return rows[0].note("taught") is not None
