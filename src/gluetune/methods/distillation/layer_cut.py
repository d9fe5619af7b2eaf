"""DistilBERT's recipe (Sanh et al. 2019), applied on a task where theirs is in pretraining."""

from dataclasses import replace

import torch
from torch import Tensor

from gluetune.core.forward import Pass, Site, widened
from gluetune.core.interfaces import Lesson, Part
from gluetune.core.model import Model
from gluetune.methods.distillation import LayerCutOptions, StateCosineOptions, kept_blocks
from gluetune.methods.distillation.following import (
    record_in_training,
    refusal,
    same_pass,
    teacher_of,
)
from gluetune.methods.transformer import transformer_of
from gluetune.readouts.answers import Number
from gluetune.readouts.head import Head

_LAST_STATES = Site("states")


class LayerCut(Part):
    """The student starts as the teacher's embeddings, head and kept blocks."""

    options: LayerCutOptions

    def attach(self, model: Model) -> None:
        backbone = transformer_of(model)
        self._kept = kept_blocks(backbone.depth, self.options.layers)
        backbone.keep_blocks(self._kept)

    @torch.no_grad()
    def prepare(self, model: Model, lesson: Lesson) -> None:
        teacher = teacher_of(model, lesson, "layer-cut")
        if not all(part.merge(teacher) for part in teacher.parts.values()):
            raise refusal("layer-cut", "has parts that cannot be folded into its weights")
        ours, theirs = transformer_of(model), transformer_of(teacher)
        if ours.top != theirs.top:
            raise refusal("layer-cut", "has another head.pooling than the student")
        if "layer-cut" in teacher.parts:
            raise refusal("layer-cut", "was itself cut")
        theirs.keep_blocks(self._kept)
        for name, weight in theirs.weights().items():
            own = ours.weights()[name]
            if not torch.equal(own.to(weight.dtype), weight):
                own.data = widened(weight).clone()
                ours.altered.add(name)
        assert isinstance(model.readout, Head) and isinstance(teacher.readout, Head)
        answer, task = teacher.readout.answer, teacher.readout.task
        unscaled = isinstance(answer, Number) and (answer.centre, answer.unit) == (0, 1)
        model.readout.continue_from(
            replace(task, bounds=None) if unscaled else task, teacher.readout.state_dict(), ""
        )


class StateCosine(Part):
    """`1 − cos(h, h')` between the two models' last states, averaged over an example's tokens."""

    options: StateCosineOptions

    def prepare(self, model: Model, lesson: Lesson) -> None:
        teacher = teacher_of(model, lesson, "state-cosine")
        backbones = [transformer_of(own) for own in (model, teacher)]
        if len({own.hf_model.config.hidden_size for own in backbones}) > 1:
            raise refusal("state-cosine", "has another width than the student")
        for backbone in backbones:
            backbone.watch_states(record_in_training)
        self._teacher = [teacher]  # In a list, so that it is no part of the student.

    def term(self, model: Model, run: Pass) -> Tensor:
        ours, theirs = (
            widened(own.recorded(_LAST_STATES)) for own in (run, same_pass(self._teacher[0], run))
        )
        apart = 1 - torch.cosine_similarity(ours, theirs)
        return self.options.weight * run.batch.by_example(apart, run.batch.source.example_index)
